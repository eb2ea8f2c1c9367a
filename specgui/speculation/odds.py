"""How likely a guess is to be accepted, learned from the guesses of its kind so far."""

from bisect import bisect
from typing import NamedTuple

CONFIDENCE_STEPS = (0.03, 0.08, 0.16, 0.3, 0.5, 0.65, 0.8, 0.92, 0.98)
LENGTH_STEPS = (1, 2, 3, 4, 6, 10, 20)
LOOKUP_PRIORS = (0, 0.15, 0.3, 0.45, 0.55, 0.68, 0.8, 0.92)
UNASKED, PASSED_OVER = -2, -1
PRIOR_WEIGHT = 2
MEMORY = 0.99


class Evidence(NamedTuple):
    kind: tuple[int, int, int]
    prior: float


def weigh(confidence: float | None, match_length: int, rank: int | None, rivals: int) -> Evidence:
    """Sum up what speaks for a guess.

    `confidence` is the draft model's: 0 if it chose others, None if it was not asked. `rank` is the
    guess's place among lookup's `rivals` followers of a match, or None if it is not one of them.
    """
    length = bisect(LENGTH_STEPS, match_length)
    from_lookup = 0 if rank is None else LOOKUP_PRIORS[length] / rivals / (1 + rank)
    agreement = -1 if rank is None else rank + (rivals > 1)
    if confidence is None:
        return Evidence((UNASKED, length, agreement), from_lookup)
    if not confidence:
        return Evidence((PASSED_OVER, length, agreement), from_lookup**2 / 2)
    if rank is None:
        prior = 0.9 * confidence * (1 - LOOKUP_PRIORS[length] ** 2 / 2)
    else:
        prior = 1 - (1 - 0.9 * confidence) * (1 - from_lookup**2)
    return Evidence((bisect(CONFIDENCE_STEPS, confidence), length // 3, min(agreement, 0)), prior)


class Odds:
    """Scales each kind's prior by its recent record. It remembers kinds, never tokens."""

    def __init__(self) -> None:
        self._records: dict[tuple[int, int, int], tuple[float, float]] = {}

    def of(self, evidence: Evidence) -> float:
        accepted, expected = self._records.get(evidence.kind, (0, 0))
        return min(0.99, evidence.prior * (accepted + PRIOR_WEIGHT) / (expected + PRIOR_WEIGHT))

    def learn(self, evidence: Evidence, was_right: bool) -> None:
        accepted, expected = self._records.get(evidence.kind, (0, 0))
        # Forget in step with what is learned, so that rare kinds keep their record.
        kept = MEMORY ** (4 * evidence.prior)
        self._records[evidence.kind] = kept * accepted + was_right, kept * expected + evidence.prior
