"""A tower's weights: among the model's own tensors, or in a GGUF projector, which llama.cpp calls an mmproj file."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from specgui.errors import SpecguiError
from specgui.model.formats.blocks import values_of
from specgui.model.formats.checkpoint import FLOATS, TensorFile
from specgui.model.formats.gguf_file import GgufFile
from specgui.model.weights import Blocks
from specgui.vision.base import VisionFamily

if TYPE_CHECKING:
    from torch import Tensor

TOWERS = ("vision_model.", "connector.", "vision_tower.", "multi_modal_projector.", "embed_vision.", "visual.")


class TowerWeights(ABC):
    origin: Path
    values: int  # about how many there are

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        try:
            tensor = self._read(name)
        except KeyError:
            raise SpecguiError(f"{self.origin} lacks {name}, so the model cannot see. Download it again.") from None
        if tensor.numel() != math.prod(shape) or tensor.ndim == len(shape) and list(tensor.shape) != list(shape):
            raise SpecguiError(
                f"In {self.origin}, {name} has not the shape that the model needs. Use the model's own files."
            )
        return tensor.reshape(shape)

    @abstractmethod
    def _read(self, name: str) -> Tensor: ...


class OwnTensors(TowerWeights):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.origin, self._homes = paths[0].parent, dict[str, tuple[TensorFile, str]]()
        for file in map(TensorFile, paths):
            for stored in file.shapes:
                name = stored.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
                if name.startswith(TOWERS) and file.types[stored] in FLOATS:
                    self._homes[name] = file, stored
        self.values = sum(math.prod(file.shapes[stored]) for file, stored in self._homes.values())

    def _read(self, name: str) -> Tensor:
        file, stored = self._homes[name]
        return file.read(stored)


class Projector(TowerWeights):
    def __init__(self, file: GgufFile, family: VisionFamily) -> None:
        self.origin, self._family, self._tensors = file.paths[0], family, _Dequantized(file)
        self.values = sum(
            math.prod(each.shape) for name, each in file.tensors.items() if name.startswith(("v.", "mm."))
        )
        # Older files have these two names the other way round.
        outputs, inputs = file.tensors["v.blk.0.ffn_down.weight"].shape
        self._swaps = (
            {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if inputs == family.vision["hidden_size"] != outputs else {}
        )

    def _read(self, name: str) -> Tensor:
        for ours, theirs in self._family.gguf_names.items():
            name = re.sub(ours, theirs, name)
        stored = ".".join(self._swaps.get(part, part) for part in name.split("."))
        return self._family.from_converted(stored, self._tensors)


class _Dequantized(Mapping[str, "Tensor"]):
    def __init__(self, file: GgufFile) -> None:
        self._stored = file.tensors

    def __getitem__(self, name: str) -> Tensor:
        import torch

        stored = self._stored[name]
        return torch.tensor(values_of(Blocks(stored.kind, stored.raw()))).reshape(stored.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
