"""Recurrent layers. A row's state follows from its parent's by one fixed sequence of sums, so it does not matter
whether that was in the same pass, in a tree, or in a cell."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import Table, activated, row_start, sigmoid


class Links(NamedTuple):
    """For each row. -1 stands for none."""

    follows: Any  # the row before it
    starts: Any  # its segment's cell
    saves: Any
    forks: Any  # where its state waits for children that are not the next row


class Cells(NamedTuple):
    data: Any  # [cells, size]
    size: int


@triton.jit
def _input_before(
    inputs: Table,
    links: Links,
    cells: Cells,
    row: tl.tensor,
    BACK: tl.constexpr,
    columns: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Of the token so far `BACK` from a row."""
    start, kept, inside = tl.load(links.starts + row), TAPS - 2, columns < width
    for _ in tl.static_range(BACK):
        kept -= tl.where(row < 0, 1, 0)
        row = tl.load(links.follows + row, row >= 0, -1)
    in_batch = tl.load(row_start(inputs, row) + columns, inside & (row >= 0), 0.0).to(tl.float32)
    history = cells.data + start.to(tl.int64) * cells.size + kept * width
    return in_batch + tl.load(history + columns, inside & (row < 0) & (start >= 0), 0.0)


@triton.jit
def convolve(
    count: tl.tensor,
    inputs: Table,
    weights: tl.tensor,
    links: Links,
    cells: Cells,
    out: Table,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row < tl.load(count):
        total = tl.zeros((COLUMNS,), tl.float32)
        for tap in tl.static_range(TAPS):
            seen = _input_before(inputs, links, cells, row, TAPS - 1 - tap, columns, out.width, TAPS)
            total += seen * tl.load(weights + tap * out.width + columns, columns < out.width, 0.0)
        tl.store(row_start(out, row) + columns, activated(total, ACTIVATION), columns < out.width)


@triton.jit
def save_histories(
    count: tl.tensor,
    inputs: Table,
    links: Links,
    cells: Cells,
    width: tl.tensor,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """After `convolve`, and row by row, since a save may be over the history that other rows read."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for row in range(tl.load(count)):
        save = tl.load(links.saves + row)
        if save >= 0:
            for tap in tl.static_range(1, TAPS):
                seen = _input_before(inputs, links, cells, row, TAPS - 1 - tap, columns, width, TAPS)
                tl.debug_barrier()
                tl.store(
                    cells.data + save.to(tl.int64) * cells.size + (tap - 1) * width + columns, seen, columns < width
                )


@triton.jit
def _unit_length(values: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    x = tl.load(values, is_real, 0.0)
    return (x * tl.rsqrt(tl.sum(x * x) + 1e-6))[:, None]


@triton.jit
def delta_rule(
    count: tl.tensor,
    qkv: Table,
    inputs: Table,
    decay: tl.tensor,
    links: Links,
    cells: Cells,
    forks: Cells,
    out: Table,
    key_heads: tl.tensor,
    key_size: tl.tensor,
    TILED: tl.constexpr,
    KEYS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """The columns of a head's matrix do not affect each other. A program takes a strip of them through all the rows,
    in registers. `cells` starts at the matrices."""
    head, heads, strips = tl.program_id(0), tl.num_programs(0), tl.num_programs(1)
    strip, keys, columns = head * strips + tl.program_id(1), tl.arange(0, KEYS), tl.arange(0, STRIP)
    is_real, key_head = keys < key_size, head % key_heads if TILED else head // (heads // key_heads)
    places = (strip * key_size + keys[:, None]) * STRIP + columns[None, :]
    rate, step_bias = tl.exp(tl.load(decay + head)), tl.load(decay + heads + head)
    state = tl.zeros((KEYS, STRIP), tl.float32)
    for row in range(tl.load(count)):
        parent, start = tl.load(links.follows + row), tl.load(links.starts + row).to(tl.int64)
        if parent < 0:
            state = tl.load(cells.data + start * cells.size + places, is_real[:, None] & (start >= 0), 0.0)
        elif parent < row - 1:
            tl.debug_barrier()
            state = tl.load(forks.data + tl.load(links.forks + parent) * forks.size + places, is_real[:, None], 0.0)
        own, gates = row_start(qkv, row), row_start(inputs, row) + qkv.width + head
        query = _unit_length(own + key_head * key_size + keys, is_real)
        key = _unit_length(own + (key_heads + key_head) * key_size + keys, is_real)
        value = tl.load(own + 2 * key_heads * key_size + strip * STRIP + columns)
        strength, step = sigmoid(tl.load(gates).to(tl.float32)), tl.load(gates + heads).to(tl.float32) + step_bias
        state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        state += key * ((value - tl.sum(key * state, 0)) * strength)[None, :]
        read = tl.sum(query * state, 0) * tl.rsqrt(tl.cast(key_size, tl.float32))
        tl.store(row_start(out, row) + strip * STRIP + columns, read)
        save, fork = tl.load(links.saves + row).to(tl.int64), tl.load(links.forks + row)
        tl.store(cells.data + save * cells.size + places, state, is_real[:, None] & (save >= 0))
        tl.store(forks.data + fork * forks.size + places, state, is_real[:, None] & (fork >= 0))
