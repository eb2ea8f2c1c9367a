"""What a pass costs on this machine: measured at load, and corrected by every pass after."""

import time
from array import array

import numpy as np

from specgui.backends.base import Backend, Segment

SIZES = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32)


class PassCosts:
    """Seconds by rows, plus attention's part, which grows with the context."""

    def __init__(self, seconds: dict[int, float], per_key: float = 0, per_key_and_row: float = 0) -> None:
        self._sizes, self._seconds = list(seconds), np.array(list(seconds.values()))
        self._per_key, self._per_key_and_row = per_key, per_key_and_row
        self._load = 1.0  # how much slower the machine is just now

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
        # Noise can make a larger pass look cheaper than a smaller one; it never is.
        curve = np.minimum.accumulate(self._seconds[::-1])[::-1]
        base = float(np.interp(rows, self._sizes, curve))
        if rows > self._sizes[-1]:
            base += (rows - self._sizes[-1]) * (curve[-1] - curve[-3]) / (self._sizes[-1] - self._sizes[-3])
        return self._load * (base + keys * (self._per_key + self._per_key_and_row * (rows - 1)))

    def observe(self, rows: int, keys: float, seconds: float) -> None:
        # Clipped, so that one stall does not spoil the picture.
        surprise = min(1.5, max(0.6, seconds / self.seconds(rows, keys)))
        self._load *= surprise**0.15
        self._seconds[np.abs(np.array(self._sizes) - rows).argmin()] *= surprise**0.05


def _time_pass(backend: Backend, rows: int, keys: int) -> float:
    segment = Segment.chain(array("i", range(keys)), [0] * rows, range(keys, keys + rows), rows)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 0.1):
        started = time.perf_counter()
        backend.forward([segment]).logits(0)
        times.append(time.perf_counter() - started)
    return min(times)
