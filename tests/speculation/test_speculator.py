"""Draft sizing, on a simulated clock: passes cost what the test says, so nothing here is timed."""

import os
import random
import statistics
import time

import pytest
from support import ask, draft_model_of, engine_of, measure_afresh
from tiny_models import save_llama

import specgui
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.batch import FlatBatch
from specgui.speculation import costs, draft_model
from specgui.speculation.budget import Account
from specgui.speculation.choice import speculator_for
from specgui.speculation.lookup import SuffixAutomaton
from specgui.system import machine, measurements
from specgui.system.progress import MEASURING

LONG = {"max_tokens": 400, "ban_eos_token": True, "temperature": 0, "repetition_penalty": 1.5}


@pytest.fixture
def on_machine(monkeypatch, tiny):
    clock, loaded = [0.0], []
    measure_afresh(monkeypatch)
    monkeypatch.setattr(costs, "MEASURING_SECONDS", 1)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def charge(backend, name, cost):
        real = getattr(backend, name)

        def call(*arguments):
            result = real(*arguments)
            clock[0] += cost(arguments[0], result)
            return result

        setattr(backend, name, call)

    def load(draft, free_rows, draft_step, draft_row=0, **options):
        """A pass costs 1 up to `free_rows`, and in proportion past that."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(costs, "_measure", lambda *_: ([1] * 65, 0, 0))
            generator = specgui.load(tiny, draft=draft, backend="cpu", **options)
        engine, backend = engine_of(generator), draft_model_of(generator).backend
        engine.target.slot_bytes = backend.slot_bytes = 0  # keys are free here
        charge(engine.target, "forward", lambda segments, _: max(1, sum(len(s.tokens) for s in segments) / free_rows))
        charge(backend, "forward", lambda segments, _: draft_step + draft_row * len(segments[0].tokens))
        engine.speculator = speculator_for(engine.target, backend)
        charge(draft_model_of(generator), "grow", lambda _, grown: grown[0] * draft_step)
        loaded.append(generator)
        return generator

    yield load
    for generator in loaded:
        generator.close()


def rows_per_pass(reply):
    return 1 + reply.stats.drafted / sum(reply.stats.accepted_lengths.values())


def test_the_tree_grows_to_the_rows_that_are_free(on_machine, tiny_draft):
    narrow, wide = (ask(on_machine(tiny_draft, free_rows, 0.02), **LONG) for free_rows in (4, 16))
    assert narrow.ids == wide.ids
    assert 3 < rows_per_pass(narrow) < 6 and 10 < rows_per_pass(wide) <= 17
    assert wide.stats.tokens_per_second > narrow.stats.tokens_per_second > 1.8


def test_sizes_follow_a_machine_that_changes_after_loading(on_machine, tiny_draft):
    generator, narrow = on_machine(tiny_draft, 12, 0.02), on_machine(tiny_draft, 3, 0.02)
    engine_of(generator).speculator._costs = engine_of(narrow).speculator._costs
    ask(generator, **LONG)
    assert rows_per_pass(ask(generator, **LONG)) > 9


@pytest.mark.parametrize(("free_before", "free_now"), [(12, 4), (8, 4), (5, 2)])
def test_trees_shrink_when_rows_become_dearer_after_loading(on_machine, tiny_draft, free_before, free_now):
    """As when another program starts on the core's second thread. At one size that looks like any other slowing."""
    slowed, informed, before = (on_machine(tiny_draft, rows, 0.02) for rows in (free_now, free_now, free_before))
    engine_of(slowed).speculator._costs = engine_of(before).speculator._costs
    actual, best = (ask(generator, **LONG).stats.tokens_per_second for generator in (slowed, informed))
    assert actual > max(1, 0.8 * best)


def test_plain_replies_in_between_do_not_lead_to_dear_experiments(on_machine, tiny_draft):
    steady, interrupted = (on_machine(tiny_draft, 8, 0.02) for _ in range(2))
    sizes = {steady: [], interrupted: []}
    for number in range(6):
        ask(interrupted, **LONG | {"speculation": "off"})
        for generator, found in sizes.items():
            found.append(rows_per_pass(ask(generator, f"Story {number}", **LONG | {"max_tokens": 40})))
    assert sum(sizes[interrupted]) < 1.03 * sum(sizes[steady])


def test_a_stall_while_the_draft_was_measured_is_not_believed_for_long(on_machine, tiny_draft):
    calm, stalled, slow = (on_machine(tiny_draft, 8, step) for step in (0.05, 0.05, 0.4))
    draft_model_of(stalled).costs = draft_model_of(slow).costs
    expected, actual = (ask(generator, **LONG).stats.tokens_per_second for generator in (calm, stalled))
    assert actual > 0.93 * expected


def test_a_spell_of_stalls_leaves_the_sizes_as_they_were():
    truth, chance = [max(1, rows / 8) for rows in range(65)], random.Random(0)
    tracked = costs.PassCosts(truth)
    for step in range(150):
        rows, is_stalled = chance.choice([4, 6, 8, 10]), 100 <= step < 130
        tracked.observe(rows, 0, truth[rows] * (chance.uniform(2, 7) if is_stalled else chance.uniform(0.95, 1.05)))
    assert [tracked.seconds(rows, 0) for rows in (4, 8, 12)] == pytest.approx([1, 1, 1.5], rel=0.2)


def test_noise_in_the_timings_barely_moves_the_price_of_a_row():
    truth, chance, prices = [1 + 0.08 * rows for rows in range(65)], random.Random(0), []
    tracked = costs.PassCosts(truth)
    for _ in range(2000):
        rows = chance.choice([4, 6, 6, 8, 12])
        tracked.observe(rows, 0, truth[rows] * chance.lognormvariate(0, 0.08))
        prices.append((tracked.seconds(8, 0) - tracked.seconds(4, 0)) / tracked.seconds(4, 0) * truth[4] / 4)
    assert statistics.stdev(prices) < 0.02 and statistics.mean(prices) == pytest.approx(0.08, rel=0.1)


def test_nothing_is_drafted_where_no_row_is_free(on_machine, tiny_draft):
    assert ask(on_machine(tiny_draft, 1, 0.05), **LONG).stats.tokens_per_second > 0.95


@pytest.mark.parametrize(("kind", "draft_step"), [("useless", 0.1), ("slow", 1.5)])
def test_a_draft_that_does_not_pay_backs_off_says_so_and_is_tried_again(
    on_machine, tiny_draft, tmp_path, kind, draft_step
):
    generator = on_machine(save_llama(tmp_path, seed=9) if kind == "useless" else tiny_draft, 8, draft_step)
    first, second = (ask(generator, **LONG | {"max_tokens": n}) for n in (400, 2 * Account.LONGEST_REST))
    assert min(first.stats.tokens_per_second, second.stats.tokens_per_second) > 0.95
    assert "backed off" in first.end.notices[-1] and second.stats.draft_seconds > 0


@pytest.mark.parametrize(("draft_row", "max_tokens", "is_read"), [(0.02, 100, True), (0.02, 4, False), (1, 100, False)])
def test_a_draft_reads_both_ends_of_a_long_prompt_if_the_reply_can_pay_for_that(
    on_machine, tiny_draft, monkeypatch, draft_row, max_tokens, is_read
):
    generator, read = on_machine(tiny_draft, 8, 0.05, draft_row, context=2048), []
    drafter = draft_model_of(generator)
    grow = drafter.grow
    monkeypatch.setattr(
        drafter, "grow", lambda drafts, *rest: read.append(list(drafts[0].lane.tokens)) or grow(drafts, *rest)
    )
    prompt, view = random.Random(0).sample(range(10, 320), 300), draft_model.VIEW
    list(generator.complete(prompt, specgui.Settings(max_tokens=max_tokens, ban_eos_token=True, seed=1)))
    assert bool(read) == is_read
    assert not read or read[0][:-1] == prompt[:view] + prompt[1 - view :]


def test_a_draft_sees_all_of_a_chat_that_has_grown_turn_by_turn(tiny, tiny_draft):
    with specgui.load(tiny, draft=tiny_draft, context=2048) as generator:
        drafter, read, text = draft_model_of(generator), [], random.Random(0).choices(range(10, 320), k=800)
        grow = drafter.grow
        drafter.grow = lambda drafts, *rest: read.append(list(drafts[0].lane.tokens)) or grow(drafts, *rest)
        for length in (200, 400, 600, 800):
            list(generator.complete(text[:length], specgui.Settings(max_tokens=3, draft_tokens=1, ban_eos_token=True)))
    assert read[-1][:-1] == text


def test_draft_tokens_fixes_the_size(on_machine, tiny_draft):
    assert rows_per_pass(ask(on_machine(tiny_draft, 1, 1), draft_tokens=5, **LONG)) == pytest.approx(6, abs=0.1)


def test_lookup_finds_what_a_search_finds():
    chance = random.Random(0)
    for _ in range(300):
        text, guessed, lookup = (
            chance.choices(range(3), k=chance.randint(1, 40)),
            chance.choices(range(4), k=3),
            SuffixAutomaton(),
        )
        lookup.extend(text)
        match, whole = lookup.ending(), list(text)
        for token in guessed:
            found = {
                length: {text[end] for end in range(length, len(text)) if text[end - length : end] == whole[-length:]}
                for length in range(1, len(whole) + 1)
            }
            longest = max((length for length, followers in found.items() if followers), default=0)
            assert (match.length, set(lookup.followers(match, 9))) == (longest, found.get(longest, set()))
            match, whole = lookup.after(match, token), [*whole, token]


def test_both_models_are_tuned_only_once_the_machine_is_being_measured(tiny, tiny_draft, monkeypatch):
    """Until then a server is busy with starting its page, which would spoil the timings."""
    steps = []
    monkeypatch.setattr(CpuBackend, "tune", lambda self, report: steps.append("tune"))
    specgui.load(tiny, draft=tiny_draft, backend="cpu", on_progress=lambda activity, _: steps.append(activity)).close()
    assert steps.count("tune") == steps[steps.index(MEASURING) :].count("tune") == 2


def test_what_was_measured_is_kept_for_the_same_machine_and_model_for_a_while(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(measurements, "cache_folder", lambda: tmp_path)

    def passes_at_load(**options):
        with pytest.MonkeyPatch.context() as patch:
            passes, run = [], FlatBatch.run
            patch.setattr(FlatBatch, "run", lambda *given: passes.append(run(*given)))
            with specgui.load(tiny, backend="cpu", **options) as generator:
                return len(passes), engine_of(generator).target.fetchings

    count, fetchings = passes_at_load()
    assert count and passes_at_load() == (0, fetchings)
    assert passes_at_load(threads=3)[0] and passes_at_load(quantize="int4")[0]
    for damage in (lambda file: file.write_text("[["), lambda file: os.utime(file, (0, 0))):
        list(map(damage, tmp_path.glob("measured/*.json")))
        assert passes_at_load()[0] and not passes_at_load()[0]
    monkeypatch.setattr(machine, "processor", lambda: "another")
    assert passes_at_load()[0]
