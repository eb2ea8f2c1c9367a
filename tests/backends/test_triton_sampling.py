"""The kernels that draw and that grow trees, against the host's samplers."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import IDS, TRITON, backend_for, draft_of, needs_triton
from tiny_models import expected_logits, oracle

from specgui import Settings
from specgui.backends.base import Segment
from specgui.sampling import acceptance, filters, noise
from specgui.sampling.sampler import Sampler, SamplingParams, TokenSets
from specgui.speculation.budget import Budget
from specgui.speculation.costs import PassCosts

pytestmark = needs_triton


@pytest.fixture
def draw(tiny, monkeypatch):
    """Runs only a pass's last two launches, on given logits. They take several strides to cross the vocabulary."""
    monkeypatch.setattr("specgui.backends.triton.backend.SCANNED_TOKENS", 128)
    backend = backend_for(tiny, **TRITON)

    def draw(logits, params):
        backend.logits.data[: len(logits), :320] = torch.from_numpy(logits)
        batch = backend.network.batch
        batch.lay_out([Segment([], [0], [slot], [-1], 1, each) for slot, each in enumerate(params)])
        batch.upload()
        with np.errstate(all="ignore"):
            for launch in backend.program.launches[64][-2:]:
                launch()
        return backend.drawn.tolist()[: len(logits)]

    return draw


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_device_draws_what_the_host_draws(draw, seed):
    chance, samplers = random.Random(seed), []
    logits = np.random.default_rng(seed).normal(0, 2, (48, 320)).astype(np.float32)
    logits[::3] = logits[::3].round()  # with many ties, and zeros of both signs
    choices = {
        "temperature": [0, 0.5, 1.3, 5],
        "top_k": [0, 0, 1, 20, 319, 1000],
        "top_p": [0, 0.3, 0.95, 1],
        "min_p": [0, 0, 0.1, 1],
        "logit_bias": [{}, {5: 4, 300: 3.5, 7: -100}],
        "ban_eos_token": [False, True],
    }
    for row in logits:
        settings = Settings(**{name: chance.choice(values) for name, values in choices.items()})
        sets = TokenSets(frozenset({int(row.argmax()), *chance.sample(range(320), chance.choice([3, 310]))}))
        samplers.append(Sampler(settings, chance.getrandbits(63), 0, [], 320, sets))
        samplers[-1].position = chance.randrange(5000)
    expected = [acceptance.decide(sampler, row, {})[0] for sampler, row in zip(samplers, logits, strict=True)]
    assert all(sampler.is_common for sampler in samplers)
    assert draw(logits, [sampler.params() for sampler in samplers]) == expected


def test_it_leaves_a_broken_row_to_the_host(draw):
    logits, params = np.ones((5, 320), np.float32), SamplingParams(1, 0, temperature=1, top_k=5, top_p=0.9)
    logits[[0, 1, 2], [3, 200, 319]] = np.nan, np.inf, -np.inf
    drawn = draw(logits, [params, params, params, replace(params, allowed=np.zeros(320, bool)), params])
    assert drawn[:4] == [-1] * 4 and 0 <= drawn[4] < 5


@pytest.fixture
def target(tiny):
    return backend_for(tiny, **TRITON)


@pytest.fixture
def drafter(tiny, target):
    from specgui.speculation.triton_drafter import TritonDrafter

    return TritonDrafter(backend_for(tiny, **TRITON), PassCosts([1 + 0.06 * rows for rows in range(65)]), target)


def grow_and_read(drafter, drafts, budget):
    """As for a draft with another vocabulary."""
    from specgui.speculation.triton_drafter import _read_trees

    depth, searches = drafter.grow(drafts, budget)
    return _read_trees(drafter.search.read(), drafts, drafter.backend.network.batch.host_next.width[0], depth), searches


@pytest.mark.slow
def test_every_node_of_a_tree_has_the_drafts_own_confidences(tiny, drafter):
    model, bias = oracle(tiny), np.where(np.arange(320) % 2, -np.inf, 0).astype(np.float32)
    drafts = [
        draft_of(IDS[:4], SamplingParams(5, 3, temperature=0.8), 4),
        draft_of(IDS[9:11], SamplingParams(6, 0), 3, 4, bias=bias),
        draft_of(IDS[20:21], SamplingParams(7, 0), 1, 6),
    ]
    assert grow_and_read(drafter, drafts, Budget([0] * 40, 0))[0] == 4
    for draft in drafts:
        worths, params = {(): 1}, draft.params
        assert max(map(len, draft.guesses)) == draft.depth - 1
        for path, guesses in draft.guesses.items():
            logits = expected_logits(model, [*draft.opening.tokens, *path])[-1] + (0 if draft.bias is None else bias)
            tokens = filters.likeliest(logits, 16)
            shaken = logits[tokens] + params.temperature * noise.gumbel(
                params.stream, params.position + len(path), tokens
            )
            expected = dict(zip(tokens.tolist(), filters.softmax(shaken), strict=True))
            assert [guess.confidence for guess in guesses] == pytest.approx([expected[g.token] for g in guesses], 1e-3)
            assert not guesses or guesses[0].token == tokens[shaken.argmax()]
            worths |= {(*path, token): worths[path] * chance for token, chance in expected.items()}
        for level in range(1, draft.depth):
            best = sorted((path for path in worths if len(path) == level), key=worths.get)[-2:]
            assert set(best) <= {path for path in draft.guesses if len(path) == level}


@pytest.mark.slow
def test_blanks_get_the_best_guesses_that_the_host_has_not_made(tiny, target, drafter):
    model, params = oracle(tiny), SamplingParams(5, 3, temperature=0.3)
    drafts = [draft_of(IDS[9:10], SamplingParams(6, 0), 3), draft_of(IDS[:1], params, 4, 4)]
    searches = grow_and_read(drafter, drafts, Budget([0] * 40, 0))[1]
    ranked = []
    for draft in drafts:
        worths = {(): 1}
        for path, guesses in draft.guesses.items():
            worths |= {(*path, guess.token): worths[path] * guess.confidence for guess in guesses}
        ranked.append(sorted(worths, key=worths.get, reverse=True)[1:])
    twin = ranked[1][0][0]  # the host has guessed it too, in a row that comes after some blanks
    segments = [
        Segment([], [IDS[9], *[-1] * 9], range(10), [-1, *[0] * 9], 10),
        Segment([], IDS[5:7], range(10, 12), [-1, 0], 2),
        Segment([], [IDS[0], -2, -2, twin, 7, -2, -2, -2], range(12, 20), [-1, 0, 0, 0, 3, 0, 0, 0], 8, params),
    ]
    result, output = target.forward(segments, searches), 0
    expected = [ranked[0][:9], [], [path for path in ranked[1] if path not in [(twin,), (twin, 7)]][:5]]
    assert max(map(len, expected[2])) > 2 and any(path[0] == twin for path in expected[2])
    for segment, best in zip(segments, expected, strict=True):
        placed = iter(result.placed.get(min(segment.tokens), ()))
        rows = [next(placed)[:2] if t < 0 else (p, t) for p, t in zip(segment.parents, segment.tokens, strict=True)]

        def line(row, rows=rows):
            return (*line(rows[row][0]), rows[row][1]) if row >= 0 else ()

        assert [line(row)[1:] for row, token in enumerate(segment.tokens) if token < 0] == best
        for row in range(len(rows)):
            logits = expected_logits(model, list(line(row)))[-1]
            assert result.logits(output) == pytest.approx(logits, abs=1e-3)
            if segment.params:
                shake = noise.gumbel(params.stream, params.position + len(line(row)) - 1, np.arange(320))
                assert result.draws[output] == (logits / params.temperature + shake).argmax()
            output += 1


@pytest.mark.slow
def test_the_device_stops_when_a_level_would_not_pay(drafter, target):
    draft = draft_of(IDS[:2], SamplingParams(5, 0), 8)
    levels, searches = grow_and_read(drafter, [draft], Budget([0.01] * 8, 5))
    result = target.forward([Segment([], [1, *[-1] * 10], range(11), [-1, *[0] * 10], 11)], searches)
    assert levels == 1 and result.share_drafted == 1 / searches.depths[0] < 1
    assert [parent for parent, _, _ in result.placed[-1]] == [0] * 10
    assert sum(confidence > 0 for _, _, confidence in result.placed[-1]) == 8  # there are more blanks than guesses


def test_a_chain_says_what_it_was_drawn_from(tiny, drafter):
    params = SamplingParams(5, 0, temperature=0.9, top_k=6, top_p=0.9)
    draft = draft_of(IDS[:2], params, 3, is_chain=True)
    drafter.grow([draft], Budget([0.9], 5))
    assert sorted(map(len, draft.guesses)) == [0, 1, 2]
    for path, (guess,) in draft.guesses.items():
        sampler = Sampler(Settings(temperature=0.9, top_k=6, top_p=0.9), 0, 0, [], 320, TokenSets())
        kept = sampler.narrow(sampler.adjust(expected_logits(tiny, [*IDS[:2], *path])[-1]))
        assert guess.drawn_with == pytest.approx({int(token): kept.probability(token) for token in kept.tokens}, 1e-3)
        assert guess.token == kept.tokens[(kept.logits + noise.gumbel(5, len(path), kept.tokens)).argmax()]
