"""RoPE, with the write to the cache. It works on pairs of values: the two that turn together."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specgui.backends.triton.kernels.common import OFFSETS, PATCH_FIELDS, Table, rounded, row_start, to_cache


class Rotation(NamedTuple):
    """What becomes of a layer's queries, keys and values."""

    angles: Any  # [positions, ROTATED + FOR_QUERIES]: cosines, then sines. None for a layer without RoPE
    positions: Any
    axes: Any  # of each pair that turns, with the table of patches that has their offsets; or None for both
    patches: Any
    slots: Any
    queries: Table
    cache: Any  # [slots, 2 * kv_heads, SIZE]
    heads: int
    kv_heads: int
    SIZE: tl.constexpr
    ROTATED: tl.constexpr
    FOR_QUERIES: tl.constexpr  # how much further on their angles start


@triton.jit
def pair_places(pairs: tl.tensor, rotation: Rotation) -> tuple[tl.tensor, tl.tensor]:
    """Where in qkv each pair's two values are. Those that RoPE leaves alone are paired too."""
    low = pairs // (rotation.SIZE // 2) * rotation.SIZE + pairs % (rotation.SIZE // 2)
    high = low + rotation.ROTATED // 2
    if rotation.ROTATED < rotation.SIZE:
        turns = pairs % (rotation.SIZE // 2) < rotation.ROTATED // 2
        low, high = tl.where(turns, low, high), tl.where(turns, high, low + rotation.SIZE // 2)
    return low, high


@triton.jit
def rotate_and_store(
    low: tl.tensor, high: tl.tensor, pairs: tl.tensor, rows: tl.tensor, live: tl.tensor, rotation: Rotation
) -> None:
    """`low` and `high` are [pairs, rows]."""
    heads, within = (pairs // (rotation.SIZE // 2))[:, None], (pairs % (rotation.SIZE // 2))[:, None]
    if rotation.angles is not None:
        turns = live[None, :] & (heads < rotation.heads + rotation.kv_heads) & (within < rotation.ROTATED // 2)
        positions = tl.load(rotation.positions + rows, live, 0)[None, :]
        if rotation.axes is not None:
            axes = tl.load(rotation.axes + within, within < rotation.ROTATED // 2, 0)
            positions += tl.load(rotation.patches + rows[None, :] * PATCH_FIELDS + OFFSETS + axes, turns, 0)
        angles = rotation.angles + positions * (rotation.ROTATED + rotation.FOR_QUERIES) + within
        if rotation.FOR_QUERIES > 0:
            angles += tl.where(heads < rotation.heads, rotation.FOR_QUERIES, 0)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + rotation.ROTATED // 2, turns, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    is_query = live[None, :] & (heads < rotation.heads)
    is_cached = live[None, :] & (heads >= rotation.heads) & (heads < rotation.heads + 2 * rotation.kv_heads)
    queries, slots = row_start(rotation.queries, rows)[None, :], tl.load(rotation.slots + rows, live, 0).to(tl.int64)
    cache = (rotation.cache + (slots * 2 * rotation.kv_heads - rotation.heads) * rotation.SIZE)[None, :]
    places, halves = pair_places(pairs, rotation), (low, high)
    for half in tl.static_range(2):
        tl.store(queries + places[half][:, None], rounded(halves[half], queries.dtype.element_ty), is_query)
        tl.store(cache + places[half][:, None], to_cache(halves[half], cache.dtype.element_ty), is_cached)


@triton.jit
def norm_heads_and_store(
    count: tl.tensor,
    qkv: Table,
    weights: tl.tensor,
    epsilon: tl.tensor,
    rotation: Rotation,
    PAIRS: tl.constexpr,
    VALUES_TOO: tl.constexpr,
) -> None:
    """For models with a norm on each query and key head, which a product's tile is too small for. A program has one
    head of one row. `weights` are the queries', then the keys'."""
    row, head = tl.program_id(0), tl.program_id(1)
    if row < tl.load(count):
        within = tl.arange(0, PAIRS)
        is_real = within < rotation.SIZE // 2
        # Pairs that a head lacks are sent past the last head, where nothing is stored.
        pairs = tl.where(is_real, head, tl.num_programs(1)) * (rotation.SIZE // 2) + within
        low_places, high_places = pair_places(pairs, rotation)
        low, high = tl.zeros((PAIRS,), tl.float32), tl.zeros((PAIRS,), tl.float32)
        for layer in range(qkv.layers):
            terms = row_start(qkv, layer * qkv.height + row)
            low, high = (
                low + tl.load(terms + low_places, is_real, 0.0),
                high + tl.load(terms + high_places, is_real, 0.0),
            )
        if head < rotation.heads + rotation.kv_heads:
            scale = tl.rsqrt(tl.sum(low * low + high * high) / rotation.SIZE + epsilon)
            own = weights + tl.where(head < rotation.heads, 0, rotation.SIZE)
            low *= scale * tl.load(own + low_places % rotation.SIZE)
            high *= scale * tl.load(own + high_places % rotation.SIZE)
        elif VALUES_TOO:
            scale = tl.rsqrt(tl.sum(low * low + high * high) / rotation.SIZE + epsilon)
            low, high = low * scale, high * scale
        rows = row + tl.arange(0, 1)
        rotate_and_store(low[:, None], high[:, None], pairs, rows, rows == row, rotation)
