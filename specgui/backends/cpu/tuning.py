"""Finds the way of fetching weights that suits this CPU."""

import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specgui.backends.cpu.structs import FetchWay, Program

TUNING_ROWS = (1, 4)  # a plain pass, and a small tree
ROWS_ABREAST = (0, 2, 5)  # to read neither of those abreast, the first, or both
STALL = 0.4  # a block whose log time is further than this from its usual one counts as only this far


class Fetching(NamedTuple):
    """As in Program, in kernels/types.h."""

    way: FetchWay = FetchWay.INTO_L2
    rows_abreast: int = 0


def fastest_fetching(blocks: Sequence[Program], runs: Sequence[Callable[[Program], None]]) -> Fetching:
    """`runs` take a block through a pass of each of TUNING_ROWS."""
    for block in blocks:  # the first pass pays for touching its buffers
        runs[-1](block)
    trials = [*map(Fetching, FetchWay), Fetching(rows_abreast=ROWS_ABREAST[-1])]
    slowness = {rows: _slowness(blocks, run, trials) for rows, run in zip(TUNING_ROWS, runs, strict=True)}

    def cost(choice: Fetching) -> float:
        timed = sum(slowness[rows][-1 if rows <= choice.rows_abreast else choice.way] for rows in TUNING_ROWS)
        # Larger passes are never read abreast, and fare much as the small tree does.
        return float(timed + slowness[TUNING_ROWS[-1]][choice.way] / 2)

    return min((Fetching(*choice) for choice in product(FetchWay, ROWS_ABREAST)), key=cost)


def _slowness(
    blocks: Sequence[Program], run: Callable[[Program], None], trials: Sequence[Fetching]
) -> NDArray[np.float64]:
    """The trials differ by less than a shared machine's pace changes from pass to pass. So they take turns within
    a pass, block by block, and each is judged by how it fares against the others on the same block."""
    seconds = np.zeros((len(blocks), len(trials)))
    for turn, (index, block) in product(range(len(trials)), enumerate(blocks)):
        trial = (turn + index) % len(trials)
        block.fetch_way, block.rows_abreast = trials[trial]
        started = time.perf_counter()
        run(block)
        seconds[index, trial] = max(1e-9, time.perf_counter() - started)
    return np.log(seconds / np.median(seconds, axis=-1, keepdims=True)).clip(-STALL, STALL).sum(axis=0)
