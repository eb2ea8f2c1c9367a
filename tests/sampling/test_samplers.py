"""Samplers against transformers' processors, or against examples worked from their definitions."""

import random

import numpy as np
import pytest
import torch
import transformers as oracle
from mixes import random_settings
from scipy import stats

from specgui import Settings
from specgui.backends.torch import sampling as on_device
from specgui.sampling import acceptance, filters, noise
from specgui.sampling.sampler import Sampler, TokenSets

OFF = {"temperature": 1, "top_p": 1}
HISTORY = [3, 9, 3, 40, 41, 9, 3]


def sampler_for(size, history=(0,), seed=0, sets=None, **settings):
    return Sampler(Settings(**OFF | settings), seed, 0, history, size, sets or TokenSets())


def distribution(logits, sampler):
    candidates = sampler.narrow(sampler.adjust(np.array(logits, np.float32)))
    probabilities = np.zeros(len(logits))
    probabilities[candidates.tokens] = filters.softmax(candidates.logits)
    return probabilities


def survivors(probabilities, **settings):
    return np.flatnonzero(distribution(np.log(probabilities), sampler_for(len(probabilities), **settings))).tolist()


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"temperature": 0.6}, [oracle.TemperatureLogitsWarper(0.6)]),
        ({"top_k": 7}, [oracle.TopKLogitsWarper(7)]),
        ({"top_p": 0.8}, [oracle.TopPLogitsWarper(0.8)]),
        ({"top_p": 0}, [oracle.TopPLogitsWarper(0)]),
        ({"min_p": 0.1}, [oracle.MinPLogitsWarper(0.1)]),
        ({"typical": 0.6}, [oracle.TypicalLogitsWarper(0.6)]),
        ({"repetition_penalty": 1.4}, [oracle.RepetitionPenaltyLogitsProcessor(1.4)]),
        ({"logit_bias": {5: 3, 8: -2}}, [oracle.SequenceBiasLogitsProcessor([[[5], 3.0], [[8], -2.0]])]),
        ({"ban_eos_token": True}, [oracle.SuppressTokensLogitsProcessor([2])]),
        (
            {"repetition_penalty": 1.2, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.05},
            [
                oracle.RepetitionPenaltyLogitsProcessor(1.2),
                oracle.TemperatureLogitsWarper(1.5),
                oracle.TopKLogitsWarper(30),
                oracle.TopPLogitsWarper(0.9),
                oracle.MinPLogitsWarper(0.05),
            ],
        ),
        (
            {"temperature": 2, "min_p": 0.1, "temperature_last": True},
            [oracle.MinPLogitsWarper(0.1), oracle.TemperatureLogitsWarper(2.0)],
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_agrees_with_transformers(settings, processors):
    for seed in range(20):
        logits = 2 * np.random.default_rng(seed).standard_normal(100, np.float32)
        expected = oracle.LogitsProcessorList(processors)(torch.tensor([HISTORY]), torch.tensor(logits[None])).softmax(
            1
        )[0]
        sampler = sampler_for(100, HISTORY, sets=TokenSets(ends=frozenset({2})), **settings)
        np.testing.assert_allclose(distribution(logits, sampler), expected, atol=1e-6)


def test_top_a():
    assert survivors([0.5, 0.3, 0.11, 0.09], top_a=0.4) == [0, 1, 2]  # the floor is 0.4 * 0.5 ** 2


def test_tail_free():
    # Second differences 0.15, 0.05, 0.02 and 0.01; as running shares 0.65, 0.87, 0.96 and 1.
    probabilities = [0.48, 0.23, 0.13, 0.08, 0.05, 0.03]
    assert [len(survivors(probabilities, tfs=mass)) for mass in (0.5, 0.7, 0.9, 0.97)] == [1, 2, 3, 4]


def test_xtc_keeps_the_least_likely_top_choice_unless_the_reply_could_not_end():
    probabilities, xtc = [0.5, 0.25, 0.15, 0.06, 0.04], {"xtc_probability": 1, "xtc_threshold": 0.1}
    assert survivors(probabilities, **xtc) == [2, 3, 4]
    assert survivors(probabilities, sets=TokenSets(ends=frozenset({1})), **xtc) == [0, 1, 2, 3, 4]
    applied = sum(survivors(probabilities, seed=seed, xtc_probability=0.3)[0] == 2 for seed in range(400))
    assert stats.binomtest(applied, 400, 0.3).pvalue > 0.001


def test_mirostat_cuts_at_twice_tau_and_then_corrects():
    logits, sampler = (
        np.log([1 / 2, 1 / 4, 1 / 8, 1 / 8]),
        sampler_for(4, mirostat=True, mirostat_tau=1.2, mirostat_eta=1),
    )
    assert np.flatnonzero(distribution(logits, sampler)).tolist() == [0, 1]  # 2.4 bits
    sampler.commit(0, sampler.narrow(sampler.adjust(logits)))  # 0.585 bits, so the limit becomes 3.015
    assert np.flatnonzero(distribution(logits, sampler)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1}, [2, 2, 1, 2]),  # the reply alone
        ({"frequency_penalty": 0.5}, [2, 2, 1.5, 2]),
        ({"frequency_penalty": 0.5, "repetition_penalty": 2}, [1, 1, 0.5, 2]),  # repetition still sees the prompt
        ({"presence_penalty": 1, "penalty_range": 0}, [1, 1, 1, 2]),
        ({"frequency_penalty": 0.5, "penalty_range": 0}, [1.5, 1.5, 1, 2]),
        ({"presence_penalty": 1, "penalty_range": 2, "repetition_decay": 0}, [2, 2, 1, 2]),
        ({"presence_penalty": 1.5, "penalty_range": 2}, [1.5, 1, 0.5, 2]),  # fading to 2/3 and 1/3
        ({"repetition_penalty": 4, "penalty_range": 2}, [1, 2 / 3, 0.5, 2]),
        ({"frequency_penalty": 1, "penalty_range": -1}, [2, 2, 1, 2]),  # the reply alone
        ({"repetition_penalty": 2, "penalty_range": -1}, [1, 1, 1, 2]),
    ],
)
def test_penalties(settings, expected):
    sampler = sampler_for(4, [0, 1, 2], **settings)
    sampler.commit(2, None)
    np.testing.assert_allclose(sampler.adjust(np.full(4, 2.0)).logits, expected)


@pytest.mark.parametrize(("breakers", "penalty"), [((), 0.8 * 2), ((1,), 0.8), ((2,), 0), ((4,), 0)])
def test_dry_penalizes_the_token_that_would_extend_a_phrase(breakers, penalty):
    sets = TokenSets(phrase_breakers=frozenset(breakers))
    sampler = sampler_for(7, [1, 2, 3, 4, 5, 3, 6, 1, 2, 3], sets=sets, dry_multiplier=0.8, dry_base=2)
    np.testing.assert_allclose(sampler.adjust(np.zeros(7)).logits, [0, 0, 0, 0, -penalty, 0, 0])


def test_ties_go_to_the_lowest_id():
    assert survivors([0.1, 0.3, 0.3, 0.3], temperature=0) == [1]
    assert survivors([0.1, 0.3, 0.3, 0.3], top_k=2) == survivors([0.1, 0.3, 0.3, 0.3], top_p=0.5) == [1, 2]


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_probabilities(vary):
    logits, counts = np.log([0.4, 0.25, 0.15, 0.1, 0.06, 0.04]), np.zeros(6)
    sampler = sampler_for(6, temperature=0.8, top_k=5)
    for seed in range(6000):
        sampler = sampler_for(6, seed=seed, temperature=0.8, top_k=5) if vary == "seed" else sampler
        token, drawn_from = acceptance.decide(sampler, logits, {})
        sampler.commit(token, drawn_from)
        counts[token] += 1
    weights = np.exp(logits[:5] / 0.8)
    assert counts[5] == 0 and stats.chisquare(counts[:5], 6000 * weights / weights.sum()).pvalue > 0.001


@pytest.mark.parametrize(
    "draft", [{0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}, {3: 1.0}, {1: 0.7, 2: 0.3}], ids=["full", "greedy", "truncated"]
)
def test_rejection_keeps_the_distribution_whatever_the_draft_drew_from(draft):
    target, counts, chance = np.array([0.5, 0.25, 0.15, 0.1]), np.zeros(4), random.Random(0)
    kept = 0
    for seed in range(4000):
        guess = chance.choices(list(draft), list(draft.values()))[0]
        token, _ = acceptance.decide(sampler_for(4, seed=seed, acceptance="rejection"), np.log(target), {guess: draft})
        counts[token] += 1
        kept += token == guess
    assert stats.chisquare(counts, 4000 * target).pvalue > 0.001
    assert stats.binomtest(kept, 4000, sum(min(target[token], p) for token, p in draft.items())).pvalue > 0.001


def test_top_k_acceptance_keeps_a_guess_among_the_likeliest():
    sampler, logits = sampler_for(4, temperature=0, acceptance="top_k", acceptance_k=2), np.log([0.5, 0.25, 0.15, 0.1])
    assert [acceptance.decide(sampler, logits, {guess: None})[0] for guess in range(4)] == [0, 1, 0, 0]


@pytest.mark.filterwarnings("error")
def test_no_mix_leaves_nothing_or_a_nan():
    chance = random.Random(0)
    for trial in range(1500):
        logits = np.random.default_rng(trial).standard_normal(20, np.float32) * chance.choice([0, 1, 50])
        sets = TokenSets(frozenset(range(chance.choice([1, 20]))), openers=chance.choice([None, frozenset({0})]))
        sampler = sampler_for(20, chance.choices(range(3), k=80), sets=sets, **random_settings(chance, extreme=True))
        for _ in range(3):
            token, drawn_from = acceptance.decide(sampler, logits, {})
            assert np.isfinite(drawn_from.logits).all() and token in drawn_from.tokens
            sampler.commit(token, drawn_from)


def test_the_device_draws_what_the_host_draws():
    chance, logits = random.Random(0), 3 * torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    choices = {"temperature": [0, 0.5, 1.3], "top_k": [0, 1, 20], "top_p": [0, 0.7, 1], "min_p": [0, 0.1, 1]}
    samplers = [sampler_for(200, seed=seed, **{k: chance.choice(v) for k, v in choices.items()}) for seed in range(300)]
    expected = [acceptance.decide(sampler, row.numpy(), {})[0] for sampler, row in zip(samplers, logits, strict=True)]
    assert on_device.draw(logits, [sampler.params() for sampler in samplers]).tolist() == expected


def test_the_noise_is_splitmix64():
    # The generator's published first outputs for the seed 1234567. Stored seeds depend on this never changing.
    assert [noise.scramble(1234567, index) for index in range(2)] == [6457827717110365317, 3203168211198807973]
