"""How each kernel's work is cut up."""

from collections.abc import Mapping
from typing import NamedTuple

BUCKETS = (16, 32, 64)  # the most rows in each CUDA graph. One more graph reads prompts
PROMPT_ROWS = {False: 128, True: 64}  # in a tile, by whether the weights are packed: unpacking takes registers
WIDEST_TILE = 128  # outputs


class Tile(NamedTuple):
    """None of these changes the order of a sum, so they may be tuned: `scripts/gpu_check.py --sweep` does that."""

    outputs: int
    warps: int
    stages: int  # of loads under way. A GPU with too little shared memory gets fewer


# By whether the weights are packed, and by the rows in a tile. Chosen by reckoning: no sweep has run yet.
Tiles = Mapping[tuple[bool, int], Tile]
TILES: Tiles = {
    (False, 16): Tile(64, 4, 6),
    (False, 32): Tile(64, 4, 6),
    (False, 64): Tile(64, 4, 5),
    (False, 128): Tile(128, 8, 3),
    (True, 16): Tile(64, 4, 5),
    (True, 32): Tile(64, 4, 4),
    (True, 64): Tile(64, 4, 3),
}


def splits_of(outputs: int, inputs: int) -> int:
    """Into how many terms a product's sum is split. This does change its order, so only the shape may decide.

    Aims at two programs for each of a large GPU's processors, each with at least 512 inputs.
    """
    return max(1, min(256 * 64 // outputs, inputs // 512, 8))


class AttentionTile(NamedTuple):
    """These decide the order of sums, so only the model's shape may decide them."""

    queries: int
    keys: int
    warps: int


def attention_tile(head_size: int, group: int) -> AttentionTile:
    tile = AttentionTile(32, 64, 4) if head_size <= 128 else AttentionTile(16, 32, 4)  # any more would spill
    if head_size > 256:
        tile = AttentionTile(16, 16, 8)
    return tile._replace(queries=max(tile.queries, 1 << (group - 1).bit_length()))
