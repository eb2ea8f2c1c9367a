"""The price of a tree, against trying every size."""

import random
from itertools import accumulate

import pytest

from specgui.speculation.budget import LEAST_VALUE, Prices


def made_up(seed):
    """Seconds with flat stretches and steps, and the values of guesses, best first."""
    chance = random.Random(seed)
    rises = [chance.choice([0, 0, 0.01, 0.05, 0.3]) for _ in range(chance.randint(1, 30))]
    return [*accumulate(rises, initial=1)], sorted((chance.random() ** 3 for _ in range(40)), reverse=True)


def test_the_size_that_is_chosen_pays_best():
    for seconds, values in map(made_up, range(500)):
        profits = [sum(values[:count]) - count * LEAST_VALUE - 2 * each for count, each in enumerate(seconds)]
        chosen = Prices(seconds, 2).best_count(((value, 1) for value in values), 0)
        assert profits[chosen] == pytest.approx(max(profits))


def test_hurdles_never_fall_and_add_up_to_the_price():
    for seconds, _ in map(made_up, range(500)):
        hurdles = Prices(seconds, 2).hurdles()
        assert hurdles and hurdles == pytest.approx(sorted(hurdles))
        assert sum(hurdles) == pytest.approx(2 * (seconds[len(hurdles)] - 1), abs=LEAST_VALUE * len(hurdles) + 1e-9)
