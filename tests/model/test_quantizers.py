"""Files that each format's own tool has written. Those whose tool is not installed are skipped."""

import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from quantizers import TOOLS, mlx_convert, mlx_logits
from rewriting import save_gpt_fast_int4, with_stacks
from safetensors.torch import load_file, save_file
from support import FLOAT32, IDS, ask, backend_for, logits_of, mean_divergence
from tiny_models import FAMILIES, expected_logits, oracle, save_llama, smollm_folder

import specgui
from specgui.model.formats.stored import recognise
from specgui.model.weights import Weight

pytestmark = pytest.mark.slow
on_request = pytest.mark.skipif(not os.environ.get("QUANTIZE_SMOLLM2"), reason="takes minutes: set QUANTIZE_SMOLLM2=1")
EXACT = ["W4A16", "W4A16_ASYM", "W8A16", "GPTQ, reordered", "AWQ", "MLX, 4 bits", "MLX, 6 bits", "MLX, 8 bits"]
ROUNDED = ["FP8_DYNAMIC", "FP8 by transformers"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """gptqmodel writes logs where it is run."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("tool", TOOLS)
def test_weights_are_read_as_their_tool_dequantizes_them(roomy, tmp_path, tool):
    floats = TOOLS[tool](roomy, tmp_path / "model", 32)
    source = (stored := recognise(tmp_path / "model")).open(config := stored.read_config())
    assert len(floats) >= 7 and all(map(source.packing, floats)) and not source.notices
    assert bool(config.input_orders) == ("reordered" in tool)
    if config.input_orders:
        source = stored.open(replace(config, input_orders={}))
    for name, expected in floats.items():
        assert torch.allclose(source.read(Weight(name, {name: expected.shape})), expected, atol=1e-6), name


# What each one's published config has, and mlx-lm needs.
AS_PUBLISHED = {
    "Gemma 3": lambda config: config,
    "Mixtral": lambda config: config,
    "Qwen 3 MoE": lambda config: config | {"num_experts": 16, "rope_theta": 1e4},
    "Qwen 3.5 MoE": lambda config: {"model_type": "qwen3_5_moe", "text_config": config},
    "Gemma 4 E": lambda config: config | {"global_head_dim": 32},
    "Gemma 4 MoE": lambda config: config | {"global_head_dim": 32, "num_global_key_value_heads": 1},
    "gpt-oss": lambda config: config | {"rope_scaling": config["rope_parameters"] | {"truncate": True}},
    "LFM2": lambda config: config | {"block_dim": 64, "block_ff_dim": 160},
}


@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_families_whose_tensors_mlx_rearranges(tmp_path, family):
    config = save_llama(tmp_path / "floats", **FAMILIES[family]) / "config.json"
    config.write_text(json.dumps(AS_PUBLISHED[family](json.loads(config.read_text()))))
    tensors = load_file(file := config.with_name("model.safetensors"))
    if family == "Qwen 3.5 MoE":
        tensors = {name.replace("model.", "model.language_model."): each for name, each in with_stacks(tensors).items()}
    elif family == "gpt-oss":  # mlx-lm takes experts only as MXFP4 has them, with a row for each output
        stacks = [name for name in tensors if name.endswith("_proj")]
        tensors |= {f"{name}.weight": tensors.pop(name).mT.contiguous() for name in stacks}
    save_file(tensors, file, {"format": "pt"})
    mlx_convert(config.parent, folder := tmp_path / "model", 32, 4)
    actual = logits_of(backend_for(folder, quantize="none", **FLOAT32), IDS[:20])
    assert np.abs(actual - mlx_logits(folder, IDS[:20])).max() < 1e-3


@pytest.fixture(scope="module")
def chats():
    from benchmarks.accuracy import sample_chats

    return sample_chats(str(smollm_folder()), 1000)


def divergence(model, chats, exact):
    """Of the CPU kernels from `exact`, which gives a chat's logits. The model is also asked something."""
    backend = backend_for(model, backend="cpu", context=1024)
    actual = np.concatenate([logits_of(backend, ids)[start:] for ids, start in chats])
    found = mean_divergence(actual, np.concatenate([exact(ids)[start:] for ids, start in chats]))
    with specgui.load(model, draft="none", context=256) as generator:
        reply = ask(generator, "Complete this: the capital of France is", temperature=0, max_tokens=16).text
    print(f"\nKL {found:.4f} over {len(actual)} tokens, in {backend.weight_bytes / 1e6:.0f} MB. {reply!r}")
    assert "Paris" in reply
    return found


@on_request
@pytest.mark.parametrize("tool", [*EXACT, *ROUNDED])
def test_smollm2(tmp_path, chats, tool):
    model, floats = oracle(smollm_folder()), TOOLS[tool](smollm_folder(), tmp_path / "model", 64)
    assert not model.load_state_dict(floats, strict=False).unexpected_keys
    # The kernels' 8-bit activations alone cost this model about 0.002.
    assert divergence(tmp_path / "model", chats, partial(expected_logits, model)) < 0.003


@on_request
def test_smollm2_in_gpt_fasts_int4(tmp_path, chats):
    file = save_gpt_fast_int4(smollm_folder(), tmp_path)
    exact = backend_for(tmp_path / "floats.pth", context=1024, **FLOAT32)
    assert divergence(file, chats, partial(logits_of, exact)) < 0.003
