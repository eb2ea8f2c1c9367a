"""A model's layers spread over several devices, which take turns."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from specgui.backends.torch.network import Network
from specgui.errors import SpecguiError
from specgui.model.weights import Part, Weight, WeightSource
from specgui.system import memory


def rooms_for(option: str, free: Sequence[int], working: int) -> list[int]:
    """The bytes that each GPU may take, by --gpu-split. `working` is kept free on each."""
    if not free:
        raise SpecguiError("There is no GPU here, so --gpu-split cannot apply. Leave it out.")
    if option == "auto":
        return [room - working for room in free]
    wanted = [int(float(gigabytes) * 1e9) for gigabytes in option.split(",")]
    if len(wanted) > len(free):
        raise SpecguiError(f"--gpu-split names {len(wanted)} GPUs, and there are {len(free)}. Give fewer numbers.")
    return [min(given, room - working) for given, room in zip(wanted, free, strict=False)]


def parts_of(counts: Sequence[int]) -> list[Part]:
    ends = accumulate(counts)
    return [Part(range(end - n, end), n > 0 and end == sum(counts)) for n, end in zip(counts, ends, strict=True)]


def plan(layers: int, size: Callable[[Part], int], rooms: Sequence[int], host_room: int, evenly: bool) -> list[int]:
    """How many layers each GPU takes, and then the CPU. `size` counts a part's weights and KV cache.

    GPUs fill in order. With `evenly`, each fills only the least share of its room that keeps all layers off the CPU.
    """

    def filled(share: float) -> list[int]:
        counts: list[int] = []
        for room in rooms:
            first, count = sum(counts), layers - sum(counts)
            while count and size(Part(range(first, first + count), first + count == layers)) > share * room:
                count -= 1
            counts.append(count)
        return [*counts, layers - sum(counts)]

    low, high = 0.0, 1.0
    for _ in range(12 if evenly else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if filled(middle)[-1] else (low, middle)
    counts = filled(high)
    if counts[-1]:
        memory.require_memory("the part that does not fit the GPUs", size(parts_of(counts)[-1]), host_room)
    return counts


class Stages:
    """Stands in for one `Network`. Only the hidden rows pass from each device to the next."""

    def __init__(self, stages: Sequence[Network]) -> None:
        self.stages = stages
        self.layer_devices: list[torch.device] = [device for stage in stages for device in stage.layer_devices]
        self.weight_bytes = sum(stage.weight_bytes for stage in stages)

    def __call__(self, inputs: tuple[Tensor, ...], cache: list[Tensor]) -> Tensor:
        x = self.stages[0](inputs, cache)
        for stage in self.stages[1:]:
            x = stage(tuple(part.to(stage.device) for part in inputs), cache, x.to(stage.device))
        return x.to(self.stages[0].device)

    def advance(self, inputs: tuple[Tensor, ...], cache: list[Tensor]) -> None:
        for stage in self.stages:
            stage.advance(tuple(part.to(stage.device) for part in inputs), cache)

    def adapt(self, weights: Sequence[Weight], source: WeightSource | None) -> None:
        for stage in self.stages:
            stage.adapt(weights, source)
