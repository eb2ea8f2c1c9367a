"""Attention, straight from the pool of slots.

A row's keys are taken in fixed blocks of position. Each block gives a part, and the parts are merged from the first to
the last. So it makes no difference whether one program does all a row's blocks, or many do one each, or which other
rows read the same keys. `plan.py` shares the work out.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import (
    INFINITY,
    PATCH_FIELDS,
    REACH,
    Table,
    dot,
    from_cache,
    rounded,
    row_start,
    soft_capped,
)

BLOCK = tl.constexpr(256)  # positions
ITEM_FIELDS = tl.constexpr(8)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that two empty parts merge without a NaN
LOG2_E = tl.constexpr(1.4426950408889634)
PARTS_AT_ONCE = tl.constexpr(4)  # loads that are under way together


class Work(NamedTuple):
    heap: Any  # holds the items, and the tables of slots that they point to
    items_at: Any
    item_count: Any
    members: Any  # the rows, in an order in which each item's are neighbours
    positions: Any
    first_parts: Any  # for each row, where its parts begin
    part_counts: Any


class Parts(NamedTuple):
    peaks: Any  # [parts, heads]: the largest score, in bits
    totals: Any  # [parts, heads]: the sum of 2 ** (score - peak)
    sums: Any  # [parts, heads, head size]: the values, weighted by those
    heads: int


@triton.jit
def _merged(part: tl.tuple, later: tl.tuple) -> tl.tuple:
    """An empty part changes nothing, not even by rounding."""
    peak = tl.maximum(part[0], later[0])
    kept, added = tl.exp2(part[0] - peak), tl.exp2(later[0] - peak)
    return peak, part[1] * kept + later[1] * added, part[2] * kept[:, None] + later[2] * added[:, None]


@triton.jit
def _empty(QUERIES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    peak, total = tl.full((QUERIES,), NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
    return peak, total, tl.zeros((QUERIES, COLUMNS), tl.float32)


@triton.jit
def attend(
    work: Work,
    queries: Table,
    cache: tl.tensor,
    window_slots: tl.tensor | None,
    patches: tl.tensor | None,
    chosen: Table | None,
    chosen_block: tl.tensor | None,
    parts: Parts,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes every so-many-th item, for one key head. A tile of queries has that head's whole group, for
    each of the item's rows."""
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    heads, items = kv_head * GROUP + lanes % GROUP, work.heap + tl.load(work.items_at)
    # Addresses that were worked out ahead of these loops would not fit in the registers.
    for index in tl.range(tl.program_id(0), tl.load(work.item_count), tl.num_programs(0), disable_licm=True):
        item = items + index * ITEM_FIELDS
        first_member, member_count, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        context_at, context_length, path_at = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        part = tl.load(item + 7)  # which of its rows' parts it makes
        rows = tl.load(work.members + first_member + tl.minimum(lanes // GROUP, member_count - 1))
        positions = tl.load(work.positions + rows)
        q = tl.load(row_start(queries, rows)[:, None] + heads[:, None] * SIZE + columns, columns < SIZE, 0.0)
        start = tl.maximum(start, tl.maximum(0, tl.min(positions) - window + 1) // KEYS * KEYS)
        farthest = positions if patches is None else positions + tl.load(patches + rows * PATCH_FIELDS + REACH)
        if CAUSAL:
            end = tl.minimum(end, tl.max(farthest) + 1)
        first_block = start // BLOCK * BLOCK
        for block in tl.range(first_block, tl.maximum(end, first_block + 1), BLOCK, disable_licm=True):
            peak, total, sums = _empty(QUERIES, COLUMNS)
            for first in range(tl.maximum(block, start), tl.minimum(block + BLOCK, end), KEYS):
                keys = first + tl.arange(0, KEYS)
                places = tl.where(keys < context_length, context_at + keys, path_at + keys - context_length)
                slots = tl.load(work.heap + places, keys < end, 0)
                if window_slots is not None:
                    slots = tl.load(window_slots + slots)
                stored = cache + ((slots.to(tl.int64) * 2 * kv_heads + kv_head) * SIZE)[:, None] + columns
                is_read = (keys < end)[:, None] & (columns < SIZE)
                k = from_cache(tl.load(stored, is_read, 0.0), q.dtype)
                scores = dot(q, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32)) * scale
                if cap is not None:
                    scores = soft_capped(scores, cap)
                distances = positions[:, None] - keys[None, :]
                if CAUSAL:
                    is_seen = (keys[None, :] <= farthest[:, None]) & (distances < window)
                else:
                    is_seen = (keys[None, :] < end) & (tl.abs(distances) < window)
                if chosen is not None:
                    is_seen &= tl.load(row_start(chosen, rows)[:, None] + keys[None, :] // chosen_block, is_seen, 0) > 0
                scores = tl.where(is_seen, scores * LOG2_E, -INFINITY)
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                v = from_cache(tl.load(stored + kv_heads * SIZE, is_read, 0.0), q.dtype)
                peak, total = higher, total * kept + tl.sum(weights, 1)
                sums = dot(rounded(weights, q.dtype), v, sums * kept[:, None])
            at = (tl.load(work.first_parts + rows) + part).to(tl.int64) * parts.heads + heads
            live = lanes // GROUP < member_count
            sums_at, is_stored = parts.sums + at[:, None] * SIZE + columns, live[:, None] & (columns < SIZE)
            # Earlier blocks wait in memory, since there are not enough registers for two parts.
            if block > first_block:
                tl.debug_barrier()
                earlier = tl.load(parts.peaks + at), tl.load(parts.totals + at), tl.load(sums_at, is_stored, 0.0)
                peak, total, sums = _merged(earlier, (peak, total, sums))
                tl.debug_barrier()
            tl.store(parts.peaks + at, peak, live)
            tl.store(parts.totals + at, total, live)
            tl.store(sums_at, sums, is_stored)


@triton.jit
def move_windows(
    count: tl.tensor, heap: tl.tensor, moves_at: tl.tensor, window_slots: tl.tensor, MOVES: tl.constexpr
) -> None:
    """Each move is a slot, and its window slot from now on."""
    for first in range(0, tl.load(count), MOVES):
        moves = first + tl.arange(0, MOVES)
        pairs, is_real = heap + tl.load(moves_at) + 2 * moves, moves < tl.load(count)
        tl.store(window_slots + tl.load(pairs, is_real, 0), tl.load(pairs + 1, is_real, 0), is_real)


@triton.jit
def merge_parts(
    count: tl.tensor,
    work: Work,
    parts: Parts,
    sinks: tl.tensor | None,
    out: Table,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A program has some heads of one row."""
    row, heads, columns = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, COLUMNS)
    if row < tl.load(count):
        first, part_count = tl.load(work.first_parts + row).to(tl.int64), tl.load(work.part_counts + row)
        peak, total, sums = _empty(HEADS, COLUMNS)
        is_real = (heads < parts.heads)[:, None] & (columns < SIZE)[None, :]
        for index in tl.range(part_count, loop_unroll_factor=PARTS_AT_ONCE):
            at = (first + index) * parts.heads + tl.minimum(heads, parts.heads - 1)
            its_sums = tl.load(parts.sums + at[:, None] * SIZE + columns[None, :], is_real, 0.0)
            later = tl.load(parts.peaks + at), tl.load(parts.totals + at), its_sums
            peak, total, sums = _merged((peak, total, sums), later)
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + heads, heads < parts.heads, 0.0) * LOG2_E - peak)
        into = row_start(out, row) + heads[:, None] * SIZE + columns[None, :]
        tl.store(into, rounded(sums / total[:, None], into.dtype.element_ty), is_real)
