"""The working memory of a recorded pass."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from specgui.backends.triton.kernels.common import Table
from specgui.backends.triton.weights import PACKED_STEP


@dataclass(eq=False)
class Buffer:
    """Rows that a launch has written. Once nothing refers to this, a later launch may write over its table."""

    table: Table
    count: Tensor  # of its rows, on the device


class Scratch:
    def __init__(self, device: torch.device) -> None:
        self.nbytes, self._device = 0, device
        self._free = defaultdict[object, list[Table]](list)

    def buffer(self, count: Tensor, height: int, width: int, dtype: torch.dtype, layers: int = 1) -> Buffer:
        """Rows are padded to a product's step. A table keeps one width, so that its padding stays zero."""
        free, stride = self._free[height, width, dtype, layers], -(-width // PACKED_STEP) * PACKED_STEP
        table = (
            free.pop() if free else Table(self.zeros((layers * height, stride), dtype), width, stride, height, layers)
        )
        weakref.finalize(buffer := Buffer(table, count), free.append, table)
        return buffer

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self._device)
        self.nbytes += tensor.nbytes
        return tensor
