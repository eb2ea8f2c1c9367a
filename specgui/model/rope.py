"""Rotary position embeddings, and the ways in which models stretch them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int

    def divisors(self, frequencies: NDArray[np.float64], theta: float, positions: int) -> NDArray[np.float64]:
        turns = self.original_context * frequencies / (2 * math.pi)
        kept = np.interp(turns, [self.low_frequency_factor, self.high_frequency_factor], [0, 1])
        return 1 / (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    fast_turns: float
    slow_turns: float
    original_context: int

    def divisors(self, frequencies: NDArray[np.float64], theta: float, positions: int) -> NDArray[np.float64]:
        pairs = len(frequencies)
        fast, slow = (
            pairs * math.log(self.original_context / (2 * math.pi * turns), theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        ramp = max(0, math.floor(fast)), min(2 * pairs - 1, math.ceil(slow)) + 1e-9
        kept = np.interp(np.arange(pairs), ramp, [1, 0])
        return 1 / (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class ListedScaling:
    """Phi-3's LongRoPE. The loaded context picks the list, not the prompt, so that cached keys stay valid."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int

    def divisors(self, frequencies: NDArray[np.float64], theta: float, positions: int) -> NDArray[np.float64]:
        return np.array(self.long if positions > self.original_context else self.short)


@dataclass(frozen=True)
class Rope:
    theta: float = 10000.0
    scale: float = 1.0
    scaling: Llama3Scaling | YarnScaling | ListedScaling | None = None
    magnitude: float = 1.0

    def table(self, positions: int, size: int) -> NDArray[np.float32]:
        """For each position, the cosines and then the sines of its angles."""
        frequencies = self.theta ** -(np.arange(0, size, 2) / size)
        if self.scaling:
            frequencies = frequencies / self.scaling.divisors(frequencies, self.theta, positions)
        angles = np.outer(np.arange(positions), frequencies / self.scale)
        return (self.magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)
