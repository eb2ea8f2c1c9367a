"""Filters that narrow the candidates.

Each takes finite logits and returns the indices to keep: ascending, and never none. Of equal
logits, the lower index is preferred.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def likeliest(logits: Floats, count: int) -> Indices:
    """The top `count`, in falling order."""
    count = min(count, len(logits))
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")][:count]


def _until_mass(order: Indices, probabilities: Floats, mass: float) -> Indices:
    return np.sort(order[: np.searchsorted(np.cumsum(probabilities[order], dtype=np.float64), mass) + 1])


def top_k(logits: Floats, count: int) -> Indices:
    return np.sort(likeliest(logits, count))


def top_p(logits: Floats, mass: float) -> Indices:
    probabilities = softmax(logits)
    # Tokens under this floor hold less than 1 - mass between them, so they need no sorting.
    contenders = np.flatnonzero(probabilities >= min((1 - mass) / len(logits), probabilities.max()))
    return _until_mass(contenders[np.argsort(-logits[contenders], kind="stable")], probabilities, mass)


def min_p(logits: Floats, share: float) -> Indices:
    return np.flatnonzero(np.exp(logits - logits.max()) >= share)


def top_a(logits: Floats, factor: float) -> Indices:
    probabilities = softmax(logits)
    return np.flatnonzero(probabilities >= factor * probabilities.max() ** 2)


def tail_free(logits: Floats, mass: float) -> Indices:
    """Keep tokens while the sorted probabilities' curvature, summed from the top, is within `mass`."""
    curvature = np.abs(np.diff(np.sort(softmax(logits))[::-1], 2))
    if not curvature.sum() > 0:
        return np.arange(len(logits))
    # Curvature i is centred on token i + 1.
    return top_k(logits, 1 + int((np.cumsum(curvature, dtype=np.float64) <= mass * curvature.sum()).sum()))


def typical(logits: Floats, mass: float) -> Indices:
    surprise = -log_softmax(logits)
    probabilities = np.exp(-surprise)
    distance = np.abs(surprise - (probabilities * surprise).sum())
    return _until_mass(np.argsort(distance, kind="stable"), probabilities, mass)


def exclude_top_choices(logits: Floats, threshold: float, protected: NDArray[np.bool_]) -> Indices:
    """XTC. Nothing goes if a protected token would, since a reply must be able to end."""
    choices = np.flatnonzero(softmax(logits) >= threshold)
    excluded = choices[np.argsort(-logits[choices], kind="stable")][:-1]
    everything = np.arange(len(logits))
    return everything if protected[excluded].any() else np.delete(everything, excluded)


def within_surprise(logits: Floats, bits: float) -> Indices:
    """Mirostat's cut."""
    surprise = -log_softmax(logits) / np.log(2)
    return np.flatnonzero(surprise <= max(bits, surprise.min()))
