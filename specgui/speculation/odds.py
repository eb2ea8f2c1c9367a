"""How likely a guess is to be accepted, learned from the guesses of its kind so far."""

from bisect import bisect
from collections.abc import Sequence

from specgui.events import Origin
from specgui.speculation.budget import LEAST_VALUE

CONFIDENCE_STEPS = (0.03, 0.08, 0.16, 0.3, 0.5, 0.65, 0.8, 0.92, 0.98)  # between one kind and the next
SUPPORT_STEPS = (-0.65, -0.4, 0.01, 0.4, 0.65)
PRIOR_WEIGHT = 2  # in accepted guesses: how much record it takes to outweigh the prior
MEMORY = 0.99
MOST_BLANKS, BLANK_RATE = 63, 0.1

Kind = tuple[Origin, int, int | None]
Evidence = tuple[Kind, float]  # and the prior. A plain tuple, since a step makes a hundred


def weigh(origin: Origin, confidence: float, support: float | None = 0) -> Evidence:
    """Sum up what speaks for a guess.

    `support` is a weaker drafter's confidence in the same token, or minus that in another. It is None if a stronger
    drafter passed this token over. The weaker voice is squared, since the stronger has seen the same text.
    """
    level = bisect(CONFIDENCE_STEPS, confidence)
    if support is None:
        return (origin, level, None), confidence**2 / 2
    prior = 1 - (1 - confidence) * (1 - support**2) if support > 0 else confidence * (1 - support**2 / 2)
    return (origin, level, bisect(SUPPORT_STEPS, support)), prior


class Odds:
    """Scales each kind's prior by its recent record. It remembers kinds, never tokens."""

    def __init__(self) -> None:
        self._records: dict[Kind, tuple[float, float]] = {}
        # Of the whole path to a search's best guess, its second best and so on, before any is known.
        self.of_blanks = [1 / (rank + 1.5) for rank in range(MOST_BLANKS)]

    def of(self, evidence: Evidence) -> float:
        kind, prior = evidence
        accepted, expected = self._records.get(kind, (0, 0))
        return min(0.99, prior * (accepted + PRIOR_WEIGHT) / (expected + PRIOR_WEIGHT))

    def chance_of(self, origin: Origin, confidence: float) -> float:
        return self.of(weigh(origin, confidence))

    def learn(self, evidence: Evidence, was_right: bool) -> None:
        kind, prior = evidence
        accepted, expected = self._records.get(kind, (0, 0))
        # Forget in step with what is learned, so that rare kinds keep their record.
        kept = MEMORY ** (4 * prior)
        self._records[kind] = kept * accepted + was_right, kept * expected + prior

    def learn_blanks(self, values: Sequence[float]) -> None:
        """These are what a tree's blanks turned out to be worth. Further ones are taken to change as the last did."""
        known = [
            old + BLANK_RATE * (max(new, LEAST_VALUE / 2) - old)
            for old, new in zip(self.of_blanks, values, strict=False)
        ]
        change = known[-1] / self.of_blanks[len(known) - 1]
        further = [change * old for old in self.of_blanks[len(known) :]]
        self.of_blanks = sorted(known + further, reverse=True)
