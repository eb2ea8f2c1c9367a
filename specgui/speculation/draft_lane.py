"""The draft model's view of one reply, with what it keeps of its last tree."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from specgui.backends.base import Precedents, Segment
from specgui.cache.slots import Lane, SlotPool
from specgui.sampling.filters import Floats
from specgui.speculation.tree import ROOT, Tree

MOST_UNREAD = 6  # more rows would slow the draft's next step


class DraftLane(Lane):
    def __init__(self, pool: SlotPool, tokens: Iterable[int], namespace: Hashable, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        super().__init__(pool, map(self._known, tokens), namespace)
        self.precedents: Precedents | None = None
        self.unread: list[Segment] = []  # guesses that the target has checked, and that the draft will read next
        self._guess_slots: set[int] = set()

    def append(self, token: int) -> None:
        self.tokens.append(self._known(token))

    def hold_guesses(self, slots: Iterable[int]) -> None:
        """Let go of the last tree, and keep these slots of the next."""
        self.pool.release(list(self._guess_slots))
        self._guess_slots, self.unread = set(slots), []

    def learn(self, tree: Tree, path: Sequence[int], logits: Callable[[int], Floats]) -> None:
        """The tokens decided along `path` have been appended. `logits` are the root's, then the nodes'."""
        root = len(self.slots)
        for slot in (tree.nodes[index].draft_slot for index in path):
            if slot is None or self.pending == 1:
                break
            self._guess_slots.remove(slot)
            self.commit([slot])
        if not self.precedents:
            return
        # A committed slot may have been swapped for a twin.
        committed = dict(zip(path, self.slots[root:], strict=False))
        contexts = {ROOT: self.slots[:root]}
        self.precedents.note(logits(0), ROOT, root - 1, was_read=True)
        for index, node in enumerate(tree.nodes):
            if (context := contexts.get(node.parent)) is None:
                continue
            if node.draft_slot is not None:
                self.precedents.note(logits(1 + index), node.draft_slot, len(context), was_read=True)
                contexts[index] = context[:]
                contexts[index].append(committed.get(index, node.draft_slot))
            elif len(self.unread) < MOST_UNREAD and self.pool.available:
                (slot,) = self.pool.take(1)
                self._guess_slots.add(slot)
                self.precedents.note(logits(1 + index), slot, len(context), was_read=False)
                self.unread.append(Segment.chain(context, [self._known(node.token)], [slot], 1))

    def release(self) -> None:
        self.hold_guesses(())
        super().release()

    def _known(self, token: int) -> int:
        return token if token < self._vocabulary else 0
