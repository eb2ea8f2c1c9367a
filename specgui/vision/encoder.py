"""Runs a tower over pictures, and remembers what it made of them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from PIL import Image

from specgui.errors import InputError, SpecguiError
from specgui.sampling.filters import Floats
from specgui.system import machine, memory
from specgui.text.picture_format import Layout
from specgui.text.pictures import Picture
from specgui.vision.base import Inputs, VisionFamily
from specgui.vision.weights import TowerWeights

if TYPE_CHECKING:
    import torch

REMEMBERED_BYTES = 256 << 20
WORKING_BYTES = 500_000_000
REMEMBERED_SIZES = 1024
Step = Callable[[float], None]  # is told the share that is done. It may raise, to stop the work


class PictureEncoder:
    """Any number of threads may use it. The tower is loaded for the first picture, since most chats have none."""

    def __init__(self, family: VisionFamily, weights: TowerWeights, device: str, dtype: str) -> None:
        self.family, self._weights, self._device, self._dtype = family, weights, device, dtype
        self._layout_for = lru_cache(REMEMBERED_SIZES)(
            lambda size: family.layout(self._processed(Image.new("RGB", size)))
        )
        self._remembered: OrderedDict[Hashable, list[Floats]] = OrderedDict()  # oldest first
        self._remembering, self._importing, self._turn = threading.Lock(), threading.Lock(), threading.Lock()
        self._modules: torch.nn.ModuleDict | None = None

    @property
    def memory_needed(self) -> int:
        return self._weights.values * (4 if self._dtype == "float32" else 2) + WORKING_BYTES

    def layout(self, picture: Picture) -> Layout:
        return self._layout_for(picture.size)

    def recall(self, picture: Picture, namespace: Hashable) -> list[Floats] | None:
        """A hit tells what was sent before, so it is kept to a namespace, like one in the KV cache."""
        with self._remembering:
            if found := self._remembered.get((namespace, picture.digest)):
                self._remembered.move_to_end((namespace, picture.digest))
            return found

    def encode(self, picture: Picture, namespace: Hashable, step: Step) -> list[Floats]:
        """The embeddings of each of its stretches. Callers take turns, a picture at a time."""
        while not self._turn.acquire(timeout=0.1):
            step(0)
        try:
            found = self.recall(picture, namespace) or self._encoded(picture, step)
            with self._remembering:
                self._remembered[namespace, picture.digest] = found
                while sum(part.nbytes for parts in self._remembered.values() for part in parts) > REMEMBERED_BYTES:
                    self._remembered.popitem(last=False)
            return found
        finally:
            self._turn.release()
            memory.trim_heap()

    def close(self) -> None:
        with self._turn, self._remembering:
            self._modules = None
            self._remembered.clear()

    def _encoded(self, picture: Picture, step: Step) -> list[Floats]:
        import torch

        inputs, dtype = self._processed(picture.image()), getattr(torch, self._dtype)
        modules = self._modules = self._modules or self._load(step)
        placed = {
            name: value.to(self._device, dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor)
        }
        with torch.inference_mode(), _stepping(modules, len(self.family.layout(inputs).counts), step):
            found = [part.float().cpu() for part in self.family.embed(modules, placed)]
        if not all(part.isfinite().all() for part in found):
            raise SpecguiError(
                f"The vision tower gave a value that is not a number. {self._weights.origin} may be damaged."
            )
        return [part.numpy() for part in found]

    def _load(self, step: Step) -> torch.nn.ModuleDict:
        import torch
        from transformers.initialization import no_init_weights

        if self._device == "cpu":
            memory.require_memory("the vision tower", self.memory_needed, machine.available_memory())
        with self._blaming():
            with torch.device("meta"):  # so that a config cannot ask for more memory than its files have weights
                shapes = {
                    name: each.shape for name, each in torch.nn.ModuleDict(self.family.modules()).state_dict().items()
                }
            state = {}
            for name, shape in shapes.items():
                step(0)
                state[name] = self._weights.read(name, shape).to(self._device, getattr(torch, self._dtype), copy=True)
            with no_init_weights():  # its own weights are never touched, and so take no memory
                modules = torch.nn.ModuleDict(self.family.modules())
        modules.load_state_dict(state, assign=True)
        return modules.to(self._device).eval()

    def _processed(self, image: Image.Image) -> Inputs:
        with self._importing:  # transformers' lazy modules fail if two threads import from one at once
            processor = self._processor
        try:
            return processor([image], return_tensors="pt")
        except ValueError as error:
            shape = "{} × {} pixels".format(*image.size)
            raise InputError(f"This model cannot take a picture of {shape} ({error}). Crop it, or pad it.") from error

    @cached_property
    def _processor(self) -> Any:
        with self._blaming():
            return self.family.processor()

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # odd numbers in a config can make transformers raise nearly anything
            if isinstance(error, SpecguiError) or memory.is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {error}"[:300]
            raise SpecguiError(
                f"The vision tower of {self._weights.origin} cannot be built ({cause}). Download it again."
            ) from error


@contextmanager
def _stepping(modules: torch.nn.Module, runs: int, step: Step) -> Iterator[None]:
    """A step before each layer, in so many runs through the tower."""
    import torch

    layers = [layer for each in modules.modules() if isinstance(each, torch.nn.ModuleList) for layer in each]
    shares = (done / (runs * len(layers)) for done in range(runs * len(layers)))
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: step(next(shares))))
        yield
