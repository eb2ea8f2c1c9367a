"""Weights that come quantized or stacked: repacking in C, MXFP4, and the layouts of published checkpoints."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from random_backends import units_in
from rewriting import quantized, save_gguf, with_stacks
from safetensors.torch import load_file, save_file
from support import FLOAT32, IDS, TRITON, backend_for, logits_of, needs_triton, relative_error
from tiny_models import FAMILIES, copy_with, expected_logits, save_llama, save_perturbed

from specgui.backends.cpu.layout import Precision, lay_out, total_size
from specgui.backends.cpu.native import Kernels, allocate, packed_size
from specgui.backends.cpu.structs import BLOCK_TYPES
from specgui.backends.cpu.weight_cache import copies_of
from specgui.model.formats.blocks import PACKINGS, packed_from
from specgui.model.formats.stored import recognise
from specgui.model.weights import MXFP4_LEVELS, Blocks, Packed, weights_of


@pytest.mark.parametrize("kind", PACKINGS)
def test_repacking_keeps_every_level_and_scale_that_the_gguf_package_reads(path, kind):
    """Random bytes, but for scales that are small enough and not 0."""
    random, kernels, packing = np.random.default_rng(0), Kernels(2, path), PACKINGS[kind]
    groups, size = BLOCK_TYPES[kind]
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]] == (32 * groups, size)
    raw = random.integers(0, 256, (64, 17 // groups, size), np.uint8)  # an odd number of groups, if it can be
    if kind == "MXFP4":
        raw[..., 0] = 112 + raw[..., 0] % 15  # the range of a count of units
    else:
        halves = raw[..., -2:] if kind == "Q6_K" else raw[..., :4]
        halves[..., 1::2] = 0x1C + halves[..., 1::2] % 4
    if kind in ("Q4_K", "Q5_K", "Q6_K"):
        raw[..., slice(192, 208) if kind == "Q6_K" else slice(4, 16)] |= 1
    blocks = Blocks(kind, raw.reshape(64, -1), 0.5)
    levels, scales = packed_from(blocks)
    inputs = levels.shape[1]
    ours, expected = (allocate(packed_size(64, inputs, packing)) for _ in range(2))
    kernels.repack(blocks, inputs, ours)
    if kind == "MXFP4":  # stored as places in the table, where 0 has two
        counts, words = np.split(ours.reshape(2, -1)[:, 64:].reshape(2, 17, -1), [64], 2)
        codes = np.concatenate([words & 15, words >> 4], 2).reshape(2, 17, 8, 32, 4).transpose(0, 3, 1, 2, 4)
        assert np.array_equal(np.take(MXFP4_LEVELS, codes).reshape(64, -1), levels)
        read = counts.copy().view(np.int16) * units_in(ours.reshape(2, -1))[:, None]
        assert np.array_equal(read.swapaxes(1, 2).reshape(scales.shape), scales)
    else:
        kernels.place(Packed(levels, scales), packing, expected)
        assert np.array_equal(ours, expected)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.repack(blocks, inputs + 32, allocate(1 << 20))


def test_only_what_is_slow_to_make_is_copied_to_the_disk(tmp_path):
    whole = save_gguf(save_llama(tmp_path, hidden_size=256, intermediate_size=512), tmp_path / "model.gguf")
    for kind, is_copied in (("Q4_K_M", False), ("Q3_K_M", True)):
        file = quantized(whole, kind)
        first, second = (logits_of(backend_for(file, backend="cpu"), IDS) for _ in range(2))
        (copy,) = copies_of([file])
        assert np.array_equal(first, second) and (copy.stat().st_size > 0.02 * file.stat().st_size) == is_copied


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A gpt-oss, and its logits by transformers' own reading of the blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tmp_path = tmp_path_factory.mktemp("mxfp4")
    plain, packed = save_llama(tmp_path / "plain", **FAMILIES["gpt-oss"]), {}

    def with_random_blocks(name, weight):
        if not name.endswith("_proj"):
            return packed.setdefault(name, weight)
        experts, inputs, outputs = weight.shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    expected = expected_logits(save_perturbed(plain, tmp_path / "floats", with_random_blocks), IDS)
    folder = copy_with(plain, tmp_path / "packed", quantization_config={"quant_method": "mxfp4"})
    save_file(packed, folder / "model.safetensors")
    return folder, expected


@needs_triton
@pytest.mark.slow
def test_triton_keeps_mxfp4_at_four_bits(mxfp4):
    backend = backend_for(mxfp4[0], **TRITON)
    assert np.abs(logits_of(backend, IDS[:2]) - mxfp4[1][:2]).max() < 1e-3
    assert backend.network.weights.matrices["gate_up_1_0"][0].BITS.value == 4


def test_the_cpu_kernels_keep_mxfp4_at_four_bits(mxfp4):
    folder, expected = mxfp4
    assert np.abs(logits_of(backend_for(folder, quantize="none", **FLOAT32), IDS) - expected).max() < 1e-3
    assert relative_error(logits_of(backend_for(folder, backend="cpu"), IDS), expected) < 0.06
    source = (stored := recognise(folder)).open(config := stored.read_config())
    layout = lay_out(weights_of(config), Precision(), source)
    assert total_size({"": layout["gate_up_1_7"]}) == 128 * (64 * 4.5 / 8 + 2)  # and a unit


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix"),
    [
        ("Qwen 3.5 MoE", "qwen3_5_moe", "model.language_model."),
        ("Gemma 4 E", "gemma4", "model.language_model."),
        ("Ministral 3", "mistral3", "language_model.model."),
    ],
)
def test_the_text_half_of_a_model_that_also_sees(tmp_path, family, wrapper, prefix):
    """As published: experts in stacks, and with the keys' weights of layers that borrow theirs."""
    text = save_llama(tmp_path / "text", **FAMILIES[family])
    config, tensors = json.loads((text / "config.json").read_text()), with_stacks(load_file(text / "model.safetensors"))
    if family == "Gemma 4 E":
        tensors["model.layers.3.self_attn.k_proj.weight"], config["global_head_dim"] = torch.ones(64, 64), 32
        del config["per_layer_config"]
    tensors = {re.sub(r"^model\.", prefix, name): tensor for name, tensor in tensors.items()}
    whole = copy_with(text, tmp_path / "whole")
    save_file(tensors | {"model.visual.blocks.0.weight": torch.ones(2)}, whole / "model.safetensors")
    (whole / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": config}))
    assert np.abs(logits_of(backend_for(whole, **FLOAT32), IDS) - expected_logits(text, IDS)).max() < 1e-3
