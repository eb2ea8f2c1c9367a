"""What the kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.cache import patches

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
EMBEDDING, REACH = tl.constexpr(patches.EMBEDDING), tl.constexpr(patches.REACH)
OFFSETS, PATCH_FIELDS = tl.constexpr(patches.OFFSETS.start), tl.constexpr(patches.PATCH_FIELDS)
INFINITY = tl.constexpr(float("inf"))
FP8_LIMIT = tl.constexpr(448.0)
FP8_TO_HALF = tl.constexpr(256.0)  # the difference of their exponents' biases


class Table(NamedTuple):
    """Rows of values. A product that is split along its sum leaves its terms in layers, one under another."""

    data: Any  # [layers * height, stride]
    width: int
    stride: int
    height: int
    layers: int


@triton.jit
def row_start(table: Table, row: tl.tensor) -> tl.tensor:
    return table.data + tl.cast(row, tl.int64) * table.stride


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # NumPy has no bfloat16, and the order of its sums depends on the tile's size
        wide_a, wide_b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(wide_a, wide_b, out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would round towards 0
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def soft_capped(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`limit` * tanh(x / `limit`)."""
    return limit - 2 * limit * sigmoid(-2 * x / limit)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, propagate_nan=tl.PropagateNan.ALL)))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":  # its tanh form
        x *= sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "clamped":
        x = tl.minimum(x, 7.0) * sigmoid(1.702 * tl.minimum(x, 7.0))
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    return x


@triton.jit
def to_cache(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A cache of bytes holds FP8 (e4m3). It is made from float16's bits, since sm_80 has no instruction for it."""
    if dtype == tl.uint8:
        half = (tl.minimum(tl.abs(x), FP8_LIMIT) / FP8_TO_HALF).to(tl.float16).to(tl.uint16, bitcast=True)
        result = ((half + 0x3F + (half >> 7 & 1)) >> 7).to(tl.uint8) | tl.where(x < 0, 0x80, 0).to(tl.uint8)
    else:
        result = rounded(x, dtype)
    return result


@triton.jit
def from_cache(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
        result = (half.to(tl.float32) * FP8_TO_HALF).to(dtype)
    else:
        result = stored
    return result
