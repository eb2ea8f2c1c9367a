"""Each format's own tool. A function here quantizes a folder, and gives that tool's dequantized weights."""

import importlib.util
import json
import shutil
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT
from tiny_models import copy_with, oracle


def _rewritten(source, folder, settings, quantize):
    """`quantize` takes one of the layers' matrices, and gives its tensors and their values."""
    stored, floats = load_file(source / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        tensors, floats[name] = quantize(stored.pop(name).float())
        stored |= {name.replace("weight", suffix): tensor.contiguous() for suffix, tensor in tensors.items()}
    save_file(stored, copy_with(source, folder, quantization_config=settings) / "model.safetensors")
    return floats


def compressed_tensors(source, folder, size, preset, **changes):
    """Its own compressor and config, with scales from each group's extremes, as llm-compressor's default has them."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = oracle(source), preset_name_to_scheme(preset, ["Linear"])
    sizes = {"group": {"group_size": size}, "block": {"block_structure": [size, size]}}
    scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.weights = args = scheme.weights.model_copy(update=sizes.get(scheme.weights.strategy, {}))
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    layers = {f"{name}.weight": each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.data.view(rows, -1, columns, layer.weight.shape[1] // columns)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        layer.weight_scale.data = scales.view_as(layer.weight_scale)
        if not args.symmetric:
            layer.weight_zero_point.data = zeros
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(copy_with(source, folder))
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.data for name, layer in layers.items()}


def transformers_fp8(source, folder, size):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=(size, size))
    quantizer = mock.Mock(quantization_config=settings)

    def quantize(weight):
        tensors = {name[2:]: each for name, each in Fp8Quantize(quantizer).convert({"m.weight": [weight]}).items()}
        return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]

    return _rewritten(source, folder, json.loads(settings.to_json_string(use_diff=False)), quantize)


def autoawq(source, folder, size):
    """Its packing and unpacking. The package's first module would import every architecture that it knows."""
    if not (spec := importlib.util.find_spec("awq")):
        pytest.skip("needs the autoawq package")
    bare = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"awq": bare, "awq.modules.triton.gemm": None}):
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.utils.packing_utils import dequantize_gemm

    def quantize(weight):
        low, high = weight.unflatten(1, (-1, size)).aminmax(dim=2)
        scales = ((high - low) / 15).clamp_min(1e-5).half().float()
        zeros, layer = (-low / scales).round().clamp(0, 15), torch.nn.Linear(*weight.shape[::-1], bias=False)
        steps, middles = (each.repeat_interleave(size, 1) for each in (scales, zeros))
        layer.weight.data = ((weight / steps + middles).round().clamp(0, 15) - middles) * steps
        packed = WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm", "zero_point": True}
    return _rewritten(source, folder, settings, quantize)


def gptqmodel(source, folder, size, **settings):
    """The whole of GPTQ, calibrated on a page of the docs."""
    library, text = pytest.importorskip("gptqmodel"), (ROOT / "docs/architecture.md").read_text()
    from gptqmodel.nn_modules.qlinear import PackableQuantLinear

    config = library.QuantizeConfig(group_size=size, device="cpu", offload_to_disk=False, **settings)
    model = library.GPTQModel.load(str(source), config)
    model.quantize([text[start : start + 1200] for start in range(0, 4800, 1200)], batch_size=1)
    model.save(str(folder))
    loaded, floats = library.GPTQModel.load(str(folder), backend="gptq_torch", device="cpu", dtype=torch.float16), {}
    for name, layer in loaded.model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            floats[f"{name}.weight"] = PackableQuantLinear.dequantize_weight(layer).T
    return floats


def mlx_convert(source, folder, size, bits):
    pytest.importorskip("mlx.core")
    pytest.importorskip("mlx_lm").convert(str(source), str(folder), quantize=True, q_bits=bits, q_group_size=size)
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")


def mlx_lm(source, folder, size, bits):
    core = pytest.importorskip("mlx.core")
    mlx_convert(source, folder, size, bits)
    stored, floats = core.load(str(folder / "model.safetensors")), {}
    for stem in (name.removesuffix("scales") for name in stored if name.endswith(".scales")):
        numbers = (stored[stem + kind].astype(core.float32) for kind in ("scales", "biases"))
        floats[f"{stem}weight"] = torch.tensor(np.array(core.dequantize(stored[f"{stem}weight"], *numbers, size, bits)))
    return floats


def mlx_logits(folder, ids):
    """By MLX's own model of that family."""
    import mlx.core
    from mlx_lm.utils import load_model

    mlx.core.disable_compile()  # which would take seconds
    return np.array(load_model(folder)[0](mlx.core.array([ids]))[0])


TOOLS = {
    "W4A16": partial(compressed_tensors, preset="W4A16"),
    "W4A16_ASYM": partial(compressed_tensors, preset="W4A16_ASYM"),
    "W8A16": partial(compressed_tensors, preset="W8A16", strategy="channel", group_size=None),
    "W8A8": partial(compressed_tensors, preset="W8A8"),
    "FP8": partial(compressed_tensors, preset="FP8"),
    "FP8_DYNAMIC": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "FP8_BLOCK": partial(compressed_tensors, preset="FP8_BLOCK"),
    "FP8 by transformers": transformers_fp8,
    "GPTQ, reordered": partial(gptqmodel, bits=4, desc_act=True, sym=False, act_group_aware=False),
    "GPTQ v2": partial(gptqmodel, bits=4, desc_act=False, sym=False, format="gptq_v2"),
    **{f"GPTQ, {bits} bits": partial(gptqmodel, bits=bits, desc_act=False, sym=bits == 8) for bits in (2, 3, 8)},
    "AWQ": autoawq,
    **{f"MLX, {bits} bits": partial(mlx_lm, bits=bits) for bits in (3, 4, 5, 6, 8)},
}
