"""Finds the way of fetching weights that suits this CPU, for each size of pass.

All ways give the same results. Each is fastest on some kind of core, and up to a third slower than the best on another.
"""

import time
from collections.abc import Callable, Sequence
from ctypes import Structure
from typing import NamedTuple

import numpy as np

from specgui.backends.cpu.structs import FetchWay

TUNING_ROWS = PLAIN, SHORT_CHAIN, SMALL_TREE, LARGE_TREE = (1, 3, 5, 8)
FORMATIONS = ((3, 1), (3, 2), (8, 2))  # panels abreast, and their lead
ROUNDS = 3


class Fetching(NamedTuple):
    """As in Program, in kernels/types.h."""

    fetch_way: int = FetchWay.INTO_L2
    panels_abreast: int = 0
    lead_abreast: int = 0

    def apply(self, program: Structure) -> Structure:
        program.fetch_way, program.panels_abreast, program.lead_abreast = self
        return program


def timed_size(rows: int) -> int:
    """The one of TUNING_ROWS that a pass of this size behaves like."""
    return PLAIN if rows <= 2 else SHORT_CHAIN if rows <= 4 else SMALL_TREE if rows <= 6 else LARGE_TREE


def fastest_fetching(blocks: Sequence[Structure], run: Callable[[Structure], None], rows: int) -> Fetching:
    """`run` takes a block through a pass of `rows`.

    The ways differ by less than a shared machine's pace changes from pass to pass. So they take turns within a pass,
    in no fixed order, and each is judged against the others on the same block.
    """
    # Insisting can win with a small tree and then lose at six rows, which go the same way.
    singly = [Fetching(way) for way in FetchWay if rows == PLAIN or way != FetchWay.INSISTENTLY]
    trials = singly + [Fetching(FetchWay.INTO_L2, *formation) for formation in FORMATIONS]
    seconds = np.zeros((len(trials), ROUNDS * len(blocks)))
    order = np.random.default_rng(0).permuted(np.indices(seconds.shape)[0], axis=0)
    for (_, column), trial in np.ndenumerate(order):
        block, started = trials[trial].apply(blocks[column % len(blocks)]), time.perf_counter()
        run(block)
        seconds[trial, column] = max(1e-9, time.perf_counter() - started)
    slowness = np.median(seconds / np.median(seconds, axis=0), axis=1)
    # What the kernels cannot read abreast, such as a prompt, goes in the best of the other ways.
    return trials[slowness.argmin()]._replace(fetch_way=singly[slowness[: len(singly)].argmin()].fetch_way)
