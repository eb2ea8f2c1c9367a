"""Draft heads. A mistake in one would only make replies slow, so their logits are compared with their makers'."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from draft_heads import TARGET_LAYERS, WINDOWED, Block, Eagle, OriginalDFlash
from rewriting import save_gguf
from safetensors.torch import load_file, save_file
from support import FLOAT32, IDS, TRITON, answers, assert_all_slots_free, draft_model_of, needs_triton, relative_error
from tiny_models import copy_with, save_llama

import specgui
from specgui import Settings, SpecguiError
from specgui.model.families.registry import read_family
from specgui.model.heads.registry import read_head
from specgui.sampling.sampler import Sampler, TokenSets
from specgui.speculation import head_drafter

CPU = {"backend": "cpu", "draft_quantize": "int8"}
TAPS = {"eagle_aux_hidden_state_layer_ids": [5, 0, 3]}
HEADS = {
    "EAGLE-3, original": partial(Eagle, layout="original"),
    "EAGLE-3, SpecForge": partial(Eagle, layout="SpecForge", eagle_aux_hidden_state_layer_ids=[1, 3, 6]),
    "EAGLE-3, speculators": partial(Eagle, norm_before_residual=True, norm_before_fc=True, **TAPS),
    "EAGLE-3.1": partial(Eagle, family="qwen3", layers=2, short=False, fc_norm=True, norm_output=True),
    "DFlash, original": OriginalDFlash,
    "DFlash, with a window": partial(OriginalDFlash, final_logit_softcapping=8, **WINDOWED),
    "DFlash, speculators": partial(Block, family="llama"),
    "DSpark, speculators": partial(Block, kind="DSpark", markov_rank=24),
    "DSpark, DeepSpec": partial(
        Block, kind="DSpark", layout="DeepSpec", short=False, markov_rank=8, confidence_head_with_markov=False
    ),
}
ONE_OF_EACH = ["EAGLE-3, speculators", "DFlash, original", "DSpark, speculators"]
GREEDY = {"temperature": 0, "ban_eos_token": False, "speculation": "draft", "draft_tokens": 4}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("target"), num_hidden_layers=TARGET_LAYERS)


def load(target, head, **options):
    return specgui.load(target, draft=head, **{"context": 128, "chunk_size": 16} | options)


def complete(generator, prompt, **settings):
    return answers(generator.complete(prompt, Settings(**{"seed": 1} | GREEDY | settings)))[0]


def watch(generator):
    """Gathers each row of logits that the head gives, with the tokens and the guesses before it."""
    drafter, seen, paths = draft_model_of(generator), [], []
    grow, ranked = drafter.grow, drafter.ranked

    def watched_grow(requests, budget, expand, depth):
        def watched_expand(leaves):
            paths[:] = [leaf.path for leaf in leaves]
            return expand(leaves)

        return grow(requests, budget, watched_expand, depth)

    def watched_ranked(logits, places):
        for row, (request, ahead) in enumerate(places):
            seen.append(
                (list(request.lanes[0].tokens), paths[row] if paths else (0,) * ahead, np.array(logits[row].tolist()))
            )
        return ranked(logits, places)

    drafter.grow, drafter.ranked = watched_grow, watched_ranked
    return seen


def assert_logits_match(generator, reference, bound):
    """The second prompt finds a part of the first in the target's cache, which the head has never read."""
    seen = watch(generator)
    complete(generator, IDS[:40], max_tokens=2, speculation="off")
    assert complete(generator, IDS[:30] + IDS[50:53], max_tokens=7, draft_tokens=40).stats.cached_tokens >= 30
    seen = [row for row in seen if len(row[1]) < reference.depth]
    assert len({len(path) for _, path, _ in seen}) > 1 and len({len(context) for context, *_ in seen}) > 2
    errors = [
        relative_error(row, reference.logits(context, path)) for context, path, row in seen[:: 1 + len(seen) // 12]
    ]
    assert np.median(errors) < bound and max(errors) < 2 * bound


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow
def test_logits_match_the_makers_at_each_step(target, tmp_path, name):
    reference = HEADS[name](target)
    for options, bound in ((FLOAT32, 1e-4), (CPU, 0.08)):
        with load(target, reference.save(tmp_path / options["backend"]), **options) as generator:
            assert_logits_match(generator, reference, bound)


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"backend": "transformers", "dtype": "float32"}, 1e-4),
        (FLOAT32 | {"cache_dtype": "8bit", "draft_quantize": "int8"}, 0.15),
        ({"backend": "cpu"}, 0.15),
        pytest.param(FLOAT32 | {"tensor_parallel": 2}, 1e-4, marks=pytest.mark.slow),
        pytest.param(FLOAT32 | {"compile": True}, 1e-4, marks=pytest.mark.slow),
    ],
    ids=["transformers", "8 bits", "6 bits", "two ranks", "compiled"],
)
def test_each_kind_of_target_gives_its_states(tmp_path, options, bound):
    target = save_llama(tmp_path / "target", num_hidden_layers=2, tie_word_embeddings=True)
    reference = Eagle(target, layout="SpecForge", eagle_aux_hidden_state_layer_ids=[1, 0])
    with load(target, reference.save(tmp_path / "head"), **options) as generator:
        assert_logits_match(generator, reference, bound)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", ["EAGLE-3, speculators", "DFlash, with a window", "DSpark, speculators"])
def test_logits_match_on_triton(tmp_path, target, name, untimed):
    reference = HEADS[name](target)
    with load(target, reference.save(tmp_path), **TRITON) as generator:
        seen = watch(generator)
        complete(generator, IDS[:9], max_tokens=4, draft_tokens=6)
    seen = [row for row in seen if len(row[1]) < reference.depth]
    assert len({len(path) for _, path, _ in seen}) > 1
    assert max(relative_error(row, reference.logits(context, path)) for context, path, row in seen[:12]) < 1e-4


def test_a_gguf_target_lends_its_embedding_and_its_head(target, tmp_path):
    reference = OriginalDFlash(target)
    with load(save_gguf(target, tmp_path / "target.gguf"), reference.save(tmp_path / "head"), **FLOAT32) as generator:
        assert_logits_match(generator, reference, 1e-3)


def test_dsparks_confidence_scales_its_guesses(target, tmp_path):
    reference = HEADS["DSpark, speculators"](target)
    with load(target, reference.save(tmp_path), **FLOAT32) as generator:
        drafter, found = draft_model_of(generator), []
        follow = drafter._follow
        drafter._follow = lambda blocks, leaves: found.append(follow(blocks, leaves)) or found[-1]
        reply = complete(generator, IDS[:20], max_tokens=3)
    shortlist = torch.from_numpy(reference.logits([*IDS[:20], reply.ids[0]], ())).topk(head_drafter.SHORTLIST).values
    expected = shortlist.softmax(0)[0] * reference.log_odds[0, 0].sigmoid()
    assert found[0][0][0].confidence == pytest.approx(float(expected), rel=1e-3)


@pytest.fixture(scope="module", params=ONE_OF_EACH)
def fitted(request, target, tmp_path_factory):
    """A head that has half learned the target's replies to these prompts."""
    prompts, texts = [IDS[:12], IDS[20:32]], []
    for options in (FLOAT32, CPU):
        with load(target, "none", **options) as generator:
            texts += [prompt + complete(generator, prompt, max_tokens=36).ids for prompt in prompts]
    reference = HEADS[request.param](target)
    reference.fit(texts, 12, 32)
    return reference, reference.save(tmp_path_factory.mktemp("fitted")), prompts


@pytest.mark.slow
def test_our_loop_accepts_as_many_guesses_as_the_reference(target, fitted, monkeypatch):
    reference, head, prompts = fitted

    def passes(options):
        with load(target, head, **options) as generator:
            replies = [complete(generator, prompt, max_tokens=36) for prompt in prompts]
        theirs = [
            n for prompt, reply in zip(prompts, replies, strict=True) for n in reference.accepted(prompt, reply.ids)
        ]
        return sum((Counter(reply.stats.accepted_lengths) for reply in replies), Counter()), Counter(theirs), replies

    for options in (FLOAT32, CPU):  # as a tree of the chain's size
        ours, theirs, _ = passes(options)
        assert ours.total() <= theirs.total() + 2
    monkeypatch.setattr(head_drafter, "CHILDREN", 1)
    ours, theirs, replies = passes(FLOAT32)
    assert ours == theirs and len(theirs) > 2 and sum(theirs.elements()) > 15
    if isinstance(reference, OriginalDFlash):
        ids, lengths = reference.accepted_in_its_own_loop(prompts[0], 36)
        assert ids == replies[0].ids and len(lengths) == sum(replies[0].stats.accepted_lengths.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.1},
        {"temperature": 0.7, "acceptance": "rejection", "speculation": "auto"},
        {"truncation": "auto", "max_tokens": 150, "generate_window": 20, "ban_eos_token": True},
        {"cfg_scale": 1.2, "negative_prompt": "the dog"},
    ],
    ids=["sampled", "with lookup", "rolling", "guided"],
)
def test_a_head_never_changes_the_reply(target, fitted, settings):
    _, head, prompts = fitted
    with load(target, head, backend="cpu", context=96, cache_tokens=160) as generator, ThreadPoolExecutor(16) as pool:
        settings = {"max_tokens": 30} | settings
        together = list(pool.map(lambda prompt: complete(generator, prompt, **settings), prompts * 8))
        alone = [complete(generator, prompt, **settings | {"speculation": "off"}).ids for prompt in prompts]
        assert [reply.ids for reply in together] == alone * 8 and any(reply.stats.drafted for reply in together)
        assert_all_slots_free(generator)


def test_sampled_guesses_are_drawn_with_the_targets_noise():
    logits, settings = np.random.default_rng(0).normal(0, 1, 30), Settings(temperature=0.9, top_k=0, top_p=1, min_p=0)
    for seed in range(50):
        sampler = Sampler(settings, seed, 0, [], 30, TokenSets())
        guess = head_drafter._ranked(SimpleNamespace(sampler=sampler), 2, np.arange(30), logits)[0].token
        sampler.position = 2
        assert guess == sampler.draw(sampler.narrow(sampler.adjust(logits)))


def test_bench_has_no_run_of_a_head_alone(target, tmp_path, run):
    head, results = OriginalDFlash(target).save(tmp_path / "head"), tmp_path / "results.jsonl"
    run("bench", "--model", target, "--draft", head, "--prompt", "Hi", "--max-tokens", 8, "--output", results)
    result = json.loads(results.read_text())
    assert result["same_replies"] and list(result["modes"]) == ["speculative", "target only"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("DFlash, original", {"hidden_size": 128}, "another model: it expects a hidden size of 128"),
        ("DFlash, original", {"num_target_layers": 36}, "another model: it expects a layer count of 36"),
        ("DFlash, original", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 2, 9]}}, "reads layers"),
        ("DFlash, original", {"dflash_config": {"mask_token_id": 999, "target_layer_ids": [1, 2, 3]}}, "mask_token"),
        ("DFlash, original", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1]}}, "fc.weight has the"),
        ("DFlash, original", {"dflash_config": {"conv_kernel_size": 2}}, "DFlash 2"),
        ("DFlash, original", {"block_size": 4096}, "block_size"),
        ("DFlash, original", {"model_type": "gemma4"}, "'gemma4' is not built in"),
        ("EAGLE-3, original", {"vocab_size": 32000}, "another model: it expects a vocabulary of 32,000"),
        ("EAGLE-3, speculators", {"norm_before_fc": False}, "input_norm.weight, for which EAGLE-3 has no place"),
        ("EAGLE-3, speculators", {"speculators_model_type": "peagle"}, "peagle is not built in"),
        ("DSpark, speculators", {"markov_head_type": "rnn"}, "'rnn' is not built in"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(target, tmp_path, name, changes, message):
    with pytest.raises(SpecguiError, match=message):
        load(target, copy_with(HEADS[name](target).save(tmp_path / "sound"), tmp_path / "changed", **changes))


def test_a_head_is_not_a_model_and_its_vocabulary_map_is_checked(target, tmp_path):
    head = Eagle(target).save(tmp_path / "head")
    for backend in ("cpu", "transformers"):
        with pytest.raises(SpecguiError, match="give this to --draft"):
            specgui.load(head, backend=backend)
    weights = load_file(head / "model.safetensors")
    for number, offsets in enumerate(({"d2t": weights.pop("d2t") + 9}, {})):
        save_file(weights | offsets, shutil.copytree(head, tmp_path / str(number)) / "model.safetensors")
        with pytest.raises(SpecguiError, match="no sound d2t"):
            load(target, tmp_path / str(number))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_any_value_in_a_heads_config_is_read_or_refused_with_a_reason(target, tmp_path, name):
    sound = json.loads((HEADS[name](target).save(tmp_path) / "config.json").read_text())
    config, refused = read_family(json.loads((target / "config.json").read_text()), target), 0

    def spoiled(raw):
        for key, value in raw.items():
            yield {other: raw[other] for other in raw if other != key}
            inner = spoiled(value) if isinstance(value, dict) else ()
            yield from (raw | {key: junk} for junk in (None, -1, 0, 1.5, "x", [], ["x"], {}, {"x": 1}, *inner))

    for raw in spoiled(sound):
        (tmp_path / "config.json").write_text(json.dumps(raw))
        try:
            read_head(tmp_path, config).weights()
        except SpecguiError:
            refused += 1
    assert refused > 50
