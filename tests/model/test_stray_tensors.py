"""Tensors and options that a model's family does not usually have: used, refused by name, or harmless."""

import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from rewriting import save_gguf, save_gpt_fast, save_meta
from safetensors.torch import load_file, save_file
from scipy.special import log_softmax
from servers import call, llama_server
from support import FLOAT32, IDS, ROOT, backend_for, config_of, logits_of, relative_error
from tiny_models import FAMILIES, copy_with, expected_logits, save_adapter, save_llama

import specgui
from specgui import SpecguiError


def with_tensors(source, folder, changes, pickled=False, **config):
    """A tensor that is changed to None is left out."""
    tensors = load_file(source / "model.safetensors") | changes
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    (copy_with(source, folder, **config) / "model.safetensors").unlink()
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_gives(model, expected):
    assert np.abs(logits_of(backend_for(model, **FLOAT32), IDS) - expected).max() < 1e-3
    assert relative_error(logits_of(backend_for(model, backend="cpu"), IDS), expected) < 0.06


@pytest.fixture(scope="module")
def embedding(tiny):
    return load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
def test_a_head_is_tied_only_if_it_is_the_embedding(tiny, embedding, tmp_path, pickled):
    head = embedding.clone()
    same = with_tensors(tiny, tmp_path / "same", {"lm_head.weight": head}, pickled, tie_word_embeddings=True)
    head[-1] *= -30
    other = with_tensors(tiny, tmp_path / "other", {"lm_head.weight": head}, pickled, tie_word_embeddings=True)
    assert config_of(same).tied_head and not config_of(other).tied_head
    for folder in (same, other):
        assert_gives(folder, expected_logits(folder, IDS))


def test_heads_are_compared_without_torch(tiny, embedding, tmp_path):
    with_tensors(tiny, tmp_path, {"lm_head.weight": embedding}, tie_word_embeddings=True)
    program = (
        "import sys, pathlib; from specgui.model.formats.stored import recognise; "
        "assert recognise(pathlib.Path(sys.argv[1])).read_config().tied_head and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, check=True)


def test_a_tied_pair_that_was_saved_as_the_head(tiny, tmp_path):
    with_tensors(tiny, tmp_path, {"model.embed_tokens.weight": None}, tie_word_embeddings=True)
    assert_gives(tmp_path, expected_logits(tmp_path, IDS))


@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.q_proj.bias", "model.layers.0.mlp.up_proj.weight_scale", "lm_head.bias"]
)
@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
def test_a_stray_tensor_in_a_layer_is_refused_by_name(tiny, tmp_path, name, pickled):
    with pytest.raises(SpecguiError, match=f"has the tensor {name}, for which"):
        specgui.load(with_tensors(tiny, tmp_path, {name: torch.ones(64)}, pickled))


def test_harmless_tensors_load_quietly_and_other_modules_are_mentioned(tiny, tmp_path):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.vision_tower.patches.weight"]
    harmless = dict.fromkeys(names, torch.ones(8)) | {"model.layers.0.self_attn.o_proj.bias": torch.zeros(64)}
    with specgui.load(with_tensors(tiny, tmp_path / "a", harmless)) as generator:
        assert not generator.notices
    assert_gives(tmp_path / "a", expected_logits(tiny, IDS))
    for options in ({}, {"backend": "transformers"}):
        with specgui.load(with_tensors(tiny, tmp_path / "b", {"score.weight": torch.ones(1, 64)}), **options) as loaded:
            assert "score.weight" in loaded.notices[0]


@pytest.mark.parametrize(
    ("family", "config"),
    [("Gemma 2", {"hidden_activation": "silu"}), ("Qwen 2", {"attention_bias": True})],
    ids=str,
)
def test_config_keys_count_as_in_transformers(tmp_path, family, config):
    folder = save_llama(tmp_path, **FAMILIES[family], **config)
    assert_gives(folder, expected_logits(folder, IDS))


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"is_causal": False}, "cannot write text"), ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer")],
)
def test_config_keys_that_are_not_built_in(tiny, tmp_path, config, cause):
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(copy_with(tiny, tmp_path, **config))


def test_of_two_sets_of_weights_in_a_folder_the_named_one_is_used(tiny, tiny_draft, tmp_path):
    tuned = shutil.copyfile(tiny_draft / "model.safetensors", copy_with(tiny, tmp_path) / "tuned.safetensors")
    assert_gives(tuned, expected_logits(tiny_draft, IDS))
    (tmp_path / "model.safetensors").rename(tmp_path / "base.safetensors")
    with pytest.raises(SpecguiError, match="weights of several models"):
        specgui.load(tmp_path)


def test_an_adapter_beside_the_weights_is_mentioned(tiny, tmp_path):
    with specgui.load(save_adapter(tiny, copy_with(tiny, tmp_path))) as generator:
        assert "only if --lora names it" in generator.notices[0]


def test_metas_files_with_stray_tensors(tiny, tmp_path):
    file = save_meta(tiny, tmp_path, 1) / "consolidated.00.pth"
    tensors = torch.load(file) | {"rope.freqs": torch.ones(8)}
    torch.save(tensors, file)
    assert_gives(tmp_path, expected_logits(tiny, IDS))
    torch.save(tensors | {"layers.1.attention.wq.bias": torch.ones(64)}, file)
    with pytest.raises(SpecguiError, match="has the tensor layers.1.attention.wq.bias"):
        specgui.load(tmp_path)


def test_gpt_fasts_head_is_used_despite_a_tied_config(tiny, tmp_path):
    file = save_gpt_fast(tiny, tmp_path)
    config = json.loads((tiny / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_gives(file, expected_logits(tiny, IDS))


def test_options_in_params_json(tmp_path):
    original = save_llama(tmp_path / "original", **FAMILIES["Mistral"])
    file = save_meta(original, tmp_path / "meta", 1) / "params.json"
    params = json.loads(file.read_text()) | {"sliding_window": 24}
    file.write_text(json.dumps(params))
    assert_gives(file.parent, expected_logits(original, IDS))
    file.write_text(json.dumps(params | {"use_qk_norm": True}))
    with pytest.raises(SpecguiError, match="sets use_qk_norm"):
        specgui.load(file.parent)


def add_biases(writer, tensors):
    """On some matrices of some layers."""
    random = np.random.default_rng(0)
    for stem in ("blk.0.attn_q", "blk.0.attn_k", "blk.1.attn_v", "blk.1.ffn_up"):
        tensors[f"{stem}.bias"] = random.normal(size=len(tensors[f"{stem}.weight"])).astype(np.float32)


def scale_apart(writer, tensors):
    """The same model, with a factor taken out of each matrix of its layers, and of each expert."""
    for name in [name for name in tensors if name.startswith("blk") and "gate_inp" not in name]:
        if (weight := tensors[name]).ndim > 1:
            scales = np.float32(0.25) ** np.arange(1, 1 + (len(weight) if weight.ndim == 3 else 1), dtype=np.float32)
            tensors[name] = weight / scales.reshape(-1, *[1] * (weight.ndim - 1))
            tensors[name.replace(".weight", ".scale")] = scales


def add_yarn(writer, tensors):
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(4)
    writer.add_rope_scaling_orig_ctx_len(256)


def add_rope_factors(writer, tensors):
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(4)
    writer.add_rope_scaling_attn_factors(1.3)
    tensors["rope_freqs.weight"] = np.arange(1, 9, dtype=np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("edit", [add_biases, scale_apart, add_yarn, add_rope_factors])
def test_llama_cpp_reads_unusual_files_as_we_do(tiny, tmp_path, edit):
    file = save_gguf(copy_with(tiny, tmp_path, max_position_embeddings=256), tmp_path / "model.gguf", edit=edit)
    context = 1024 if edit in (add_yarn, add_rope_factors) else 256
    ours = log_softmax(logits_of(backend_for(file, context=context, **FLOAT32), IDS)[-1])
    with llama_server(file) as url:
        request = {"prompt": IDS, "n_predict": 1, "n_probs": 10, "logit_bias": [[70, 100]]}
        theirs = call(f"{url}/completion", request)[1]["completion_probabilities"][0]["top_logprobs"]
    assert len(theirs) == 10 and max(abs(ours[entry["id"]] - entry["logprob"]) for entry in theirs) < 0.05


def test_a_llama_gguf_with_only_q_k_and_v_biases(tmp_path):
    def drop_the_zeros(writer, tensors):
        del tensors["blk.0.attn_output.bias"], tensors["blk.1.attn_output.bias"]

    zeros = {f"model.layers.{layer}.self_attn.o_proj.bias": torch.zeros(64) for layer in (0, 1)}
    original = with_tensors(save_llama(tmp_path / "all", attention_bias=True), tmp_path / "qkv", zeros)
    assert_gives(save_gguf(original, tmp_path / "model.gguf", edit=drop_the_zeros), expected_logits(original, IDS))


def test_each_experts_own_scale(tmp_path):
    original = save_llama(tmp_path, **FAMILIES["Mixtral"])
    file = save_gguf(original, tmp_path / "model.gguf", edit=scale_apart)
    assert np.abs(logits_of(backend_for(file, **FLOAT32), IDS) - expected_logits(original, IDS)).max() < 1e-3


def test_nvfp4_with_its_second_scale(tiny, tmp_path):
    kind, blocks = gguf.GGMLQuantizationType.NVFP4, np.random.default_rng(0).integers(0, 256, (160, 36), np.uint8)
    blocks[:, :4] = 0x38 + blocks[:, :4] % 16  # each block opens with four scales in FP8, here from 1 to 4

    def edit(writer, tensors):
        del tensors["blk.0.ffn_up.weight"]
        writer.add_tensor("blk.0.ffn_up.weight", blocks, raw_dtype=kind)
        tensors["blk.0.ffn_up.scale"] = np.float32([0.02])
        tensors["blk.0.ffn_up.input_scale"] = np.float32([7])

    up = {"model.layers.0.mlp.up_proj.weight": torch.from_numpy(0.02 * gguf.dequantize(blocks, kind))}
    expected, file = (
        expected_logits(with_tensors(tiny, tmp_path, up), IDS),
        save_gguf(tiny, tmp_path / "a.gguf", edit=edit),
    )
    for options in (FLOAT32, {"backend": "cpu"}):
        assert relative_error(logits_of(backend_for(file, **options), IDS), expected) < 0.04


@pytest.mark.parametrize("name", ["blk.0.attn_q_norm.weight", "blk.1.ffn_up.scale", "output.bias"])
def test_a_stray_tensor_in_a_gguf_is_refused_by_name(tiny, tmp_path, name):
    added = dict.fromkeys([name, "v.patch_embd.weight", "mm.input_projection.weight"], np.ones(16, np.float32))
    with pytest.raises(SpecguiError, match=f"has the tensor {name}, for which"):
        specgui.load(save_gguf(tiny, tmp_path / "model.gguf", edit=lambda writer, tensors: tensors.update(added)))


def test_a_ggufs_own_pattern_of_local_layers(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    original = save_llama(tmp_path, **FAMILIES["Gemma 3"], layer_types=kinds)
    file = save_gguf(original, tmp_path / "a.gguf", edit=lambda writer, tensors: writer.add_sliding_window_pattern(2))
    assert np.abs(logits_of(backend_for(file, **FLOAT32), IDS) - expected_logits(original, IDS)).max() < 1e-3
