"""Rotary position embeddings, and the ways in which models stretch them."""

import math
from dataclasses import dataclass, replace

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
    whole_pairs: bool = True  # whether the ramp's ends are rounded outwards

    def divisors(self, frequencies: NDArray[np.float64], theta: float, positions: int) -> NDArray[np.float64]:
        pairs = len(frequencies)
        fast, slow = (
            pairs * math.log(self.original_context / (2 * math.pi * turns), theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_pairs:
            fast, slow = math.floor(fast), math.ceil(slow)
        ramp = max(0, fast), min(2 * pairs - 1, slow) + 1e-9
        kept = np.interp(np.arange(pairs), ramp, [1, 0])
        return 1 / (kept + (1 - kept) / self.factor)


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    """How much longer YaRN makes queries and keys, so that attention stays as sharp over more tokens."""
    return 1 + 0.1 * weight * math.log(max(1, factor))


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
    reach: int = 0  # the positions that the model's own linear or YaRN factor provides for
    dynamic_factor: float = 0  # the model's own rule for raising theta past its trained length

    @property
    def factor(self) -> float:
        return self.scaling.factor if isinstance(self.scaling, YarnScaling) else self.scale

    def with_factor(self, factor: float) -> "Rope":
        """It takes the place of the model's own, as in llama.cpp: the two multiplied would scale twice."""
        if not isinstance(self.scaling, YarnScaling):
            return replace(self, scale=factor)
        magnitude = self.magnitude * yarn_magnitude(factor) / yarn_magnitude(self.factor)
        return replace(self, scaling=replace(self.scaling, factor=factor), magnitude=magnitude)

    def alpha_for(self, ratio: float) -> float:
        """How far to raise theta for a context `ratio` times as long as the rest of this provides for."""
        if ratio <= 1:
            return 1
        if self.dynamic_factor:
            return 1 + self.dynamic_factor * (ratio - 1)
        return -0.13436 + 0.80541 * ratio + 0.28833 * ratio**2  # the fit that tabbyAPI's users know

    def table(self, positions: int, size: int) -> NDArray[np.float32]:
        """For each position, the cosines and then the sines of its angles."""
        frequencies = self.theta ** -(np.arange(0, size, 2) / size)
        if self.scaling:
            frequencies = frequencies / self.scaling.divisors(frequencies, self.theta, positions)
        angles = np.outer(np.arange(positions), frequencies / self.scale)
        return (self.magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)
