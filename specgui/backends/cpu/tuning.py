"""Finds the way of fetching weights that suits this CPU, for each size of pass."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from specgui.backends.cpu.structs import MAX_ROWS, FetchWay, Program

TUNING_ROWS = PLAIN, SMALL_TREE, LARGE_TREE = (1, 5, 8)
# Panels abreast, and their lead. They suit one row, Zen 3's trees, Ice Lake's large trees, and one row on Zen 3.
FORMATIONS = ((3, 1), (3, 2), (8, 2), (4, 1))
STALL = 0.4  # a block whose log time is further than this from its usual one counts as only this far
NEIGHBOURS = 7  # timings on either side, which show the machine's pace at that moment
# A browser that is opening the page can make a slower way seem a little faster. So the best two go again, until one
# leads by this much log time for each block.
CLEAR_LEAD, RUN_OFFS = 0.08, 2


class Fetching(NamedTuple):
    """As in Program, in kernels/types.h."""

    way: FetchWay = FetchWay.INTO_L2
    rows_abreast: int = 0
    formation: tuple[int, int] = FORMATIONS[0]

    def apply(self, program: Program) -> Program:
        program.fetch_way, program.rows_abreast, (program.panels_abreast, program.lead_abreast) = self
        return program


def timed_size(rows: int) -> int:
    """The one of TUNING_ROWS that a pass of this size behaves like."""
    return PLAIN if rows <= 2 else SMALL_TREE if rows <= 6 else LARGE_TREE


def fastest_fetching(
    blocks: Sequence[Program], run: Callable[[Program], None], rows: int, most_abreast: int
) -> Fetching:
    """`run` takes a block through a pass of `rows`."""
    # Insisting, and the last formation, can win with a small tree and then lose at six rows, which go the same way.
    singly = [Fetching(way) for way in FetchWay if rows == PLAIN or way != FetchWay.INSISTENTLY]
    formations = FORMATIONS if rows == PLAIN else FORMATIONS[:-1]
    abreast = [Fetching(rows_abreast=MAX_ROWS, formation=formation) for formation in formations if rows <= most_abreast]
    slowness = _slowness(blocks, run, singly + abreast)
    first, second = sorted(slowness, key=slowness.__getitem__)[:2]
    lead = slowness[second] - slowness[first]
    for _ in range(RUN_OFFS):
        if abs(lead) < CLEAR_LEAD * len(blocks):
            again = _slowness(blocks, run, [first, second])
            lead += again[second] - again[first]
    best = first if lead >= 0 else second
    # What the kernels cannot read abreast, such as a prompt, goes in the best of the other ways.
    return best._replace(way=min(singly, key=slowness.__getitem__).way) if best.rows_abreast else best


def _slowness(
    blocks: Sequence[Program], run: Callable[[Program], None], trials: Sequence[Fetching]
) -> dict[Fetching, float]:
    """The trials differ by less than a shared machine's pace changes from pass to pass. So they take turns within
    a pass, block by block, and each is judged against the others on the same block, allowing for the pace."""
    seconds = np.zeros((len(trials), len(blocks)))  # by turn
    # In no fixed order: on some hosts, whichever follows a slow trial runs faster.
    order = np.random.default_rng(0).permuted(np.indices(seconds.shape)[0], axis=0)
    for (turn, index), trial in np.ndenumerate(order):
        trials[trial].apply(blocks[index])
        started = time.perf_counter()
        run(blocks[index])
        seconds[turn, index] = max(1e-9, time.perf_counter() - started)
    delays = np.log(seconds / np.median(seconds, axis=0)).ravel()
    pace = np.median(sliding_window_view(np.pad(delays, NEIGHBOURS, "reflect"), 2 * NEIGHBOURS + 1), axis=1)
    totals = np.bincount(order.ravel(), (delays - pace).clip(-STALL, STALL))
    return dict(zip(trials, totals.tolist(), strict=True))
