"""Any drafter can join through the protocol, and none can change a reply."""

import random
from collections import Counter

import pytest
from support import answers, ask, assert_all_slots_free, engine_of, eventually, user

from specgui import Settings
from specgui.speculation.drafter import Guess, Proposal
from specgui.speculation.lookup import LookupDrafter
from specgui.speculation.speculator import Speculator

CHAT = {"max_tokens": 60, "ban_eos_token": True, "draft_tokens": 6}


class Recalling:
    """Knows the reply, and is wrong about it in this share of places."""

    origin = "draft"

    def __init__(self, reply, wrong):
        self.reply, self.wrong, self.chance = reply, wrong, random.Random(0)
        self.calls, self.open = Counter(), set()

    def propose(self, requests, budget, hints):
        self.calls["propose"] += len(requests)
        self.open.update(requests)
        assert set(hints) == set(requests)
        for lane in (request.lanes[0] for request in requests):
            assert len(set(lane.slots)) == len(lane.tokens) - 1
        return Proposal({request: self.guesses(request.sampler.position) for request in requests})

    def guesses(self, position):
        def after(path):
            if self.chance.random() < self.wrong:
                return [Guess(token, self.chance.random()) for token in self.chance.sample(range(320), 3)]
            return [Guess(token, 0.9) for token in self.reply[position + len(path) :][:1]]

        return after

    def observe(self, request, outcome):
        self.calls["observe"] += 1
        self.calls["accepted"] += len(outcome.accepted)
        assert outcome.accepted in outcome.checked and len(outcome.logits(len(outcome.checked) - 1)) == 320
        assert all(path[:-1] in outcome.checked[:row] for row, path in enumerate(outcome.checked) if row)

    def release(self, request):
        self.open.discard(request)


@pytest.fixture
def with_drafter(generator, monkeypatch):
    def install(drafter):
        engine = engine_of(generator)
        monkeypatch.setattr(
            engine, "speculator", Speculator(engine.target, engine.speculator._costs, [LookupDrafter(), drafter])
        )
        return drafter

    yield install
    monkeypatch.undo()
    assert_all_slots_free(generator)


@pytest.mark.parametrize("wrong", [0, 0.3, 1])
def test_a_drafter_changes_only_the_number_of_passes(generator, with_drafter, wrong):
    plain = ask(generator, speculation="off", **CHAT)
    drafter = with_drafter(Recalling(plain.ids, wrong))
    helped = ask(generator, **CHAT)
    assert helped.ids == plain.ids and not drafter.open
    assert drafter.calls["propose"] == drafter.calls["observe"] and drafter.calls["accepted"] == helped.stats.accepted
    assert (helped.stats.target_passes < plain.stats.target_passes / 2) == (wrong < 1)


def test_replies_that_are_preempted_or_stopped_are_released(generator, with_drafter):
    drafter = with_drafter(Recalling([], 1))
    settings = Settings(**CHAT | {"n": 4, "max_tokens": 200, "seed": 1})  # more than the cache holds at once
    assert [len(answer.ids) for answer in answers(generator.chat(user("Hi"), settings))] == [200] * 4
    events = generator.chat(user("Hi"), settings)
    next(event for event in events if drafter.open)
    events.close()
    eventually(lambda: not drafter.open)
