"""Recurrent layers and bounded windows under the loop: the same reply whatever the guesses, company or cache."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from engine.stand_ins import Seer
from support import answers, ask, assert_all_slots_free, engine_of, user
from tiny_models import FAMILIES, expected_logits, save_llama

import specgui
from specgui import Settings, SpecguiError
from specgui.backends.cpu.cache import cache_bytes
from specgui.cache import states
from specgui.model import config

SYSTEM = [{"role": "system", "content": "Be the quick brown fox."}]


@pytest.fixture(scope="module", params=["Qwen 3.5 MoE", "LFM2"])
def hybrid(request, tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("hybrid"), **FAMILIES[request.param])


@pytest.mark.parametrize("family", ["Qwen 3.5 MoE", "Qwen 4", "LFM2", "Gemma 4 E"])
@pytest.mark.slow
def test_any_crowd_gets_the_replies_that_each_would_get_alone(family, tmp_path, monkeypatch):
    """There are too few slots and cells for them all, so they evict each other."""
    monkeypatch.setattr(states, "INTERVAL", 16)
    monkeypatch.setattr(config, "MOST_CELLS", 8)
    monkeypatch.setattr(config, "WINDOWS_KEPT", 1)
    hybrid = save_llama(tmp_path, **FAMILIES[family])
    chance, prompts, kinds = random.Random(1), [[1]], []
    for seed in range(24):
        start = chance.choice(prompts)[: chance.randint(1, 60)]
        prompts.append(start + chance.choices([2, *range(3, 12)], k=chance.randint(0, 25)))
        extra = chance.choice([{}, {}, {"n": 3}, {"cfg_scale": 1.5, "negative_prompt": "no"}, {"truncation": "auto"}])
        kinds.append({"seed": seed, "max_tokens": 140 if "truncation" in extra else 20, "ban_eos_token": True} | extra)

    def replies(prompt, kind, **more):
        return answers(generator.complete(prompt, Settings(**kind | more)))

    with specgui.load(hybrid, backend="cpu", context=256, cache_tokens=320, chunk_size=16) as generator:
        cases = [
            (prompt + [7] * 60 * ("truncation" in kind), kind) for prompt, kind in zip(prompts, kinds, strict=False)
        ]
        alone = [[reply.ids for reply in replies(*case, speculation="off", cache_prompt=False)] for case in cases]
        texts = [[*prompt, *ids] for (prompt, _), samples in zip(cases, alone, strict=True) for ids in samples]
        engine_of(generator).speculator.drafters["lookup"] = Seer(texts)
        with ThreadPoolExecutor(12) as threads:
            together = list(threads.map(lambda case: replies(*case, draft_tokens=6), cases))
        assert [[reply.ids for reply in samples] for samples in together] == alone
        stats = [samples[0].stats for samples in together]
        assert 100 < sum(each.accepted for each in stats) < sum(each.drafted for each in stats)
        assert any(each.cached_tokens for each in stats)
        assert_all_slots_free(generator)


def test_the_next_turn_regenerate_edit_and_samples_read_only_what_is_new(hybrid):
    def read(messages, **settings):
        reply = ask(generator, messages, max_tokens=8, **settings)
        assert reply.ids == ask(generator, messages, max_tokens=8, cache_prompt=False, **settings).ids
        return reply.stats.prompt_tokens - reply.stats.cached_tokens

    def from_the_end_of(messages, turns):
        tokens = generator.encode(messages)
        return len(tokens) - 1 - [at for at, token in enumerate(tokens) if token == 2][turns - 1]

    first = [*SYSTEM, *user("Hello there")]
    second = [*first, {"role": "assistant", "content": "Not as it was written."}, *user("And the lazy dog?")]
    edited, other = [*second[:-1], *user("And you?")], [*SYSTEM, *user("Jump")]
    with specgui.load(hybrid, backend="cpu", context=2048, cache_tokens=32768) as generator:
        assert read(first) == len(generator.encode(first))
        assert read(first, seed=2) == 1
        assert read(second) <= from_the_end_of(second, 2)
        assert read(edited) == from_the_end_of(edited, 3)
        assert read(other) <= from_the_end_of(other, 1)
        prompt = [*range(3, 300)]
        samples = answers(generator.complete(prompt, Settings(n=4, max_tokens=4, ban_eos_token=True)))
        assert sorted(sample.stats.cached_tokens for sample in samples) == [0, *[len(prompt) - 1] * 3]
        (longer,) = answers(generator.complete([*prompt, *samples[0].ids, 9], Settings(max_tokens=1)))
        assert longer.stats.cached_tokens == len(prompt) + 3


def test_an_edit_far_back_reads_from_the_snapshot_before_it(hybrid):
    with specgui.load(hybrid, backend="cpu", context=2048, chunk_size=128) as generator:
        for last, cached in ((4, 0), (5, 1024), (6, 1200)):  # the third finds where the first two parted
            (reply,) = answers(generator.complete([3] * 1200 + [last] * 20, Settings(max_tokens=1)))
            assert reply.stats.cached_tokens == cached


def test_windows_take_less_memory_and_a_long_chat_still_goes_on_from_the_cache(tmp_path):
    folder, prompt = save_llama(tmp_path, **FAMILIES["gpt-oss"]), random.Random(0).choices(range(3, 300), k=1500)
    with specgui.load(folder, backend="cpu", context=2048, cache_tokens=8192) as generator:
        target = engine_of(generator).target
        whole = replace(target.config, window_slots=0)
        assert cache_bytes(target.config, target.capacity, 16) < 0.6 * cache_bytes(whole, target.capacity, 16)
        for length, cached in ((1500, 0), (1500, 1499), (1200, 1199), (300, 0)):  # the last's window is gone
            (reply,) = answers(generator.complete(prompt[:length], Settings(max_tokens=1, temperature=0)))
            assert reply.stats.cached_tokens == cached
            assert reply.ids == [expected_logits(folder, prompt[:length])[-1].argmax()]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft": "self"}, "cannot draft"),
        ({"compile": True}, "cannot be compiled"),
        ({"tensor_parallel": 2}, "cannot yet be cut"),
        ({"draft": "mtp"}, "no multi-token head"),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused(hybrid, options, cause):
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(hybrid, **options)
