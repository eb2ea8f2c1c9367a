"""Rows that carry part of a picture in place of a token: where a lane has them, and what a pass is told of them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The columns of a table of `Patches`.
EMBEDDING, REACH, OFFSETS, PATCH_FIELDS = 0, 1, slice(2, 5), 5


@dataclass(frozen=True, eq=False)
class Stretch:
    """Neighbouring rows of one picture."""

    start: int
    embeddings: NDArray[np.float32]
    key: Hashable  # stands for the picture's content
    is_whole: bool = False  # whether its rows see each other, and so must share a pass
    width: int = 0  # of its grid, if RoPE has axes for height and width

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)

    @property
    def positions_spared(self) -> int:
        """A grid moves RoPE on only by its longer side."""
        count = len(self.embeddings)
        return count - max(self.width, count // self.width) if self.width else 0


class Patches(NamedTuple):
    """A table has, for each row: its place in `embeddings`, or -1; how many of the rows after it are of its picture, if
    it sees those; and what each of RoPE's three axes adds to its position."""

    table: NDArray[np.int32]
    embeddings: Sequence[NDArray[np.float32]] = ()  # to be stacked

    @classmethod
    def none(cls, rows: int) -> "Patches":
        table = np.zeros((rows, PATCH_FIELDS), np.int32)
        table[:, EMBEDDING] = -1
        return cls(table)


def patches_for(stretches: Sequence[Stretch], rows: range, guesses: int) -> Patches | None:
    """For these rows of a lane, and then some guesses. None if they are like those of a chat with no picture."""
    within = [each for each in stretches if each.start < rows.stop and each.stop > rows.start]
    if not within and not any(each.width and each.start < rows.stop for each in stretches):
        return None
    table, embeddings = Patches.none(len(rows) + guesses).table, list[NDArray[np.float32]]()
    for stretch in stretches:
        table[max(0, stretch.stop - rows.start) :, OFFSETS] -= stretch.positions_spared * (stretch.stop <= rows.stop)
    for stretch in within:
        first, stop = max(stretch.start, rows.start), min(stretch.stop, rows.stop)
        own, numbers = table[first - rows.start : stop - rows.start], np.arange(first, stop) - stretch.start
        own[:, EMBEDDING] = sum(map(len, embeddings)) + np.arange(len(own))
        embeddings.append(stretch.embeddings[first - stretch.start : stop - stretch.start])
        if stretch.is_whole:
            assert stop == stretch.stop, "rows that see each other were cut apart"
            own[:, REACH] = np.arange(len(own))[::-1]
        if stretch.width:
            own[:, OFFSETS] += np.stack([0 * numbers, *np.divmod(numbers, stretch.width)], 1) - numbers[:, None]
    return Patches(table, embeddings)
