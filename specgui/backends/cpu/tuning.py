"""Finds the way of fetching weights that suits this CPU."""

import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from specgui.backends.cpu.structs import MAX_ROWS, FetchWay, Program

TUNING_ROWS = (1, 4, 9)  # a plain pass, a small tree and a large one
ROWS_ABREAST = (0, 2, 6, MAX_ROWS)  # to read none of those abreast, the first, two, or all that the kernels can
FORMATIONS = ((3, 1), (3, 2), (8, 2))  # panels abreast, and their lead: for Zen 3, and for Ice Lake's small and large
STALL = 0.4  # a block whose log time is further than this from its usual one counts as only this far


class Fetching(NamedTuple):
    """As in Program, in kernels/types.h."""

    way: FetchWay = FetchWay.INTO_L2
    rows_abreast: int = 0
    formation: tuple[int, int] = FORMATIONS[0]

    def apply(self, program: Program) -> Program:
        program.fetch_way, program.rows_abreast, (program.panels_abreast, program.lead_abreast) = self
        return program


def fastest_fetching(
    blocks: Sequence[Program], runs: Sequence[Callable[[Program], None]], most_abreast: int
) -> Fetching:
    """`runs` take a block through a pass of each of TUNING_ROWS. The kernels can read `most_abreast` rows abreast."""
    for block in blocks:  # the first pass pays for touching its buffers
        runs[-1](block)
    singly = {way: Fetching(way) for way in FetchWay}
    abreast = {formation: Fetching(rows_abreast=ROWS_ABREAST[-1], formation=formation) for formation in FORMATIONS}
    slowness = {
        rows: _slowness(blocks, run, [*singly.values(), *(abreast.values() if rows <= most_abreast else ())])
        for rows, run in zip(TUNING_ROWS, runs, strict=True)
    }

    def cost(choice: Fetching) -> float:
        few, many = abreast[choice.formation], singly[choice.way]
        timed = sum(
            slowness[rows][few if rows <= min(choice.rows_abreast, most_abreast) else many] for rows in TUNING_ROWS
        )
        # Larger passes are never read abreast, and fare much as the large tree does.
        return timed + slowness[TUNING_ROWS[-1]][many] / 2

    return min((Fetching(*choice) for choice in product(FetchWay, ROWS_ABREAST, FORMATIONS)), key=cost)


def _slowness(
    blocks: Sequence[Program], run: Callable[[Program], None], trials: Sequence[Fetching]
) -> dict[Fetching, float]:
    """The trials differ by less than a shared machine's pace changes from pass to pass. So they take turns within
    a pass, block by block, and each is judged by how it fares against the others on the same block."""
    seconds = np.zeros((len(blocks), len(trials)))
    for turn, (index, block) in product(range(len(trials)), enumerate(blocks)):
        trial = (turn + index) % len(trials)
        trials[trial].apply(block)
        started = time.perf_counter()
        run(block)
        seconds[index, trial] = max(1e-9, time.perf_counter() - started)
    totals = np.log(seconds / np.median(seconds, axis=-1, keepdims=True)).clip(-STALL, STALL).sum(axis=0)
    return dict(zip(trials, totals.tolist(), strict=True))
