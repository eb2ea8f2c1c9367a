"""Decides whom to ask for guesses, and which to check, by what gives the most tokens a second.

Guesses never change a reply, so everything here is free to depend on timing.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np

from specgui.backends.base import Backend, Result
from specgui.events import Origin
from specgui.sampling.filters import Floats
from specgui.speculation.budget import Account, Budget, Prices
from specgui.speculation.costs import PassCosts
from specgui.speculation.drafter import Drafter, Guesses, Outcome, Request, is_optional
from specgui.speculation.guidance import Guide
from specgui.speculation.odds import Odds
from specgui.speculation.tree import ROOT, Grower, Tree

SURE = 0.88  # above this chance for the next token, a dearer drafter could add little
# Only a size that runs has its cost corrected. So now and then rows are priced as if they were cheaper, or dearer.
PROBE_EVERY, PROBES = 12, (2 / 3, 3 / 2)
VALUE = attrgetter("next_value")


@dataclass
class Round:
    """One step's guessing, kept until its outcome is known."""

    requests: int = 0
    rows: int = 0  # in the pass before any guess
    keys: float = 0
    trees: dict[Request, Tree] = field(default_factory=dict)
    sources: defaultdict[Request, dict[Origin, Guesses]] = field(default_factory=lambda: defaultdict(dict))
    unaided: set[Request] = field(default_factory=set)  # those that a drafter left out, since it would not pay
    held: object = None
    blanks: dict[Request, int] = field(default_factory=dict)
    draft_seconds: float = 0
    queued_seconds: float = 0  # of those, what the device had still to do
    usual_seconds: dict[Origin, float] = field(default_factory=dict)  # of each drafter that takes time
    accepted: list[Origin] = field(default_factory=list)


class Speculator:
    def __init__(self, target: Backend, costs: PassCosts, drafters: Sequence[Drafter]) -> None:
        """`drafters` go from the cheapest and weakest to the strongest."""
        self.drafters = {drafter.origin: drafter for drafter in drafters}
        self._target, self._costs, self._odds = target, costs, Odds()
        self._accounts = defaultdict[Origin, Account](Account)
        self._gain = 1.5  # lately: tokens a second, as a multiple of plain decoding's
        self._steps = 0
        most_rows = round(max(PROBES) * target.capacity.decode_rows)
        self._padded_rows = np.array([target.padded_rows(rows) for rows in range(most_rows + 1)])

    def add(self, strongest: Drafter) -> None:
        self.drafters[strongest.origin] = strongest

    def guess(self, requests: Sequence[Request], free_slots: int) -> Round:
        """`requests` are all that are in the next pass, each with one row for each of its lanes."""
        rows = sum(len(request.lanes) for request in requests)
        round_ = Round(len(requests), rows, sum(len(request.lanes[0].tokens) for request in requests) / len(requests))
        room = min(self._target.capacity.decode_rows, free_slots) - rows
        wanting = [r for r in requests if r.sampler.settings.speculation != "off" and r.guess_depth > 0]
        if room <= 0 or not wanting:
            return round_
        rate = self._gain * rows / self._seconds(rows, round_)
        self._steps += 1
        scale = 1 if self._steps % PROBE_EVERY else PROBES[self._steps // PROBE_EVERY % len(PROBES)]
        sizes = self._padded_rows[np.rint(scale * np.arange(rows, rows + room + 1)).astype(int)]
        prices = Prices(self._costs.seconds_of_each(sizes, round_.keys).tolist(), rate)
        self._ask(wanting, round_, prices.hurdles(), rate, room)
        self._grow(round_, prices, room, len({request.tenant for request in requests}))
        return round_

    def reveal(self, round_: Round, result: Result) -> None:
        """Take in the guesses that had stayed on the device."""
        for request, tree in round_.trees.items():
            if request in round_.blanks:
                tree.fill(iter(result.placed.get(round_.blanks[request], ())), self._odds)
            elif result.held:
                tree.reveal(result.held)
        if (spared := 1 - result.share_drafted) > 0:
            round_.draft_seconds -= min(round_.queued_seconds, spared * round_.usual_seconds["draft"])
            round_.usual_seconds["draft"] *= result.share_drafted

    def observe(
        self,
        round_: Round,
        request: Request,
        path: Sequence[int],
        tokens: Sequence[int],
        logits: Callable[[int], Floats],
    ) -> None:
        """`tokens` were decided along this `path` of its tree's nodes. `logits` are the root's, then the nodes'."""
        if not (tree := round_.trees.get(request)):
            return
        for parent, token in zip([ROOT, *path], tokens, strict=False):
            for node in tree.weighed.get(parent, ()):
                self._odds.learn(node.evidence, node.token == token)
        round_.accepted += [tree.nodes[index].origin for index in path]
        outcome = Outcome([(), *(node.path for node in tree.nodes)], tree.nodes[path[-1]].path if path else (), logits)
        for origin in round_.sources[request].keys() & self.drafters.keys():
            self.drafters[origin].observe(request, outcome)

    def settle(self, round_: Round, pass_seconds: float) -> None:
        """Learn what the pass cost, and whether each drafter paid for its time and its rows."""
        origins = [node.origin for request, tree in round_.trees.items() for node in tree.nodes for _ in request.lanes]
        rows = round_.rows + len(origins)
        self._costs.observe(self._target.padded_rows(rows), round_.keys, pass_seconds)
        seconds, plain_token = self._seconds(rows, round_), self.plain_seconds(round_) / round_.requests
        if round_.trees:
            tokens, elapsed = round_.requests + len(round_.accepted), seconds + sum(round_.usual_seconds.values())
            self._gain += 0.1 * (max(1, tokens * plain_token / elapsed) - self._gain)
        for origin, drafting in round_.usual_seconds.items():
            checking = seconds - self._seconds(rows - origins.count(origin), round_)
            self._accounts[origin].book(round_.accepted.count(origin) - (drafting + checking) / plain_token)

    def release(self, request: Request) -> None:
        for drafter in self.drafters.values():
            drafter.release(request)

    def plain_seconds(self, round_: Round) -> float:
        """What its pass would have cost with no guesses."""
        return self._seconds(round_.rows, round_)

    def _seconds(self, rows: int, round_: Round) -> float:
        return self._costs.seconds(self._target.padded_rows(rows), round_.keys)

    def _ask(self, requests: Sequence[Request], round_: Round, hurdles: list[float], rate: float, room: int) -> None:
        guides = {r: Guide(c) for r in requests if (c := r.sampler.constraint) and c.is_strict}
        hints: dict[Request, Guesses] = {request: guide.forced for request, guide in guides.items()}
        for request, forced in hints.items():
            round_.sources[request]["grammar"] = forced
        for origin, drafter in self.drafters.items():
            is_resting, asked = self._accounts[origin].sits_out(), []
            for request in requests:
                if request.sampler.settings.speculation not in ("auto", origin):
                    continue
                has_guesses = request in round_.sources
                if is_optional(request) and has_guesses and self._grower(request, round_).next_value > SURE:
                    continue
                if is_optional(request) and is_resting:
                    round_.unaided.add(request)
                else:
                    asked.append(request)
            if not asked:
                continue
            fixed = min(room, sum(request.sampler.settings.draft_tokens for request in asked))
            budget = Budget([0] * fixed, 0) if fixed else Budget(hurdles, rate, partial(self._odds.chance_of, origin))
            started = time.perf_counter()
            proposal = drafter.propose(asked, budget, hints)
            if proposal.seconds:
                round_.draft_seconds += time.perf_counter() - started + proposal.queued_seconds
                round_.queued_seconds += proposal.queued_seconds
                round_.usual_seconds[origin] = proposal.seconds
            round_.blanks |= proposal.blanks
            round_.unaided.update(request for request in asked if request not in proposal.guesses)
            round_.held = round_.held if proposal.held is None else proposal.held
            for request, guesses in proposal.guesses.items():
                if _is_drawn(guesses):  # a chain for rejection sampling must stay a chain
                    round_.sources[request].clear()
                elif request in guides:
                    guesses = guides[request].pruning(guesses)
                round_.sources[request][origin] = guesses
                hints[request] = guides[request].leading(guesses) if request in guides else guesses

    def _grower(self, request: Request, round_: Round) -> Grower:
        return Grower(round_.sources[request], self._odds, request.guess_depth, round_.blanks.get(request))

    def _grow(self, round_: Round, prices: Prices, room: int, tenants: int) -> None:
        """Grow the trees, best guess first, and cut them back to the size that pays best."""
        priced, rows = dict[Grower, int](), 0
        # A tree of a fixed size is not priced, so it may take only its tenant's part of the rows.
        allowed = {request.tenant: room // tenants for request in round_.sources}
        for request, sources in round_.sources.items():
            grower, size = self._grower(request, round_), request.sampler.settings.draft_tokens
            lanes = len(request.lanes)
            round_.trees[request] = grower.tree
            # Whether a drawn token is checked may not depend on which it is, or the distribution shifts.
            if not (size or any(map(_is_drawn, sources.values()))):
                priced[grower] = lanes
                continue
            while grower.next_value and len(grower.tree.nodes) < (size or room) and lanes <= allowed[request.tenant]:
                grower.grow()
                allowed[request.tenant] -= lanes
                rows += lanes
        grown: list[Tree] = []

        def offers() -> Iterator[tuple[float, int]]:
            while priced:
                grower = max(priced, key=VALUE)
                if not (value := grower.next_value):
                    return
                grower.grow()
                grown.append(grower.tree)
                yield value, priced[grower]

        kept = prices.best_count(offers(), rows)
        for tree in grown[kept:]:
            tree.nodes.pop()


def _is_drawn(guesses: Guesses) -> bool:
    return any(guess.drawn_with for guess in guesses(()))
