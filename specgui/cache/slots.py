"""The pool of KV-cache slots, and the lanes that hold them."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class SlotPool:
    """Reference-counted slots, one for each computed token.

    A slot is *free*, *held* by one or more lanes, or *idle*: held by none, but still published, so
    that a later prompt with the same beginning can take it up. Published slots form a trie, keyed
    by the slot before and the token. Only committed tokens are published, never guesses.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self._holders = [0] * size
        self._published: dict[tuple[Hashable, int], int] = {}
        self._keys: dict[int, tuple[Hashable, int]] = {}
        # Oldest first. Lanes let go from the end, so a slot is evicted before the one it follows.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._evict()
        slots = [self._free.pop() for _ in range(count)]
        for slot in slots:
            self._holders[slot] = 1
        return slots

    def take_published(self, before: Hashable, token: int) -> int | None:
        slot = self._published.get((before, token))
        if slot is not None:
            self._holders[slot] += 1
            self._idle.pop(slot, None)
        return slot

    def publish(self, before: Hashable, token: int, slot: int) -> int:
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
                self._free.append(slot)

    def _evict(self) -> None:
        slot, _ = self._idle.popitem(last=False)
        del self._published[self._keys.pop(slot)]
        self._free.append(slot)


class Lane:
    """One token sequence. Its first `len(slots)` tokens are computed; the rest are pending.

    Lanes share slots only with lanes of the same `namespace`.
    """

    def __init__(self, pool: SlotPool, tokens: Iterable[int], namespace: Hashable = None) -> None:
        self.pool = pool
        self.tokens = array("i", tokens)
        self.slots = array("i")
        self._root = ("root", namespace)

    @property
    def pending(self) -> int:
        return len(self.tokens) - len(self.slots)

    @property
    def frontier(self) -> tuple[Hashable, int]:
        """The next token to compute, and what it follows. Equal frontiers are the same work."""
        return self.slots[-1] if self.slots else self._root, self.tokens[len(self.slots)]

    def take_up_cached(self) -> None:
        """The last token always stays pending, because its logits are needed."""
        while self.pending > 1 and (slot := self.pool.take_published(*self.frontier)) is not None:
            self.slots.append(slot)

    def commit(self, slots: Iterable[int]) -> None:
        """These slots now hold the next pending tokens."""
        for slot in slots:
            self.slots.append(self.pool.publish(*self.frontier, slot))

    def release(self, start: int = 0) -> None:
        """The tokens from `start` on become pending again."""
        self.pool.release(self.slots[start:])
        self.slots = self.slots[:start]
