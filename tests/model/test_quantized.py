"""compressed-tensors, FP8, GPTQ, AWQ, MLX, EXL2 and gpt-fast's int4, on files that the tests write themselves."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from quantized_files import FORMATS, save_quantized, words_of
from rewriting import save_gpt_fast_int4
from safetensors.torch import load_file, save_file
from support import FLOAT32, IDS, TRITON, ask, backend_for, logits_of, needs_triton, relative_error
from tiny_models import FAMILIES, copy_with, save_adapter, save_llama

import specgui
from specgui import SpecguiError
from specgui.model.formats.huggingface import outer_weights
from specgui.model.formats.quantized.base import unpacked
from specgui.model.formats.stored import recognise
from specgui.model.shards import Shard
from specgui.model.weights import SHIFTED, weights_of
from specgui.runtime import sanity
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

Q_PROJ = "model.layers.0.self_attn.q_proj"
# Each one's packing, and what the notice says of it.
KEPT = {
    "W4A16": (4, None),
    "W4A16, shifted and reordered": (4 | SHIFTED, None),
    "W8A16": (8, None),
    "FP8": (8, "have no FP8"),
    "FP8 in blocks": (8, "have no FP8"),
    "GPTQ": (4, None),
    "GPTQ, reordered": (4 | SHIFTED, None),
    "GPTQ v2": (4 | SHIFTED, None),
    "GPTQ, 2 bits": (4 | SHIFTED, "levels are kept"),
    "GPTQ, 3 bits": (4 | SHIFTED, "levels are kept"),
    "GPTQ, 8 bits": (8, None),
    "GPTQ, dynamic": (4, None),
    "GPTQ, groups of 16": (8, "cannot follow their groups"),
    "AWQ": (4 | SHIFTED, None),
    "MLX, 3 bits": (4 | SHIFTED, "levels are kept"),
    "MLX, 4 bits": (4 | SHIFTED, None),
    "MLX, 5 bits": (6 | SHIFTED, "levels are kept"),
    "MLX, 6 bits": (6 | SHIFTED, None),
    "MLX, 8 bits": (8 | SHIFTED, None),
    "EXL2": (4, None),
    "EXL2, mixed": (6, "levels are kept"),
}


@pytest.fixture
def any_english(monkeypatch):
    """A random model knows none."""
    monkeypatch.setattr(sanity, "MOST_SURPRISE", np.inf)


def opened(model):
    return (stored := recognise(model)).open(stored.read_config())


def loader_for(model, **options):
    return Loader(ModelOptions(model=str(model), draft="none", device="cpu", **options), report_nothing)


def with_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors")
    for suffix, change in changes.items():
        if (changed := change(tensors.pop(f"{Q_PROJ}.{suffix}", None))) is not None:
            tensors[f"{Q_PROJ}.{suffix}"] = changed.contiguous()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("bits", range(1, 9))
def test_unpacking_undoes_packing(bits):
    random = np.random.default_rng(bits)
    for count in random.integers(1, 100, 20):
        fields = random.integers(2**bits, size=(3, count))
        assert np.array_equal(unpacked(words_of(fields, bits).numpy(), bits, count), fields)


@pytest.mark.parametrize("kind", FORMATS)
def test_levels_are_kept_or_a_notice_says_why_not(roomy, tmp_path, kind):
    (source, floats), (packing, notice) = map(opened, save_quantized(roomy, tmp_path, kind)), KEPT[kind]
    assert source.packing(f"{Q_PROJ}.weight") == packing and not source.notices
    assert [notice in each for each in source.packing_notices] == [True] * bool(notice)
    for weight in (weight for weight in weights_of(source.config) if source.packing(next(iter(weight.parts)))):
        order = source.config.input_orders.get(weight.name)
        expected = floats.read(weight).numpy()[:, slice(None) if order is None else order.columns]
        assert np.allclose(source.read(weight), expected, atol=1e-6)
        assert np.allclose(torch.cat([*source.read_rows(weight, 40)]), expected, atol=1e-6)
        chunks = (chunk for part in weight.parts for chunk in source.read_packed(part))
        levels, numbers = map(np.concatenate, zip(*chunks, strict=True))
        values = levels.reshape(len(levels), -1, 32) * numbers[..., :1] + numbers[..., 1:].sum(2, keepdims=True)
        is_rounded = notice and "kept" not in notice
        assert relative_error(values.reshape(expected.shape), expected) < (0.007 if is_rounded else 1e-6)


@pytest.mark.parametrize("kind", ["GPTQ, reordered", "MLX, 6 bits", "EXL2, mixed"])
def test_logits_on_the_kernels_and_on_torch(roomy, tmp_path, any_english, kind):
    quantized, floats = save_quantized(roomy, tmp_path, kind, with_head=True)
    expected = logits_of(backend_for(floats, **FLOAT32), IDS[:20])
    assert relative_error(logits_of(backend_for(quantized, backend="cpu"), IDS[:20]), expected) < 0.03
    on_torch = loader_for(quantized, **FLOAT32)
    is_widened = KEPT[kind][0] != 4 | SHIFTED
    assert ["widens them to float32" in notice for notice in on_torch.notices] == [True] * is_widened
    actual = logits_of(on_torch.build_backends()[0], IDS[:20])
    assert relative_error(actual, expected) < (1e-5 if is_widened else 0.02)


@needs_triton
@pytest.mark.slow
def test_triton_keeps_8_bits_with_offsets(roomy, tmp_path):
    quantized, floats = save_quantized(roomy, tmp_path, "MLX, 8 bits")
    expected = logits_of(backend_for(floats, **FLOAT32), IDS[:2])
    assert relative_error(logits_of(backend_for(quantized, **TRITON), IDS[:2]), expected) < 2e-3


@pytest.fixture(scope="module")
def reordered(roomy, tmp_path_factory):
    return save_quantized(roomy, tmp_path_factory.mktemp("reordered"), "GPTQ, reordered", with_head=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"backend": "cpu"}, 0.03),
        (FLOAT32 | {"quantize": "none"}, 1e-5),
        pytest.param(TRITON, 2e-3, marks=needs_triton),
    ],
    ids=["cpu", "torch", "triton"],
)
def test_an_adapter_over_reordered_inputs(roomy, reordered, tmp_path, options, error):
    lora = [str(save_adapter(roomy, tmp_path))]
    expected = logits_of(backend_for(reordered[1], lora=lora, **FLOAT32), IDS[:4])
    assert relative_error(logits_of(backend_for(reordered[0], lora=lora, **options), IDS[:4]), expected) < error


@pytest.mark.slow
def test_reordered_inputs_in_a_draft_and_in_a_compiled_graph(reordered):
    with specgui.load(reordered[0], draft="self", context=128) as generator:
        guessed, plain = (ask(generator, speculation=mode, max_tokens=12) for mode in ("draft", "off"))
    assert guessed.ids == plain.ids
    backend = backend_for(reordered[0], **FLOAT32)
    expected = logits_of(backend, IDS[:4])
    backend._network = torch.compile(backend._network, fullgraph=True, backend="eager")
    assert np.array_equal(logits_of(backend, IDS[:4]), expected)


def test_ranks_and_heads_get_inputs_in_their_own_order(reordered):
    source, floats = map(opened, reordered)
    assert source.config.input_orders.keys() == {"qkv_0", "attention_out_0", "gate_up_0", "down_0", "head"}
    lent = outer_weights(recognise(reordered[0]).tensors(source.config), source.config)
    for weight in weights_of(source.config):
        ours, expected = (Shard(each, each.config, 1, 2).read(weight) for each in (source, floats))
        assert torch.allclose(ours, expected)
        assert weight.name not in ("embedding", "head") or torch.allclose(lent.read(weight), expected)


def test_stacked_matrices_that_are_ordered_differently_are_widened(reordered, tmp_path):
    with_tensors(copy_with(reordered[0], tmp_path), g_idx=lambda groups: groups.flip(0))
    source = opened(tmp_path)
    assert "qkv_0" not in source.config.input_orders and source.packing(f"{Q_PROJ}.weight") == 8
    assert "has 3 of its 8 quantized matrices put on an 8-bit grid" in loader_for(tmp_path, backend="cpu").notices[0]
    assert not loader_for(tmp_path, backend="cpu", quantize="int8").notices


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """Every token goes to every expert."""
    changes = {"num_experts_per_tok": 4, "num_hidden_layers": 1}
    return save_llama(tmp_path_factory.mktemp("mixtral"), **FAMILIES["Mixtral"] | changes)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "packing"), [("AWQ", 4 | SHIFTED), ("GPTQ, reordered", 8)])
def test_experts(mixtral, tmp_path, kind, packing):
    quantized, floats = save_quantized(mixtral, tmp_path, kind)
    assert opened(quantized).packing("model.layers.0.block_sparse_moe.experts.3.w2.weight") == packing
    expected = logits_of(backend_for(floats, **FLOAT32), IDS[:20])
    assert relative_error(logits_of(backend_for(quantized, backend="cpu"), IDS[:20]), expected) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("odd", ["experts.0.w2", "experts.2.w3"])
@pytest.mark.parametrize(
    ("kind", "change", "packing", "notice"),
    [
        ("GPTQ", {"bits": 8}, 8, "levels are kept"),
        ("GPTQ", {"sym": False}, 4 | SHIFTED, None),
        ("GPTQ", {"group_size": 16}, 8, "one format for a layer's experts"),
        ("GPTQ", None, 8, "one format for a layer's experts"),
        ("GPTQ, 8 bits", {"desc_act": False}, 8, "one format for a layer's experts"),
        ("FP8", None, 8, "have no FP8"),
    ],
    ids=str,
)
def test_experts_that_differ_share_a_packing(mixtral, tmp_path, monkeypatch, odd, kind, change, packing, notice):
    """A tool treats an expert otherwise if none of its samples reached it. With no change, it is left in floats."""
    (write, settings), module = FORMATS[kind], f"model.layers.0.block_sparse_moe.{odd}"
    if change:
        monkeypatch.setitem(FORMATS, kind, (write, settings | {"dynamic": {f"+:{module}": change}}))
    quantized, floats = save_quantized(mixtral, tmp_path, kind)
    if not change:
        stored, plain = (load_file(folder / "model.safetensors") for folder in (quantized, floats))
        others = {name: tensor for name, tensor in stored.items() if not name.startswith(module)}
        save_file(others | {f"{module}.weight": plain[f"{module}.weight"]}, quantized / "model.safetensors")
    expected = logits_of(backend_for(floats, **FLOAT32), IDS[:20])
    assert relative_error(logits_of(backend_for(quantized, backend="cpu"), IDS[:20]), expected) < 0.04
    assert relative_error(logits_of(backend_for(quantized, **FLOAT32), IDS[:20]), expected) < 0.04
    source = opened(quantized)
    assert source.packing(f"model.layers.0.block_sparse_moe.experts.1.{odd[-2:]}.weight") == packing
    assert any(notice in each for each in source.packing_notices) if notice else not source.packing_notices


def test_a_quantized_head_is_used_though_the_config_ties_it(roomy, tmp_path):
    quantized, _ = save_quantized(copy_with(roomy, tmp_path / "tied", tie_word_embeddings=True), tmp_path, "EXL2", True)
    assert opened(quantized).packing("lm_head.weight") == 4


def test_memory_is_known_before_the_weights_are_fetched(roomy, tmp_path):
    loader = loader_for(save_quantized(roomy, tmp_path, "AWQ")[0], backend="cpu")
    awaited = replace(loader.models[0], stored=replace(loader.target.stored, names=("to-come.safetensors",)))
    assert loader.factory.memory_needed(awaited) == loader.memory


def test_files_as_older_tools_left_them(roomy, tmp_path):
    def assert_alike(folder, floats):
        ours, expected = opened(folder), opened(floats)
        weight = next(weight for weight in weights_of(ours.config) if weight.kind == "qkv")
        assert torch.allclose(Shard(ours, ours.config, 0, 1).read(weight), expected.read(weight))

    folder, floats = save_quantized(roomy, tmp_path / "gptq", "GPTQ")
    with_tensors(copy_with(folder, tmp_path / "bare", quantization_config=None), g_idx=lambda _: None)
    with pytest.raises(SpecguiError, match="holds GPTQ.* weights, but its config.json does not say"):
        opened(tmp_path / "bare")
    (tmp_path / "bare/quantize_config.json").write_text('\ufeff{"bits": "4", "group_size": 64.0}\r\n', "utf-8")
    (tmp_path / "bare/model.safetensors").rename(tmp_path / "bare/gptq_model-4bit-64g.safetensors")
    assert_alike(tmp_path / "bare", floats)

    folder, floats = save_quantized(roomy, tmp_path / "awq", "AWQ")
    copy_with(folder, pickled := tmp_path / "pickled", quantization_config=None)
    (pickled / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}')
    torch.save(load_file(folder / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    assert_alike(pickled, floats)

    folder, floats = save_quantized(roomy, tmp_path / "exl2", "EXL2")
    shutil.copy(roomy / "config.json", folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-1.safetensors"}}))
    whole = (folder / "model.safetensors").rename(folder / "output.safetensors")
    assert_alike(folder, floats)
    whole.rename(folder / "output-00001-of-00002.safetensors")
    with pytest.raises(SpecguiError, match="output-00002-of-00002.safetensors is missing"):
        opened(folder)


def compressed(format_="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": format_, "config_groups": {"a": {"weights": weights}}}


VARIANTS = {
    "nvfp4-pack-quantized": compressed("nvfp4-pack-quantized", num_bits=4, type="float"),
    "marlin-24": compressed("marlin-24", num_bits=4),
    "format dense": compressed("dense", num_bits=4),
    "4-bit float": compressed(num_bits=4, type="float"),
    "tensor_group": compressed(num_bits=4, strategy="tensor_group"),
    "sparse-24-bitmask": compressed(num_bits=8) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transforms": compressed(num_bits=4) | {"transform_config": {"config_groups": {}}},
    "FP8 whose fmt is e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
    "GPTQ in the marlin layout": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
    "5-bit GPTQ": {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up_proj": {"bits": 5}}},
    "GPTQ in words of int16": {"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"},
    "GPTQ's rotation": {"quant_method": "gptq", "bits": 4, "rotation": "hadamard"},
    "AWQ in the gemv layout": {"quant_method": "awq", "version": "GEMV"},
    "AWQ in the llm-awq layout": {"quant_method": "awq", "backend": "llm-awq"},
    "8-bit AWQ": {"quant_method": "awq", "bits": 8},
    "MLX's mxfp4 mode": {"bits": 4, "lm_head": {"mode": "mxfp4"}},
    "EXL3": {"quant_method": "exl3"},
    "BITSANDBYTES": {"quant_method": "bitsandbytes"},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_variants_are_refused_by_name(roomy, tmp_path, name):
    copy_with(roomy, tmp_path, **{"quantization" if "MLX" in name else "quantization_config": VARIANTS[name]})
    with pytest.raises(SpecguiError, match=f"{name}.* cannot be read. Use a GGUF"):
        specgui.load(tmp_path)


@pytest.mark.parametrize(
    "kind", ["W4A16, shifted and reordered", "FP8 in blocks", "GPTQ, reordered", "AWQ", "MLX, 4 bits", "EXL2"]
)
def test_every_tensor_of_a_matrix_is_needed_in_its_shape(roomy, tmp_path, kind):
    folder, _ = save_quantized(roomy, tmp_path, kind)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if Q_PROJ in name and not name.endswith((".bias", ".input_scale"))):
        cut = [{name: tensors[name].narrow(axis, 0, size - 1).clone()} for axis, size in enumerate(tensors[name].shape)]
        for change in (*cut, {}):
            save_file(
                {key: each for key, each in tensors.items() if key != name} | change, folder / "model.safetensors"
            )
            with pytest.raises(SpecguiError, match="q_proj"):
                opened(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("GPTQ", {"qzeros": lambda words: words + 0x11111111}, "`sym` or `checkpoint_format` is wrong"),
        ("GPTQ", {"g_idx": lambda groups: groups + 1}, "names a group that has no scale"),
        ("GPTQ", {"bias": lambda bias: bias + 1}, "q_proj.bias, for which"),
        ("AWQ", {"scales": lambda scales: scales / 0}, "a scale that is too large, or no number"),
        ("FP8", {"weight": lambda codes: codes.float().to(torch.float8_e5m2)}, "is stored as F8_E5M2"),
        ("W4A16", {"weight_global_scale": lambda _: torch.ones(1)}, "weight_global_scale, for which"),
        ("EXL2", {"q_invperm": lambda places: places // 2}, "is not a permutation"),
        ("EXL2", {"trellis": lambda _: torch.ones(1)}, "EXL3 cannot be read"),
    ],
)
def test_tensors_that_would_be_misread(roomy, tmp_path, kind, changes, cause):
    with_tensors(folder := save_quantized(roomy, tmp_path, kind)[0], **changes)
    with pytest.raises(SpecguiError, match=cause):
        list(opened(folder).read_packed(f"{Q_PROJ}.weight"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, 128])
def test_gpt_fasts_int4_is_what_torchs_product_makes_of_it(roomy, tmp_path, size):
    save_gpt_fast_int4(roomy, tmp_path, size)
    source, floats = opened(tmp_path), opened(tmp_path / "floats.pth")
    assert source.packing("lm_head.weight") == 4 | SHIFTED
    for weight in weights_of(source.config):
        assert torch.allclose(source.read(weight), floats.read(weight), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this layout is read where there is a GPU")
def test_gpt_fasts_int4_for_a_gpu_is_refused_without_one(roomy, tmp_path):
    tensors = torch.load(file := save_gpt_fast_int4(roomy, tmp_path))
    torch.save(tensors | {"output.weight": tensors["output.weight"].view(torch.int32).view(42, 8, 32, 4)}, file)
    with pytest.raises(SpecguiError, match="layout of torch's CUDA kernel.*Load it on such a GPU"):
        specgui.load(file)


@pytest.mark.slow
def test_a_format_with_no_oracle_must_predict_english(roomy, tmp_path):
    for model in (save_quantized(roomy, tmp_path, "EXL2")[0], save_gpt_fast_int4(roomy, tmp_path / "fast")):
        with pytest.raises(SpecguiError, match="hardly better than chance, so its (EXL2|gpt-fast int4) weights"):
            backend_for(model, backend="cpu")
