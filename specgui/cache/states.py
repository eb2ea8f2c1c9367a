"""The cells that hold recurrent states, and the lanes of a model that has them."""

from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Sequence

from specgui.cache.slots import NO_CELL, ChoosyLane, Lane, SlotPool

INTERVAL = 1024  # tokens between snapshots, so the most that an edit anywhere has to read again
TURNS_KEPT = 2  # a template may rewrite the last reply, and Edit goes back to before the last question


class StatePool(SlotPool):
    """Slots, and reference-counted cells.

    A cell is *free*, *held* by lanes, or an idle *snapshot*: the state after a published slot, from which a later
    prompt can go on. A state cannot be wound back, so cached slots past the last snapshot are computed again.
    """

    def __init__(self, size: int, cells: int) -> None:
        super().__init__(size)
        self._free_cells = list(reversed(range(cells)))
        self._cell_holders = [0] * cells
        self.snapshots: dict[int, int] = {}  # by slot
        self._slots: dict[int, int] = {}  # of each snapshot
        self._idle_cells: OrderedDict[int, None] = OrderedDict()  # oldest first

    @property
    def available_cells(self) -> int:
        return len(self._free_cells) + len(self._idle_cells)

    def lane(self, tokens: Iterable[int], namespace: Hashable, turn_ends: Container[int]) -> Lane:
        return RecurrentLane(self, tokens, namespace, turn_ends)

    def take_cell(self) -> int:
        if not self._free_cells:
            self._forget(self._slots[next(iter(self._idle_cells))])
        self.hold(cell := self._free_cells.pop())
        return cell

    def hold(self, cell: int) -> None:
        self._cell_holders[cell] += 1
        self._idle_cells.pop(cell, None)

    def let_go(self, cell: int) -> None:
        if cell == NO_CELL:
            return
        self._cell_holders[cell] -= 1
        if self._cell_holders[cell]:
            return
        if cell in self._slots:
            self._idle_cells[cell] = None
        else:
            self._free_cells.append(cell)

    def is_writable(self, cell: int) -> bool:
        return cell != NO_CELL and cell not in self._slots  # only a snapshot is ever shared

    def keep(self, slot: int, cell: int) -> None:
        if slot not in self.snapshots:
            self.snapshots[slot], self._slots[cell] = cell, slot

    def _set_free(self, slot: int) -> None:
        super()._set_free(slot)
        if slot in self.snapshots:
            self._forget(slot)

    def _forget(self, slot: int) -> None:
        """No lane holds its cell, since that lane would hold the slot too."""
        cell = self.snapshots.pop(slot)
        del self._slots[cell], self._idle_cells[cell]
        self._free_cells.append(cell)


class RecurrentLane(ChoosyLane):
    """Its `cell` has the state after its computed tokens."""

    pool: StatePool

    def __init__(self, pool: StatePool, tokens: Iterable[int], namespace: Hashable, turn_ends: Container[int]) -> None:
        super().__init__(pool, tokens, namespace)
        ends = [length for length, token in enumerate(self.tokens, 1) if token in turn_ends]
        # Lengths at which another prompt is likely to part from this one. The first turn is the system prompt.
        self._landmarks = {*ends[:1], *ends[-TURNS_KEPT:], len(self.tokens) - 1}
        self._last_snapshot = 0
        self._saves: dict[int, int] = {}

    @property
    def cells_needed(self) -> int:
        return int(not self.pool.is_writable(self.cell))

    def take_up_cached(self) -> None:
        super().take_up_cached()
        if self._matched:  # two prompts have parted here
            self._landmarks.add(len(self.slots) + len(self._matched))

    def plan_saves(self, count: int, spare_cells: int) -> dict[int, int]:
        """The last row's state is the lane's. Snapshots on the way take only `spare_cells`."""
        done = len(self.slots)
        rows = sorted(length - done - 1 for length in self._landmarks if done < length < done + count)
        self._saves = {row: self.pool.take_cell() for row in rows[max(0, len(rows) - spare_cells) :]}
        self._saves[count - 1] = self.pool.take_cell() if self.cells_needed else self.cell
        return self._saves

    def commit(self, slots: Iterable[int]) -> None:
        done, (*snapshots, (_, own)) = len(self.slots), self._saves.items()
        super().commit(slots)
        if own != self.cell:
            self.pool.let_go(self.cell)
        self.cell = own
        for row, cell in snapshots:
            self.pool.keep(self.slots[done + row], cell)
            self.pool.let_go(cell)
        is_due = len(self.slots) in self._landmarks or len(self.slots) >= self._last_snapshot + INTERVAL
        if is_due and self.pool.available_cells:  # the lane then needs another
            self.pool.keep(self.slots[-1], own)
            self._last_snapshot = len(self.slots)

    def release(self, start: int = 0) -> None:
        assert not start, "a state cannot be wound back"
        if self.slots:
            self.pool.keep(self.slots[-1], self.cell)
        self.pool.let_go(self.cell)
        self.cell, self._last_snapshot = NO_CELL, 0
        super().release()

    def _usable(self, matched: Sequence[int]) -> int:
        return max((count for count, slot in enumerate(matched, 1) if slot in self.pool.snapshots), default=0)

    def _go_on(self, taken: int) -> None:
        self.pool.let_go(self.cell)
        self.cell, self._last_snapshot = self.pool.snapshots[self.slots[-1]], len(self.slots)
        self.pool.hold(self.cell)
