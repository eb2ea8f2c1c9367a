"""Shares a pass's attention out into items: some rows, and a stretch of positions at which they see the same slots.

For a row's sums to have one order, a key must sit at its own position in a tile, wherever it came from. So a tree is
not masked. It is cut into chains, and each chain reads the last, unfinished block through its own path of slots.
"""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from specgui.backends.base import Capacity, Segment
from specgui.backends.triton.kernels import attention

BLOCK, ITEM_FIELDS = attention.BLOCK.value, attention.ITEM_FIELDS.value


class Chain(NamedTuple):
    rows: list[int]
    path: list[int]  # the slots after the context, down to the last row's


class Span(NamedTuple):
    """One lane's rows."""

    context: "array[int]"
    chains: list[Chain]
    row_count: int


def most_parts(capacity: Capacity) -> int:
    return capacity.decode_rows * _blocks(capacity.context) + capacity.rows


def chains_of(segment: Segment, first_row: int, deepest_blank: int) -> tuple[list[Chain], list[int]]:
    """A segment's chains, and the depth of each of its rows."""
    chains, homes, depths = list[Chain](), list[Chain](), list[int]()
    rows = zip(segment.tokens, segment.parents, segment.slots, strict=True)
    for row, (token, parent, slot) in enumerate(rows, first_row):
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        if token < 0:  # the device writes its ancestors' slots over the first of these
            chains.append(chain := Chain([], [slot] * deepest_blank))
        elif parent >= 0 and homes[parent].rows[-1] == first_row + parent:
            chain = homes[parent]
        else:
            chains.append(chain := Chain([], homes[parent].path[: depths[-1]] if parent >= 0 else []))
        chain.rows.append(row)
        chain.path.append(slot)
        homes.append(chain)
    return chains, depths


class Plan:
    def __init__(self, spans: Sequence[Span], tile: int, most_split: int, put: Callable[[Sequence[int]], int]) -> None:
        """An item has at most `tile` rows. `put` copies slots to the heap, and says where.

        Up to `most_split` rows get an item for each block, so that a few rows can occupy the whole GPU. A prompt has
        rows enough for that, and its parts would take much memory.
        """
        self._tile, self._put = tile, put
        self.items: list[int] = []  # the fields of each, as `attention.attend` names them
        self.members: list[int] = []
        self.contexts: list[tuple[int, int, int, int]] = []  # a lane's first row and count, and its table and length
        self.part_counts = [1] * sum(span.row_count for span in spans)
        self.paths_at = [0] * len(self.part_counts)
        split = []
        for span in sorted(spans, key=attrgetter("row_count")):
            if (most_split := most_split - span.row_count) >= 0:
                split.append(span)
            else:
                self._add_chains(span, put(span.context), is_split=False)
        self._add_split(sorted(split, key=lambda span: span.context.tobytes()) if len(split) > 1 else split)

    def _add_split(self, spans: Sequence[Span]) -> None:
        """Sorted, lanes that share a prompt are neighbours. One item reads each of its blocks for them all."""
        shared = [0, *(_shared_blocks(one.context, other.context) for one, other in pairwise(spans)), 0]
        firsts = list(accumulate((span.row_count for span in spans), initial=len(self.members)))
        for index, span in enumerate(spans):
            context_at, length = self._put(span.context), len(span.context)
            end = length // BLOCK
            for after in range(index + 1, len(spans) + 1):  # its last blocks are its own, and earlier ones more shared
                start = max(shared[index], min(end, shared[after]))
                self._add(firsts[index], firsts[after], range(start, end), length, (context_at, length, 0), BLOCK)
                if (end := start) == shared[index]:
                    break
            self._add_chains(span, context_at, is_split=True)

    def _add_chains(self, span: Span, context_at: int, is_split: bool) -> None:
        length = len(span.context)
        self.contexts.append((span.chains[0].rows[0], span.row_count, context_at, length))
        path_at = self._put([slot for chain in span.chains for slot in chain.path])
        for rows, path in span.chains:
            first, end = len(self.members), length + len(path)
            blocks, size = (range(length // BLOCK, _blocks(end)), BLOCK) if is_split else (range(1), end)
            self.members += rows
            if len(rows) == len(blocks) == 1:  # most of a tree's chains, so they skip the loops
                self.items += first, 1, blocks.start * size, end, context_at, length, path_at, blocks.start
            else:
                self._add(first, len(self.members), blocks, end, (context_at, length, path_at), size)
            for row in rows:
                self.part_counts[row], self.paths_at[row] = blocks.stop, path_at
            path_at += len(path)

    def _add(self, first: int, after: int, blocks: range, end: int, tables: tuple[int, ...], size: int) -> None:
        for member in range(first, after, self._tile):
            count = min(self._tile, after - member)
            for block in blocks:
                self.items += member, count, block * size, min(end, (block + 1) * size), *tables, block


def _blocks(positions: int) -> int:
    return -(-positions // BLOCK)


def _shared_blocks(one: "array[int]", other: "array[int]") -> int:
    length = min(len(one), len(other))
    return int(np.append(np.not_equal(one[:length], other[:length]), True).argmax()) // BLOCK
