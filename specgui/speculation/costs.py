"""What a pass costs on this machine: measured once, then corrected by a moving average of the passes that run."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend, trial_segment
from specgui.system.measurements import remembered
from specgui.system.progress import MEASURING, Report, report_nothing

SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 13, 16, 24, 32)  # close where trees usually end, since tiles make steps there
MOST_KEYS = 2048
ROUNDS, MEASURING_SECONDS = 3, 5  # no round begins after that time
PACE_RATE, SLOPE_RATE = 0.3, 0.6  # of the moving averages
CALM = 0.02  # with passes of one size this far apart, the slope is learned half as fast
MOST_SURPRISE = 1.5  # so that a stall does not spoil the curve


class PassCosts:
    """Seconds by rows, and by the keys that they attend to."""

    def __init__(self, curve: list[float], per_key: float = 0, per_key_and_row: float = 0) -> None:
        """`curve` is for 0, 1, 2... rows with no keys."""
        self._curve, self._per_key, self._per_key_and_row = np.array(curve, float), per_key, per_key_and_row
        self._octaves = np.log2(np.arange(len(curve)).clip(1))
        self._last = 1, 1.0  # the latest pass's rows, and what is left of its surprise
        self._scatter = CALM  # between passes of one size, lately

    @classmethod
    def of(cls, backend: Backend, report: Report = report_nothing) -> "PassCosts":
        """May write to the back end's slots, so call it before any are in use."""
        report(MEASURING, None)
        backend.tune(report)
        subject = backend.identity and repr((backend.identity, SIZES, min(MOST_KEYS, backend.capacity.context // 2)))
        return cls(*remembered(subject, lambda: _measure(backend, report)))

    def seconds(self, rows: int, keys: float) -> float:
        most = len(self._curve) - 1
        return float(self._curve.item(min(rows, most)) * max(1, rows / most) + self._for_keys(rows, keys))

    def seconds_of_each(self, rows: NDArray[np.int64], keys: float) -> NDArray[np.float64]:
        most = len(self._curve) - 1
        return self._curve.take(rows, mode="clip") * np.maximum(1, rows / most) + self._for_keys(rows, keys)

    def _for_keys(self, rows: Any, keys: float) -> Any:
        return keys * (self._per_key + self._per_key_and_row * (rows - 1))

    def observe(self, rows: int, keys: float, seconds: float) -> None:
        """Any surprise tells of the machine's pace. One that comes with a change of size also tells of the slope.

        On a noisy machine it tells less. A slope that followed the noise would size trees at random, which costs 3%.
        """
        surprise, (last_rows, last_surprise) = self._surprise(rows, keys, seconds), self._last
        if octaves := self._octaves[rows] - self._octaves[last_rows]:
            shares = ((self._octaves - self._octaves[last_rows]) / octaves).clip(0, 1) * min(1, abs(octaves))
            rate = SLOPE_RATE * CALM / (CALM + self._scatter)
            self._curve = np.maximum.accumulate(self._curve * (surprise / last_surprise) ** (rate * shares))
        else:
            self._scatter += 0.1 * (abs(surprise / last_surprise - 1) - self._scatter)
        pace = surprise**PACE_RATE
        self._curve *= pace
        self._per_key, self._per_key_and_row = pace * self._per_key, pace * self._per_key_and_row
        self._last = rows, self._surprise(rows, keys, seconds)

    def _surprise(self, rows: int, keys: float, seconds: float) -> float:
        return min(MOST_SURPRISE, max(1 / MOST_SURPRISE, seconds / self.seconds(rows, keys)))


def _measure(backend: Backend, report: Report) -> tuple[list[float], float, float]:
    def timed(rows: int, keys: int) -> float:
        report(MEASURING, None)
        started = time.perf_counter()
        backend.forward([trial_segment(backend, rows, keys)]).logits(0)
        return time.perf_counter() - started

    if backend.capacity.decode_rows == 1:  # there is no tree to price
        return [min(timed(1, 0) for _ in range(ROUNDS))] * 2, 0, 0
    sizes = [size for size in SIZES if size <= backend.capacity.context // 2]
    keys, several = min(MOST_KEYS, backend.capacity.context // 2), min(8, sizes[-1])
    shapes = [*((size, 0) for size in sizes), (1, keys), (several, keys)]
    rounds: list[list[float]] = []  # since a stall can outlast several tries at one size
    while len(rounds) < ROUNDS and sum(map(sum, rounds)) < MEASURING_SECONDS:
        rounds.append([timed(*shape) for shape in shapes])
    *seconds, one_far, several_far = np.min(rounds, axis=0)
    # Noise can make a larger pass look cheaper than a smaller one; it never is.
    least, rows = np.minimum.accumulate(seconds[::-1])[::-1], np.arange(backend.capacity.decode_rows + 1)
    slope = (least[-1] - least[-3]) / (sizes[-1] - sizes[-3])  # at which the line goes on past the largest size
    curve = np.interp(rows, sizes, least) + slope * (rows - sizes[-1]).clip(0)
    for_one, for_several = max(0, one_far - curve[1]) / keys, max(0, several_far - curve[several]) / keys
    # A cache that was never written is all one page of zeros, which reads too quickly.
    per_key = max(for_one, curve[1] * backend.slot_bytes / backend.weight_bytes)
    return curve.tolist(), per_key, max(0, for_several - for_one) / (several - 1)
