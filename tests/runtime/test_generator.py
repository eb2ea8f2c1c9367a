"""The promise, and the generator's contract, on small random models."""

import queue
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from mixes import random_settings
from scipy import stats
from support import answers, ask, assert_all_slots_free, draft_model_of, engine_of, user
from tiny_models import END, SMOLLM, oracle, save_perturbed

import specgui
from specgui import Finished, Progress, Settings, SpecguiError, Text
from specgui.events import Token
from specgui.runtime import pacing
from specgui.sampling.noise import seed_of_sample

ENDLESS = {"ban_eos_token": True, "max_tokens": 10**6, "truncation": "auto"}
GUESSING = {"speculation": "draft", "draft_tokens": 6}


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    "either", ["generator", pytest.param("torch_generator", marks=pytest.mark.slow)], indirect=True
)
def test_one_seed_gives_one_reply_with_any_drafter(either, temperature):
    origins, drafted, accepted, replies = Counter(), 0, 0, set()
    for seed in range(12):
        shared = {"messages": f"the fox {seed} the fox {seed} the fox", "seed": seed, "temperature": temperature}
        plain = ask(either, speculation="off", **shared)
        assert plain.stats.drafted == 0
        replies.add(tuple(plain.ids))
        for mode, size in [("auto", 0), ("auto", 12), ("draft", 1), ("draft", 5), ("lookup", 4)]:
            fast = ask(either, speculation=mode, draft_tokens=size, **shared)
            assert (fast.ids, fast.text, fast.end.reason) == (plain.ids, plain.text, plain.end.reason)
            origins.update(token.origin for token in fast.tokens)
            drafted, accepted = drafted + fast.stats.drafted, accepted + fast.stats.accepted
    assert 100 < accepted < drafted and accepted == origins["draft"] + origins["lookup"]
    assert len(replies) > 6
    assert_all_slots_free(either)


def test_draws_on_the_device_give_the_same_reply(torch_generator, monkeypatch):
    expected = [ask(torch_generator, seed=seed, speculation="off").ids for seed in range(4)]
    monkeypatch.setattr(engine_of(torch_generator).target, "draws_on_device", True)
    monkeypatch.setattr("specgui.sampling.acceptance.decide", None)  # so the host cannot have drawn
    assert [ask(torch_generator, seed=seed, draft_tokens=7).ids for seed in range(4)] == expected


@pytest.mark.slow
def test_any_mix_of_settings_gives_one_reply_also_past_the_context(tiny, tiny_draft):
    chance, rolled, accepted = random.Random(0), 0, 0
    extras = {
        "cfg_scale": 1.5,
        "negative_prompt": "dog",
        "n": 3,
        "token_healing": True,
        "stop": ["the"],
        "generate_window": 9,
    }
    with specgui.load(tiny, draft=tiny_draft, backend="cpu", context=64, chunk_size=5) as generator:
        for seed in range(60):
            mix = (
                random_settings(chance)
                | dict(chance.sample(sorted(extras.items()), 2))
                | {"seed": seed, "max_tokens": 90, "truncation": "auto"}
            )
            plain = answers(generator.chat(user("hello"), Settings(speculation="off", **mix)))
            fast = answers(generator.chat(user("hello"), Settings(draft_tokens=chance.choice([0, 3, 10]), **mix)))
            assert [(a.ids, a.text) for a in fast] == [(a.ids, a.text) for a in plain], mix
            rolled += any("past the context" in notice for notice in fast[0].end.notices)
            accepted += fast[0].stats.accepted
        assert_all_slots_free(generator)
    assert rolled > 20 and accepted > 500


@pytest.mark.slow
def test_a_real_model_gives_one_reply_and_lookup_copies():
    text = "Repeat this exactly: The ferry leaves the North Pier at seven, and returns by the Island at noon."
    with specgui.load(SMOLLM, draft="self", backend="cpu") as generator:
        for seed, temperature in enumerate([0, 0.7, 1.2]):
            plain = ask(generator, text, seed=seed, temperature=temperature, speculation="off")
            for mode in ("auto", "draft", "lookup"):
                assert (
                    ask(generator, text, seed=seed, temperature=temperature, speculation=mode, draft_tokens=8).ids
                    == plain.ids
                )
        copied = ask(generator, text, temperature=0, speculation="lookup", draft_tokens=12)
        assert sum(token.origin == "lookup" for token in copied.tokens) > 10


def test_a_cache_hit_changes_no_bit(generator):
    shared = {"messages": "the lazy dog " * 12, "logprobs": True}
    fresh = ask(generator, cache_prompt=False, speculation="off", **shared)
    ask(generator, **shared, **GUESSING)
    again = ask(generator, **shared, **GUESSING)
    assert (fresh.stats.cached_tokens, again.stats.cached_tokens) == (0, again.stats.prompt_tokens - 1)
    assert [token.logprob for token in again.tokens] == [token.logprob for token in fresh.tokens]


def test_a_new_turn_computes_only_what_the_cache_lacks(either):
    first, letter = user("hello world, friend"), either.encode("!")[0]
    reply = ask(either, first, logit_bias={letter: 100}, max_tokens=10)
    second = ask(either, [*first, {"role": "assistant", "content": reply.text}, *user("dog")])
    assert second.stats.cached_tokens >= reply.stats.prompt_tokens + 9


def test_a_long_prompt_reports_progress_and_the_draft_waits_for_the_first_token(generator, monkeypatch):
    monkeypatch.setattr(draft_model_of(generator).backend, "forward", None)
    monkeypatch.setattr(draft_model_of(generator), "grow", None)
    events = list(generator.chat(user("x" * 100), Settings(max_tokens=1, cache_prompt=False, **GUESSING)))
    assert [event.computed for event in events if isinstance(event, Progress)] == [24, 48, 72, 96]
    assert [type(event) for event in events[-2:]] == [Text, Finished]


def test_chunks_of_one_read_a_prompt_token_by_token(tiny, generator):
    with specgui.load(tiny, backend="cpu", chunk_size=1) as sequential:
        reply = ask(sequential, max_tokens=1)
        assert "No draft model" in ask(sequential, speculation="draft").end.notices[0]
    assert reply.stats.target_passes == reply.stats.prompt_tokens and reply.ids == ask(generator, max_tokens=1).ids


def test_nothing_after_an_end_in_an_accepted_run_is_shown_counted_or_cached(tiny):
    with specgui.load(tiny, draft=tiny, draft_quantize="int8", backend="cpu") as generator:
        whole = ask(generator, temperature=0, cache_prompt=False, **GUESSING)
        at = next(
            i
            for i in range(2, 30)
            if whole.tokens[i].origin == whole.tokens[i + 1].origin == "draft" and whole.ids[i] not in whole.ids[:i]
        )
        before = len(engine_of(generator).pool._published)
        cut = ask(generator, temperature=0, cache_prompt=False, stop_token_ids=[whole.ids[at]], **GUESSING)
        assert (cut.ids, cut.end.reason, cut.stats.completion_tokens) == (whole.ids[: at + 1], "stop", at + 1)
        assert len(engine_of(generator).pool._published) - before <= cut.stats.prompt_tokens + at + 1
        assert cut.text == ask(generator, temperature=0, max_tokens=at).text


def test_max_tokens_end_tokens_and_stop_strings(either):
    short = ask(either, max_tokens=2, draft_tokens=3)
    assert (len(short.ids), short.end.reason) == (2, "length")
    ended = ask(either, logit_bias={END: 100})
    assert (ended.ids, ended.text, ended.end.reason) == ([END], "", "stop")
    assert END not in ask(either, logit_bias={END: 100}, ban_eos_token=True).ids
    mark = either.encode("!")[0]
    stopped = ask(either, logit_bias={mark: 100}, stop="!!!", **GUESSING)
    assert (stopped.text, stopped.ids, stopped.end.reason) == ("", [mark] * 3, "stop")
    assert ask(either, logit_bias={mark: 100}, stop="!!?", max_tokens=2).text == "!!"


def test_closing_the_generator_frees_its_lane(either):
    events = either.chat(user("Hello"), Settings(n=3, **ENDLESS, **GUESSING))
    for _ in range(6):
        next(events)
    events.close()
    assert_all_slots_free(either)
    assert ask(either).ids


def test_cancelling_from_another_thread_still_gives_figures(generator):
    cancel = threading.Event()
    events = generator.chat(user("Hello"), Settings(**ENDLESS), cancel=cancel)
    threading.Timer(0.1, cancel.set).start()
    answer = answers(events)[0]
    assert answer.end.reason == "cancelled" and answer.stats.completion_tokens == len(answer.ids)


def test_unloading_ends_replies_cleanly(tiny):
    generator = specgui.load(tiny, backend="cpu")
    events = generator.chat(user("Hello"), Settings(**ENDLESS))
    next(events)
    generator.close()
    assert list(events)[-1].reason == "cancelled"
    with pytest.raises(SpecguiError, match="unloaded"):
        ask(generator)


def test_many_chats_in_a_small_cache_each_give_their_own_reply(generator):
    def reply(seed):
        return ask(
            generator, f"{seed} fox " * 20, seed=seed, max_tokens=120, ban_eos_token=True, draft_tokens=seed % 3
        ).ids

    with ThreadPoolExecutor(10) as threads:
        together = list(threads.map(reply, range(10)))
    assert together == [reply(seed) for seed in range(10)]
    assert_all_slots_free(generator)


def test_sample_i_is_the_same_whatever_n_and_the_prompt_is_stored_once(either):
    def samples(n):
        return answers(
            either.chat(user("x" * 150), Settings(n=n, seed=4, max_tokens=6, speculation="off", cache_prompt=False))
        )

    one, three, many = samples(1), samples(3), samples(32)
    assert [a.ids for a in many[:3]] == [a.ids for a in three] and one[0].ids == three[0].ids
    assert len({tuple(a.ids) for a in many}) > 20
    assert max(a.stats.peak_slots for a in many) <= one[0].stats.peak_slots + 32 * 6
    assert all(a.stats.cached_tokens == a.stats.prompt_tokens - 1 for a in many[1:])


@pytest.mark.slow
def test_rejection_sampling_keeps_the_distribution(either, tiny):
    def endings(seed, **settings):
        mix = {"n": 32, "max_tokens": 3, "top_k": 3, "temperature": 1.2, "seed": seed}
        return answers(either.chat(user("fox"), Settings(**mix, **settings)))

    plain = [a for seed in range(40) for a in endings(seed, speculation="off")]
    drafted = [
        a for seed in range(40, 80) for a in endings(seed, speculation="draft", acceptance="rejection", draft_tokens=1)
    ]
    assert 300 < sum(a.stats.accepted for a in drafted) < sum(a.stats.drafted for a in drafted)
    counts = [Counter(tuple(a.ids[:2]) for a in group) for group in (plain, drafted)]
    assert stats.chi2_contingency([[count[key] for key in counts[0] | counts[1]] for count in counts]).pvalue > 0.001
    assert "seed no longer" in drafted[0].end.notices[0]


def test_top_k_acceptance_keeps_more_guesses_and_says_what_it_costs(either):
    shared = {"max_tokens": 100, "ban_eos_token": True, "temperature": 1.5, "speculation": "draft", "draft_tokens": 1}
    loose = ask(either, acceptance="top_k", acceptance_k=100, **shared)
    assert loose.stats.accepted > ask(either, **shared).stats.accepted and "trades" in loose.end.notices[0]


@pytest.mark.parametrize("negative", ["the lazy dog " * 9, ""])
def test_greedy_guidance_matches_transformers(torch_generator, tiny, negative):
    prompt, unwanted = torch_generator.encode(user("Hello there")), torch_generator.encode(negative) or [1]
    expected = oracle(tiny).generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=32,
        guidance_scale=2.0,
        negative_prompt_ids=torch.tensor([unwanted]),
    )
    guided = ask(torch_generator, temperature=0, cfg_scale=2, negative_prompt=negative, **GUESSING)
    assert guided.ids == expected[0, len(prompt) :].tolist() != ask(torch_generator, temperature=0).ids


def test_logprobs_match_transformers(torch_generator, tiny):
    prompt, reply = torch_generator.encode(user("Hello there")), ask(torch_generator, top_logprobs=4, **GUESSING)
    with torch.no_grad():
        expected = oracle(tiny)(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 :].log_softmax(1)
    for token, row in zip(reply.tokens, expected, strict=False):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
        assert [other.id for other in token.alternatives] == row.topk(4).indices.tolist()
    assert any(token.rejected not in (None, token.piece) for token in reply.tokens)


def test_token_healing_redraws_the_last_token_and_shows_only_what_is_new(generator):
    (whole,), cut = generator.encode(" the"), generator.encode("fox ")
    healed = answers(
        generator.complete("fox ", Settings(token_healing=True, max_tokens=1, logit_bias={whole: 50, 5: 100}))
    )[0]
    assert (healed.ids, healed.text, healed.stats.prompt_tokens) == ([whole], "the", len(cut) - 1)


def test_the_tokens_of_one_pass_come_as_one_chunk(monkeypatch):
    monkeypatch.setattr(pacing, "REST_OF_PASS_SECONDS", 60)
    events = queue.SimpleQueue()

    def write(origins):
        for origin in origins:
            time.sleep(0.01)
            token = Token(id=1, piece=b"a", spelling=b"a", origin=origin, rejected=None, logprob=None, alternatives=())
            events.put(specgui.Text(sample=0, text="a", tokens=(token,)))

    writer = threading.Thread(target=write, args=[("draft", "lookup", "target")])
    assert next(pacing.paced(writer.start, events, specgui.Settings(), threading.Event())).text == "aaa"


@pytest.mark.parametrize("seed", [0, 7, -3, 2**63 - 1])
def test_any_sample_is_the_first_of_another_seed(generator, seed):
    replies = answers(generator.chat(user("Hi"), Settings(seed=seed, n=3, max_tokens=12, temperature=2)))
    alone = [ask(generator, "Hi", seed=seed_of_sample(seed, n), max_tokens=12, temperature=2).ids for n in range(3)]
    assert alone == [replies[n].ids for n in range(3)] and len(set(map(tuple, alone))) == 3


@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_the_estimate_of_plain_decoding_is_a_pass_for_each_token_after_the_first(generator, monkeypatch, speculation):
    monkeypatch.setattr(engine_of(generator).speculator, "plain_seconds", lambda round_: 1)
    stats = ask(generator, speculation=speculation, temperature=0, ban_eos_token=True, cache_prompt=False).stats
    assert stats.plain_seconds == stats.completion_tokens - 1


def test_stream_interval_gathers_chunks(generator):
    slow = ask(generator, stream_interval=10, max_tokens=200, ban_eos_token=True)
    assert len(slow.chunks) <= 2 and slow.text == ask(generator, max_tokens=200, ban_eos_token=True).text


@pytest.mark.slow
def test_a_200_turn_chat_keeps_its_system_prompt_and_mostly_hits_the_cache(tiny, tiny_draft):
    messages, hits, sizes = [{"role": "system", "content": "Be the quick brown fox."}], 0, set()
    with specgui.load(tiny, draft=tiny_draft, backend="cpu", context=1024, cache_tokens=1024) as generator:
        for turn in range(200):
            messages += user(f"Question {turn}?")
            reply = ask(generator, messages, max_tokens=8, ban_eos_token=True, truncation="auto")
            shown = generator.decode(generator.encode(messages, Settings(max_tokens=8, truncation="auto")))
            assert shown.startswith(
                f"<|im_start|>system\nBe the quick brown fox.<|im_end|>\n"
                f"<|im_start|>user\nQuestion {reply.stats.dropped_turns}?"
            )
            assert len(reply.ids) == 8
            hits += reply.stats.cached_tokens > reply.stats.prompt_tokens / 2
            sizes.add(len(engine_of(generator).pool._published))
            messages.append({"role": "assistant", "content": f"Answer {turn}."})
        assert_all_slots_free(generator)
    assert f"The {reply.stats.dropped_turns} oldest turns" in reply.end.notices[0]
    assert hits > 170 and max(sizes) <= 1024 + 64


def test_a_rolled_window_keeps_the_system_prompt_and_recomputes_the_rest(tiny):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hello there")]
    with specgui.load(tiny, backend="torch", device="cpu", dtype="float32", context=64) as generator:
        reply = ask(generator, messages, temperature=0, max_tokens=60, generate_window=8, truncation="auto")
        seen, pinned = (
            generator.encode(messages),
            len(generator.encode("system\nBe brief.") + generator.encode("\nuser\n")) + 3,
        )
    model = oracle(tiny)
    for token in reply.ids:
        if len(seen) > 64:
            del seen[pinned : pinned + 8]
        assert model(torch.tensor([seen])).logits[0, -1].argmax() == token
        seen.append(token)
    assert len(reply.ids) == 60


@pytest.mark.parametrize(
    "backend", [{"backend": "cpu"}, {"backend": "torch", "device": "cpu", "dtype": "float32"}], ids=str
)
@pytest.mark.parametrize("kind", ["shorter context", "larger vocabulary", "smaller vocabulary"])
@pytest.mark.slow
def test_a_draft_that_differs_at_the_edges(tiny, tmp_path, kind, backend):
    def padded(name, weight):
        return torch.cat([weight, 1.1 * weight[:40]]) if len(weight) == 320 else weight

    other = (
        save_perturbed(tiny, tmp_path, max_position_embeddings=32)
        if kind == "shorter context"
        else save_perturbed(tiny, tmp_path, padded, vocab_size=360)
    )
    target, draft = (other, tiny) if kind == "smaller vocabulary" else (tiny, other)
    with specgui.load(target, draft=draft, context=128, **backend) as generator:
        shared = {"max_tokens": 150, "ban_eos_token": True, "truncation": "auto"}
        fast = ask(generator, speculation="draft", draft_tokens=5, **shared)
        assert fast.ids == ask(generator, speculation="off", **shared).ids and len(fast.ids) == 150
        assert fast.stats.accepted > 10 and (max(fast.ids) >= 320) == (kind == "smaller vocabulary")


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        ("", {}, "empty"),
        ("x" * 300, {}, r"is 256 tokens.*in 3\d\d tokens.*--context"),
        ("x" * 10**7, {}, r"at least \d{6,} tokens"),
        ("x", {"logit_bias": {320: 1}}, "no token 320"),
        ("x", {"cfg_scale": 2, "negative_prompt": "x" * 200}, "negative_prompt"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_before_anything_runs(generator, text, settings, cause):
    with pytest.raises(SpecguiError, match=cause):
        generator.chat(user(text), Settings(**settings))


@pytest.mark.parametrize("failure", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory.")], ids=repr)
@pytest.mark.parametrize("where", ["target", "draft"])
def test_out_of_memory_in_a_reply_frees_everything_and_keeps_serving(either, monkeypatch, failure, where):
    expected = ask(either).ids

    def fail(*arguments):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(
            *(engine_of(either).target, "forward") if where == "target" else (draft_model_of(either), "grow"), fail
        )
        with pytest.raises(SpecguiError, match="Out of memory. Lower --context"):
            ask(either, **GUESSING)
    assert_all_slots_free(either)
    assert ask(either).ids == expected


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_weights_that_are_not_numbers_are_reported(tiny, tmp_path, backend):
    broken = save_perturbed(
        tiny, tmp_path, lambda name, weight: weight * torch.nan if name == "model.norm.weight" else weight
    )
    with (
        specgui.load(broken, backend=backend, device="cpu") as generator,
        pytest.raises(SpecguiError, match="not a number"),
    ):
        ask(generator)
