"""The rules for keeping a guess. Each gives the next token; a guess is kept if it is that token."""

from collections.abc import Mapping

import numpy as np

from specgui.sampling import filters
from specgui.sampling.filters import Floats
from specgui.sampling.noise import Purpose
from specgui.sampling.sampler import Distribution, Sampler

# For each guessed token, the probabilities that it was drawn with; None if it was not drawn.
Guesses = Mapping[int, Mapping[int, float] | None]


def decide(sampler: Sampler, logits: Floats, guesses: Guesses) -> tuple[int, Distribution]:
    """The next token, and the target's distribution for it.

    A draw that the grammar permits stands, so that a device can make it with no mask. Any other is made again
    among the legal tokens, with the same noise.
    """
    allowed = sampler.adjust(logits)
    if sampler.settings.acceptance == "match":  # the guesses have no say, which is why they cannot change the reply
        token = sampler.draw(target := sampler.narrow(allowed))
        if sampler.permits(token):
            return token, target
    allowed = sampler.legal(allowed, logits)
    target = sampler.narrow(allowed)
    if sampler.settings.acceptance == "top_k" and guesses:
        for token in allowed.tokens[filters.likeliest(allowed.logits, sampler.settings.acceptance_k)].tolist():
            if token in guesses:
                return token, target
    for guess, drawn_with in guesses.items():
        if drawn_with is not None:
            return _accept_or_redraw(sampler, target, guess, drawn_with), target
    return sampler.draw(target), target


def _accept_or_redraw(sampler: Sampler, target: Distribution, guess: int, draft: Mapping[int, float]) -> int:
    """Classic speculative sampling."""
    if sampler.chance(Purpose.ACCEPT) * draft[guess] < target.probability(guess):
        return guess
    residual = filters.softmax(target.logits.astype(np.float64))
    shared = np.flatnonzero(np.isin(target.tokens, list(draft)))
    residual[shared] -= [draft[token] for token in target.tokens[shared].tolist()]
    left = np.flatnonzero(residual > 0)
    return sampler.draw(Distribution(target.tokens[left], np.log(residual[left])) if len(left) else target)
