"""The transformer on both back ends, against transformers."""

import numpy as np
import pytest
import torch
from support import FLOAT32, IDS, ask, backend_for, config_of, logits_of, relative_error, rows_of, user
from tiny_models import LLAMA3_ROPE, SMOLLM, copy_with, expected_logits, oracle, save_llama

import specgui
from specgui.backends.base import Segment

SHAPES = {
    "grouped queries": {},
    "tied, one KV head": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "linear scaling, sharded": {
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        "shard_size": "100KB",
    },
    "odd sizes": {
        "hidden_size": 66,
        "intermediate_size": 101,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 26,
        "vocab_size": 331,
    },
}


def assert_same_greedy_reply(model, text):
    with specgui.load(model, draft="none", device="cpu", **FLOAT32) as generator:
        prompt = generator.encode(user(text))
        expected = oracle(model).generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :]
        assert ask(generator, text, temperature=0, max_tokens=24).ids == expected.tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_random_models_match_transformers(tmp_path, shape):
    folder = save_llama(tmp_path, **SHAPES[shape])
    expected = expected_logits(folder, IDS)
    assert np.abs(logits_of(backend_for(folder, **FLOAT32), IDS) - expected).max() < 1e-3
    assert relative_error(logits_of(backend_for(folder, backend="cpu"), IDS), expected) < 0.04
    assert_same_greedy_reply(folder, "Hello there")


@pytest.mark.slow
def test_smollm2_matches_transformers():
    backend, ids = backend_for(SMOLLM, **FLOAT32), list(range(200, 260))
    assert np.abs(logits_of(backend, ids, 25) - expected_logits(SMOLLM, ids)).max() < 1e-3
    assert_same_greedy_reply(SMOLLM, "Why is the sky blue?")


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"backend": "cpu", "quantize": "int6"}, 0.02, 0.12),
        ({"backend": "cpu", "quantize": "int4"}, 0.08, 0.35),
        ({"backend": "cpu", "cache_dtype": "8bit"}, 0.001, 0.05),
        (FLOAT32 | {"quantize": "int8"}, 0.001, 0.05),
        (FLOAT32 | {"quantize": "int4"}, 0.08, 0.4),
        (FLOAT32 | {"cache_dtype": "8bit"}, 0.001, 0.15),
        ({"backend": "torch", "dtype": "bfloat16"}, 0.001, 0.05),
        ({"backend": "torch", "dtype": "float16"}, 0.0001, 0.01),
        (FLOAT32 | {"attention": "math"}, 0, 1e-5),
        (FLOAT32 | {"attention": "flash"}, 0, 1e-5),
    ],
    ids=str,
)
def test_leaner_formats_stay_close(tmp_path, options, least, most):
    folder = save_llama(tmp_path, **SHAPES["odd sizes"])
    assert least <= relative_error(logits_of(backend_for(folder, **options), IDS), expected_logits(folder, IDS)) < most


@pytest.mark.parametrize("options", [{"backend": "cpu"}, {"backend": "torch", "dtype": "float16"}], ids=str)
def test_an_8bit_cache_is_about_half_the_size(tiny, options):
    assert backend_for(tiny, cache_dtype="8bit", **options).slot_bytes <= 0.63 * backend_for(tiny, **options).slot_bytes


def test_trees_and_shared_prompts_on_torch_match_transformers(tiny):
    backend, prompt = backend_for(tiny, **FLOAT32), IDS[:30]
    logits_of(backend, prompt, slots=range(100, 130))
    tree = Segment(range(100, 130), [5, 6, 7, 8], [3, 0, 2, 1], [-1, 0, 0, 2], 4)
    shorter = Segment.chain(range(100, 110), [9, 10], [50, 51], 1)
    paths = [[*prompt, 5], [*prompt, 5, 6], [*prompt, 5, 7], [*prompt, 5, 7, 8], [*prompt[:10], 9, 10]]
    expected = np.array([expected_logits(tiny, path)[-1] for path in paths])
    assert np.abs(rows_of(backend, [tree, shorter]) - expected).max() < 1e-3


def test_older_configs_spell_rope_differently(tiny, tmp_path):
    new = copy_with(tiny, tmp_path / "new", rope_parameters=LLAMA3_ROPE)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    old = copy_with(tiny, tmp_path / "old", rope_parameters=None, rope_scaling=scaling, rope_theta=5e5)
    assert config_of(old) == config_of(new) != config_of(tiny)


@pytest.mark.parametrize(
    ("options", "rope"),
    [
        ({"rope_scale": 2}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}),
        ({"rope_alpha": 3}, {"rope_type": "default", "rope_theta": 1e4 * 3 ** (16 / 14)}),
        # Twice the trained length: -0.13436 + 0.80541 * 2 + 0.28833 * 4.
        ({"context": 256, "trained_context": 128}, {"rope_type": "default", "rope_theta": 1e4 * 2.62978 ** (16 / 14)}),
    ],
)
def test_stretching_the_context(tiny, tmp_path, options, rope):
    expected = expected_logits(copy_with(tiny, tmp_path, rope_parameters=rope), IDS)
    assert np.abs(logits_of(backend_for(tiny, **FLOAT32, **options), IDS) - expected).max() < 1e-3
