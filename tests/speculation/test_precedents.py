"""The draft corrects itself by what the target said."""

import numpy as np
import pytest
from support import (
    IDS,
    ask,
    assert_all_slots_free,
    backend_for,
    draft_model_of,
    draft_of,
    drafter_on,
    logits_of,
)

from specgui.backends.base import Segment
from specgui.backends.cpu.structs import PRECEDENTS
from specgui.runtime.loading import Loader
from specgui.sampling.sampler import SamplingParams
from specgui.settings import ModelOptions
from specgui.speculation import cpu_drafter
from specgui.speculation.budget import Budget
from specgui.speculation.cpu_drafter import CpuDrafter, Precedents
from specgui.system.progress import report_nothing

PROMPT = IDS[:12]
CHAT = {"speculation": "draft", "draft_tokens": 6, "ban_eos_token": True, "max_tokens": 150}


@pytest.fixture
def draft(tiny_draft):
    return backend_for(tiny_draft, backend="cpu")


def first_guess(draft, precedents, prompt=PROMPT, vocabulary=320):
    drafter, request = drafter_on(CpuDrafter, draft), draft_of(prompt, SamplingParams(0, 0), 1)
    drafter.vocabulary, drafter.precedents[request.lane] = vocabulary, precedents
    drafter.grow([request], Budget([0] * 8, 0))
    return request.after(())[0].token


def preferring(logits, rank):
    """Logits that differ in one thing: the token of this rank has risen to well above the rest."""
    token, changed = int(np.argsort(-logits)[rank]), logits.copy()
    changed[token] = logits.max() + 8
    return token, changed


@pytest.mark.parametrize("vocabulary", [320, 301])
def test_in_a_like_place_the_draft_leans_as_the_target_did(draft, vocabulary):
    logits, precedents = logits_of(draft, PROMPT)[-1][:vocabulary], Precedents(draft.kernels.library, vocabulary)
    wanted, target = preferring(logits, 4)
    assert first_guess(draft, precedents, vocabulary=vocabulary) == logits.argmax() != wanted
    precedents.note((), target)
    assert first_guess(draft, precedents, vocabulary=vocabulary) == wanted


def test_a_near_precedent_outweighs_a_distant_or_unlike_one(draft):
    logits = logits_of(draft, PROMPT)[-1]
    (wanted, near), (_, other) = preferring(logits, 4), preferring(logits, 1)
    for unlike in ([*PROMPT[:-1], PROMPT[0]], [*IDS[20:140], *PROMPT]):
        precedents = Precedents(draft.kernels.library, 320)
        for prompt, target in ((PROMPT, near), (unlike, other)):
            first_guess(draft, precedents, prompt)
            precedents.note((), target)
        assert first_guess(draft, precedents) == wanted


def test_a_precedent_counts_only_with_both_sides_and_only_for_a_while(draft):
    logits, precedents = logits_of(draft, PROMPT)[-1], Precedents(draft.kernels.library, 320)
    wanted, target = preferring(logits, 4)
    assert first_guess(draft, precedents) == first_guess(draft, precedents) != wanted
    precedents.note((), target)
    guesses = [first_guess(draft, precedents) for _ in range(PRECEDENTS + 1)]
    assert guesses[0] == wanted and guesses[-1] == logits.argmax()


def test_a_short_head_notes_each_logit_under_its_own_token(draft, monkeypatch):
    monkeypatch.setattr(cpu_drafter, "COMMON_TOKENS", 0)
    logits, precedents = logits_of(draft, PROMPT)[-1], Precedents(draft.kernels.library, 320)
    is_listed = np.isin(np.arange(320) // 32, np.array(PROMPT) // 32)
    assert not is_listed[: np.flatnonzero(is_listed)[-1]].all()
    wanted, target = preferring(np.where(is_listed, logits, -99), 4)
    assert first_guess(draft, precedents) != wanted
    precedents.note((), target)
    assert first_guess(draft, precedents) == wanted


@pytest.mark.parametrize("damage", [np.nan, np.inf, -np.inf])
def test_damaged_logits_leave_the_draft_able_to_guess(draft, damage):
    precedents = Precedents(draft.kernels.library, 320)
    for damaged in (slice(5, 6), slice(None)):
        first_guess(draft, precedents)
        logits = np.zeros(320, np.float32)
        logits[damaged] = damage
        precedents.note((), logits)
        assert 0 <= first_guess(draft, precedents) < 320


def test_sizes_out_of_range_never_reach_the_precedents(draft):
    with pytest.raises(ValueError, match="cover the vocabulary"):
        Precedents(draft.kernels.library, 320).note((), np.zeros(319, np.float32))
    for kept, guessed in (64, 320), (352, 352):
        with pytest.raises(ValueError, match="out of range"):
            first_guess(draft, Precedents(draft.kernels.library, kept), vocabulary=guessed)


def watch(generator, monkeypatch, look):
    drafter = draft_model_of(generator)
    real = drafter.grow

    def watched(drafts, *rest):
        grown = real(drafts, *rest)
        look(drafts[0], drafter)
        return grown

    monkeypatch.setattr(drafter, "grow", watched)


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
def test_the_drafts_cache_holds_what_reading_the_reply_afresh_would_give(
    generator, tiny_draft, monkeypatch, acceptance
):
    faults = []

    def look(request, drafter):
        slots, tokens = [*request.opening.context, *request.opening.slots], list(request.lane.tokens)
        actual = drafter.backend.forward([Segment.chain(slots[:-1], tokens[-1:], slots[-1:], 1)]).logits(0)
        faults.append(not np.array_equal(actual, logits_of(afresh, tokens)[-1]))

    afresh = Loader(ModelOptions(model=str(tiny_draft), draft=str(tiny_draft)), report_nothing).build_backends()[1]
    watch(generator, monkeypatch, look)
    ask(generator, f"Keep {acceptance}", **CHAT | {"acceptance": acceptance, "temperature": 0.7, "max_tokens": 60})
    assert faults and not any(faults)
    assert_all_slots_free(generator)


@pytest.mark.parametrize(("acceptance", "is_corrected"), [("match", True), ("rejection", False)])
def test_the_draft_gets_precedents_unless_they_would_shift_the_distribution(
    generator, monkeypatch, acceptance, is_corrected
):
    seen = []

    def look(request, drafter):
        precedents = drafter.precedents.get(request.lane)
        seen.append(precedents and sum(precedents.struct.is_checked))

    watch(generator, monkeypatch, look)
    ask(generator, acceptance=acceptance, temperature=1, **CHAT)
    assert {checked is not None for checked in seen} == {max(filter(None, seen), default=0) > 32} == {is_corrected}
