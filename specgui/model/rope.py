"""Rotary position embeddings, and the ways in which models stretch them."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from specgui.model.config_values import NotBuiltInError, Raw, count, flag, optional, positive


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
    turning: float = 1  # the share of the pairs that turn at all: the fastest
    query_growth: tuple[float, int] | None = None  # queries lengthen by this times the log of a count of such spans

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
        """For each position, the cosines and then the sines of its angles. Queries that grow have their own next."""
        frequencies = self.theta ** -(np.arange(0, size, 2) / size)
        if self.scaling:
            frequencies = frequencies / self.scaling.divisors(frequencies, self.theta, positions)
        frequencies[int(self.turning * size // 2) :] = 0
        angles = np.outer(np.arange(positions), frequencies / self.scale)
        table = self.magnitude * np.hstack([np.cos(angles), np.sin(angles)])
        if self.query_growth:
            rate, span = self.query_growth
            table = np.hstack([table, table * (1 + rate * np.log1p(np.arange(positions) // span))[:, None]])
        return table.astype(np.float32)


def read_rope(values: Raw, trained_context: int, rotated: int) -> Rope:
    theta = positive(values, "rope_theta", 10000, most=1e15)
    kind = "longrope" if "short_factor" in values else values.get("rope_type") or values.get("type") or "default"
    if kind == "default":
        return Rope(theta)
    if kind == "proportional":
        return Rope(theta, positive(values, "factor", 1), turning=positive(values, "partial_rotary_factor", 1, most=1))
    if kind == "dynamic":
        return Rope(theta, dynamic_factor=positive(values, "factor", 1))
    original = count(values, "original_max_position_embeddings", trained_context)
    if kind == "linear":
        factor = positive(values, "factor")
        return Rope(theta, factor, reach=int(original * factor))
    factor = positive(values, "factor", trained_context / original)
    if kind == "llama3":
        low, high = positive(values, "low_freq_factor"), positive(values, "high_freq_factor")
        return Rope(theta, scaling=Llama3Scaling(factor, low, high, original))
    if kind == "yarn" and theta > 1:
        return _yarn(values, theta, factor, original)
    if kind == "longrope":
        short, long = (tuple(map(float, values[key])) for key in ("short_factor", "long_factor"))
        if not (len(short) == len(long) == rotated // 2 and all(1e-6 < x < 1e9 for x in short + long)):
            raise ValueError(f"short_factor and long_factor must each have {rotated // 2} positive numbers")
        magnitude = positive(values, "attention_factor", math.sqrt(1 + math.log(max(1, factor), original)))
        return Rope(theta, 1, ListedScaling(short, long, original), magnitude)
    raise NotBuiltInError(f"RoPE scaling of type {str(kind)[:40]!r}")


def _yarn(values: Raw, theta: float, factor: float, original: int) -> Rope:
    fast, slow = optional(values, "beta_fast") or 32, optional(values, "beta_slow") or 1
    whole_pairs = "truncate" not in values or flag(values, "truncate")
    magnitude = yarn_magnitude(factor)
    if (above := optional(values, "mscale")) and (below := optional(values, "mscale_all_dim")):
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    return Rope(
        theta,
        scaling=YarnScaling(factor, fast, slow, original, whole_pairs),
        magnitude=positive(values, "attention_factor", magnitude),
        reach=int(original * factor),
    )
