"""How long the rest of a prompt will take to read."""

from itertools import pairwise
from statistics import linear_regression, median

from specgui.events import Progress

LEAST_CHUNKS = 3
LEAST_SECONDS = 1  # of reading, before anything is said
ACTIVITIES = {"pictures": "Looking at the pictures", "prompt": "Reading the prompt"}  # by stage


class Countdown:
    """A token costs more the later it stands, since it attends to all before it. So the cost is fitted by a line."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, float]] = []  # tokens read, and when
        self._total, self._stage = 0, ""

    def add(self, progress: Progress, now: float) -> None:
        if progress.stage != self._stage:
            self._marks, self._stage = [], progress.stage
        # Neither a wait in the queue nor a prefix that came from the cache says anything of the speed.
        if progress.place or (self._marks and progress.computed < self._marks[-1][0]):
            self._marks = []
        elif not self._marks or progress.computed > self._marks[-1][0]:
            self._marks.append((progress.computed, now))
        self._total = progress.total

    @property
    def seconds_left(self) -> float | None:
        marks = self._marks
        if len(marks) <= LEAST_CHUNKS or marks[-1][1] - marks[0][1] < LEAST_SECONDS:
            return None
        chunks = list(pairwise(marks))
        places = [(start + end) / 2 for (start, _), (end, _) in chunks]
        costs = [(ended - began) / (end - start) for (start, began), (end, ended) in chunks]
        slope, done = max(0, linear_regression(places, costs).slope), marks[-1][0]
        middle = (done + self._total) / 2
        cost = median(cost + slope * (middle - place) for place, cost in zip(places, costs, strict=True))
        return cost * (self._total - done)

    def __str__(self) -> str:
        """No finer than the estimate deserves. Empty if there is none yet."""
        if (left := self.seconds_left) is None:
            return ""
        if left >= 90:
            return f"about {round(left / 60)} min left"
        return f"about {5 * round(left / 5) if left > 10 else max(1, round(left))} s left"
