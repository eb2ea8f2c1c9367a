"""Each model family on both back ends, and other architectures through transformers."""

import numpy as np
import pytest
import torch
from support import FLOAT32, IDS, answers, ask, backend_for, logits_of, relative_error, user
from tiny_models import FAMILIES, copy_with, expected_logits, oracle, save_llama, save_tokenizer

import specgui
from specgui import Settings, SpecguiError

VARIATIONS = {
    "SmolLM3, with a window": FAMILIES["SmolLM3"]
    | {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 24},
    "Gemma 3, scaled": FAMILIES["Gemma 3"]
    | {
        "query_pre_attn_scalar": 48,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "Phi-3, long and partly rotated": {
        "family": "phi3",
        "pad_token_id": 0,
        "original_max_position_embeddings": 64,
        "partial_rotary_factor": 0.75,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 6,
            "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 16.0],
        },
    },
}
EVERY = FAMILIES | VARIATIONS


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("family", EVERY)
def test_logits_match_transformers(tmp_path, family):
    """IDS is several times as long as any window, and is read in chunks that cut across it."""
    folder = save_llama(tmp_path, **EVERY[family])
    expected = expected_logits(folder, IDS)
    assert np.abs(logits_of(backend_for(folder, context=256, **FLOAT32), IDS, 37) - expected).max() < 1e-3
    # The median, since rounding may send a near tie to another expert.
    assert np.median(row_errors(logits_of(backend_for(folder, context=256, backend="cpu"), IDS, 37), expected)) < 0.05


@pytest.mark.parametrize("family", ["Mistral", "Mixtral", "Gemma 2", "Qwen 3"])
@pytest.mark.parametrize("options", [{"backend": "cpu"}, FLOAT32], ids=["cpu", "torch"])
def test_speculation_keeps_the_reply(tmp_path, family, options):
    with specgui.load(save_llama(tmp_path, **FAMILIES[family]), draft="self", context=256, **options) as generator:
        settings = {"max_tokens": 60, "ban_eos_token": True, "cache_prompt": False}
        guessed = ask(generator, draft_tokens=5, **settings)
        assert guessed.ids == ask(generator, speculation="off", **settings).ids and guessed.stats.accepted


@pytest.mark.parametrize("count", [1, 3])
def test_experts_per_token(tmp_path, count):
    folder = save_llama(tmp_path, **FAMILIES["Mixtral"])
    expected = expected_logits(oracle(folder, num_experts_per_tok=count), IDS)
    assert relative_error(expected_logits(folder, IDS), expected) > 0.1
    for options, bound in ((FLOAT32, 1e-4), ({"backend": "cpu"}, 0.05)):
        actual = logits_of(backend_for(folder, experts_per_token=count, **options), IDS)
        assert np.median(row_errors(actual, expected)) < bound


def test_the_text_half_of_a_gemma_3_that_also_sees(tmp_path):
    from transformers import AutoConfig, Gemma3Config, Gemma3ForConditionalGeneration

    text = save_llama(tmp_path / "text", **FAMILIES["Gemma 3"])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=AutoConfig.from_pretrained(text).to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(oracle(text).model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    save_tokenizer(tmp_path / "whole")
    assert np.abs(logits_of(backend_for(tmp_path / "whole", **FLOAT32), IDS) - expected_logits(text, IDS)).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "is_slow"),
    [
        ({"family": "gpt_neox"}, False),
        ({"family": "starcoder2", "sliding_window": 12}, False),
        ({"family": "bloom"}, True),  # its positions come from the mask, so it cannot take a tree
    ],
    ids=str,
)
def test_other_architectures_give_transformers_own_reply(tmp_path, options, is_slow):
    folder = save_llama(tmp_path, **options)
    with specgui.load(folder, backend="transformers", dtype="float32", draft=folder, context=128) as generator:
        prompt = generator.encode(user("Hello there"))
        expected = oracle(folder).generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)
        answer = ask(generator, temperature=0, max_tokens=20, draft_tokens=4)
        assert answer.ids == expected[0, len(prompt) :].tolist() and answer.stats.accepted
        assert any("recomputes" in notice for notice in generator.notices) == is_slow


def test_a_models_own_code_is_never_run(tiny, tmp_path):
    copy_with(tiny, tmp_path, model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SpecguiError, match="its own code, which is never run"):
        specgui.load(tmp_path, backend="transformers")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_distilgpt2_drafts_for_gpt2():
    options = {"backend": "transformers", "dtype": "float32", "draft": "distilbert/distilgpt2", "context": 256}
    with specgui.load("openai-community/gpt2", **options) as generator:
        for temperature in (0, 0.8):
            plain, guessed = (
                answers(generator.complete("The capital of France is", Settings(**settings)))[0]
                for mode in ({"speculation": "off"}, {"speculation": "draft", "draft_tokens": 3})
                if (settings := mode | {"temperature": temperature, "seed": 1, "max_tokens": 16})
            )
            assert guessed.text == plain.text and guessed.stats.accepted and len(plain.text.split()) > 5
        assert not any("recomputes" in notice for notice in generator.notices)
