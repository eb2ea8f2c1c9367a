"""Guesses from the conversation itself: what followed the last time that the text ended this way."""

from collections.abc import Iterable
from typing import NamedTuple


class Match(NamedTuple):
    """The longest ending of some text that occurs in the conversation with something after it."""

    state: int
    length: int


class Lookup:
    """A suffix automaton. Adding a token, and following a guess, take constant time on average."""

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
        if not match.length:
            return []
        return [token for token, _ in zip(reversed(self._next[match.state]), range(most), strict=False)]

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
