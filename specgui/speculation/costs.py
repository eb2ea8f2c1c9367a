"""What a pass costs on this machine: measured at load, and corrected by every pass after."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend, Segment
from specgui.backends.cpu.factory import DECODE_ROWS
from specgui.system.progress import MEASURING, Report, report_nothing

SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 13, 16, 24, 32)  # at 13 the VNNI kernels start another tile
DRIFT = 0.025  # how much one part of the cost moves by itself in a step
KINSHIP = 0.5  # the correlation between the moves of two rises
SLOWED, FORGETTING = 0.4, 0.97  # in log time, more than chance explains; how much of it is kept at each step
# Of a plausible part: how much of its doubt is drawn, and its least and most, as multiples of the likeliest.
BOLDNESS, LOWEST, HIGHEST = 0.5, 0.25, 2
HOPEFUL_EVERY = 48  # draws: then a pass a third larger is tried, however dear it was when last seen
JITTER = 0.08  # how far one timing strays on a quiet machine


class PassCosts:
    """Seconds by rows and by the keys that they attend to.

    The parts of the cost are one row's, the rise from each size to the next, and attention's for one row and
    for each more. A Kalman filter tracks them. On a shared machine, memory and arithmetic slow down apart, but
    most surprises are stalls, which slow all parts alike and say nothing of which size pays best.
    """

    def __init__(self, seconds: dict[int, float], per_key: float = 0, per_key_and_row: float = 0) -> None:
        # Noise can make a larger pass look cheaper than a smaller one; it never is.
        curve = np.minimum.accumulate(np.array(list(seconds.values()))[::-1])[::-1]
        self._sizes = list(seconds)
        self._parts = np.array([*np.diff(curve, prepend=0), per_key, per_key_and_row])
        self._least = np.array([0.05] * len(curve) + [5e-5, 1e-5])  # of the first part: the scale of one that seems 0
        # The rises are all arithmetic, so news of one is news of the others, even at sizes not yet tried.
        is_rise = np.array([0] + [1] * (len(curve) - 1) + [0, 0])
        self._kinship = np.maximum(np.eye(len(is_rise)), KINSHIP * np.outer(is_rise, is_rise))
        self._doubt = self._spread(0.3 * self._scales())
        self._scatter = JITTER  # lately
        self._slowing = 0.0  # of passes, lately
        self._shares = _shares_at_one_key(self._sizes)
        self._curve = self._shares[:, :-2] @ self._parts[:-2]
        self._chance, self._until_hopeful = np.random.default_rng(0), HOPEFUL_EVERY

    @classmethod
    def measure(cls, backend: Backend, report: Report = report_nothing) -> "PassCosts":
        """Writes to the back end's slots, so call it before any are in use."""

        def timed(rows: int, keys: int) -> float:
            report(MEASURING, None)
            return _time_pass(backend, rows, keys)

        report(MEASURING, None)
        backend.tune(report)
        seconds: dict[int, float] = {}
        for size in (size for size in SIZES if size <= backend.capacity.context // 2):
            seconds[size] = timed(size, 0)
            if size > 8 and seconds[size] > 2.5 * seconds[1]:
                break  # rows are no longer cheap, and the line goes on straight
        keys, rows = min(2048, backend.capacity.context // 2), min(8, max(seconds))
        one, several = (timed(size, keys) for size in (1, rows))
        for size in list(seconds)[:9]:  # again, since a stall can outlast the tries at one size
            seconds[size] = min(seconds[size], timed(size, 0))
        one, several = max(0, one - seconds[1]) / keys, max(0, several - seconds[rows]) / keys
        return cls(seconds, one, max(0, several - one) / (rows - 1))

    def seconds(self, rows: int, keys: float) -> float:
        """`keys` is how many tokens of context the rows attend to."""
        without_keys = self._curve[rows] if rows <= DECODE_ROWS else self._shares_of(rows, 0) @ self._parts
        return float(without_keys + keys * (self._parts[-2] + self._parts[-1] * (rows - 1)))

    def plausible(self, keys: float) -> list[float]:
        """Seconds for 0 to DECODE_ROWS rows, drawn at random from what the evidence allows.

        To plan by these is Thompson sampling: a size with a stale price is tried about as often as it may be the best.
        """
        variances, directions = np.linalg.eigh(self._doubt)
        root = directions * np.sqrt(np.maximum(0, variances)) @ directions.T  # unique, though the directions are not
        errors = root @ self._chance.standard_normal(len(root))
        parts = np.minimum(np.maximum(self._parts + BOLDNESS * errors, LOWEST * self._parts), HIGHEST * self._parts)
        parts[-2:] = self._parts[-2:] * keys
        seconds: list[float] = (self._shares @ parts).tolist()
        self._until_hopeful = (self._until_hopeful - 1) % HOPEFUL_EVERY
        return seconds if self._until_hopeful else [seconds[rows * 3 // 4] for rows in range(len(seconds))]

    def may_be_much_cheaper(self, rows: int, more_rows: int) -> bool:
        """Whether the smaller pass could save far more than it is thought to, and than a plausible curve allows."""
        smaller, larger = self._shares[rows, :-2], self._shares[more_rows, :-2]
        # Only doubt about the smaller one counts: trying that would never clear a doubt about the larger.
        doubt = smaller @ self._doubt[:-2, :-2] @ smaller - larger @ self._doubt[:-2, :-2] @ larger
        return bool(doubt > (0.1 * self._curve[more_rows]) ** 2)

    def observe(self, rows: int, keys: float, seconds: float) -> None:
        shares, scales = self._shares_of(rows, keys), self._scales()
        expected = float(shares @ self._parts)
        surprise = min(0.7, max(-2, math.log(max(seconds, 1e-9) / expected)))  # one stall must not spoil the picture
        if surprise < -JITTER and self._scatter < JITTER / 2:
            # Stalls only slow a pass. One that is quick in a calm spell shows that the picture is out of date.
            self._doubt += self._spread(np.sqrt(np.maximum(0, (0.6 * scales) ** 2 - self._doubt.diagonal())))
        if surprise < -JITTER / 2 and not self._until_hopeful:  # the hope came true, so go on
            self._until_hopeful = 2
        self._scatter += 0.25 * (abs(surprise) - self._scatter)
        # A machine that changes its pace may have changed in other ways too.
        drift = DRIFT * min(2, max(1, self._scatter / JITTER)) * scales
        self._doubt += self._spread(np.where(self._doubt.diagonal() < scales**2, drift, 0))
        unsure = self._doubt @ shares / expected
        # The surprise is shared out by variance: among the parts, the pace of the whole, and chance.
        of_chance = max(JITTER / 2, self._scatter, abs(surprise) / 2) ** 2
        total = shares @ unsure / expected + 1.5 * of_chance
        pace = math.exp(surprise * 0.5 * of_chance / total)
        self._parts = pace * np.maximum(self._parts + unsure * surprise / total, 0.5 * self._parts)
        self._curve = self._shares[:, :-2] @ self._parts[:-2]
        self._doubt = pace**2 * (self._doubt - unsure[:, None] * unsure / total)
        self._slowing = max(0, FORGETTING * self._slowing + math.log(shares @ self._parts / expected))
        if self._slowing > SLOWED and self._scatter < 2 * JITTER:
            self._doubt_the_slope(rows)

    def _doubt_the_slope(self, rows: int) -> None:
        """Passes of one size cannot tell a slower memory from dearer rows, which call for smaller passes."""
        tilt = np.array([1 - rows, *np.diff(self._sizes), 0, 0]) / rows  # leaves the cost of `rows` as it is
        self._doubt += np.outer(tilt, tilt) * (self.seconds(rows, 0) * (1 - math.exp(-self._slowing))) ** 2
        self._slowing = 0

    def _spread(self, deviations: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._kinship * deviations[:, None] * deviations

    def _scales(self) -> NDArray[np.float64]:
        return np.maximum(self._parts, self._least * self._parts[0])

    def _shares_of(self, rows: int, keys: float) -> NDArray[np.float64]:
        shares = self._shares[min(rows, DECODE_ROWS)].copy()
        shares += max(0, rows - DECODE_ROWS) * (self._shares[-1] - self._shares[-2])
        shares[-2:] = keys, keys * (rows - 1)
        return shares


def _shares_at_one_key(sizes: Sequence[int]) -> NDArray[np.float64]:
    """How much of each part a pass of 0 to DECODE_ROWS rows pays. Past the largest size, the last two rises go on."""
    rows = np.arange(DECODE_ROWS + 1.0)[:, None]
    rises = np.clip((rows - sizes[:-1]) / np.diff(sizes), 0, 1)
    rises[:, -2:] += np.maximum(0, rows - sizes[-1]) / (sizes[-1] - sizes[-3])
    return np.hstack([np.ones_like(rows), rises, np.ones_like(rows), rows - 1])


def _time_pass(backend: Backend, rows: int, keys: int) -> float:
    segment = Segment.chain(array("i", range(keys)), [0] * rows, range(keys, keys + rows), rows)
    times: list[float] = []
    while len(times) < 1 + bool(keys) or (len(times) < 3 and sum(times) < 0.05):
        times.append(backend.time_pass(segment))
    return min(times)
