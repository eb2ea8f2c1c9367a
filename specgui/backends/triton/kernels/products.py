"""Rows times a matrix. A program reads its tile of the weights once for all its rows, and unpacks it in registers.

The weights are the left operand of each `dot`, and the rows the right. So a pass of any size uses the same kind of
matrix instruction, and only its width differs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import INTERPRETED, Table, activated, dot, rounded, row_start, soft_capped
from specgui.backends.triton.kernels.rope import Rotation, pair_places, rotate_and_store
from specgui.backends.triton.kernels.rows import Routes

AND_OR = tl.constexpr(f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC | 0xAA};")  # PTX names a function by its truth table


class Matrix(NamedTuple):
    """Weights, a step of inputs at a time. The experts of a layer follow each other, as further steps.

    Levels are packed in planes: input i of a step is in word i % words, so that a thread that holds a word needs all of
    it. A weight is (level - 2 ** (BITS - 1)) * scale + shift.
    """

    levels: Any  # [steps, outputs, words]; for floats, [steps, outputs, STEP]
    top_bits: Any  # the top two of each 6-bit level, in as many words of 16 bits; or None
    scales: Any  # [steps, outputs, groups]; None for floats
    shifts: Any  # likewise, or None
    outputs: int
    steps: int  # of one expert
    STEP: tl.constexpr
    BITS: tl.constexpr
    GROUP: tl.constexpr
    MXFP4: tl.constexpr  # if so, a level is a tiny float, and a weight is twice that times its scale


class Term(NamedTuple):
    x: Table
    matrices: tuple[Matrix, ...]  # a second has further outputs, in another format


@triton.jit
def _with_field(
    base: tl.tensor, words: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr, AT: tl.constexpr
) -> tl.tensor:
    """`base`, with one field of the words put at bit `AT`."""
    moved = words << (AT - INDEX * BITS) if AT >= INDEX * BITS else words >> (INDEX * BITS - AT)
    mask = tl.full(words.shape, (2**BITS - 1) * 2**AT, tl.int32)
    if INTERPRETED:
        result = moved & mask | base
    else:  # the same in one instruction, of which the compiler would make two
        result = tl.inline_asm_elementwise(AND_OR, "=r,r,r,r", [moved, mask, base], tl.int32, is_pure=True, pack=1)
    return result


@triton.jit
def _planes(
    words: tl.tensor, tops: tl.tensor, BITS: tl.constexpr, FIRST: tl.constexpr, EVERY: tl.constexpr
) -> tl.tensor:
    """Plane `FIRST` and `EVERY` so many after it, in new axes. Each level is put at the top of a float's mantissa,
    where it reads as 2 ** BITS more than it is: converting an integer is slow.

    Shifting by a range would be shorter. But the compiler would then unpack first, and pass the weights through shared
    memory to the threads that need them.
    """
    LOW_BITS: tl.constexpr = 4 if BITS == 6 else BITS
    if EVERY * LOW_BITS < 32:
        even = _planes(words, tops, BITS, FIRST, 2 * EVERY)
        planes = tl.join(even, _planes(words, tops, BITS, FIRST + EVERY, 2 * EVERY))
    else:
        planes = _with_field(tl.full(words.shape, (127 + BITS) << 23, tl.int32), words, FIRST, LOW_BITS, 23 - BITS)
        if BITS == 6:
            planes = _with_field(planes, tops, FIRST, 2, 21)
    return planes


@triton.jit
def _from_mxfp4(codes: tl.tensor) -> tl.tensor:
    """The bits of twice its value. A code has a sign, two bits of exponent and one of mantissa."""
    sizes = codes & 7
    return tl.where(sizes < 2, sizes * (127 << 23), (sizes << 22) + (127 << 23)) | (codes & 8) << 28


@triton.jit
def _per_group(numbers: tl.tensor, rows: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return tl.load(numbers + rows[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]).to(tl.float32)[:, :, None]


@triton.jit
def weights_at(matrix: Matrix, step: tl.tensor, outputs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[outputs, STEP]"""
    STEP: tl.constexpr = matrix.STEP
    rows = tl.cast(step, tl.int64) * matrix.outputs + outputs
    if matrix.scales is None:
        weights = tl.load(matrix.levels + rows[:, None] * STEP + tl.arange(0, STEP)[None, :]).to(dtype)
    else:
        BITS: tl.constexpr = matrix.BITS
        WORDS: tl.constexpr = STEP // 4 if BITS == 8 else STEP // 8
        places = rows[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
        words = tl.load(matrix.levels + places)
        tops = words if matrix.top_bits is None else tl.load(matrix.top_bits + places).to(tl.int32)
        planes = tl.reshape(_planes(words, tops, BITS, 0, 1), (rows.shape[0], WORDS, STEP // WORDS))
        levels = tl.reshape(tl.permute(planes, (0, 2, 1)), (rows.shape[0], STEP // matrix.GROUP, matrix.GROUP))
        if matrix.MXFP4:
            levels = _from_mxfp4(levels >> 19 & 15)
        levels = levels.to(tl.float32, bitcast=True)
        scales = _per_group(matrix.scales, rows, STEP // matrix.GROUP)
        shifts = scales * (0.0 if matrix.MXFP4 else -1.5 * 2**BITS)
        if matrix.shifts is not None:
            shifts += _per_group(matrix.shifts, rows, STEP // matrix.GROUP)
        grouped = tl.fma(levels, tl.broadcast_to(scales, levels.shape), tl.broadcast_to(shifts, levels.shape))
        weights = tl.reshape(rounded(grouped, dtype), (outputs.shape[0], STEP))
    return weights


@triton.jit
def _add_product(
    total: tl.tensor,
    term: Term,
    WHICH: tl.constexpr,
    outputs: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    expert: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    STEP: tl.constexpr = term.matrices[WHICH].STEP
    inputs = row_start(term.x, rows % (term.x.layers * term.x.height))[None, :] + tl.arange(0, STEP)[:, None]
    outputs, steps = tl.minimum(outputs, term.matrices[WHICH].outputs - 1), term.matrices[WHICH].steps
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        values = tl.load(inputs + step * STEP, live[None, :], 0.0)
        total = dot(weights_at(term.matrices[WHICH], expert * steps + step, outputs, values.dtype), values, total)
    return total


@triton.jit
def _halves(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of each 16 outputs, the first 8 and the last 8. A thread holds both of such a pair."""
    PAIRS: tl.constexpr = total.shape[0] // 2
    ROWS: tl.constexpr = total.shape[1]
    return tl.split(tl.reshape(tl.permute(tl.reshape(total, (PAIRS // 8, 2, 8, ROWS)), (0, 2, 3, 1)), (PAIRS, ROWS, 2)))


@triton.jit
def product(
    count: tl.tensor,
    routes: Routes | None,
    terms: tl.tuple,
    bias: tl.tensor | None,
    cap: tl.tensor | None,
    rotation: Rotation,
    out: Table | None,
    GATE: tl.constexpr,
    TERMS: tl.constexpr,
    MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The grid is over tiles of rows, tiles of outputs, and the splits of the sum or else the experts.

    A second of the `terms` is LoRA's. The result goes to `out`, through any `GATE` or `cap`; or else through the
    `rotation` into the cache. `TERMS` and `MATRICES` are the tuples' lengths, since Triton 3.6 can neither measure nor
    compare a tuple that holds None.
    """
    rows, tile, places = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.arange(0, OUTPUTS)
    if routes is None:
        expert, split, splits, row_count = 0, tl.program_id(2), tl.num_programs(2), tl.load(count)
    else:
        expert, split, splits, row_count = tl.program_id(2), 0, 1, tl.load(routes.counts + tl.program_id(2))
    if tl.program_id(0) * ROWS >= row_count:
        return
    live = rows < row_count
    if routes is not None:
        rows = tl.load(routes.rows + expert * routes.height + rows, live, 0)
    outputs, paired = tile * OUTPUTS + places, tile * (OUTPUTS // 2) + places // 16 * 8 + places % 8
    if out is None:
        low_places, high_places = pair_places(paired, rotation)
        outputs = tl.where(places % 16 < 8, low_places, high_places)
    elif GATE is not None:
        outputs = tl.where(places % 16 < 8, paired, paired + out.width)

    total, size = tl.zeros((OUTPUTS, ROWS), tl.float32), terms[0].matrices[0].outputs
    if MATRICES == 1:
        total = _add_product(total, terms[0], 0, outputs, rows, live, expert, split, splits)
    else:
        if tile * OUTPUTS < size:
            total = _add_product(total, terms[0], 0, outputs, rows, live, expert, split, splits)
        else:
            total = _add_product(total, terms[0], 1, outputs - size, rows, live, expert, split, splits)
        size += terms[0].matrices[1].outputs
    if TERMS > 1:
        total = _add_product(total, terms[1], 0, outputs, rows, live, expert, split, splits)
    if bias is not None:
        total += tl.load(bias + expert * size + outputs, (outputs < size) & (split == 0), 0.0)[:, None]

    pairs = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    if out is None:
        low, high = _halves(total)
        rotate_and_store(low, high, pairs, rows, live, rotation)
    else:
        if GATE is not None:
            gate, up = _halves(total)
            if GATE == "clamped":
                up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
            result, columns = activated(gate, GATE) * up, pairs
        else:
            result, columns = total if cap is None else soft_capped(total, cap), outputs
        into = row_start(out, split * out.height + rows)[None, :] + columns[:, None]
        tl.store(into, rounded(result, into.dtype.element_ty), live[None, :] & (columns < out.width)[:, None])


@triton.jit
def embed(count: tl.tensor, tokens: tl.tensor, matrix: Matrix, scale: tl.tensor, out: Table) -> None:
    """A program has one step of one row."""
    row, step = tl.program_id(0), tl.program_id(1)
    if row < tl.load(count):
        weights = weights_at(matrix, step, tl.load(tokens + row + tl.arange(0, 1)), tl.float32)
        columns = step * matrix.STEP + tl.arange(0, matrix.STEP)[None, :]
        tl.store(row_start(out, row) + columns, weights * scale, columns < out.width)
