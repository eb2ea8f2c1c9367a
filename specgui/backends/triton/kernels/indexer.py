"""An indexer's choice of the blocks that a row attends to. A program has one row.

Each slot holds its token's key, until the slot that ends a block is given the whole block's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import Table, dot, rounded, row_start

SCORED, RANKED = tl.constexpr(32), tl.constexpr(256)  # blocks at a time


class Paths(NamedTuple):
    """Where, for each row, the heap has its lane's slots, and then those of its own path."""

    heap: Any
    positions: Any
    contexts_at: Any
    context_lengths: Any
    paths_at: Any


@triton.jit
def _slots(paths: Paths, row: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """No further than the row's own."""
    positions, length = tl.minimum(positions, tl.load(paths.positions + row)), tl.load(paths.context_lengths + row)
    starts = tl.where(positions < length, tl.load(paths.contexts_at + row), tl.load(paths.paths_at + row) - length)
    return tl.load(paths.heap + starts + positions)


@triton.jit
def store_keys(
    count: tl.tensor, keys: Table, paths: Paths, stored: Table, block: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Only those of rows that end a block."""
    row, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    if row < tl.load(count):
        position, inside = tl.load(paths.positions + row), columns < keys.width
        values = tl.load(row_start(keys, row) + columns, inside, 0.0).to(tl.float32)
        into = row_start(stored, _slots(paths, row, position)) + columns
        tl.store(into, rounded(values, into.dtype.element_ty), inside & ((position + 1) % block == 0))


@triton.jit
def pool_keys(
    count: tl.tensor, paths: Paths, stored: Table, block: tl.tensor, out: Table, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    if row < tl.load(count):
        last, inside, total = tl.load(paths.positions + row), columns < out.width, tl.zeros((COLUMNS,), tl.float32)
        for position in range(last - last % block, last + 1):
            total += tl.load(row_start(stored, _slots(paths, row, position)) + columns, inside, 0.0).to(tl.float32)
        tl.store(row_start(out, row) + columns, total / block, inside)


@triton.jit
def score_blocks(
    count: tl.tensor,
    queries: Table,
    paths: Paths,
    stored: Table,
    block: tl.tensor,
    budget: tl.tensor,
    scores: Table,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Programs share a row's blocks out. A score is kept as its bits, which for floats of one sign are in order."""
    row, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    if row < tl.load(count):
        whole, places = (tl.load(paths.positions + row) + 1) // block, tl.arange(0, HEADS)[:, None] * stored.width
        q = tl.load(
            row_start(queries, row) + places + columns, (places < queries.width) & (columns < stored.width), 0.0
        )
        for first in range(tl.program_id(1) * SCORED, tl.where(whole > budget, whole, 0), tl.num_programs(1) * SCORED):
            blocks = first + tl.arange(0, SCORED)
            ends = row_start(stored, _slots(paths, row, (blocks + 1) * block - 1))
            k = tl.load(ends[:, None] + columns, columns < stored.width, 0.0).to(q.dtype)
            products = dot(q, tl.trans(k), tl.zeros((HEADS, SCORED), tl.float32))
            bits = tl.sum(tl.where(products > 0, products, 0.0), 0).to(tl.int32, bitcast=True)
            tl.store(row_start(scores, row) + blocks, bits, blocks < whole)


@triton.jit
def _reaching(scores: tl.tensor, count: tl.tensor, trials: tl.tensor) -> tl.tensor:
    """How many scores are at least each of the trials."""
    reaching = tl.zeros(trials.shape, tl.int32)
    for first in range(0, count, RANKED):
        blocks = first + tl.arange(0, RANKED)
        bits = tl.load(scores + blocks, blocks < count, -1)
        reaching += tl.sum((bits[None, :] >= trials[:, None]).to(tl.int32), 1)
    return reaching


@triton.jit
def choose_blocks(
    count: tl.tensor, positions: tl.tensor, block: tl.tensor, budget: tl.tensor, scores: Table, chosen: Table
) -> None:
    """Finds the lowest score that is within the budget, a hex digit at a time. Of equals, the earlier wins."""
    row, digits = tl.program_id(0), tl.arange(0, 16)
    if row < tl.load(count):
        position, own, least, ties = tl.load(positions + row), row_start(scores, row), 0, 0
        scored = tl.where((position + 1) // block > budget, (position + 1) // block, 0)
        if scored > 0:
            for place in range(8):
                trials = least | (digits << 28 - 4 * place)  # those past the sign bit cannot win
                least = tl.max(tl.where(_reaching(own, scored, trials) >= budget, trials, least))
            ties = budget - tl.max(_reaching(own, scored, least + 1 + digits))
        for first in range(0, position // block + 1, RANKED):
            blocks = first + tl.arange(0, RANKED)
            bits = tl.load(own + blocks, blocks < scored, -1)
            are_tied = (bits == least).to(tl.int32)
            is_chosen = (blocks >= scored) | (bits > least) | (bits == least) & (tl.cumsum(are_tied, 0) <= ties)
            tl.store(row_start(chosen, row) + blocks, is_chosen.to(tl.int32), blocks <= position // block)
            ties -= tl.sum(are_tied)
