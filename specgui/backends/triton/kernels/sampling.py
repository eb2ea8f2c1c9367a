"""Draws a token for each row, as sampling/sampler.py does, with no sort.

The draw is the kept token with the best noisy score, and the kept tokens are the likeliest so many. So take the best of
all, and add up the probability of the tokens above it. If that shows that top-p would have cut it, take the best of
those, and so on. One try is nearly always enough.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import INFINITY, Table, row_start
from specgui.sampling import noise

STEP, FIRST_MIX, SECOND_MIX = map(tl.constexpr, (noise.STEP, noise.FIRST_MIX, noise.SECOND_MIX))
UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)
LAST_ID = tl.constexpr(2**31 - 1)
NO_RANK = tl.constexpr(-(2**63) + 1)


class Samplers(NamedTuple):
    """Each has a value for each output row."""

    streams: Any
    draw_positions: Any
    temperatures: Any  # below 0 where no draw is wanted
    top_ks: Any
    top_ps: Any
    min_ps: Any
    biases_at: Any  # in the heap, or 0 for none
    masks_at: Any  # likewise: a bit for each token that is allowed
    heap: Any


@triton.jit
def _scrambled(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    x = key.to(tl.uint64) + (index + 1).to(tl.uint64) * STEP
    x = (x ^ x >> 30) * FIRST_MIX
    x = (x ^ x >> 27) * SECOND_MIX
    return x ^ x >> 31


@triton.jit
def gumbel(samplers: Samplers, row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    key = _scrambled(tl.load(samplers.streams + row), tl.load(samplers.draw_positions + row))
    uniform = ((_scrambled(key, tokens) >> (64 - UNIFORM_BITS)).to(tl.float32) + 0.5) * 0.5**UNIFORM_BITS
    return -tl.log(-tl.log(uniform))


@triton.jit
def adjusted(logits: Table, samplers: Samplers, row: tl.tensor, tokens: tl.tensor, size: tl.tensor) -> tl.tensor:
    """With the bias and the mask. A logit that is not finite becomes infinity."""
    inside, bias_at, mask_at = tokens < size, tl.load(samplers.biases_at + row), tl.load(samplers.masks_at + row)
    raw = tl.load(row_start(logits, row) + tokens, inside, 0.0)
    bias = tl.load(samplers.heap + bias_at + tokens, inside & (bias_at > 0), 0).to(tl.float32, bitcast=True)
    is_allowed = tl.load(samplers.heap + mask_at + tokens // 32, inside & (mask_at > 0), -1) >> tokens % 32 & 1
    return tl.where(tl.abs(raw) < INFINITY, tl.where(inside & (is_allowed > 0), raw + bias, -INFINITY), INFINITY)


@triton.jit
def rank_of(logits: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A number that orders tokens by their logits, and then by the lower id."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & LAST_ID), bits).to(tl.int64) << 32 | (tokens ^ LAST_ID)


@triton.jit
def logit_of(rank: tl.tensor) -> tl.tensor:
    ordered = (rank >> 32).to(tl.int32)
    return (tl.abs(ordered) | ordered >> 31 << 31).to(tl.float32, bitcast=True)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    return (rank & LAST_ID).to(tl.int32) ^ LAST_ID


@triton.jit
def prepare_draws(
    count: tl.tensor, logits: Table, samplers: Samplers, scores: Table, noises: Table, TOKENS: tl.constexpr
) -> None:
    """The part that many programs can share for one row."""
    row, tokens = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    if row < tl.load(count):
        temperature, inside = tl.load(samplers.temperatures + row), tokens < logits.width
        if temperature >= 0:
            tl.store(row_start(scores, row) + tokens, adjusted(logits, samplers, row, tokens, logits.width), inside)
        if temperature > 0:
            tl.store(row_start(noises, row) + tokens, gumbel(samplers, row, tokens), inside)


@triton.jit
def _read(scores: Table, first: tl.tensor, TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    tokens = first + tl.arange(0, TOKENS)
    return tl.load(row_start(scores, tl.program_id(0)) + tokens, tokens < scores.width, -INFINITY), tokens


@triton.jit
def _top_k_floor(scores: Table, top: tl.tensor, top_k: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """A rank with `top_k` tokens above it, by bisection."""
    least = tl.full((TOKENS,), INFINITY, tl.float32)
    for first in range(0, scores.width, TOKENS):
        logits, _ = _read(scores, first, TOKENS)
        least = tl.minimum(least, tl.where(logits > -INFINITY, logits, INFINITY))
    low, high, above = rank_of(tl.min(least), LAST_ID) - 1, top, top_k + 1
    while (above != top_k) & (low + 1 < high):
        middle = rank_of(logit_of(low) / 2 + logit_of(high) / 2, LAST_ID)
        if (middle <= low) | (middle >= high):  # among equal logits
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
        counts = tl.zeros((TOKENS,), tl.int32)
        for first in range(0, scores.width, TOKENS):
            logits, tokens = _read(scores, first, TOKENS)
            counts += (rank_of(logits, tokens) > middle).to(tl.int32)
        above = tl.sum(counts)
        low, high = tl.where(above >= top_k, middle, low), tl.where(above >= top_k, high, middle)
    return low


@triton.jit
def _survey(
    scores: Table, noises: Table, samplers: Samplers, top: tl.tensor, floor: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of the tokens above a rank: their weight, and the one that would be drawn."""
    temperature = tl.load(samplers.temperatures + tl.program_id(0))
    min_p, peak = tl.load(samplers.min_ps + tl.program_id(0)), logit_of(top)
    mass, best = tl.zeros((TOKENS,), tl.float32), tl.full((TOKENS,), -INFINITY, tl.float32)
    winners = tl.full((TOKENS,), NO_RANK, tl.int64)
    for first in range(0, scores.width, TOKENS):
        logits, tokens = _read(scores, first, TOKENS)
        noise, _ = _read(noises, first, TOKENS)
        heated, ranks = (logits - peak) / temperature, rank_of(logits, tokens)
        weights = tl.exp(heated)
        mass += tl.where(ranks > floor, weights, 0.0)
        is_better = (ranks > floor) & (weights >= min_p) & (heated + noise > best)
        best, winners = tl.where(is_better, heated + noise, best), tl.where(is_better, ranks, winners)
    return tl.sum(mass), tl.max(tl.where(best == tl.max(best), winners, NO_RANK))


@triton.jit
def draw(
    count: tl.tensor, scores: Table, noises: Table, samplers: Samplers, drawn: tl.tensor, TOKENS: tl.constexpr
) -> None:
    """A program has one row. It gives -1 if the logits are not finite, or no token is allowed."""
    row = tl.program_id(0)
    if (row < tl.load(count)) & (tl.load(samplers.temperatures + row) >= 0):
        tops = tl.full((TOKENS,), NO_RANK, tl.int64)
        for first in range(0, scores.width, TOKENS):
            logits, tokens = _read(scores, first, TOKENS)
            tops = tl.maximum(tops, rank_of(logits, tokens))
        top = tl.max(tops)
        winner, is_sound = top, tl.abs(logit_of(top)) < INFINITY
        if is_sound & (tl.load(samplers.temperatures + row) > 0):
            top_k, top_p = tl.load(samplers.top_ks + row), tl.load(samplers.top_ps + row)
            floor = tl.full((), NO_RANK, tl.int64)
            if (top_k > 0) & (top_k < scores.width):
                floor = _top_k_floor(scores, top, top_k, TOKENS)
            total, winner = _survey(scores, noises, samplers, top, floor, TOKENS)
            is_settled = (top_p >= 1) | (winner == top)
            while not is_settled:
                above, runner_up = _survey(scores, noises, samplers, top, winner, TOKENS)
                is_kept = above < top_p * total
                winner = tl.where(is_kept, winner, runner_up)
                is_settled = is_kept | (winner == top)
        tl.store(drawn + row, tl.where(is_sound, token_of(winner), -1))
