"""gpt-fast's int4: matrices in the layouts of torch's own 4-bit kernels, which differ from device to device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.formats.checkpoint import FLOATS, TensorFile, misfit
from specgui.model.formats.quantized.base import centred, unpacked
from specgui.model.weights import Packed

if TYPE_CHECKING:
    import torch

NUMBERS = "scales_and_zeros"  # [groups, outputs, 2]
GROUP_SIZES, PADDING = (32, 64, 128, 256), 1024  # inputs that do not suit the kernel are padded to a multiple of that
SLAB = 64  # every layout keeps each stretch of so many rows together, and arranges them all alike


class Int4Pack:
    """Only torch knows the layouts. So it is given numbered levels to pack, which shows where it puts each."""

    def __init__(self, file: TensorFile, path: Path) -> None:
        self._file, self._path = file, path
        self._places: dict[tuple[int, ...], NDArray[np.intp]] = {}

    def shape(self, stem: str, inputs: int) -> tuple[int, int]:
        """Checks all of a matrix's shapes but for the number of its outputs."""
        shapes, types, name = self._file.shapes, self._file.types, f"{stem}.weight"
        numbers, found = shapes[f"{stem}.{NUMBERS}"], shapes.get(name, ())
        if len(numbers) != 3 or numbers[2] != 2 or types[f"{stem}.{NUMBERS}"] not in FLOATS:
            raise misfit(self._path.parent, f"{stem}.{NUMBERS}", f"has the shape {numbers}, or is not of floats")
        groups, outputs, _ = numbers
        for width in {inputs, inputs + -inputs % PADDING} & {groups * size for size in GROUP_SIZES}:
            for_cuda = [(outputs / 8, width / (16 * tiles), 32, tiles // 2) for tiles in (2, 4, 8)]
            if found == (outputs, width / 2) and types[name] == "U8" and outputs % 16 == 0:
                return outputs, inputs
            if found in for_cuda and types[name] == "I32":
                self._require_cuda()
                return outputs, inputs
        raise misfit(self._path.parent, name, f"has the shape {found}, which is not int4 of {inputs} inputs")

    def read(self, stem: str, inputs: int) -> Packed:
        words, numbers = self._file.read(f"{stem}.weight").numpy(), self._file.read(f"{stem}.{NUMBERS}").float().numpy()
        groups, outputs, _ = numbers.shape
        by_rows, tiles = words.reshape(outputs, -1), 2 * words.shape[3] if words.ndim == 4 else 0
        width = 2 * by_rows[0].nbytes
        levels = np.empty((outputs, width), np.uint8)
        for first in range(0, outputs, SLAB):
            slab, key = by_rows[first : first + SLAB], (min(SLAB, outputs - first), width, tiles)
            if key not in self._places:
                self._places[key] = _places(key[:2], partial(_packed_by_torch, tiles=tiles))
            levels[first : first + SLAB] = _nibbles(slab).take(self._places[key]).reshape(-1, width)
        kept = -(-inputs // 32)
        scales = numbers.swapaxes(0, 1).repeat(width // groups // 32, 1)[:, :kept]
        return Packed(centred(levels[:, : 32 * kept], 4), scales)

    def _require_cuda(self) -> None:
        import torch

        if not torch.cuda.is_available():
            raise SpecguiError(
                f"{self._path} is int4 in the layout of torch's CUDA kernel, which can be undone only where that "
                "kernel runs. Load it on such a GPU, or load the original with --quantize int4."
            )


def _packed_by_torch(levels: torch.Tensor, tiles: int) -> torch.Tensor:
    """`tiles` is the CUDA layout's `inner_k_tiles`, or 0 for the CPU's."""
    import torch

    if not tiles:
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
    pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to("cuda", torch.uint8)
    return torch._convert_weight_to_int4pack(pairs, tiles).cpu()


def _places(shape: tuple[int, ...], pack: Callable[[torch.Tensor], torch.Tensor]) -> NDArray[np.intp]:
    """Of each level, among the packed ones. A level has room for one hexadecimal digit of its own number."""
    import torch

    numbers = torch.arange(shape[0] * shape[1], dtype=torch.int32).view(shape)
    shifts = range(0, numbers.numel().bit_length(), 4)
    digits = [_nibbles(pack(numbers >> shift & 15).numpy()).astype(np.int32) << shift for shift in shifts]
    return np.argsort(np.sum(digits, 0))


def _nibbles(words: NDArray[Any]) -> NDArray[np.uint8]:
    return unpacked(words.reshape(1, -1), 4, 2 * words.nbytes)[0]
