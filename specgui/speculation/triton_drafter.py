"""A draft model on the Triton back end. The device grows its trees, and puts them in the target's pass unread."""

from collections.abc import Sequence
from dataclasses import replace

from specgui.backends.triton.backend import Searches, TritonBackend
from specgui.backends.triton.beams import SHORTLIST, WIDEST_BEAM, BeamSearch, Root
from specgui.backends.triton.kernels.drafting import CHILDREN, Log
from specgui.speculation.budget import LEAST_VALUE, Budget
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_lane import Draft
from specgui.speculation.draft_model import DraftModel
from specgui.speculation.drafter import Guess, Path
from specgui.speculation.translation import Translator

MORE_LEVELS = 2  # than usual guesses pay for. They are for sure ones, and cost little if the device stops before them
USUAL_LEVELS = 8  # a beam is made no narrower for the sake of more


class TritonDrafter(DraftModel):
    backend: TritonBackend

    def __init__(
        self, backend: TritonBackend, costs: PassCosts, target: TritonBackend, translator: Translator | None = None
    ) -> None:
        super().__init__(backend, costs, target, translator)
        self.search = BeamSearch(backend, target, self.vocabulary, translator.first_tokens if translator else None)

    def grow(self, drafts: Sequence[Draft], budget: Budget) -> tuple[int, Searches | None]:
        lanes, spare = [draft.lane for draft in drafts], len(self.spare_slots) // len(drafts)
        planned = self.chain_depth(lanes, budget) + MORE_LEVELS
        depths = [draft.depth if draft.is_chain else min(draft.depth, planned) for draft in drafts]
        width = max(1, min(WIDEST_BEAM, spare // max(1, min(max(depths) - 1, USUAL_LEVELS))))
        roots = [_root(draft, min(depth, 1 + spare // width)) for draft, depth in zip(drafts, depths, strict=True)]
        step_cost = -1 if any(draft.is_chain for draft in drafts) else self.step_cost(lanes, budget)
        searches = self.search.start(roots, width, self.spare_slots, budget.hurdles[0], step_cost)
        # Translating, and rejection sampling, are done on the host.
        if self.translator or any(draft.is_chain for draft in drafts):
            return _read_trees(self.search.read(), drafts, width, max(searches.depths)), None
        for index, draft in enumerate(drafts):
            draft.blank = -1 - index
        return max(searches.depths), searches


def _root(draft: Draft, depth: int) -> Root:
    params = replace(draft.params, bias=draft.bias, allowed=None)  # its bias has the bans, in its own tokens
    first = params if draft.opening_bias is None else replace(params, bias=draft.opening_bias)
    return Root(replace(draft.opening, params=first), params, depth, draft.is_chain)


def _read_trees(log: Log, drafts: Sequence[Draft], width: int, depth: int) -> int:
    """Fills in the drafts' guesses, and returns how many levels were read."""
    entries = len(drafts) * (1 + (depth - 1) * width)
    tokens, confidences, worths, origins = (
        part[:entries].tolist() for part in (log.tokens, log.confidences, log.worths, log.origins)
    )
    nodes: dict[int, tuple[Draft, Path, float]] = {entry: (draft, (), 1) for entry, draft in enumerate(drafts)}
    for entry in range(len(drafts), entries):
        parent, place = divmod(origins[entry], SHORTLIST)
        if parent in nodes and worths[entry] > 0:
            draft, path, _ = nodes[parent]
            nodes[entry] = draft, (*path, tokens[parent][place]), worths[entry]
    for entry, (draft, path, worth) in nodes.items():
        if draft.is_chain:
            shortlist = zip(tokens[entry], log.probabilities[entry].tolist(), strict=True)
            draft.guesses[path] = [Guess(tokens[entry][0], 1, {token: chance for token, chance in shortlist if chance})]
        else:
            children, least = (
                zip(tokens[entry][: CHILDREN.value], confidences[entry], strict=False),
                LEAST_VALUE / worth,
            )
            draft.guesses[path] = [Guess(token, confidence) for token, confidence in children if confidence > least]
    return 1 + max(len(path) for _, path, _ in nodes.values())
