"""Runs the draft model for replies, and keeps track of whether it pays."""

import time
from collections.abc import Collection, Sequence

from specgui.backends.base import Backend, DraftRequest, Effort, Proposal, Segment
from specgui.backends.cpu.factory import DECODE_ROWS
from specgui.cache.slots import Lane, SlotPool
from specgui.engine.reply import Reply
from specgui.sampling.noise import Purpose
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_lane import DraftLane

SPARE_SLOTS = 64
OPENING_ROWS = 16
# Of a long prompt the draft reads the end, and enough of the opening to get past a system prompt to what is asked.
# More would help it a little, but the reply stands still meanwhile, and may be short. So it reads for the time of two
# of the target's passes, within these limits.
OPENING, CUT_STEP, LEAST_READ, WIDEST_VIEW, READING_PASSES = 128, 64, 256, 896, 2


class Account:
    """Tokens that the draft has won, less those that its time would have given.

    In debt, it rests. Each rest that follows a failed retry is twice as long.
    """

    SAVINGS, DEBT, SHORTEST_REST, LONGEST_REST = 12, 1.5, 16, 512
    OPENING_CREDIT = 2.0  # or a good draft is rested for a few early misses

    def __init__(self) -> None:
        self.rest = 0  # steps still to sit out
        self._balance = self.OPENING_CREDIT
        self._next_rest = self.SHORTEST_REST

    def book(self, tokens: float) -> None:
        self._balance = min(self.SAVINGS, self._balance + tokens)
        if self._balance == self.SAVINGS:
            self._next_rest = self.SHORTEST_REST
        elif self._balance < -self.DEBT:
            # A deep debt, as from a slow draft, earns a rest that is long in proportion.
            self.rest = min(self.LONGEST_REST, round(self._next_rest * -self._balance / self.DEBT))
            self._balance, self._next_rest = 0, min(self.LONGEST_REST, 2 * self._next_rest)


class DraftModel:
    def __init__(self, backend: Backend, costs: PassCosts, target_costs: PassCosts, vocabulary: int) -> None:
        self.backend, self._costs, self._target_costs = backend, costs, target_costs
        self._usual_pass = target_costs.seconds(8, 0)
        self.row_share = (costs.seconds(8, 0) / costs.seconds(2, 0) - 1) / 6  # of a step, for one more row
        self.pool = SlotPool(backend.capacity.slots)
        self.account = Account()
        # Models may pad one vocabulary to different sizes.
        self._vocabulary = min(vocabulary, backend.config.vocabulary)

    def seconds(self, rows: int, keys: float) -> float:
        """It is kept in proportion to the target's, so that it follows the machine's pace while the draft rests."""
        return self._costs.seconds(rows, keys) * self._target_costs.seconds(8, 0) / self._usual_pass

    def step_seconds(self, lanes: Collection[Lane]) -> float:
        return self.seconds(*_step_shape(lanes))

    def follow(self, reply: Reply) -> DraftLane:
        """The draft's view of the reply, with whatever is cached taken up."""
        if reply.draft_lane and len(reply.draft_lane.tokens) >= self.backend.capacity.context:
            reply.release_draft()
        reply.draft_lane = reply.draft_lane or self._widest_cheap_view(reply)
        reply.draft_lane.take_up_cached()
        return reply.draft_lane

    def catch_up(self, lanes: Sequence[Lane]) -> None:
        """Read long backlogs, such as prompts, leaving what one small pass can take."""
        chunk = self.backend.capacity.chunk
        for lane in lanes:
            lane.take_up_cached()  # another sample may just have computed the same prompt
            while lane.pending > max(1, min(chunk, OPENING_ROWS) // len(lanes)):
                count, start = min(chunk, lane.pending - 1), len(lane.slots)
                slots, started = self.pool.take(count), time.perf_counter()
                self.backend.forward([Segment.chain(lane.slots, lane.tokens[start : start + count], slots, 0)])
                self._observe(count, start + count / 2, time.perf_counter() - started)
                lane.commit(slots)

    def propose(self, lanes: dict[Reply, DraftLane], depths: Sequence[int], effort: Effort) -> Proposal:
        """The lanes have been caught up, and the pool has room for what they still have pending."""
        requests = []
        for (reply, lane), depth in zip(lanes.items(), depths, strict=True):
            opening = Segment.chain(lane.slots, lane.tokens[len(lane.slots) :], self.pool.take(lane.pending), 1)
            sampler = reply.sampler
            chain = sampler.settings.acceptance == "rejection"
            # Rejection sampling needs the draft's draw to be independent of the target's.
            rule = sampler.rule(Purpose.PROPOSE if chain else Purpose.DRAW)
            depth = min(depth, self.backend.capacity.context - len(lane.tokens))
            # So it gets no precedents: they bear traces of the noise that drew rejected guesses, which is used again.
            if not (chain or lane.precedents):
                lane.precedents = self.backend.new_precedents(self._vocabulary)
            unread = lane.unread[: DECODE_ROWS // len(lanes) - 1]
            request = DraftRequest(
                opening, rule, depth, chain, sampler.adjustment, lane.tokens, lane.precedents, unread
            )
            requests.append(request)
        spare = self.pool.take(min(SPARE_SLOTS, self.pool.available))
        started = time.perf_counter()
        proposal = self.backend.draft(requests, spare, effort, self._vocabulary)
        if not self.backend.asynchronous:
            self._observe(*_step_shape(lanes.values()), (time.perf_counter() - started) / proposal.steps)
        read = [{guess.slot for guess in guesses if guess.slot is not None} for guesses in proposal.guesses]
        self.pool.release(list(set(spare).difference(*read)))
        for lane, request, slots in zip(lanes.values(), requests, read, strict=True):
            lane.commit(request.opening.slots)
            lane.hold_guesses(slots)
        return proposal

    def _widest_cheap_view(self, reply: Reply) -> DraftLane:
        """The cut moves in steps, so that the next turn finds this one's view cached."""
        tokens, context = reply.lanes[0].tokens, self.backend.capacity.context
        opening, step, widest = min(OPENING, context // 8), min(CUT_STEP, context // 8), min(WIDEST_VIEW, context // 2)
        token_seconds = self.seconds(self.backend.capacity.chunk, 0) / self.backend.capacity.chunk
        affordable = max(LEAST_READ, READING_PASSES * self._target_costs.seconds(1, 0) / token_seconds)
        cut = max(0, len(tokens) - widest + step - 1) // step * step
        while True:
            lane = DraftLane(self.pool, tokens[:opening] + tokens[opening + cut :], reply.namespace, self._vocabulary)
            lane.take_up_cached()
            # Every view shares the opening, so having that cached is no reason to prefer a wider one.
            if min(len(lane.tokens), lane.pending + opening) <= affordable:
                return lane
            lane.release()
            cut += step

    def _observe(self, rows: int, keys: float, seconds: float) -> None:
        self._costs.observe(rows, keys, seconds * self._usual_pass / self._target_costs.seconds(8, 0))


def _step_shape(lanes: Collection[Lane]) -> tuple[int, int]:
    """The rows and keys that a usual step is booked under."""
    return len(lanes) + 1, max(len(lane.tokens) for lane in lanes)
