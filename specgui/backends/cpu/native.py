"""A kernel library with its threads, and memory laid out for it."""

import contextlib
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specgui.backends.cpu.build import choose_library
from specgui.backends.cpu.structs import BLOCK_TYPES, BOUNDED, GROUP, PANEL, round_up
from specgui.model.formats import blocks as gguf_types
from specgui.model.weights import HALVED, SHIFTED, TABLED, Blocks, Packed, bits_of

Bytes = NDArray[np.uint8]
HUGE_PAGE = 2 << 20
# Between them, EACH_FORMAT in kernels/types.h: for weights that come quantized, and by bits for those that do not.
PACKINGS = (8, 6, 4, 4 | SHIFTED, 6 | SHIFTED, 8 | SHIFTED, 6 | HALVED)
OWN_PACKINGS = {8: 8 | BOUNDED, 6: 6, 4: 4}


def allocate(size: int) -> Bytes:
    """Zeroed memory on a cache line; large blocks are on huge pages and go straight back to the system."""
    if size < HUGE_PAGE or sys.platform != "linux":
        memory, alignment = np.zeros(size + 63, np.uint8), 64
    else:
        region = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
        memory, alignment = np.frombuffer(region, np.uint8), HUGE_PAGE
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


def claim_pages(zeroed: Bytes) -> None:
    zeroed[:: mmap.PAGESIZE].fill(0)


def packed_size(outputs: int, inputs: int, packing: int) -> int:
    """As PANEL_BYTES in kernels/types.h, which counts blocks of two groups at 4 bits."""
    groups = round_up(inputs, GROUP * (2 if bits_of(packing) == 4 else 1)) // GROUP
    group_bytes = 2 * _scales_per_group(packing) + GROUP * stored_bits(packing) // 8
    return round_up(outputs, PANEL) * (2 + groups * group_bytes)


def stored_bits(packing: int) -> int:
    return 4 if packing & TABLED else bits_of(packing)


def _scales_per_group(packing: int) -> int:
    return 2 if packing & (SHIFTED | HALVED) else 1


class Kernels:
    """Target and draft share one of these, since they never run at once."""

    def __init__(self, threads: int, path: str = "auto") -> None:
        self.path, self.library = choose_library(path)
        self.threads = threads
        self.pool = self.library.sg_pool_open(threads)
        if not self.pool:
            raise MemoryError
        # Not at exit: a daemon thread may still be inside a pass.
        weakref.finalize(self, _close_pool, self.library, self.pool, os.getpid()).atexit = False

    def pack(self, weights: NDArray[np.float32], packing: int, into: Bytes, importance: ArrayLike = 0) -> None:
        """`importance` is what a squared error costs, for each input."""
        weights = np.ascontiguousarray(weights, np.float32)
        outputs, inputs = weights.shape
        costs = np.zeros(round_up(inputs, 2 * GROUP), np.float32)
        costs[:inputs] = importance
        if packing not in OWN_PACKINGS.values() or len(into) < packed_size(outputs, inputs, packing):
            raise ValueError("the weights do not fit the buffer")
        known = costs.ctypes.data if costs.any() else None
        self.library.sg_pack(self.pool, weights.ctypes.data, None, known, outputs, inputs, packing, into.ctypes.data)

    def place(self, packed: Packed, packing: int, into: Bytes) -> None:
        """Like `pack`, for weights that are quantized already."""
        levels, scales = np.ascontiguousarray(packed.levels, np.int8), np.ascontiguousarray(packed.scales, np.float32)
        outputs, inputs = levels.shape
        fits = scales.shape == (outputs, inputs / GROUP, _scales_per_group(packing))
        if packing not in PACKINGS or not fits or len(into) < packed_size(outputs, inputs, packing):
            raise ValueError("the weights do not fit the buffer")
        self.library.sg_pack(
            self.pool, scales.ctypes.data, levels.ctypes.data, None, *levels.shape, packing, into.ctypes.data
        )

    def repack(self, blocks: Blocks, inputs: int, into: Bytes) -> None:
        """Like `place`, straight from a file's blocks."""
        rows, (groups, size) = np.ascontiguousarray(blocks.rows), BLOCK_TYPES[blocks.kind]
        fits = rows.shape[1] * groups * GROUP == inputs * size and inputs % (groups * GROUP) == 0
        if not fits or len(into) < packed_size(len(rows), inputs, gguf_types.PACKINGS[blocks.kind]):
            raise ValueError("the weights do not fit the buffer")
        code = list(BLOCK_TYPES).index(blocks.kind)
        self.library.sg_repack(self.pool, rows.ctypes.data, len(rows), inputs, code, blocks.scale, into.ctypes.data)


def _close_pool(library: Any, pool: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has no threads to join
        library.sg_pool_close(pool)
