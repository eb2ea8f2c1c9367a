"""A draft head as a drafter, on any back end.

The target keeps its hidden states in its slots, so a prompt that it finds in its cache has them too. The head turns
them into keys and values of its own, when it is next asked to guess.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from specgui.backends.base import Backend, HeadBackend, Rows, Segment
from specgui.cache.slots import Lane
from specgui.sampling import filters, noise
from specgui.sampling.filters import Floats, Indices
from specgui.speculation.budget import Budget
from specgui.speculation.caching_drafter import CachingDrafter
from specgui.speculation.drafter import Guess, Guesses, Path, Proposal, Request

SHORTLIST, CHILDREN, LEAVES_PER_STEP = 32, 8, 4
PAST_THE_CUT = 1.5  # in logits. The target's own cut may fall elsewhere, so a token past ours keeps a small chance


class Leaf(NamedTuple):
    request: Request
    path: Path


# The guesses after each leaf, from one pass of the head.
Expand = Callable[[Sequence[Leaf]], Sequence[Sequence[Guess]]]


class HeadDrafter(CachingDrafter[Lane]):
    lookahead = 0  # how far the token in one of its rows is ahead of the target's state there

    def __init__(self, target: Backend, backend: HeadBackend) -> None:
        super().__init__(backend.capacity)
        self.target, self.backend = target, backend
        self._step_seconds = 0.0  # a moving average

    @abstractmethod
    def guess(self, lanes: Mapping[Request, Lane], budget: Budget) -> Mapping[Request, Guesses]:
        """Each lane has a few rows pending, for `read`."""

    def read(self, lanes: Mapping[Request, Lane], count: int | None = None) -> list[Rows]:
        """Compute `count` pending rows of each lane; or else all, with an output for the last."""
        segments, sources = [], list[int]()
        for request, lane in lanes.items():
            rows = slice(len(lane.slots), len(lane.slots) + (count or lane.pending))
            slots = self.pool.take(count or lane.pending)
            segments.append(Segment.chain(lane.slots, lane.tokens[rows], slots, 0 if count else 1))
            sources += request.lanes[0].slots[rows]
        results = self.backend.run("read", segments, *self.target.states(sources))
        for lane, segment in zip(lanes.values(), segments, strict=True):
            lane.commit(segment.slots)
        return results

    def ranked(self, logits: Rows, places: Sequence[tuple[Request, int]]) -> list[list[Guess]]:
        """Guesses from each row of logits, which is for a request, so many tokens ahead."""
        columns, values = self.backend.largest(logits, SHORTLIST)
        rows = zip(places, self.backend.token_ids[columns], values, strict=True)
        return [_ranked(request, ahead, tokens, scores) for (request, ahead), tokens, scores in rows]

    def grow(self, requests: Sequence[Request], budget: Budget, expand: Expand, depth: int) -> dict[Request, Guesses]:
        """Expand the most valuable leaves, until another step would cost more than it finds."""
        guesses, values = dict[Leaf, Sequence[Guess]](), dict[Leaf, float]()
        leaves, room = [Leaf(request, ()) for request in requests], len(self.spare_slots)
        while leaves:
            started = time.perf_counter()
            guesses.update(zip(leaves, expand(leaves), strict=True))
            if leaves[0].path:
                self._step_seconds += 0.2 * (time.perf_counter() - started - self._step_seconds)
            else:  # so that one stall cannot rule out all later steps
                self._step_seconds *= 0.98
            for leaf in leaves:
                for token, confidence, _ in guesses[leaf]:
                    values[Leaf(leaf.request, (*leaf.path, token))] = values.get(leaf, 1) * confidence
            best, entry = sorted(values, key=values.__getitem__, reverse=True), budget.entry_value(values.values())
            unread = (
                leaf for leaf in best if leaf not in guesses and len(leaf.path) < min(depth, leaf.request.guess_depth)
            )
            hopes = {leaf: hope for leaf in unread if (hope := 0.9 * values[leaf] - entry) > 0}  # a child is worth less
            leaves = list(hopes)[: min(room, LEAVES_PER_STEP + len(requests) - 1)]
            room -= len(leaves)
            if sum(hopes[leaf] for leaf in leaves) <= budget.tokens_per_second * self._step_seconds:
                break
        return {request: partial(_after, guesses, request) for request in requests}

    def _propose(self, lanes: dict[Request, Lane], budget: Budget, hints: Mapping[Request, Guesses]) -> Proposal:
        capacity = self.backend.capacity
        for request, lane in lanes.items():
            lane.take_up_cached()  # another sample may just have computed the same prompt
            while lane.pending > max(1, capacity.decode_rows // len(lanes)):
                self.read({request: lane}, min(capacity.chunk, lane.pending - 1))
        started = time.perf_counter()
        return Proposal(self.guess(lanes, budget), time.perf_counter() - started)

    def _lane_of(self, request: Request) -> Lane:
        """A row for each token that the target has computed."""
        seen, lane = request.lanes[0].tokens, self._lanes.get(request)
        tokens = seen[self.lookahead : len(seen) - 1 + self.lookahead]
        if lane and len(lane.tokens) < len(tokens) and lane.tokens == tokens[: len(lane.tokens)]:
            lane.tokens = tokens
        else:  # it is new, or the window has rolled
            self.release(request)
            pictures = tuple(stretch.key for stretch in request.lanes[0].stretches.values())
            lane = self._lanes[request] = Lane(self.pool, tokens, (request.namespace, seen[0], pictures))
        lane.take_up_cached()
        return lane


def _after(guesses: Mapping[Leaf, Sequence[Guess]], request: Request, path: Path) -> Sequence[Guess]:
    return guesses.get(Leaf(request, path), ())


def _ranked(request: Request, ahead: int, tokens: Indices, logits: Floats) -> list[Guess]:
    """By the chance that the target draws each, with the noise that it will have."""
    params, bias = request.sampler.params(), request.sampler.adjustment
    scores = np.clip(logits if bias is None else logits + bias[tokens], -1e4, 1e4).astype(np.float64)
    if params.temperature:
        heated, kept = (scores - scores.max()) / params.temperature, np.arange(len(tokens))
        if params.top_k:
            kept = filters.top_k(heated, params.top_k)
        kept = kept[filters.top_p(heated[kept], params.top_p)]
        kept = kept[filters.min_p(heated[kept], params.min_p)]
        scores[kept] += PAST_THE_CUT
        scores += params.temperature * noise.gumbel(params.stream, params.position + ahead, tokens)
    chances = filters.softmax(scores)
    return [Guess(int(tokens[i]), float(chances[i])) for i in np.argsort(-chances)[:CHILDREN] if chances[i] > 0]
