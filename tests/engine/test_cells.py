"""The bookkeeping of recurrent states and window slots."""

import random
from types import SimpleNamespace

import pytest
from engine.stand_ins import Ledger, Seer

from specgui import Settings
from specgui.cache import states
from specgui.engine.engine import Engine
from specgui.engine.reply import Reply, Tally
from specgui.sampling.sampler import Sampler, TokenSets
from specgui.speculation.costs import PassCosts
from specgui.speculation.drafter import Guess
from specgui.speculation.speculator import Speculator


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("kind", [{"cells": 8}, {"window_slots": 48}], ids=str)
@pytest.mark.slow
def test_each_row_is_given_what_its_own_tokens_made_however_replies_come_and_go(seed, kind, monkeypatch):
    """With no model and no threads, so that any order of events can be had again."""
    monkeypatch.setattr(states, "INTERVAL", 8)
    chance, ledger, prompts = random.Random(seed), Ledger(**kind), [[1]]
    drafter = Seer([])
    drafter._guesses = lambda history: lambda path: [Guess(token, 0.3) for token in chance.sample(range(4), 3)]
    engine = Engine(ledger, Speculator(ledger, PassCosts([1.0] * 65), [drafter]))
    listener = SimpleNamespace(on_prompt=lambda *_: None, on_token=lambda _: False, on_end=lambda _: None)
    for _ in range(40):
        prompts.append(
            chance.choice(prompts)[: chance.randint(1, 30)] + chance.choices(range(4), k=chance.randrange(12))
        )
        guided = {"negative_prompt": chance.choice(prompts)} if chance.random() < 0.2 else {}
        for sample in range(chance.choice([1, 1, 3])):
            settings = Settings(max_tokens=chance.randint(1, 30), draft_tokens=5, truncation="auto")
            sampler = Sampler(settings, seed, sample, prompts[-1][:40], 5, TokenSets())
            guided = {key: tokens[:40] for key, tokens in guided.items()}
            engine.add(Reply(prompts[-1][:40], sampler, listener, Tally(), frozenset({0} if sample else ()), **guided))
        for _ in range(chance.randrange(6)):
            engine.step()
    for _ in range(5000):
        engine.step()
    assert not engine.replies and bool(ledger.advanced) == bool(ledger.cells)
    assert (engine.pool.available, engine.pool.available_cells) == (engine.pool.size, *kind.values())
