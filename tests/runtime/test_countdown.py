"""The time left while a prompt is read, on a made-up clock."""

import pytest

from specgui import Progress
from specgui.runtime.countdown import Countdown


def seconds_for(tokens):
    return tokens / 200 + (tokens / 1000) ** 2  # attention makes the second term


def test_it_foresees_that_later_tokens_cost_more_and_ignores_the_queue_and_the_cache():
    countdown = Countdown()
    countdown.add(Progress(sample=0, computed=0, total=8000, place=1), -500)
    for computed in range(1000, 3001, 250):
        assert (str(countdown) == "") == (computed <= 1750)
        countdown.add(Progress(sample=0, computed=computed, total=8000), seconds_for(computed))
    assert countdown.seconds_left == pytest.approx(seconds_for(8000) - seconds_for(3000))
    assert str(countdown) == "about 80 s left"
