"""Decides what to guess, and how much, by what gives the most tokens a second.

Guesses never change a reply, so everything here is free to depend on timing.
"""

import time
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specgui.backends.base import FIRST_CHOICE, Backend, Effort, Guess, Proposal
from specgui.backends.cpu.factory import DECODE_ROWS
from specgui.engine.reply import Reply
from specgui.engine.scheduler import Work
from specgui.sampling.filters import Floats
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_lane import DraftLane
from specgui.speculation.draft_model import DraftModel
from specgui.speculation.odds import Odds, weigh
from specgui.speculation.tree import ROOT, Grower

LEAST_VALUE = 0.005  # a row is never quite free
CHEAP_TREE, DEAREST_TREE = 0.5, 1.2  # in tokens: what its rows may cost if the draft is taken on trust, and if sure
SURE_LOOKUP = 0.88  # above this chance, the draft model could add little
LIKELY_REPLY = 200  # tokens over which the draft's reading of a prompt has to pay off


@dataclass
class Round:
    """One step's guessing, kept until its outcome is known."""

    rows: int  # in the pass before any guess
    keys: float
    started: float
    prices: list[float] = field(default_factory=list)  # in tokens, of a pass of each size: one draw for all choices
    held: object = None
    draft_seconds: float = 0
    usual_draft_seconds: float = 0  # what its steps would take with no stall, and no prompt to read
    modelled: list[Reply] = field(default_factory=list)
    won_by_model: int = 0


class Speculator:
    def __init__(self, target: Backend, costs: PassCosts, model: DraftModel | None) -> None:
        self.model = model
        self._target, self._costs = target, costs
        self._odds = Odds()
        self._gain = 1.5  # lately: tokens a second, as a multiple of plain decoding's

    def guess(self, works: Sequence[Work], free_slots: int) -> Round:
        """Give each work its tree. A pass that reads a prompt has no cheap rows, and gets none."""
        rows = sum(sum(work.counts) for work in works)
        round_ = Round(rows, sum(len(work.reply.lanes[0].tokens) for work in works) / len(works), time.perf_counter())
        room = min(DECODE_ROWS, free_slots) - rows
        wanting = [w for w in works if w.reply.sampler.settings.speculation != "off" and w.reply.guess_depth > 0]
        if room <= 0 or not wanting or not all(work.is_decoding for work in works):
            return round_
        rate, seconds = self._rate(round_), self._costs.plausible(round_.keys)
        round_.prices = [rate * seconds[self._target.padded_rows(size)] for size in range(rows + room + 1)]
        guesses = self._ask_model([work.reply for work in wanting], round_, room)
        growers = {work.reply: self._grower(work.reply, guesses.get(work.reply, [])) for work in wanting}
        self._fill(growers, round_, room, len({work.reply.tenant for work in works}))
        for work in wanting:
            work.tree = growers[work.reply].tree
        return round_

    def learn_tree(
        self, work: Work, path: Sequence[int], tokens: Sequence[int], round_: Round, logits: Callable[[int], Floats]
    ) -> None:
        """`tokens` were decided along `path`, which starts below the root. `logits` are the root's, then the nodes'."""
        for parent, token in zip([ROOT, *path], tokens, strict=False):
            for node in work.tree.weighed.get(parent, ()):
                self._odds.learn(node.evidence, node.token == token)
        round_.won_by_model += sum(work.tree.nodes[index].origin == "draft" for index in path)
        if lane := work.reply.draft_lane:
            for token in tokens:
                lane.append(token)
            if work.reply in round_.modelled:
                lane.learn(work.tree, path, logits)

    def learn_step(self, works: Sequence[Work], round_: Round, tokens: int, pass_seconds: float) -> None:
        if not all(work.is_decoding for work in works):
            return
        rows = round_.rows + sum(len(work.tree.nodes) * len(work.reply.lanes) for work in works)
        self._costs.observe(self._target.padded_rows(rows), round_.keys, pass_seconds)
        plain = self._seconds(round_.rows, round_) / len(works)  # for one token
        if any(work.tree.weighed for work in works):
            elapsed = self._seconds(rows, round_) + round_.usual_draft_seconds
            self._gain += 0.1 * (max(1, tokens * plain / elapsed) - self._gain)
        if self.model and round_.modelled:
            model_rows = sum(node.origin == "draft" for work in works for node in work.tree.nodes)
            extra = self._seconds(rows, round_) - self._seconds(rows - model_rows, round_)
            self.model.account.book(round_.won_by_model - (round_.usual_draft_seconds + extra) / plain)

    def _seconds(self, rows: int, round_: Round) -> float:
        return self._costs.seconds(self._target.padded_rows(rows), round_.keys)

    def _rate(self, round_: Round) -> float:
        """Tokens a second: the price of time."""
        return self._gain * round_.rows / self._seconds(round_.rows, round_)

    def _grower(self, reply: Reply, guesses: Sequence[Guess]) -> Grower:
        # A chain that was drawn for rejection sampling must stay a chain.
        looks_up = reply.sampler.settings.speculation != "draft" and not (guesses and guesses[0].drawn_with)
        if looks_up:
            reply.lookup.extend(reply.sampler.history[reply.lookup.size :])
        return Grower(guesses, reply.lookup if looks_up else None, self._odds, reply.guess_depth)

    def _fill(self, growers: dict[Reply, Grower], round_: Round, room: int, tenants: int) -> None:
        """Grow the trees, best guess first, and cut them back to the size that pays best."""
        rows, sized = round_.rows, {}
        # A tree of a fixed size is not priced, so it may take only its tenant's part of the rows.
        allowed = {reply.tenant: room // tenants for reply in growers}
        for reply, grower in growers.items():
            settings, cost = reply.sampler.settings, len(reply.lanes)
            # Whether a drawn token is checked may not depend on which it is, or the distribution shifts.
            drawn = settings.acceptance == "rejection" and reply in round_.modelled
            if not (settings.draft_tokens or drawn):
                sized[reply] = grower
                continue
            size = settings.draft_tokens or room
            while grower.next_value and len(grower.tree.nodes) < size and cost <= allowed[reply.tenant]:
                grower.grow()
                allowed[reply.tenant] -= cost
                rows, room = rows + cost, room - cost
        value, order, sizes, prices = 0.0, list[Grower](), [rows], round_.prices
        best_count, best_profit = 0, -prices[rows]
        while sized:
            reply, grower = max(sized.items(), key=lambda item: item[1].next_value)
            cost = len(reply.lanes)
            if grower.next_value < LEAST_VALUE or cost > room:
                break
            worth = grower.next_value - LEAST_VALUE
            value, rows, room = value + worth, rows + cost, room - cost
            grower.grow()
            order.append(grower)
            sizes.append(rows)
            if value - prices[rows] > best_profit:
                best_count, best_profit = len(order), value - prices[rows]
            elif all(value + worth * more - price <= best_profit for more, price in enumerate(prices[rows:])):
                break  # later guesses are worth no more than this one
        if self._costs.may_be_much_cheaper(sizes[best_count // 2], sizes[best_count]):
            best_count //= 2
        for grower in order[best_count:]:
            grower.tree.nodes.pop()

    def _ask_model(self, replies: list[Reply], round_: Round, room: int) -> dict[Reply, list[Guess]]:
        if not (model := self.model):
            return {}
        started = time.perf_counter()
        lanes = self._lanes_to_draft(model, replies, round_)
        if not lanes:
            return {}
        effort = self._effort(model, lanes, round_, room)
        depths = []
        for reply in lanes:
            settings = reply.sampler.settings
            planned = effort.likely_depth if settings.acceptance == "rejection" else len(effort.prices)
            depths.append(min(reply.guess_depth, settings.draft_tokens or planned))
        round_.modelled = list(lanes)
        model.catch_up(list(lanes.values()))
        reading = time.perf_counter() - started
        proposal: Proposal = model.propose(lanes, depths, effort)
        round_.held, round_.draft_seconds = proposal.held, time.perf_counter() - started
        round_.usual_draft_seconds = proposal.steps * model.step_seconds(lanes.values())
        if model.backend.asynchronous:  # the device is still at it, so the clock has not seen the cost
            round_.draft_seconds = max(round_.draft_seconds, reading + round_.usual_draft_seconds)
        return dict(zip(lanes, proposal.guesses, strict=True))

    def _lanes_to_draft(self, model: DraftModel, replies: list[Reply], round_: Round) -> dict[Reply, DraftLane]:
        lanes: dict[Reply, DraftLane] = {}
        resting, model.account.rest = model.account.rest > 0, max(0, model.account.rest - 1)
        saving = _likely_saving(self._seconds(round_.rows, round_), model.seconds(1, 0)) / round_.rows
        for reply in replies:
            settings = reply.sampler.settings
            optional = settings.speculation == "auto" and not settings.draft_tokens
            if settings.speculation == "lookup" or (optional and self._grower(reply, []).next_value > SURE_LOOKUP):
                continue
            if optional and resting:
                reply.tally.draft_rests += 1
                continue
            lane = model.follow(reply)
            reading = model.seconds(lane.pending, len(lane.tokens) / 2) - model.seconds(1, 0)
            if optional and reading > saving * min(LIKELY_REPLY, reply.max_tokens - reply.written):
                reply.tally.draft_rests += 1
                continue
            if lane.pending + sum(other.pending for other in lanes.values()) < model.pool.available:
                lanes[reply] = lane
            else:
                reply.release_draft()
        return lanes

    def _effort(self, model: DraftModel, lanes: dict[Reply, DraftLane], round_: Round, room: int) -> Effort:
        if fixed := [reply.sampler.settings.draft_tokens for reply in lanes if reply.sampler.settings.draft_tokens]:
            return Effort([0] * min(room, sum(fixed)), 0, model.row_share, max(fixed))
        base, *larger = round_.prices[round_.rows :]
        prices = [max(count * LEAST_VALUE, price - base) for count, price in enumerate(larger, 1)]
        del prices[bisect(prices, DEAREST_TREE) + 1 :]
        step_cost, cheap = self._rate(round_) * model.step_seconds(lanes.values()), max(1, bisect(prices, CHEAP_TREE))
        chance, row_cost, depth = self._odds.of(weigh(FIRST_CHOICE, 0, None, 0)), prices[cheap - 1] / cheap, 1
        while depth * len(lanes) < cheap and len(lanes) * (chance ** (depth + 1) - row_cost) > step_cost:
            depth += 1
        return Effort(prices, step_cost, model.row_share, depth)


def _likely_saving(pass_seconds: float, draft_seconds: float) -> float:
    """A cautious guess at the seconds that a draft model saves on each token. Never 0, so that it gets a try."""
    chains = ((pass_seconds + n * draft_seconds) / sum(FIRST_CHOICE**i for i in range(n + 1)) for n in (1, 2, 4))
    return max(0.02 * pass_seconds, 0.6 * (pass_seconds - min(chains)))
