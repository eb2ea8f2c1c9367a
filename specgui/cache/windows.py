"""The slots of layers that have a window. There are fewer of them, since a lane needs only its last tokens' there."""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterable, Sequence

from specgui.cache.slots import ChoosyLane, Lane, SlotPool


class WindowPool(SlotPool):
    """Each slot is given a window slot. It keeps that while it is in a lane's window, and until another needs it."""

    def __init__(self, size: int, window_slots: int, window: int, chunk: int) -> None:
        super().__init__(size)
        self.window, self.chunk = window, chunk
        self.window_slots: dict[int, int] = {}  # by slot
        self._spare = list(reversed(range(window_slots)))
        self._watchers = Counter[int]()  # the lanes in whose window each slot is
        self._unwatched: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._moves: dict[int, int] = {}

    @property
    def available_cells(self) -> int:
        return len(self._spare) + len(self._unwatched)

    @property
    def room(self) -> int:
        return min(self.available, self.available_cells)

    def lane(self, tokens: Iterable[int], namespace: Hashable, turn_ends: Container[int]) -> Lane:
        return WindowLane(self, tokens, namespace)

    def take_moves(self) -> dict[int, int]:
        """Since the last call, for the back end."""
        moves, self._moves = self._moves, {}
        return moves

    def take(self, count: int) -> list[int]:
        slots = super().take(count)
        for slot in slots:
            if not self._spare:
                self._strip(next(iter(self._unwatched)))
            self._give(slot)
        self.watch(slots)
        return slots

    def publish(self, before: Hashable, token: Hashable, slot: int) -> int:
        kept = super().publish(before, token, slot)
        if kept != slot:
            if kept not in self.window_slots:  # it gets the one that has just been written, and set free
                self._give(kept)
            self.watch([kept])
        return kept

    def watch(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._watchers[slot] += 1
            self._unwatched.pop(slot, None)

    def unwatch(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._watchers[slot] -= 1
            if not self._watchers[slot]:
                self._unwatched[slot] = None

    def _give(self, slot: int) -> None:
        self.window_slots[slot] = self._moves[slot] = self._spare.pop()

    def _strip(self, slot: int) -> None:
        self._spare.append(self.window_slots.pop(slot))
        self._unwatched.pop(slot, None)
        del self._watchers[slot]

    def _set_free(self, slot: int) -> None:
        super()._set_free(slot)
        if slot in self.window_slots:
            self._strip(slot)


class WindowLane(ChoosyLane):
    pool: WindowPool

    @property
    def cells_needed(self) -> int:
        """To the end of its prompt: a full window, and a pass."""
        return min(self.pending, self.pool.chunk + max(1, self.pool.window - len(self.slots)))

    def commit(self, slots: Iterable[int]) -> None:
        first = self._first_seen(len(self.slots))
        super().commit(slots)
        self.pool.unwatch(self.slots[first : self._first_seen(len(self.slots))])

    def release(self, start: int = 0) -> None:
        assert not start, "what came before its window may be gone"
        self.pool.unwatch(self._seen(len(self.slots)))
        super().release()

    def _usable(self, matched: Sequence[int]) -> int:
        usable, last_missing = 0, -self.pool.window
        for count, slot in enumerate(matched, 1):
            last_missing = last_missing if slot in self.pool.window_slots else count
            usable = count if count - last_missing >= self.pool.window - 1 else usable
        return usable

    def _go_on(self, taken: int) -> None:
        self.pool.watch(self._seen(len(self.slots)))
        self.pool.unwatch(self._seen(len(self.slots) - taken))

    def _first_seen(self, length: int) -> int:
        return max(0, length + 1 - self.pool.window)

    def _seen(self, length: int) -> Sequence[int]:
        """By the token that comes after so many."""
        return self.slots[self._first_seen(length) : length]
