"""Finds the way of fetching weights that suits this CPU."""

import time
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from specgui.backends.cpu.structs import FetchWay, Program

STALL = 0.4  # a block whose log time is further than this from its usual one counts as only this far


def fastest_way(blocks: Sequence[Program], runs: Sequence[Callable[[Program], None]]) -> FetchWay:
    """Each of `runs` takes the blocks through one pass for each way.

    The ways differ by less than a shared machine's pace changes from pass to pass. So they take turns within
    a pass, block by block, and each is judged by how it fares against the others on the same block.
    """
    for block in blocks:  # the first pass pays for touching its buffers
        runs[-1](block)
    seconds = np.zeros((len(runs), len(blocks), len(FetchWay)))
    for run, turn, index in product(range(len(runs)), FetchWay, range(len(blocks))):
        way = blocks[index].fetch_way = (turn + index) % len(FetchWay)
        started = time.perf_counter()
        runs[run](blocks[index])
        seconds[run, index, way] = max(1e-9, time.perf_counter() - started)
    slowness = np.log(seconds / np.median(seconds, axis=-1, keepdims=True))
    return FetchWay(int(slowness.clip(-STALL, STALL).sum(axis=(0, 1)).argmin()))
