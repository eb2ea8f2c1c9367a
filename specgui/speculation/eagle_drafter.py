"""Grows trees with an EAGLE-3 or MTP head, a level in each pass."""

from array import array
from collections.abc import Mapping, Sequence

from specgui.backends.base import Rows, Segment
from specgui.cache.slots import Lane
from specgui.speculation.budget import Budget
from specgui.speculation.drafter import Guess, Guesses, Request
from specgui.speculation.head_drafter import HeadDrafter, Leaf


class EagleDrafter(HeadDrafter):
    lookahead = 1

    def guess(self, lanes: Mapping[Request, Lane], budget: Budget) -> Mapping[Request, Guesses]:
        states, slots, spare = dict[Leaf, Rows](), dict[Leaf, int](), iter(self.spare_slots)

        def segment_for(leaf: Leaf) -> Segment:
            request, path = leaf
            above = array("i", (slots[Leaf(request, path[:depth])] for depth in range(1, len(path))))
            slots[leaf] = next(spare)
            return Segment.chain(lanes[request].slots + above, path[-1:], [slots[leaf]], 1)

        def expand(leaves: Sequence[Leaf]) -> list[list[Guess]]:
            if states:
                before = self.backend.stack([states[Leaf(request, path[:-1])] for request, path in leaves])
                after, logits = self.backend.run("step", list(map(segment_for, leaves)), before)
            else:
                after, logits = self.read(lanes)
            states.update(zip(leaves, after, strict=True))
            return self.ranked(logits, [(request, len(path)) for request, path in leaves])

        return self.grow(list(lanes), budget, expand, len(budget.hurdles))
