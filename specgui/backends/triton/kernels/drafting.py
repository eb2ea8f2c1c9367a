"""Grows draft trees on the device, a level in each pass of the draft, as a beam search.

A node's value is the estimated chance that the target will accept the path to it. Each row of a pass reads one node,
and gets an entry in a log. When all the passes have run, the log's best guesses go into the target's batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import INFINITY, Table
from specgui.backends.triton.kernels.sampling import NO_RANK, Samplers, adjusted, gumbel, logit_of, rank_of, token_of

SHORTLIST = tl.constexpr(16)
WIDEST_BEAM = tl.constexpr(4)
CHILDREN = tl.constexpr(8)  # of a node, that may be checked
# In logits. The target's own cut may fall elsewhere, so a token past ours has a chance.
PAST_THE_CUT = tl.constexpr(1.5)


class Log(NamedTuple):
    """The first entries are the requests' roots. Then come the beams, level by level."""

    tokens: Any  # [entries, SHORTLIST], the surest first
    confidences: Any  # [entries, SHORTLIST]
    probabilities: Any  # [entries, SHORTLIST]: what a chain's token was drawn from
    worths: Any  # [entries]: the value of the node that was read
    origins: Any  # [entries]: that node, as its parent's entry * SHORTLIST + its place there; -1 if none was read


class Beams(NamedTuple):
    """What the host says of a search. `level` counts on from 0 by itself."""

    level: Any
    passes: Any  # that have had rows
    requests: Any
    width: Any  # rows for each request
    least_value: Any  # that a guess must have, to get a row in the target's pass
    step_cost: Any  # in tokens; below 0 if the search may not stop early
    depths: Any  # [requests]
    are_chains: Any  # [requests]: whether it takes only the draw, as rejection sampling needs
    paths_at: Any  # [rows]: in the heap, the slots from the root down to each row's node


class Level(NamedTuple):
    """The batch of the next pass."""

    row_count: Any
    output_count: Any
    item_count: Any
    tokens: Any
    positions: Any
    slots: Any
    draw_positions: Any
    heap: Any


class Trees(NamedTuple):
    """The batch of the target's pass, in which every row is an output."""

    row_count: Any
    tree_count: Any
    follows: Any
    tree_starts: Any  # the row of each one's root
    parents: Any  # counted from there
    tokens: Any
    positions: Any
    draw_positions: Any
    paths_at: Any
    heap: Any


class Placements(NamedTuple):
    """For the host, by row."""

    parents: Any
    tokens: Any
    confidences: Any
    passes: Any  # one number


@triton.jit
def _first_entry(beams: Beams, level: tl.tensor) -> tl.tensor:
    return tl.where(level > 0, tl.load(beams.requests) * (1 + (level - 1) * tl.load(beams.width)), 0)


@triton.jit
def shortlist(
    count: tl.tensor,
    logits: Table,
    samplers: Samplers,
    beams: Beams,
    log: Log,
    vocabulary: tl.tensor,
    noise_ids: tl.tensor | None,
    TOKENS: tl.constexpr,
) -> None:
    """A program logs one row's likeliest tokens, with the chance that the target draws each, given its noise.

    Of tokens whose ids are a multiple of `TOKENS` apart, only the best is seen. That seldom costs a guess.
    """
    row, level, places = tl.program_id(0), tl.load(beams.level), tl.arange(0, SHORTLIST)
    if row < tl.load(count):
        tops = tl.full((TOKENS,), NO_RANK, tl.int64)
        for first in range(0, vocabulary, TOKENS):
            ids = first + tl.arange(0, TOKENS)
            tops = tl.maximum(tops, rank_of(adjusted(logits, samplers, row, ids, vocabulary), ids))
        ranks = tl.zeros((SHORTLIST,), tl.int64)
        for place in range(SHORTLIST):
            top = tl.max(tops)
            ranks, tops = tl.where(places == place, top, ranks), tl.where(tops == top, NO_RANK, tops)
        tokens = tl.minimum(token_of(ranks), vocabulary - 1)
        scores = tl.minimum(tl.maximum(logit_of(ranks), -1e4), 1e4)
        scores -= tl.max(scores)
        temperature, top_k = tl.load(samplers.temperatures + row), tl.load(samplers.top_ks + row)
        weights = tl.where(places == 0, 1.0, 0.0)
        if temperature > 0:
            weights = tl.where((places < top_k) | (top_k == 0), tl.exp(scores / temperature), 0.0)
            is_kept = tl.cumsum(weights, 0) - weights < tl.load(samplers.top_ps + row) * tl.sum(weights)
            weights = tl.where((places == 0) | is_kept & (weights >= tl.load(samplers.min_ps + row)), weights, 0.0)
            scores += temperature * gumbel(samplers, row, tokens if noise_ids is None else tl.load(noise_ids + tokens))
            scores -= tl.where(weights > 0, 0.0, PAST_THE_CUT)
        confidences = tl.exp(scores - tl.max(scores))
        if tl.load(beams.are_chains + row // tl.where(level > 0, tl.load(beams.width), 1)):
            confidences = tl.where(places == tl.argmax(tl.where(weights > 0, scores, -INFINITY), 0), 1.0, 0.0)
        others, own = confidences[None, :], confidences[:, None]
        ahead = tl.sum(((others > own) | (others == own) & (places[None, :] < places[:, None])).to(tl.int32), 1)
        at = (_first_entry(beams, level) + row) * SHORTLIST + ahead
        tl.store(log.tokens + at, tokens)
        tl.store(log.confidences + at, confidences / tl.sum(confidences))
        tl.store(log.probabilities + at, weights / tl.sum(weights))


@triton.jit
def advance(beams: Beams, log: Log, batch: Level, ROWS: tl.constexpr) -> None:
    """One program gives each request's rows the best children of the level that was just read.

    Once another pass would cost more than it finds, it leaves the batch empty, so that the passes still queued end at
    once.
    """
    level, width, rows = tl.load(beams.level), tl.load(beams.width), tl.arange(0, ROWS)
    requests, is_row = rows // width, rows < tl.load(beams.requests) * width
    live = is_row & (level + 1 < tl.load(beams.depths + requests, is_row, 0)) & (tl.load(batch.row_count) > 0)
    read = tl.where(level > 0, width, 1)  # entries for each request
    children, parents = tl.arange(0, WIDEST_BEAM * SHORTLIST)[None, :], _first_entry(beams, level) + requests * read
    is_child = live[:, None] & (children < read * SHORTLIST)
    values = tl.load(log.confidences + parents[:, None] * SHORTLIST + children, is_child, -1.0)
    values *= tl.load(log.worths + parents[:, None] + children // SHORTLIST, is_child & (level > 0), 1.0)
    picks, worths = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.float32)
    for place in range(width):
        best, is_turn = tl.argmax(values, 1), rows % width == place
        picks, worths = tl.where(is_turn, best, picks), tl.where(is_turn, tl.max(values, 1), worths)
        values = tl.where(children == best[:, None], -1.0, values)
    hopes = tl.maximum(0.9 * worths - tl.load(beams.least_value), 0.0)  # a child is worth less than its parent
    goes_on = (tl.sum(hopes) > tl.load(beams.step_cost)) & (tl.max(live.to(tl.int32)) > 0)
    if not goes_on:
        live = rows < 0

    levels, origins = tl.arange(0, ROWS)[None, :], parents * SHORTLIST + picks
    paths = batch.heap + tl.load(beams.paths_at + rows, live, 0)
    inherited = batch.heap + tl.load(beams.paths_at + requests * width + picks // SHORTLIST, live, 0)
    above = tl.load(inherited[:, None] + levels, live[:, None] & (levels < level), 0)
    slots, tokens = tl.load(paths + level, live, 0), tl.load(log.tokens + origins, live, 0)
    positions, draw_positions = tl.load(batch.positions + rows), tl.load(batch.draw_positions + rows)
    tl.debug_barrier()  # threads are about to write what others have read
    tl.store(paths[:, None] + levels, above, live[:, None] & (levels < level))
    tl.store(batch.tokens + rows, tokens, live)
    tl.store(batch.slots + rows, slots, live)
    tl.store(batch.positions + rows, positions + 1, live & (level > 0))
    tl.store(batch.draw_positions + rows, draw_positions + 1, live & (level > 0))
    entries = _first_entry(beams, level + 1) + rows
    tl.store(log.worths + entries, worths, is_row)
    tl.store(log.origins + entries, tl.where(live, origins, -1), is_row)
    tl.store(beams.level, level + 1)
    if goes_on:
        tl.store(beams.passes, level + 2)
    else:
        tl.store(batch.row_count, 0)
        tl.store(batch.output_count, 0)
        tl.store(batch.item_count, 0)


@triton.jit
def place(beams: Beams, log: Log, batch: Trees, placements: Placements, ROWS: tl.constexpr) -> None:
    """A program fills one tree's blanks with the best guesses of their search, each after its parent.

    A guess that the host has made too takes no blank: its children hang from the host's row.
    """
    tree, tree_count = tl.program_id(0), tl.load(batch.tree_count)
    if tree == 0:
        tl.store(placements.passes, tl.load(beams.passes))
    if tree < tree_count:
        root, rows = tl.load(batch.tree_starts + tree), tl.arange(0, ROWS)
        end = tl.load(batch.tree_starts + tree + 1, tree + 1 < tree_count, tl.load(batch.row_count))
        tokens = tl.load(batch.tokens + root + rows, root + rows < end, 0)
        parents = tl.load(batch.parents + root + rows, root + rows < end, -1)
        position, draw_position = tl.load(batch.positions + root), tl.load(batch.draw_positions + root)
        request, width = tl.maximum(-1 - tl.min(tokens), 0), tl.load(beams.width)
        nodes = tl.arange(0, ROWS)  # that this search has read: its root, and then its beams
        levels = (nodes + width - 1) // width
        entries = tl.where(nodes > 0, _first_entry(beams, levels) + request * width + (nodes - 1) % width, request)
        origins = tl.load(log.origins + entries, (nodes > 0) & (levels < tl.load(beams.passes)), -1)
        worths = tl.where(nodes > 0, tl.load(log.worths + entries, origins >= 0, 0.0), 1.0)
        guesses = entries[:, None] * SHORTLIST + tl.arange(0, CHILDREN)[None, :]
        values = worths[:, None] * tl.load(log.confidences + guesses, (worths > 0)[:, None], 0.0)
        homes = tl.where(nodes > 0, -1, 0)  # each node's row, once it has one
        while tl.min(tokens) < 0:
            offers = tl.where((homes >= 0)[:, None] & (values > 0), values, 0.0)
            best = tl.max(offers)
            # With none left, the root's first guess is repeated, which does no harm.
            guess = tl.min(tl.where(offers == best, guesses, 1 << 30))
            is_parent, token = entries == guess // SHORTLIST, tl.load(log.tokens + guess)
            parent, depth = tl.max(tl.where(is_parent, homes, 0)), 1 + tl.max(tl.where(is_parent, levels, 0))
            row = tl.max(tl.where((parents == parent) & (tokens == token), rows, -1))
            if tl.where(best > 0, row, -1) < 0:
                row = tl.min(tl.where(tokens < 0, rows, ROWS))
                tokens, parents = tl.where(rows == row, token, tokens), tl.where(rows == row, parent, parents)
                tl.debug_barrier()  # other threads may just have written the parent's path
                above = tl.load(batch.heap + tl.load(batch.paths_at + root + parent) + rows, rows < depth, 0)
                tl.store(batch.heap + tl.load(batch.paths_at + root + row) + rows, above, rows < depth)
                tl.store(batch.tokens + root + row, token)
                tl.store(batch.follows + root + row, root + parent)
                tl.store(batch.positions + root + row, position + depth)
                tl.store(batch.draw_positions + root + row, draw_position + depth)
                tl.store(placements.parents + root + row, parent)
                tl.store(placements.tokens + root + row, token)
                tl.store(placements.confidences + root + row, tl.where(best > 0, tl.load(log.confidences + guess), 0.0))
            homes, values = tl.where(origins == guess, row, homes), tl.where(guesses == guess, 0.0, values)
