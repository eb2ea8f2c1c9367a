"""Recycles the target's own top tokens: what it found likely a moment ago, even after a wrong guess, often comes soon.

Those tokens get a lift in the draft's logits, which fades with each pass, and ends when the token has come.
"""

from collections.abc import Sequence

import numpy as np

from specgui.sampling.filters import Floats

REACH = 5.0  # how far below a row's best logit a token still gets some lift
BEST_LIFT, LEAST_LIFT, FADING = 1.7, 0.05, 0.7


class Hints:
    def __init__(self) -> None:
        self._lifts: Floats | None = None

    def learn(self, rows: Sequence[Floats], decided: Sequence[int]) -> None:
        """`rows` are the logits of one pass: after every guess, right or wrong."""
        old = self._lifts
        lifts = self._lifts = np.zeros_like(rows[0]) if old is None else old * (old > LEAST_LIFT) * FADING
        for logits in rows:
            floor = logits.max() - REACH
            near = np.flatnonzero(logits > floor)  # none, in a row that has a value that is not a number
            lifts[near] = np.maximum(lifts[near], (logits[near] - floor) * (BEST_LIFT / REACH))
        lifts[list(decided)] = 0

    def added_to(self, bias: Floats | None) -> Floats | None:
        if self._lifts is None:
            return bias
        return self._lifts if bias is None else bias + self._lifts
