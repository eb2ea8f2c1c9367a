"""A draft model on the CPU kernels, which grow its tree (kernels/draft.h) and correct it (kernels/precedents.h)."""

from collections.abc import Iterator, Sequence
from ctypes import CDLL, Structure, addressof, byref
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend
from specgui.backends.cpu import structs
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.batch import FlatBatch
from specgui.backends.cpu.native import allocate
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.sampling.filters import Floats
from specgui.speculation.budget import Budget
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_lane import Draft, DraftLane
from specgui.speculation.draft_model import DraftModel
from specgui.speculation.drafter import Guess, Outcome, Path, Request
from specgui.speculation.translation import Translator

# Tokenizers number their tokens roughly by frequency, so a draft's head can stop here, and add
# whatever else the conversation has used.
COMMON_TOKENS = 32768
LEAVES_PER_STEP = 3


class Precedents:
    """Both models' logits at the places in one reply's recent trees."""

    def __init__(self, library: CDLL, vocabulary: int) -> None:
        self._library, self._logits = library, allocate(structs.PRECEDENTS * 2 * round_up(vocabulary, GROUP))
        self.struct = structs.Precedents(self._logits.ctypes.data, vocabulary)
        self.slots: dict[Path, int] = {}  # in which the draft read each guess of its last tree

    def note(self, path: Path, logits: Floats) -> None:
        """The target's logits after a guess that the draft has read."""
        logits = np.ascontiguousarray(logits, np.float32)
        if len(logits) < self.struct.vocabulary:
            raise ValueError("the logits do not cover the vocabulary")
        self._library.sg_note_target(byref(self.struct), self.slots[path], logits.ctypes.data)


class CpuDrafter(DraftModel):
    backend: CpuBackend

    def __init__(
        self, backend: CpuBackend, costs: PassCosts, target: Backend, translator: Translator | None = None
    ) -> None:
        super().__init__(backend, costs, target, translator)
        self.row_share = (costs.seconds(8, 0) / costs.seconds(2, 0) - 1) / 6  # of a step, for one more row
        self.precedents: WeakKeyDictionary[DraftLane, Precedents] = WeakKeyDictionary()
        self._nodes = np.zeros(structs.MAX_NODES, structs.Node)
        self._shortlists = np.zeros(structs.MAX_NODES, structs.Shortlist)

    def grow(self, drafts: Sequence[Draft], budget: Budget) -> tuple[int, None]:
        kernels, most_leaves = self.backend.kernels, min(len(self.spare_slots), LEAVES_PER_STEP + len(drafts) - 1)
        pasts = [self._precedents_of(draft) for draft in drafts]
        opening = FlatBatch([draft.opening for draft in drafts], self._head_panels(drafts))
        biases = [(self._padded(draft.bias), self._padded(draft.opening_bias)) for draft in drafts]
        roots = (structs.Root * len(drafts))(*map(_root, drafts, opening.table_starts, biases, pasts))
        spare, hurdles = np.array(self.spare_slots, np.int32), np.array(budget.hurdles, np.float32)
        growth = structs.Growth(
            addressof(roots),
            *(array.ctypes.data for array in (spare, self._nodes, self._shortlists, hurdles)),
            *(len(drafts), len(spare), self.vocabulary, len(hurdles), most_leaves),
            self.step_cost([draft.lane for draft in drafts], budget),
        )
        paths: list[Path] = [()] * len(drafts)  # of each node
        leaves, steps = list(range(len(drafts))), 0
        self._nodes["root"][leaves], self._nodes["value"][leaves] = leaves, 1
        while leaves:
            hunches = np.array([*self._hunches(drafts, leaves, paths)], np.int32)
            program = self.backend.program(len(hunches) + (len(leaves) if steps else opening.struct.row_count))
            arguments = kernels.pool, byref(program), byref(opening.struct), byref(growth)
            if not kernels.library.sg_draft_step(*arguments, hunches.ctypes.data, len(hunches)):
                raise ValueError("the draft names a token, slot or position out of range")
            self._read_new_nodes(drafts, paths, growth.node_count)
            leaves, steps = growth.leaves[: growth.leaf_count], steps + 1
            for leaf in leaves if self.translator else ():
                self._nodes["advance"][leaf] = drafts[self._nodes["root"][leaf]].advance(paths[leaf])
        for path, (root, slot) in zip(paths, self._nodes[["root", "slot"]][: len(paths)].tolist(), strict=True):
            if (past := pasts[root]) and not path:  # roots come first
                past.slots = {path: slot}
            elif past and slot >= 0:
                past.slots[path] = slot
        return steps, None

    def observe(self, request: Request, outcome: Outcome) -> None:
        lane = self._lanes[request]
        if past := self.precedents.get(lane):
            for path, logits in lane.verdicts(outcome, past.slots):
                past.note(path, logits)

    def _precedents_of(self, draft: Draft) -> Precedents | None:
        # A chain gets none: they bear traces of the noise that drew rejected guesses, which is used again.
        if not draft.is_chain and draft.lane not in self.precedents:
            self.precedents[draft.lane] = Precedents(self.backend.kernels.library, self.vocabulary)
        return self.precedents.get(draft.lane)

    def _hunches(self, drafts: Sequence[Draft], leaves: list[int], paths: list[Path]) -> Iterator[tuple[int, int]]:
        """The hinted line under each leaf, for as long as its rows are likely enough to save the draft a step."""
        for place, leaf in enumerate(leaves):
            draft, path, value = drafts[self._nodes["root"][leaf]], paths[leaf], float(self._nodes["value"][leaf])
            while draft.hints and not draft.is_chain and len(path) + 1 < draft.depth and (hinted := draft.hints(path)):
                path, value = (*path, hinted[0].token), value * sum(guess.confidence for guess in hinted)
                if value <= self.row_share or path[-1] >= self.vocabulary:
                    break
                yield place, path[-1]

    def _read_new_nodes(self, drafts: Sequence[Draft], paths: list[Path], node_count: int) -> None:
        for root, parent, token, *_, confidence, _ in self._nodes[len(paths) : node_count].tolist():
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

    def _padded(self, bias: Floats | None) -> Floats | None:
        if bias is None:
            return None
        padded = np.zeros(round_up(self.backend.config.vocabulary, PANEL), np.float32)
        padded[: len(bias)] = bias[: len(padded)]
        return padded


def _root(draft: Draft, table_start: int, biases: Sequence[Floats | None], past: Precedents | None) -> Structure:
    params, length = draft.params, len(draft.opening.context) + len(draft.opening.slots)
    return structs.Root(
        *(params.stream, params.position, draft.depth, params.top_k, draft.is_chain),
        *(params.temperature, params.top_p, params.min_p, table_start, length),
        *(None if array is None else array.ctypes.data for array in (*biases, draft.noise_ids)),
        addressof(past.struct) if past else None,
    )
