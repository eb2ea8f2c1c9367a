"""What a pass costs on this machine: measured at load, and corrected by every pass after."""

import time
from array import array

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend, Segment

SIZES = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32)
DRIFT, JITTER = 0.05, 0.08  # how much a cost moves in one step, and how far one timing strays from it


class PassCosts:
    """Seconds by rows, plus attention's part, which grows with the context.

    The curve is one row's cost and the rise from each size to the next. On a shared machine, memory
    and arithmetic slow down independently, so a Kalman filter tracks each part, and its doubt.
    """

    def __init__(self, seconds: dict[int, float], per_key: float = 0, per_key_and_row: float = 0) -> None:
        # Noise can make a larger pass look cheaper than a smaller one; it never is.
        curve = np.minimum.accumulate(np.array(list(seconds.values()))[::-1])[::-1]
        self._sizes = list(seconds)
        self._parts = np.diff(curve, prepend=0)
        self._doubt = np.diag((0.3 * self._parts) ** 2)
        self._per_key, self._per_key_and_row = per_key, per_key_and_row
        self._shares: dict[int, NDArray[np.float64]] = {}

    @classmethod
    def measure(cls, backend: Backend) -> "PassCosts":
        """Writes to the back end's slots, so call it before any are in use."""
        sizes = [size for size in SIZES if size <= backend.capacity.context // 2]
        seconds: dict[int, float] = {}
        for size in sizes:
            seconds[size] = _time_pass(backend, size, 0)
            if len(seconds) > 3 and seconds[size] > 2.5 * seconds[1]:
                break  # rows are no longer cheap, and the line goes on straight
        keys, rows = min(2048, backend.capacity.context // 2), min(8, max(seconds))
        one, several = (max(0, _time_pass(backend, size, keys) - seconds[size]) / keys for size in (1, rows))
        return cls(seconds, one, max(0, several - one) / (rows - 1))

    def seconds(self, rows: int, keys: float) -> float:
        """`keys` is how many tokens of context the rows attend to."""
        return float(self._shares_of(rows) @ self._parts) + keys * (self._per_key + self._per_key_and_row * (rows - 1))

    def is_in_doubt(self, rows: int, more_rows: int) -> bool:
        """Whether the larger pass is thought dearer, on evidence too old to trust."""
        between = self._shares_of(more_rows) - self._shares_of(rows)
        extra = between @ self._parts
        return bool(extra > 0.05 * self._parts[0] and between @ self._doubt @ between > (0.45 * extra) ** 2)

    def observe(self, rows: int, keys: float, seconds: float) -> None:
        expected, shares = self.seconds(rows, keys), self._shares_of(rows)
        scale = np.maximum(self._parts, 0.05 * self._parts[0])
        self._doubt += np.diag(np.where(self._doubt.diagonal() < scale**2, (DRIFT * scale) ** 2, 0))
        spread = self._doubt @ shares
        gain = spread / (shares @ spread + (JITTER * min(expected, 2 * seconds)) ** 2)
        error = min(0.5 * expected, seconds - expected)  # one stall must not spoil the picture
        least_first = 0.5 * self._parts[0]
        self._parts = np.maximum(0, self._parts + gain * error)
        self._parts[0] = max(least_first, self._parts[0])
        self._doubt -= np.outer(gain, spread)

    def _shares_of(self, rows: int) -> NDArray[np.float64]:
        """How much of each part a pass pays. Past the largest size, the last two rises go on."""
        if rows not in self._shares:
            shares = np.array([1, *np.clip((rows - np.array(self._sizes[:-1])) / np.diff(self._sizes), 0, 1)])
            shares[-2:] += max(0, rows - self._sizes[-1]) / (self._sizes[-1] - self._sizes[-3])
            self._shares[rows] = shares
        return self._shares[rows]


def _time_pass(backend: Backend, rows: int, keys: int) -> float:
    segment = Segment.chain(array("i", range(keys)), [0] * rows, range(keys, keys + rows), rows)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 0.1):
        started = time.perf_counter()
        backend.forward([segment]).logits(0)
        times.append(time.perf_counter() - started)
    return min(times)
