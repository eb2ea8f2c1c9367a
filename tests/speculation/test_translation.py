"""Drafts with another vocabulary: real tokenizers with a scripted draft, and then whole models."""

import json
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from chat_formats import folder_with, format_of
from support import FLOAT32, answers, ask, assert_all_slots_free, draft_model_of
from tiny_models import CHATML, copy_with, save_llama, save_perturbed, save_tokenizer, smollm_folder

import specgui
from specgui.cache.slots import SlotPool
from specgui.model.formats.stored import recognise
from specgui.runtime.files import Files
from specgui.speculation.draft_lane import Draft
from specgui.speculation.drafter import Guess, Outcome
from specgui.speculation.translation import TranslatedLane, Translator
from specgui.text import formats

PAIRS = list(permutations(("Llama 3", "SentencePiece", "SmolLM2"), 2))
BOTH = pytest.mark.parametrize("options", [{"backend": "cpu", "draft_quantize": "int8"}, FLOAT32], ids=["cpu", "torch"])
TEXTS = (
    "Yes. In 1969, about 650,000 people saw 12345 stars.\n\n1. **First**: it's unbelievably far.\n2. Next",
    'Here:\n\n```python\ndef f(x):\n    if x:\n        return "a"\n\n    return [x + 10]\n```\n\nDone',
    "So 长城是中国的防御工程。Größe, naïve 🦙🙂 привет, мир! End",
    "<think>\nOkay, the user wants a list.\n</think>\n\nSure",
)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    folders = {
        "Llama 3": folder_with(tmp_path_factory, "llama_models", "llama3/tokenizer.model"),
        "SentencePiece": folder_with(tmp_path_factory, "mistral_common", "data/tokenizer.model.v1"),
        "SmolLM2": smollm_folder(),
    }
    found = {}
    for name, folder in folders.items():
        tokenizer = (chat_format := format_of(folder)).tokenizer
        config = SimpleNamespace(vocabulary=len(tokenizer.pieces))
        found[name] = Files(name, None, config, tokenizer, formats.read_facts(folder)).vocabulary(chat_format)
    return found


@pytest.fixture(scope="module")
def translators(vocabularies):
    return {pair: Translator(*map(vocabularies.get, pair)) for pair in PAIRS}


def lane_after(translator, written):
    """And the reply's history, to which more can be added."""
    sampler = SimpleNamespace(history=array("q", [5, *written]), position=len(written))
    request = SimpleNamespace(sampler=sampler, namespace=None, draft_prompt=translator.draft.ends[:1])
    return TranslatedLane(SlotPool(999), request, translator, 500), sampler.history


def prepared(lane, guesses=None, **others):
    lane.prepare(draft := Draft(lane, None, None, 9, guesses=guesses or {}, **others))
    return draft


def chain(pieces):
    return {tuple(pieces[:place]): [Guess(piece, 0.95)] for place, piece in enumerate(pieces)}


def best_line(guesses):
    path = ()
    while found := guesses(path):
        path = (*path, found[0].token)
    return list(path)


def test_any_bytes_are_encoded_exactly(vocabularies):
    chance, text = random.Random(0), " ".join([*TEXTS, "<s> <|eot_id|> <|im_end|> ▁ \r\n\t \x00 ﬁ"]).encode()
    for vocabulary in vocabularies.values():
        for _ in range(300):
            piece = text[chance.randrange(len(text)) :][: chance.randrange(40)]
            assert vocabulary.decode(vocabulary.encode(piece)) == piece


@pytest.mark.parametrize("pair", PAIRS, ids=" for ".join)
def test_the_draft_keeps_in_step_in_its_own_usual_pieces(translators, pair):
    translator, chance = translators[pair], random.Random(1)
    for text in map(str.encode, TEXTS):
        tokens = translator.target.encode(text)
        lane, history = lane_after(translator, tokens[:1])
        while len(history) <= len(tokens):
            lane.commit(lane.pool.take(lane.pending))
            computed = lane.tokens[:]
            history.extend(tokens[len(history) - 1 :][: chance.randint(1, 4)])
            lane.follow()
            assert lane.pending and lane.tokens[: len(lane.slots)] == computed[: len(lane.slots)]
            assert translator.draft.decode(lane.tokens) + lane._held_back == translator.target.decode(history[1:])
        assert abs(len(lane.tokens) - 1 - len(translator.draft.encode(text))) <= 2
        lane.release()
        assert lane.pool.available == lane.pool.size


@pytest.mark.parametrize("pair", PAIRS, ids=" for ".join)
def test_a_draft_that_knows_the_text_guesses_the_targets_own_tokens(translators, pair):
    translator = translators[pair]
    for text in map(str.encode, TEXTS):
        tokens, wrong = translator.target.encode(text), []
        for written in range(1, len(tokens)):
            lane, _ = lane_after(translator, tokens[:written])
            rest = translator.draft.encode(text[len(translator.draft.decode(lane.tokens)) :])
            draft = prepared(lane, chain([*rest, translator.draft.ends[0], rest[0]]))
            assert draft.opening_bias is None or draft.opening_bias[rest[0]] == 0
            if best_line(lane.guesses_for_target(draft))[:3] != [*tokens, translator.target.ends[0]][written:][:3]:
                wrong.append(translator.target.texts[tokens[written]])
        assert not wrong


def test_pieces_that_make_one_token_share_their_chance_and_their_noise(translators):
    translator = translators["Llama 3", "SmolLM2"]
    token, piece = translator.target.ids.get, translator.draft.ids.get
    lane, _ = lane_after(translator, translator.target.encode(b"It is far"))
    stop, line = piece(b"."), piece(b"\n")
    tree = {
        (): [Guess(stop, 0.8), Guess(piece(b" away"), 0.1)],
        (stop,): [Guess(line, 0.75), Guess(piece(b" The"), 0.2)],
        (stop, line): [Guess(line, 1)],
    }
    guesses = lane.guesses_for_target(draft := prepared(lane, tree))
    expected = {token(b".\n\n"): 0.6, token(b"."): 0.2, token(b" away"): 0.1}
    assert {guess.token: guess.confidence for guess in guesses(())} == pytest.approx(expected)
    assert guesses((token(b"."),)) == [(token(b" The"), pytest.approx(0.8), None)]
    assert draft.advance((stop, line, line)) == 1 and draft.noise_ids[piece(b" away")] == token(b" away")

    logits = np.zeros(len(translator.target.texts), np.float32)
    logits[token(b".\n\n")] = 9
    outcome = Outcome([(), (token(b" away"),), (token(b" off"),)], (), lambda row: logits + row)
    verdicts = dict(lane.verdicts(outcome, [(), (piece(b" away"),), (stop,)]))
    assert {path: by_piece[stop] for path, by_piece in verdicts.items()} == {(): 9, (piece(b" away"),): 10}


def test_a_token_that_ended_early_counts_against_the_pieces_that_would_have_joined_it(translators):
    translator = translators["Llama 3", "SmolLM2"]
    lane, _ = lane_after(translator, translator.target.encode(b"It was 20"))
    tree = {(): [Guess(translator.draft.ids[text], chance) for text, chance in ((b"2", 0.7), (b" years", 0.3))]}
    best = lane.guesses_for_target(prepared(lane, tree))(())[0]
    assert best.token == translator.target.ids[b" years"] and best.confidence > 0.8


def test_lookups_hints_and_the_penalties_reach_the_draft_in_its_pieces(translators):
    translator = translators["Llama 3", "SmolLM2"]
    lane, _ = lane_after(translator, translator.target.encode(b"It is"))
    far, away = translator.target.encode(b" far away")
    bias, hints = np.zeros(len(translator.target.texts)), {(): [Guess(far, 0.5)], (far,): [Guess(away, 0.5)]}
    bias[far] = -3
    draft, pieces = (
        prepared(lane, bias=bias, hints=lambda path: hints.get(path, ())),
        translator.draft.encode(b" far away"),
    )
    assert best_line(draft.hints) == pieces and draft.bias[pieces].tolist() == [-3, 0]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """One model twice, with a token for each byte. The second numbers them backwards."""
    first, second = save_llama(tmp_path_factory.mktemp("first"), vocab_size=259), tmp_path_factory.mktemp("second")
    save_tokenizer(first, corpus="")
    order = torch.tensor([0, 1, 2, *range(258, 2, -1)])
    save_perturbed(first, second, lambda name, weight: weight[order] if len(weight) == 259 else weight)
    file = json.loads((second / "tokenizer.json").read_text("utf-8"))
    file["model"]["vocab"] = {name: int(order[token]) for name, token in file["model"]["vocab"].items()}
    (second / "tokenizer.json").write_text(json.dumps(file))
    return first, second


@BOTH
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_renumbered_copy_drafts_as_well_as_the_model_itself(twins, options, temperature):
    settings = {"temperature": temperature, "max_tokens": 80, "draft_tokens": 4, "speculation": "draft"}
    replies = []
    for draft in twins:
        with specgui.load(twins[0], draft=draft, **options) as generator:
            assert bool(draft_model_of(generator).translator) == (draft == twins[1])
            replies.append(ask(generator, logit_bias=dict.fromkeys(range(3), -100), **settings))
    same, translated = replies
    assert translated.ids == same.ids and translated.stats.accepted > max(40, 0.9 * same.stats.accepted)


@pytest.fixture(scope="module")
def stranger(tiny, tmp_path_factory):
    folder = copy_with(tiny, tmp_path_factory.mktemp("stranger"))
    save_tokenizer(
        folder, "quite different words were seen by this one " * 3, CHATML.replace("m.role", "m.role | upper")
    )
    return folder


@BOTH
def test_a_draft_reads_the_chat_in_its_own_format_and_a_raw_prompt_as_text(tiny, stranger, options):
    with specgui.load(tiny, draft=stranger, **options) as generator:
        drafter, read = draft_model_of(generator), []
        grow, tokenizer = drafter.grow, Files.read("", stored := recognise(stranger), stored.read_config()).tokenizer
        drafter.grow = lambda drafts, budget: read.append(list(drafts[0].lane.tokens)) or grow(drafts, budget)
        ask(generator, "the lazy dog", max_tokens=3, draft_tokens=1)
        list(generator.complete("the lazy dog", specgui.Settings(max_tokens=3, draft_tokens=1, seed=1)))
    chat, raw = (b"".join(map(tokenizer.spelling, tokens)) for tokens in (read[0], read[-1]))
    assert chat.startswith(b"<|im_start|>USER\nthe lazy dog<|im_end|>") and raw.startswith(b"the lazy dog")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.8, "repetition_penalty": 1.2, "top_p": 0.9, "n": 2},
        {"temperature": 0.8, "acceptance": "rejection"},
        {"truncation": "auto", "max_tokens": 150, "generate_window": 20},
    ],
    ids=["greedy", "sampled", "rejection", "rolling"],
)
def test_another_vocabulary_never_changes_the_reply(tiny, stranger, settings):
    settings, prompts = (
        {"ban_eos_token": True, "seed": 3, "max_tokens": 40} | settings,
        ["Hi", "a\n\n", "遐 12", " "] * 2,
    )
    with specgui.load(tiny, draft=stranger, context=96, cache_tokens=200) as generator, ThreadPoolExecutor(8) as pool:

        def replies(prompt, **changes):
            return answers(generator.complete(prompt, specgui.Settings(**settings | changes)))

        guessed = [
            reply for found in pool.map(lambda prompt: replies(prompt, draft_tokens=5), prompts) for reply in found
        ]
        plain = [reply.ids for prompt in prompts for reply in replies(prompt, speculation="off")]
        assert [reply.ids for reply in guessed] == plain and all(reply.stats.draft_seconds for reply in guessed)
        assert_all_slots_free(generator)
