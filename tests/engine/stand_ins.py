"""A drafter that knows the replies, and a back end that checks what it is given."""

import random
from types import SimpleNamespace

import numpy as np

from specgui.backends.base import Capacity, Result
from specgui.cache.slots import NO_CELL
from specgui.speculation.drafter import Guess, Proposal


class Seer:
    """Stands in for the lookup. It knows the replies, and is wrong now and then."""

    origin, _automata = "lookup", {}

    def __init__(self, texts):
        self._texts, self._chance = texts, random.Random(0)

    def propose(self, requests, budget, hints):
        return Proposal({request: self._guesses(list(request.sampler.history)) for request in requests})

    def _guesses(self, history):
        def after(path):
            begun = [*history, *path]
            right = [text[len(begun)] for text in self._texts if text[: len(begun)] == begun and text != begun]
            tokens = {*right[: self._chance.random() < 0.85], self._chance.randrange(320)}
            return [Guess(token, 0.45) for token in tokens]

        return after

    def observe(self, request, outcome):
        pass

    def release(self, request):
        pass


class Ledger:
    """Stands in for a back end. A state, or an entry in a window, is the list of the tokens that made it."""

    capacity, weight_bytes, slot_bytes = Capacity(80, 200, 12, 6, 64), 1, 1

    def __init__(self, cells=0, window_slots=0):
        self.cells, self.config = cells, SimpleNamespace(window=7, window_slots=window_slots)
        self._window_slots, self._windows = {}, {}
        self._slots, self._cells, self._outputs, self.advanced = {}, {NO_CELL: []}, [], 0

    def forward(self, segments, held=None):
        self._outputs = []
        for segment in segments:
            paths = {-1: [self._slots[slot] for slot in segment.context]}
            assert not self.cells or paths[-1] == self._cells[segment.start]
            for row, (token, slot, parent) in enumerate(
                zip(segment.tokens, segment.slots, segment.parents, strict=True)
            ):
                paths[row], self._slots[slot] = [*paths[parent], token], token
                self._windows[self._window_slots.get(slot)] = paths[row]
            self._cells |= {cell: paths[row] for row, cell in segment.saves.items()}
            self._outputs += segment.tokens[len(segment.tokens) - segment.outputs :]
        for segment in segments if self.config.window_slots else ():  # after all the writes, as in a layer
            tokens = [self._slots[slot] for slot in segment.context]
            for at in range(max(0, len(tokens) + 1 - self.config.window), len(tokens)):
                assert self._windows[self._window_slots[segment.context[at]]] == tokens[: at + 1]
        return Result(lambda output: np.array([-2, 0, 0, 0, -9], np.float32))

    def advance(self, segments):
        for segment in segments:
            self._cells[segment.start] = [*self._cells[segment.start], *(self._outputs[n] for n in segment.tokens)]
        self.advanced += len(segments)

    def move_windows(self, moves):
        self._window_slots |= moves

    def padded_rows(self, rows):
        return rows
