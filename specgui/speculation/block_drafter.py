"""Guesses a whole block in one pass, with a DFlash or DSpark head."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from specgui.backends.base import Backend, HeadBackend, Rows, Segment
from specgui.cache.slots import Lane
from specgui.model.heads.dflash import DFlash, DSpark
from specgui.speculation.budget import Budget
from specgui.speculation.drafter import Guess, Guesses, Path, Request
from specgui.speculation.head_drafter import HeadDrafter, Leaf

Block = tuple[Rows, Rows]  # the states and the logits, for each place after the reply's last token


class BlockDrafter(HeadDrafter):
    def __init__(self, target: Backend, backend: HeadBackend) -> None:
        super().__init__(target, backend)
        assert isinstance(backend.head, DFlash)
        self.head = backend.head
        self.depth = self.head.block_size - (not self.head.guesses_at_first_row)

    def guess(self, lanes: Mapping[Request, Lane], budget: Budget) -> Mapping[Request, Guesses]:
        self.read(lanes)
        blocks = self._blocks(lanes)
        if isinstance(self.head, DSpark):
            return self.grow(list(lanes), budget, partial(self._follow, blocks), self.depth)
        # A place has the same guesses after any path, so the tree may take its alternatives in any combination.
        return {
            request: partial(_at_place, self.ranked(logits, [(request, ahead) for ahead in range(self.depth)]))
            for request, (_, logits) in blocks.items()
        }

    def _blocks(self, lanes: Mapping[Request, Lane]) -> dict[Request, Block]:
        size, requests, blocks = self.head.block_size, list(lanes), {}
        at_once, masks = len(self.spare_slots) // size, [self.head.mask_token] * (size - 1)
        for group in (requests[first : first + at_once] for first in range(0, len(requests), at_once)):
            segments = [
                Segment.chain(
                    lanes[request].slots,
                    [request.lanes[0].tokens[-1], *masks],
                    self.spare_slots[place * size :][:size],
                    self.depth,
                )
                for place, request in enumerate(group)
            ]
            states, logits = self.backend.run("block", segments)
            for place, request in enumerate(group):
                rows = slice(place * self.depth, (place + 1) * self.depth)
                blocks[request] = states[rows], logits[rows]
        return blocks

    def _follow(self, blocks: Mapping[Request, Block], leaves: Sequence[Leaf]) -> list[list[Guess]]:
        before = [path[-1] if path else request.lanes[0].tokens[-1] for request, path in leaves]
        rows = Segment([], before, self.spare_slots[: len(leaves)], [-1] * len(leaves), len(leaves))
        given = (self.backend.stack([blocks[request][part][len(path)] for request, path in leaves]) for part in (0, 1))
        logits, *odds = self.backend.run("follow", [rows], *given)
        ranked = self.ranked(logits, [(request, len(path)) for request, path in leaves])
        trusts = (1 + np.tanh(self.backend.largest(odds[0], 1)[1][:, 0] / 2)) / 2 if odds else np.ones(len(leaves))
        return [
            [guess._replace(confidence=guess.confidence * trust) for guess in guesses]
            for guesses, trust in zip(ranked, trusts.tolist(), strict=True)
        ]


def _at_place(places: Sequence[Sequence[Guess]], path: Path) -> Sequence[Guess]:
    return places[len(path)] if len(path) < len(places) else ()
