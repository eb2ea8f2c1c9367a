"""Kernels between the products: the residual stream with its norms, and the routing of rows to experts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import INFINITY, Table, rounded, row_start


class Routes(NamedTuple):
    """Which rows each expert has. What a row's n-th best expert makes of it goes into layer n of a table."""

    counts: Any  # [experts]
    rows: Any  # [experts, height]: n * height + the row
    shares: Any  # [experts per token, height]: in proportion to each layer's weight in the row's sum
    height: int


@triton.jit
def _normed(x: tl.tensor, weights: tl.tensor, inside: tl.tensor, width: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * tl.load(weights, inside, 0.0)


@triton.jit
def add_and_norm(
    count: tl.tensor,
    terms: Table,
    routes: Routes | None,
    post_norm: tl.tensor | None,
    residual: Table | None,
    total: Table | None,
    norm: tl.tensor | None,
    normed: Table | None,
    epsilon: tl.tensor,
    sources: tl.tensor | None,
    targets: tl.tensor | None,
    COLUMNS: tl.constexpr,
) -> None:
    """total = residual + post_norm(the sum of the terms' layers), and normed = norm(total). Any part may be left out.

    Rows are read from their `sources` and written to their `targets`. With a norm, a program must have a whole row.
    """
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(count):
        inside, x, shares = columns < terms.width, tl.zeros((COLUMNS,), tl.float32), 0.0
        source = row if sources is None else tl.load(sources + row)
        for layer in tl.range(terms.layers, loop_unroll_factor=4):
            term = tl.load(row_start(terms, layer * terms.height + source) + columns, inside, 0.0).to(tl.float32)
            if routes is not None:
                share = tl.load(routes.shares + layer * routes.height + source)
                term, shares = term * share, shares + share
            x += term
        if routes is not None:
            x /= shares
        if post_norm is not None:
            x = _normed(x, post_norm + columns, inside, terms.width, epsilon)
        if residual is not None:
            x += tl.load(row_start(residual, source) + columns, inside, 0.0).to(tl.float32)
        if total is not None:
            target = row if targets is None else tl.load(targets + row)
            tl.store(row_start(total, target) + columns, rounded(x, total.data.dtype.element_ty), inside)
        if normed is not None:
            x = _normed(x, norm + columns, inside, terms.width, epsilon)
            tl.store(row_start(normed, row) + columns, rounded(x, normed.data.dtype.element_ty), inside)


@triton.jit
def route(
    count: tl.tensor, scores: Table, routes: Routes, per_token: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr
) -> None:
    """A program lists the rows that have its expert among their best. Of equal scores, the first expert's is better."""
    expert, experts, row_count, taken = tl.program_id(0), tl.arange(0, EXPERTS)[None, :], tl.load(count), 0
    for first in range(0, row_count, ROWS):
        rows = first + tl.arange(0, ROWS)
        live, x = rows < row_count, tl.zeros((ROWS, EXPERTS), tl.float32)
        for layer in range(scores.layers):
            terms = row_start(scores, layer * scores.height + rows)[:, None] + experts
            x += tl.load(terms, live[:, None] & (experts < scores.width), 0.0)
        x = tl.where(experts < scores.width, tl.where(x == x, x, INFINITY), -INFINITY)  # a NaN must have a rank too
        own = tl.max(tl.where(experts == expert, x, -INFINITY), 1)
        ranks = tl.sum(((x > own[:, None]) | (x == own[:, None]) & (experts < expert)).to(tl.int32), 1)
        is_chosen, places = live & (ranks < per_token), ranks * routes.height + rows
        turns = taken + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(routes.rows + expert * routes.height + turns, places, is_chosen)
        tl.store(routes.shares + places, tl.exp(own - tl.max(x, 1)), is_chosen)
        taken += tl.sum(is_chosen.to(tl.int32))
    tl.store(routes.counts + expert, taken)
