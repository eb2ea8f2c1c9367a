"""One reply's sampler. Its state moves only in `commit`, so rejected guesses leave no trace."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from specgui.sampling import filters, noise, penalties
from specgui.sampling.constraint import Constraint
from specgui.sampling.filters import Floats, Indices
from specgui.sampling.noise import Purpose

if TYPE_CHECKING:  # the engine must run without pydantic
    from specgui.settings import Settings

COLDEST = 1e-4  # a lower temperature is greedy


@dataclass(frozen=True)
class SamplingParams:
    """The common samplers at one position: all that a back end needs to draw, or to guess a draw."""

    stream: int
    position: int
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    bias: Floats | None = None  # added to the logits
    allowed: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class TokenSets:
    """What the samplers need to know of the text behind the ids."""

    ends: frozenset[int] = frozenset()
    newlines: frozenset[int] = frozenset()
    phrase_breakers: frozenset[int] = frozenset()
    openers: frozenset[int] | None = None  # if set, the first token must be one of these


@dataclass(frozen=True)
class Distribution:
    """Tokens in ascending order, and their log-probabilities up to a constant."""

    tokens: Indices
    logits: Floats

    def keeping(self, indices: Indices) -> "Distribution":
        return Distribution(self.tokens[indices], self.logits[indices])

    def heated(self, temperature: float) -> "Distribution":
        if temperature < COLDEST:
            return self.keeping(self.logits.argmax(0, keepdims=True))
        return Distribution(self.tokens, (self.logits - self.logits.max()) / temperature)

    def probability(self, token: int) -> float:
        return float(filters.softmax(self.logits)[self.tokens == token].sum())


class Sampler:
    def __init__(
        self, settings: "Settings", seed: int, sample: int, prompt: Sequence[int], vocabulary: int, sets: TokenSets
    ) -> None:
        self.settings = settings
        self.position = 0
        self.constraint: Constraint | None = None
        # About what penalties and biases will add to the logits, so that a draft can lean the same way.
        self.adjustment: Floats | None = None
        self._streams = {purpose: noise.stream_for(seed, sample, purpose) for purpose in Purpose}
        self.history = array("q", prompt)
        self._sets = sets
        self._all_tokens = np.arange(vocabulary)
        self._breakers = self._mask(sets.phrase_breakers)
        self._protected = self._mask(sets.ends | sets.newlines)
        self._surprise_limit = 2 * settings.mirostat_tau
        self._repeats = bool(
            settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty
        )
        self._adjusts = bool(self._repeats or settings.dry_multiplier or settings.logit_bias or settings.ban_eos_token)
        self._bias = self._allowed = None
        if self._adjusts and not self._repeats:  # then the leaning never changes, and a back end can apply it
            self.adjustment = self._leaning(np.zeros(vocabulary, np.float32))
            self._bias = self.adjustment if settings.logit_bias else None
            self._allowed = ~self._mask(sets.ends) if settings.ban_eos_token else None

    @property
    def is_common(self) -> bool:
        """Whether `params` says all there is to say about the next draws."""
        s = self.settings
        rare = s.top_a or s.tfs < 1 or s.typical < 1 or s.xtc_probability or s.mirostat or s.temperature_last
        return not (rare or self._repeats or s.dry_multiplier or self._healing)

    @property
    def _healing(self) -> bool:
        return self.position == 0 and self._sets.openers is not None

    def params(self, purpose: Purpose = Purpose.DRAW) -> SamplingParams:
        s = self.settings
        temperature = s.temperature if s.temperature >= COLDEST else 0
        filtering = temperature, s.top_k, s.top_p, s.min_p, self._bias, self._allowed
        return SamplingParams(self._streams[purpose], self.position, *filtering)

    def chance(self, purpose: Purpose) -> float:
        return noise.uniform(self._streams[purpose], self.position)

    def permits(self, token: int) -> bool:
        return not self.constraint or self.constraint.permits(token)

    def legal(self, candidates: Distribution, logits: Floats) -> Distribution:
        """Those that the grammar allows. It wins over a ban that would leave none."""
        if not self.constraint:
            return candidates
        mask = self.constraint.mask()
        if len(kept := np.flatnonzero(mask[candidates.tokens])):
            return candidates.keeping(kept)
        return Distribution(self._all_tokens, logits).keeping(np.flatnonzero(mask))

    def adjust(self, logits: Floats) -> Distribution:
        """Apply biases, penalties and bans."""
        s = self.settings
        if not (self._adjusts or self._healing):
            return Distribution(self._all_tokens, logits)
        adjusted = self._leaning(logits.copy())
        if self._repeats and s.speculation != "off":
            # The tokens in the running will again have logits near the top one.
            self.adjustment = self._leaning(np.full_like(logits, logits.max())) - logits.max()
        if s.dry_multiplier:
            penalties.penalize_phrases(adjusted, np.array(self.history), self._breakers, s)
        allowed = np.isfinite(adjusted)
        if self._healing:
            allowed &= self._mask(self._sets.openers or frozenset())
        everything = Distribution(self._all_tokens, adjusted if allowed.any() else logits)
        return everything.keeping(np.flatnonzero(allowed)) if allowed.any() and not allowed.all() else everything

    def narrow(self, candidates: Distribution) -> Distribution:
        """Apply temperature and the filters."""
        s = self.settings
        if not s.temperature_last:
            candidates = candidates.heated(s.temperature)
        steps: list[tuple[Callable[..., Indices], float, float]] = [
            (filters.top_k, s.top_k, 0),
            (filters.top_p, s.top_p, 1),
            (filters.min_p, s.min_p, 0),
            (filters.top_a, s.top_a, 0),
            (filters.tail_free, s.tfs, 1),
            (filters.typical, s.typical, 1),
        ]
        for keep, value, off in steps:
            if value != off and len(candidates.tokens) > 1:
                candidates = candidates.keeping(keep(candidates.logits, value))
        if s.xtc_probability and self.chance(Purpose.XTC) < s.xtc_probability:
            protected = self._protected[candidates.tokens]
            candidates = candidates.keeping(filters.exclude_top_choices(candidates.logits, s.xtc_threshold, protected))
        if s.temperature_last:
            candidates = candidates.heated(s.temperature)
        if s.mirostat:
            candidates = candidates.keeping(filters.within_surprise(candidates.logits, self._surprise_limit))
        return candidates

    def draw(self, candidates: Distribution) -> int:
        if len(candidates.tokens) == 1:
            return int(candidates.tokens[0])
        scores = candidates.logits + noise.gumbel(self._streams[Purpose.DRAW], self.position, candidates.tokens)
        return int(candidates.tokens[scores.argmax()])

    def commit(self, token: int, drawn_from: Distribution | None) -> None:
        if self.settings.mirostat and drawn_from:
            # Under top_k acceptance, the token may be one that the cut had removed.
            probability = drawn_from.probability(token)
            surprise = -math.log2(probability) if probability else self._surprise_limit
            self._surprise_limit -= self.settings.mirostat_eta * (surprise - self.settings.mirostat_tau)
        if self.constraint:
            self.constraint.commit(token)
        self.history.append(token)
        self.position += 1

    def _leaning(self, logits: Floats) -> Floats:
        """Apply, in place, the adjustments that change little from one position to the next."""
        s = self.settings
        logits[list(s.logit_bias)] += np.array(list(s.logit_bias.values()), logits.dtype)
        if self._repeats:
            penalties.penalize_repeats(logits, np.array(self.history), self.position, s)
        if s.ban_eos_token:
            logits[list(self._sets.ends)] = -np.inf
        return logits

    def _mask(self, tokens: frozenset[int]) -> NDArray[np.bool_]:
        mask = np.zeros(len(self._all_tokens), bool)
        mask[list(tokens)] = True
        return mask


def guide(wanted: Floats, unwanted: Floats, scale: float) -> Floats:
    """Classifier-free guidance."""
    baseline = filters.log_softmax(unwanted)
    return baseline + scale * (filters.log_softmax(wanted) - baseline)
