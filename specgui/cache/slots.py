"""The pool of KV-cache slots, and the lanes that hold them."""

from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import replace

from specgui.cache.patches import Stretch

NO_CELL = -1  # for a recurrent state: the one before any token
Edge = tuple[Hashable, Hashable]  # of the trie


class SlotPool:
    """Reference-counted slots, one for each computed token.

    A slot is *free*, *held* by one or more lanes, or *idle*: held by none, but still published, so
    that a later prompt with the same beginning can take it up. Published slots form a trie, keyed
    by the slot before and the token, or the content of a picture that starts there. Only committed tokens are
    published, never guesses.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self._holders = [0] * size
        self._published: dict[Edge, int] = {}
        self._keys: dict[int, Edge] = {}
        # Oldest first. Lanes let go from the end, so a slot is evicted before the one it follows.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def available_cells(self) -> int:
        """Of whatever else a lane needs: recurrent states in `states.py`, or window slots in `windows.py`."""
        return 0

    @property
    def room(self) -> int:
        """For rows in the next pass."""
        return self.available

    def lane(self, tokens: Iterable[int], namespace: Hashable, turn_ends: Container[int]) -> "Lane":
        return Lane(self, tokens, namespace)

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._evict()
        slots = [self._free.pop() for _ in range(count)]
        for slot in slots:
            self._holders[slot] = 1
        return slots

    def published(self, before: Hashable, token: Hashable) -> int | None:
        return self._published.get((before, token))

    def hold_slot(self, slot: int) -> None:
        self._holders[slot] += 1
        self._idle.pop(slot, None)

    def take_published(self, before: Hashable, token: Hashable) -> int | None:
        if (slot := self.published(before, token)) is not None:
            self.hold_slot(slot)
        return slot

    def publish(self, before: Hashable, token: Hashable, slot: int) -> int:
        """Return the slot to hold from now on: an earlier twin, if there is one."""
        twin = self.take_published(before, token)
        if twin is not None:
            self.release([slot])
            return twin
        self._published[before, token] = slot
        self._keys[slot] = before, token
        return slot

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if self._holders[slot]:
                continue
            if slot in self._keys:
                self._idle[slot] = None
            else:
                self._set_free(slot)

    def _evict(self) -> None:
        slot, _ = self._idle.popitem(last=False)
        del self._published[self._keys.pop(slot)]
        self._set_free(slot)

    def _set_free(self, slot: int) -> None:
        self._free.append(slot)


class Lane:
    """One token sequence. Its first `len(slots)` tokens are computed; the rest are pending.

    Lanes share slots only with lanes of the same `namespace`.
    """

    def __init__(self, pool: SlotPool, tokens: Iterable[int], namespace: Hashable = None) -> None:
        self.pool = pool
        self.tokens = array("i", tokens)
        self.slots = array("i")
        self.cell = NO_CELL
        self.stretches: dict[int, Stretch] = {}  # of pictures, in order, by their starts
        self._root = ("root", namespace)

    @property
    def pending(self) -> int:
        return len(self.tokens) - len(self.slots)

    @property
    def frontier(self) -> Edge:
        """The next token to compute, and what it follows. Equal frontiers are the same work."""
        return self._next

    @property
    def cells_needed(self) -> int:
        """For its next pass."""
        return 0

    def plan_saves(self, count: int, spare_cells: int) -> dict[int, int]:
        """The `saves` of a pass over so many pending tokens."""
        return {}

    def take_up_cached(self) -> None:
        """The last token always stays pending, because its logits are needed."""
        while self.pending > 1 and (slot := self.pool.take_published(*self._next)) is not None:
            self.slots.append(slot)

    def commit(self, slots: Iterable[int]) -> None:
        """These slots now hold the next pending tokens."""
        for slot in slots:
            self.slots.append(self.pool.publish(*self._next, slot))

    def release(self, start: int = 0) -> None:
        """The tokens from `start` on become pending again."""
        self.pool.release(self.slots[start:])
        self.slots = self.slots[:start]

    def drop(self, start: int, stop: int) -> None:
        """Take these tokens out, with the rest of any picture that they cut into. No picture lies before them."""
        self.release()
        stop = max([stop, *(each.stop for each in self.stretches.values() if each.start < stop)])
        del self.tokens[start:stop]
        later = (
            replace(each, start=each.start + start - stop) for each in self.stretches.values() if each.start >= stop
        )
        self.stretches = {each.start: each for each in later}

    def whole_stretch_at(self, row: int) -> Stretch | None:
        return next((each for each in self.stretches.values() if each.is_whole and each.start <= row < each.stop), None)

    @property
    def _next(self) -> Edge:
        return self._after(self.slots[-1] if self.slots else None, len(self.slots))

    def _after(self, slot: int | None, length: int) -> Edge:
        stretch = self.stretches.get(length)
        return self._root if slot is None else slot, stretch.key if stretch else self.tokens[length]


class ChoosyLane(Lane, ABC):
    """One that needs more than slots to go on from a cached token. It computes those past the last such again."""

    def __init__(self, pool: SlotPool, tokens: Iterable[int], namespace: Hashable) -> None:
        super().__init__(pool, tokens, namespace)
        self._matched: list[int] = []  # cached slots of its next tokens, which it could not take up

    @property
    def frontier(self) -> Edge:
        """Past those, so that a twin that lags still knows it."""
        return self._after(self._matched[-1], len(self.slots) + len(self._matched)) if self._matched else self._next

    def take_up_cached(self) -> None:
        matched, before = list[int](), self.slots[-1] if self.slots else None
        for length in range(len(self.slots), len(self.tokens) - 1):
            if (before := self.pool.published(*self._after(before, length))) is None:
                break
            matched.append(before)
        usable = self._usable(matched)
        self._matched = matched[usable:]
        for slot in matched[:usable]:
            self.pool.hold_slot(slot)
            self.slots.append(slot)
        if usable:
            self._go_on(usable)

    @abstractmethod
    def _usable(self, matched: Sequence[int]) -> int:
        """How many of them it can take up."""

    @abstractmethod
    def _go_on(self, taken: int) -> None:
        """Hold what it needs after so many more slots."""
