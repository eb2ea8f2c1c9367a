"""A small model as a drafter: what it reads of each reply, and when. Each kind of back end grows its own trees."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from specgui.backends.base import Backend, Segment
from specgui.cache.slots import Lane
from specgui.sampling.noise import Purpose
from specgui.speculation.budget import Budget
from specgui.speculation.caching_drafter import CachingDrafter
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_lane import Draft, DraftLane, SiblingLane
from specgui.speculation.drafter import Guesses, Proposal, Request, is_optional
from specgui.speculation.translation import TranslatedLane, Translator

# Of a long prompt the draft reads this many tokens at each end: the opening says what is asked. More would help it a
# little, but the reply stands still meanwhile. So it reads twice as many only if it is much smaller than its target.
VIEW, MUCH_SMALLER = 128, 24
FIRST_CHOICE = 0.7  # about how often a fair draft's best guess is right
LIKELY_REPLY = 200  # tokens over which the reading of a prompt has to pay off
OPENING_ROWS = 16  # a longer backlog is read in passes of its own


class DraftModel(CachingDrafter[DraftLane]):
    def __init__(
        self, backend: Backend, costs: PassCosts, target: Backend, translator: Translator | None = None
    ) -> None:
        """With no `translator`, the two models share a vocabulary."""
        super().__init__(backend.capacity)
        self.backend, self.costs = backend, costs
        self.translator, own = translator, backend.config.vocabulary
        self.vocabulary = own if translator else min(own, target.config.vocabulary)
        self.view = min(
            VIEW * (2 if target.weight_bytes > MUCH_SMALLER * backend.weight_bytes else 1),
            backend.capacity.context // 4,
        )

    @abstractmethod
    def grow(self, drafts: Sequence[Draft], budget: Budget) -> tuple[int, object]:
        """Returns the steps that it took, and any tokens that have stayed on the device."""

    def step_cost(self, lanes: Sequence[Lane], budget: Budget) -> float:
        """In tokens."""
        return budget.tokens_per_second * self.costs.seconds(*_step_shape(lanes))

    def chain_depth(self, lanes: Sequence[Lane], budget: Budget) -> int:
        """How deep to go without looking at the guesses: for as long as a usual one pays for its step and its row."""
        chance, step_cost, depth = budget.chance_of(FIRST_CHOICE), self.step_cost(lanes, budget) / len(lanes), 1
        for hurdle in budget.hurdles[2 * len(lanes) - 1 :: len(lanes)]:
            if chance ** (depth + 1) <= hurdle + step_cost:
                break
            depth += 1
        return depth

    def _lane_of(self, request: Request) -> DraftLane:
        context = self.backend.capacity.context
        if lane := self._lanes.get(request):
            lane.follow()
            lane.take_up_cached()
        # A chat's earlier turns are often in the cache, and then it costs nothing to see more of it.
        for view in (context * 3 // 8, self.view):
            if not lane or len(lane.tokens) >= context or lane.pending > 2 * max(VIEW, self.view):
                self.release(request)
                lane = self._lanes[request] = self._new_lane(request, view)
                lane.take_up_cached()
        assert lane
        return lane

    def _new_lane(self, request: Request, view: int) -> DraftLane:
        if self.translator:
            return TranslatedLane(self.pool, request, self.translator, view)
        return SiblingLane(self.pool, request, self.vocabulary, view)

    def _is_worth_reading(self, request: Request, lane: Lane, budget: Budget) -> bool:
        if len(lane.tokens) >= self.backend.capacity.context:  # a few of the target's tokens made many of its own
            return False
        if not is_optional(request):
            return True
        reading = self.costs.seconds(lane.pending, len(lane.tokens) / 2) - self.costs.seconds(1, 0)
        # A cautious guess at what the draft saves on each token. Never 0, so that it gets a try.
        saving = max(0.02, (FIRST_CHOICE - self.step_cost([lane], budget)) / 2)
        remaining = min(LIKELY_REPLY, request.max_tokens - request.sampler.position)
        return budget.tokens_per_second * reading <= saving * remaining

    def _catch_up(self, lane: Lane, most_pending: int) -> None:
        lane.take_up_cached()  # another sample may just have computed the same prompt
        while lane.pending > most_pending:
            count, start = min(self.backend.capacity.chunk, lane.pending - 1), len(lane.slots)
            slots = self.pool.take(count)
            self.backend.forward([Segment.chain(lane.slots, lane.tokens[start : start + count], slots, 0)])
            lane.commit(slots)

    def _propose(self, lanes: dict[Request, DraftLane], budget: Budget, hints: Mapping[Request, Guesses]) -> Proposal:
        capacity, shape, drafts = self.backend.capacity, _step_shape(list(lanes.values())), {}
        for lane in lanes.values():
            self._catch_up(lane, max(1, min(capacity.chunk, OPENING_ROWS) // len(lanes)))
        for request, lane in lanes.items():
            sampler = request.sampler
            # The chance of a translated guess is not known exactly, so it is checked as lookup's are.
            is_chain = sampler.settings.acceptance == "rejection" and not self.translator
            planned = self.chain_depth(list(lanes.values()), budget) if is_chain else len(budget.hurdles)
            room = min(request.guess_depth, capacity.context - len(lane.tokens))
            depth = min(room, sampler.settings.draft_tokens or planned)
            opening = Segment.chain(lane.slots, lane.tokens[len(lane.slots) :], self.pool.take(lane.pending), 1)
            # Rejection sampling needs the draft's draw to be independent of the target's.
            params = sampler.params(Purpose.PROPOSE if is_chain else Purpose.DRAW)
            drafts[request] = Draft(lane, opening, params, depth, is_chain, sampler.adjustment, hints.get(request))
            lane.prepare(drafts[request])
        started = time.perf_counter()
        steps, held = self.grow(list(drafts.values()), budget)
        elapsed, is_done = time.perf_counter() - started, held is None or self.backend.device_type == "cpu"
        if is_done:
            self.costs.observe(*shape, elapsed / steps)
        for draft in drafts.values():
            draft.lane.commit(draft.opening.slots)
        guesses = {request: draft.lane.guesses_for_target(draft) for request, draft in drafts.items()}
        usual = steps * self.costs.seconds(*shape)
        blanks = {request: draft.blank for request, draft in drafts.items() if draft.blank}
        return Proposal(guesses, usual, 0 if is_done else max(0, usual - elapsed), held, blanks)


def _step_shape(lanes: Sequence[Lane]) -> tuple[int, int]:
    """The rows and keys that a usual step is booked under."""
    return len(lanes) + 1, max(len(lane.tokens) for lane in lanes)
