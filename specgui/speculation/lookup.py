"""Guesses from the conversation itself: what followed the last time that the text ended this way."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import islice
from typing import NamedTuple

from specgui.events import Origin
from specgui.speculation.budget import Budget
from specgui.speculation.drafter import Guess, Guesses, Outcome, Path, Proposal, Request

BRANCHES = 2
# About how often a repeat goes on, once it is at least this long.
LENGTHS, CHANCES = (1, 2, 3, 4, 6, 10, 20), (0, 0.15, 0.3, 0.45, 0.55, 0.68, 0.8, 0.92)


class Match(NamedTuple):
    """The longest ending of some text that occurs in the conversation with something after it."""

    state: int
    length: int


class SuffixAutomaton:
    """Adding a token, and following a guess, take constant time on average."""

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]
        self._last = 0

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.size += 1
            state, self._last = self._last, self._add_state({}, 0, self.size)
            while state >= 0 and token not in self._next[state]:
                self._next[state][token] = self._last
                state = self._link[state]
            if state >= 0:
                # Move the token to the end, so that followers stay in order of their latest use.
                self._next[state][token] = self._next[state].pop(token)
                self._link[self._last] = self._split(state, token)

    def ending(self) -> Match:
        return self._with_followers(Match(self._last, self.size))

    def after(self, match: Match, token: int) -> Match:
        state, length = match
        while state and token not in self._next[state]:
            state = self._link[state]
            length = self._length[state]
        if token not in self._next[state]:
            return Match(0, 0)
        return self._with_followers(Match(self._next[state][token], length + 1))

    def followers(self, match: Match, most: int) -> list[int]:
        """Tokens that have followed the match, latest first."""
        return list(islice(reversed(self._next[match.state]), most)) if match.length else []

    def _with_followers(self, match: Match) -> Match:
        while match.state and not self._next[match.state]:
            shorter = self._link[match.state]
            match = Match(shorter, self._length[shorter])
        return match

    def _add_state(self, following: dict[int, int], link: int, length: int) -> int:
        self._next.append(following)
        self._link.append(link)
        self._length.append(length)
        return len(self._next) - 1

    def _split(self, state: int, token: int) -> int:
        """The state whose longest string is exactly `state`'s, then `token`."""
        whole = self._next[state][token]
        if self._length[whole] == self._length[state] + 1:
            return whole
        part = self._link[whole] = self._add_state(dict(self._next[whole]), self._link[whole], self._length[state] + 1)
        while state >= 0 and self._next[state].get(token) == whole:
            self._next[state][token] = part
            state = self._link[state]
        return part


class LookupDrafter:
    origin: Origin = "lookup"

    def __init__(self) -> None:
        self._automata: defaultdict[Request, SuffixAutomaton] = defaultdict(SuffixAutomaton)

    def propose(self, requests: Sequence[Request], budget: Budget, hints: Mapping[Request, Guesses]) -> Proposal:
        return Proposal({request: self._guesses(request) for request in requests})

    def observe(self, request: Request, outcome: Outcome) -> None:
        """The history has all that it needs."""

    def release(self, request: Request) -> None:
        self._automata.pop(request, None)

    def _guesses(self, request: Request) -> Guesses:
        automaton = self._automata[request]
        automaton.extend(request.sampler.history[automaton.size :])
        return partial(_guesses_after, automaton, {(): automaton.ending()})


def _guesses_after(automaton: SuffixAutomaton, matches: dict[Path, Match], path: Path) -> list[Guess]:
    known = len(path)
    while path[:known] not in matches:
        known -= 1
    match = matches[path] = reduce(automaton.after, path[known:], matches[path[:known]])
    tokens, chance = automaton.followers(match, BRANCHES), CHANCES[bisect(LENGTHS, match.length)]
    return [Guess(token, chance / len(tokens) / rank) for rank, token in enumerate(tokens, 1)]
