"""Small kernels that only some families need. A program has a stretch of one row."""

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import EMBEDDING, PATCH_FIELDS, Table, activated, row_start


@triton.jit
def multiply(
    count: tl.tensor,
    x: Table,
    y: Table | None,
    weight: tl.tensor | None,
    factor: tl.tensor,
    out: Table,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """By the factor, by a weight of one value, and by the activation of `y`, which may be narrower."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(count):
        inside = columns < x.width
        values = tl.load(row_start(x, row) + columns, inside, 0.0).to(tl.float32) * factor
        if weight is not None:
            values *= tl.load(weight)
        if y is not None:
            gates = tl.load(row_start(y, row) + columns // (x.width // y.width), inside, 0.0).to(tl.float32)
            values *= activated(gates, ACTIVATION)
        tl.store(row_start(out, row) + columns, values, inside)


@triton.jit
def pick_columns(count: tl.tensor, terms: Table, chosen: tl.tensor, out: Table, COLUMNS: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(count):
        inside, values = columns < out.width, tl.zeros((COLUMNS,), tl.float32)
        places = tl.load(chosen + columns, inside, 0)
        for layer in range(terms.layers):
            values += tl.load(row_start(terms, layer * terms.height + row) + places, inside, 0.0).to(tl.float32)
        tl.store(row_start(out, row) + columns, values, inside)


@triton.jit
def norm_stretches(
    count: tl.tensor,
    x: Table,
    weights: tl.tensor,
    weight_count: tl.tensor,
    size: tl.tensor,
    epsilon: tl.tensor,
    out: Table,
    COLUMNS: tl.constexpr,
) -> None:
    row, within = tl.program_id(0), tl.arange(0, COLUMNS)
    if row < tl.load(count):
        columns, inside = tl.program_id(1) * size + within, within < size
        values = tl.load(row_start(x, row) + columns, inside, 0.0).to(tl.float32)
        own_weights = tl.load(weights + columns % weight_count, inside, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / size + epsilon) * own_weights
        tl.store(row_start(out, row) + columns, values, inside)


@triton.jit
def patch(count: tl.tensor, patches: tl.tensor, embeddings: Table, x: Table, COLUMNS: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(count):
        source, inside = tl.load(patches + row * PATCH_FIELDS + EMBEDDING), columns < x.width
        if source >= 0:
            tl.store(row_start(x, row) + columns, tl.load(row_start(embeddings, source) + columns, inside), inside)
