"""All randomness: a pure function of seed, sample number, position in the reply and token id.

The hash is SplitMix64. Each back end's sampling computes the same values.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

STEP, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
UNIFORM_BITS = 23  # so that a float32 holds each value exactly
MASK = 2**64 - 1


class Purpose(IntEnum):
    """Each use of chance has a stream of its own."""

    DRAW = 0
    XTC = 1
    PROPOSE = 2
    ACCEPT = 3


def scramble(key: int, index: Any) -> Any:
    """`index` is an int, or an array of uint64."""
    x = (key + (index + 1) * STEP) & MASK
    x = ((x ^ x >> 30) * FIRST_MIX) & MASK
    x = ((x ^ x >> 27) * SECOND_MIX) & MASK
    return x ^ x >> 31


def stream_for(seed: int, sample: int, purpose: Purpose) -> int:
    return scramble(scramble(scramble(0, seed), sample), purpose)


def seed_of_sample(seed: int, sample: int) -> int:
    """The seed whose first sample is that one of `seed`. The hash can be run backwards."""
    x = (scramble(0, seed) + sample * STEP) & MASK
    x = ((x ^ x >> 31 ^ x >> 62) * pow(SECOND_MIX, -1, 2**64)) & MASK
    x = ((x ^ x >> 27 ^ x >> 54) * pow(FIRST_MIX, -1, 2**64)) & MASK
    found = ((x ^ x >> 30 ^ x >> 60) * pow(STEP, -1, 2**64) - 1) & MASK
    return found - 2**64 * (found >> 63)


def uniform(stream: int, position: int, index: Any = 0) -> Any:
    return ((scramble(scramble(stream, position), index) >> (64 - UNIFORM_BITS)) + 0.5) / 2**UNIFORM_BITS


def gumbel(stream: int, position: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    return -np.log(-np.log(uniform(stream, position, tokens.astype(np.uint64))))
