"""Penalties on what has been said already. Each changes a row of logits in place."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from specgui.sampling.filters import Floats, Indices

if TYPE_CHECKING:  # the engine must run without pydantic
    from specgui.settings import Settings

LONGEST_PHRASE = 50  # DRY's penalty is overwhelming well before this


def penalize_repeats(logits: Floats, history: Indices, written: int, settings: "Settings") -> None:
    """Repetition, presence and frequency. `written` is how much of `history` is the reply."""
    reach, decay = settings.penalty_range, settings.repetition_decay
    repeats = counts = len(history), 0
    if reach is None:  # or an answer would be steered away from the words of the passage that it is about
        counts = written, 0
    elif reach > 0:
        repeats = counts = reach, reach if decay < 0 else decay
    elif reach < 0 and (settings.presence_penalty or settings.frequency_penalty):
        repeats = counts = written, max(0, decay)
    tokens, latest, total = _strengths(history, *repeats)
    factor, seen = 1 + (settings.repetition_penalty - 1) * latest, logits[tokens]
    penalized = np.where(seen > 0, seen / factor, seen * factor)
    if counts != repeats:
        logits[tokens] = penalized
        tokens, latest, total = _strengths(history, *counts)
        penalized = logits[tokens]
    logits[tokens] = penalized - settings.presence_penalty * latest - settings.frequency_penalty * total


def _strengths(history: Indices, reach: int, fade: int) -> tuple[Indices, NDArray[np.float64], NDArray[Any]]:
    """The tokens in range; how much each one's latest use counts, and how much all its uses do."""
    recent = history[::-1][: reach + fade]
    strength = np.minimum(1, (reach + fade - np.arange(len(recent))) / (fade + 1))
    tokens, latest, which = np.unique(recent, return_index=True, return_inverse=True)
    return tokens, strength[latest], np.bincount(which, strength, len(tokens))


def penalize_phrases(logits: Floats, history: Indices, breakers: NDArray[np.bool_], settings: "Settings") -> None:
    """DRY: penalize each token that would extend an earlier phrase which the history now ends with."""
    longest = np.zeros(len(logits), np.int64)
    followers = np.arange(1, len(history))  # where a token follows a match of `length`
    for length in range(1, min(LONGEST_PHRASE, len(history)) + 1):
        token = history[-length]
        followers = followers[followers >= length]
        followers = followers[history[followers - length] == token]
        if breakers[token] or not len(followers):
            break
        longest[history[followers]] = length
    tokens = np.flatnonzero((longest >= settings.dry_allowed_length) & ~breakers)
    penalty = settings.dry_multiplier * settings.dry_base ** (longest[tokens] - settings.dry_allowed_length)
    logits[tokens] -= np.minimum(penalty, 1e6)
