"""A draft model on the CPU kernels, which grow its tree (kernels/draft.h) and correct it (kernels/precedents.h)."""

from collections.abc import Iterator, Sequence
from ctypes import CDLL, addressof, byref
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Segment
from specgui.backends.cpu import structs
from specgui.backends.cpu.backend import CpuBackend, FlatBatch
from specgui.backends.cpu.native import allocate
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.backends.cpu.tuning import SMALL_TREE
from specgui.sampling.filters import Floats
from specgui.speculation.budget import Budget
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_model import Draft, DraftLane, DraftModel
from specgui.speculation.drafter import Guess, Outcome, Path, Request
from specgui.speculation.tree import ROOT

# Tokenizers number their tokens roughly by frequency, so a draft's head can stop here, and add
# whatever else the conversation has used.
COMMON_TOKENS = 32768
LEAVES_PER_STEP = 3
MOST_UNREAD = 6  # more rows would slow the draft's next step


class Precedents:
    """Both models' logits at the places in one reply's recent trees."""

    def __init__(self, library: CDLL, vocabulary: int) -> None:
        self._library, self._logits = library, allocate(structs.PRECEDENTS * 2 * round_up(vocabulary, GROUP))
        self.struct = structs.Precedents(self._logits.ctypes.data, vocabulary)
        self.unread: list[Segment] = []  # guesses that the target has checked, and that the draft will read next

    def note(self, logits: Floats, slot: int, position: int, was_read: bool) -> None:
        """The target's logits after the guess in this slot of the draft's, or after the root."""
        logits = np.ascontiguousarray(logits, np.float32)
        if len(logits) < self.struct.vocabulary:
            raise ValueError("the logits do not cover the vocabulary")
        self._library.sg_note_target(byref(self.struct), was_read, slot, position, logits.ctypes.data)


class CpuDrafter(DraftModel):
    backend: CpuBackend

    def __init__(self, backend: CpuBackend, costs: PassCosts, target_vocabulary: int) -> None:
        super().__init__(backend, costs, target_vocabulary)
        self.row_share = (costs.seconds(8, 0) / costs.seconds(2, 0) - 1) / 6  # of a step, for one more row
        self.precedents: WeakKeyDictionary[DraftLane, Precedents] = WeakKeyDictionary()
        self._nodes, self._shortlists = (
            np.zeros(structs.MAX_NODES, kind) for kind in (structs.Node, structs.Shortlist)
        )

    def grow(self, drafts: Sequence[Draft], spare_slots: Sequence[int], budget: Budget) -> tuple[int, None]:
        kernels, most_rows = self.backend.kernels, self.backend.capacity.decode_rows
        pasts = [self._precedents_of(draft) for draft in drafts]
        unread = [past.unread[: most_rows // len(drafts) - 1] if past else [] for past in pasts]
        opening = FlatBatch([*(draft.opening for draft in drafts), *sum(unread, [])], self._head_panels(drafts))
        biases = [None if draft.bias is None else self._padded(draft.bias) for draft in drafts]
        roots = (structs.Root * len(drafts))(*map(_root, drafts, opening.table_starts, map(len, unread), biases, pasts))
        spare, hurdles = np.array(spare_slots, np.int32), np.array(budget.hurdles, np.float32)
        growth = structs.Growth(
            addressof(roots),
            *(array.ctypes.data for array in (spare, self._nodes, self._shortlists, hurdles)),
            *(
                len(drafts),
                len(spare),
                self.vocabulary,
                len(hurdles),
                min(most_rows, LEAVES_PER_STEP + len(drafts) - 1),
            ),
            self.step_cost([draft.lane for draft in drafts], budget),
        )
        arguments = kernels.pool, byref(self.backend.program(SMALL_TREE)), byref(opening.struct), byref(growth)
        paths: list[Path] = [()] * len(drafts)  # of each node
        leaves, steps = [(root, root, 1.0) for root in range(len(drafts))], 0
        while leaves:
            hunches = np.array(
                [
                    (n, t)
                    for n, (node, root, value) in enumerate(leaves)
                    for t in self._hunch(drafts[root], paths[node], value)
                ],
                np.int32,
            )
            if not kernels.library.sg_draft_step(*arguments, hunches.ctypes.data, len(hunches)):
                raise ValueError("the draft names a token, slot or position out of range")
            self._read_new_nodes(drafts, paths, growth.node_count)
            chosen, steps = growth.leaves[: growth.leaf_count], steps + 1
            leaves = [(node, self._nodes["root"][node], float(self._nodes["value"][node])) for node in chosen]
        for node in np.flatnonzero(self._nodes["slot"][: len(paths)] >= 0).tolist():
            drafts[self._nodes["root"][node]].slots[paths[node]] = int(self._nodes["slot"][node])
        return steps, None

    def observe(self, request: Request, outcome: Outcome) -> None:
        lane = self._lanes[request]
        root, read = len(lane.slots), dict(lane.guess_slots)
        super().observe(request, outcome)
        if not (past := self.precedents.get(lane)):
            return
        # A committed slot may have been swapped for a twin.
        committed = {outcome.accepted[:depth]: slot for depth, slot in enumerate(lane.slots[root:], 1)}
        contexts, past.unread = {outcome.checked[0]: lane.slots[:root]}, []
        past.note(outcome.logits(0), ROOT, root - 1, was_read=True)
        for row, path in enumerate(outcome.checked[1:], 1):
            if (context := contexts.get(path[:-1])) is None:
                continue
            if path in read:
                past.note(outcome.logits(row), read[path], len(context), was_read=True)
                contexts[path] = context[:]
                contexts[path].append(committed.get(path, read[path]))
            elif len(past.unread) < MOST_UNREAD and self.pool.available:
                (lane.guess_slots[path],) = slots = self.pool.take(1)
                past.note(outcome.logits(row), slots[0], len(context), was_read=False)
                past.unread.append(Segment.chain(context, [lane.known(path[-1])], slots, 1))

    def _precedents_of(self, draft: Draft) -> Precedents | None:
        # A chain gets none: they bear traces of the noise that drew rejected guesses, which is used again.
        if not draft.is_chain and draft.lane not in self.precedents:
            self.precedents[draft.lane] = Precedents(self.backend.kernels.library, self.vocabulary)
        return self.precedents.get(draft.lane)

    def _hunch(self, draft: Draft, path: Path, value: float) -> Iterator[int]:
        """The hinted line under a leaf, for as long as its rows are likely enough to save the draft a step."""
        while draft.hints and not draft.is_chain and len(path) + 1 < draft.depth and (hinted := draft.hints(path)):
            token, value = hinted[0].token, value * sum(guess.confidence for guess in hinted)
            if value <= self.row_share or token >= self.vocabulary:
                return
            yield token
            path = (*path, token)

    def _read_new_nodes(self, drafts: Sequence[Draft], paths: list[Path], node_count: int) -> None:
        for root, parent, token, _, _, confidence, _ in self._nodes[len(paths) : node_count].tolist():
            drawn_with = None
            if drafts[root].is_chain:
                tokens, probabilities = self._shortlists[len(paths)].tolist()
                drawn_with = {int(t): float(p) for t, p in zip(tokens, probabilities, strict=True) if p > 0}
            drafts[root].guesses.setdefault(paths[parent], []).append(Guess(token, confidence, drawn_with))
            paths.append((*paths[parent], token))

    def _head_panels(self, drafts: Sequence[Draft]) -> NDArray[np.int32]:
        wanted = np.zeros(round_up(self.backend.config.vocabulary, PANEL) // PANEL, bool)
        wanted[: COMMON_TOKENS // PANEL] = True
        for draft in drafts:
            wanted[np.array(draft.lane.tokens) // PANEL] = True
        return np.flatnonzero(wanted).astype(np.int32)

    def _padded(self, bias: Floats) -> NDArray[np.float32]:
        padded = np.zeros(round_up(self.backend.config.vocabulary, PANEL), np.float32)
        padded[: len(bias)] = bias[: len(padded)]
        return padded


def _root(draft: Draft, table_start: int, unread: int, bias: Floats | None, past: Precedents | None) -> structs.Root:
    params, length = draft.params, len(draft.opening.context) + len(draft.opening.slots)
    return structs.Root(
        *(params.stream, params.position, draft.depth, params.top_k, draft.is_chain),
        *(params.temperature, params.top_p, params.min_p, table_start, length, unread),
        None if bias is None else bias.ctypes.data,
        addressof(past.struct) if past else None,
    )
