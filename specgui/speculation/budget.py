"""The price of a tree. Everything is counted in tokens: a guess is worth its chance of being accepted, and time
costs the tokens that it would otherwise have given."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

LEAST_VALUE = 0.005  # a row is never quite free
DEAREST_TREE = 1.2  # drafting for a tree that costs more seldom pays


@dataclass(frozen=True)
class Budget:
    """How hard a drafter should try."""

    hurdles: Sequence[float]  # what the best guess must be worth to get a row, then the second best, and so on
    tokens_per_second: float  # the price of the drafter's own time
    chance_of: Callable[[float], float] = float  # how often a guess with this confidence has been right lately

    def entry_value(self, values: Iterable[float]) -> float:
        """What one more guess must be worth to get a row, by ousting one of these or by paying for its own."""
        best = math.inf
        for value, hurdle in zip([*sorted(values, reverse=True), 0], self.hurdles, strict=False):
            if value <= hurdle:
                return min(best, hurdle)
            best = value
        return best


class Prices:
    """Of a pass with 0, 1, 2... more rows than it must have."""

    def __init__(self, seconds: Sequence[float], tokens_per_second: float) -> None:
        self._prices = [tokens_per_second * (each - seconds[0]) for each in seconds]

    def hurdles(self) -> list[float]:
        """Rows that come in a block, as a kernel's tile or a graph's bucket does, share its price."""
        prices, hurdles = self._prices[: bisect(self._prices, DEAREST_TREE) + 1], list[float]()
        while (start := len(hurdles)) < len(prices) - 1:
            each, rows = min(((price - prices[start]) / n, n) for n, price in enumerate(prices[start + 1 :], 1))
            hurdles += [max(LEAST_VALUE, each)] * rows
        return hurdles

    def best_count(self, offers: Iterator[tuple[float, int]], rows: int) -> int:
        """How many to take of these guesses, best first, each with its value and its rows. `rows` are taken already."""
        total, best_count, best_profit = 0.0, 0, -self._prices[rows]
        for count, (value, more_rows) in enumerate(offers, 1):
            worth = value - LEAST_VALUE
            total, rows = total + worth, rows + more_rows
            if worth < 0 or rows >= len(self._prices):
                break
            if total - self._prices[rows] > best_profit:
                best_count, best_profit = count, total - self._prices[rows]
            elif all(total + worth * more - price <= best_profit for more, price in enumerate(self._prices[rows:])):
                break  # later guesses are worth no more than this one
        return best_count


class Account:
    """Tokens that a drafter has won, less those that its time would have given.

    In debt, it rests. Each rest that follows a failed retry is twice as long.
    """

    SAVINGS, DEBT, SHORTEST_REST, LONGEST_REST = 12, 1.5, 16, 512
    OPENING_CREDIT = 2.0  # or a good drafter is rested for a few early misses

    def __init__(self) -> None:
        self._balance, self._rest, self._next_rest = self.OPENING_CREDIT, 0, self.SHORTEST_REST

    def sits_out(self) -> bool:
        """Ask once in each step."""
        self._rest -= 1
        return self._rest >= 0

    def book(self, tokens: float) -> None:
        self._balance = min(self.SAVINGS, self._balance + tokens)
        if self._balance == self.SAVINGS:
            self._next_rest = self.SHORTEST_REST
        elif self._balance < -self.DEBT:
            # A deep debt, as from a slow draft, earns a rest that is long in proportion.
            self._rest = min(self.LONGEST_REST, round(self._next_rest * -self._balance / self.DEBT))
            self._balance, self._next_rest = 0, min(self.LONGEST_REST, 2 * self._next_rest)
