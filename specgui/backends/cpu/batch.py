"""A batch in the form that C reads."""

from collections.abc import Sequence
from ctypes import Structure, byref

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Segment, links_of, patches_of
from specgui.backends.cpu import structs
from specgui.backends.cpu.native import Kernels


class FlatBatch:
    """Segments as the arrays that C reads. It keeps them alive for as long as `struct` is in use."""

    def __init__(
        self, segments: Sequence[Segment], panels: NDArray[np.int32] | None = None, has_cells: bool = False
    ) -> None:
        rows: list[tuple[int, ...]] = []
        outputs: list[int] = []
        tables: list[NDArray[np.int32]] = []
        self.table_starts: list[int] = []
        start = 0
        for segment in segments:
            first, length = len(rows), len(segment.context)
            for token, slot, parent in zip(segment.tokens, segment.slots, segment.parents, strict=True):
                rows.append((token, slot, first + parent if parent >= 0 else -1, start, length))
            outputs += range(len(rows) - segment.outputs, len(rows))
            tables += np.asarray(segment.context, np.int32), np.asarray(segment.slots, np.int32)
            self.table_starts.append(start)
            start += length + len(segment.slots)
        self._arrays = np.array(rows, np.int32), np.concatenate(tables), np.array(outputs, np.int32), panels
        pointers = (None if array is None else array.ctypes.data for array in self._arrays)
        self.struct = structs.Batch(*pointers, len(rows), start, len(outputs), 0 if panels is None else len(panels))
        if has_cells:
            self._links = links_of(segments)
            self.struct.links = self._links.ctypes.data
        if patches := patches_of(segments):
            self._patches = (
                patches.table,
                np.concatenate(patches.embeddings or [np.zeros(0, np.float32)], dtype=np.float32),
            )
            self.struct.patches, self.struct.embeddings = (array.ctypes.data for array in self._patches)
            self.struct.embedding_count = len(self._patches[1])

    def run(self, kernels: Kernels, program: Structure) -> None:
        if not kernels.library.sg_forward(kernels.pool, byref(program), byref(self.struct)):
            raise ValueError("the batch names a token, slot or position out of range")
