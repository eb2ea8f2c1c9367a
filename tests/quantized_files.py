"""Writes a tiny model in each quantized format, bit by bit and with random levels. `quantizers.py` has the real tools.

Each writer gives the tensors that stand for one matrix, and the weights that they mean.
"""

import re
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tiny_models import copy_with


def words_of(fields, bits):
    """Each row as one string of bits, from the lowest."""
    digits = (np.asarray(fields, np.int64)[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
    digits = np.pad(digits, [(0, 0), (0, -digits.shape[1] % 32)])
    return torch.from_numpy(np.packbits(digits, 1, bitorder="little").copy().view("<i4"))


def grid(shape, random, bits, size, is_shifted=False, is_reordered=False):
    """Levels, scales, zero points and each input's group, with weights of about a trained matrix's size."""
    outputs, inputs = shape
    groups, middle = np.arange(inputs) // size, 2 ** (bits - 1)
    if is_reordered:  # alike for matrices that read the same inputs
        groups = np.random.default_rng(inputs).permutation(groups)
    levels, count = random.integers(2**bits, size=shape), groups.max() + 1
    scales = (random.uniform(1, 2, (outputs, count)) / middle / inputs**0.5).astype(np.float16)
    zeros = np.full(scales.shape, middle)
    if is_shifted:
        zeros += random.integers(-1, 2, scales.shape)
        zeros[0, 0] = 0  # which GPTQ's first version cannot store without borrowing
    return (
        levels,
        torch.from_numpy(scales),
        zeros,
        groups,
        (levels - zeros[:, groups]) * scales[:, groups].astype(float),
    )


def gptq(shape, random, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", **_):
    size = group_size if group_size > 0 else shape[1]
    levels, scales, zeros, groups, weights = grid(shape, random, bits, size, not sym, desc_act)
    qzeros = words_of(zeros.T, bits)
    if checkpoint_format == "gptq":
        qzeros = words_of(zeros.T - 1, 3) if bits == 3 else qzeros - words_of(np.ones_like(zeros.T), bits)
    tensors = {"qweight": words_of(levels, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": torch.tensor(groups).int(), "bias": torch.zeros(shape[0])}, weights


def awq(shape, random, group_size=32, **_):
    def packed(fields):
        return words_of(fields.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.T.shape), 4)

    levels, scales, zeros, _, weights = grid(shape, random, 4, group_size, is_shifted=True)
    return {"qweight": packed(levels), "qzeros": packed(zeros), "scales": scales.T}, weights


def compressed(shape, random, config_groups, **_):
    own = config_groups["group_0"]["weights"]
    bits, size = own["num_bits"], own["group_size"] or shape[1]
    levels, scales, zeros, groups, weights = grid(shape, random, bits, size, not own["symmetric"], own["actorder"])
    tensors = {"weight_packed": words_of(levels, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    if not own["symmetric"]:
        tensors["weight_zero_point"] = words_of(zeros.T, bits).T
    return tensors | ({"weight_g_idx": torch.tensor(groups).int()} if own["actorder"] else {}), weights


def fp8(shape, random, weight_block_size=None, **_):
    codes = torch.tensor(random.normal(0, 100, shape).clip(-448, 448)).to(torch.float8_e4m3fn)
    rows, columns = (np.arange(whole) // size for whole, size in zip(shape, weight_block_size or shape, strict=True))
    scales = torch.tensor(random.uniform(1, 2, (rows[-1] + 1, columns[-1] + 1)) / 150 / shape[1] ** 0.5).float()
    tensors = {"weight_scale_inv": scales} if weight_block_size else {"weight_scale": scales[0, 0]}
    return tensors | {"weight": codes, "input_scale": torch.ones(())}, codes.float() * scales[rows][:, columns]


def mlx(shape, random, bits=4, group_size=32, **_):
    levels, scales, _, groups, _ = grid(shape, random, bits, group_size)
    scales = scales.bfloat16()
    lowest = (-scales.float() * 2 ** (bits - 1) * torch.tensor(random.uniform(0.8, 1.1, scales.shape))).bfloat16()
    weights = torch.tensor(levels) * scales.float()[:, groups] + lowest.float()[:, groups]
    return {"weight": words_of(levels, bits).view(torch.uint32), "scales": scales, "biases": lowest}, weights


def exl2(shape, random, widths=(4,), **_):
    """The last width has all the groups that the others leave."""
    outputs, inputs = shape[0] + -shape[0] % 32, shape[1]
    widths = [*widths, *widths[-1:] * (inputs // 32)][: inputs // 32]
    levels = [random.integers(2**bits, size=(outputs, 32)) for bits in widths]
    roots = random.integers(9, 17, (len(widths), outputs))
    peaks = torch.tensor([2.0 ** (2 - bits) / inputs**0.5 for bits in widths]).half()
    scales = roots**2 / 256 * peaks.double().numpy()[:, None]
    in_order = [
        (own - 2 ** (bits - 1)) * scale[:, None] for own, bits, scale in zip(levels, widths, scales, strict=True)
    ]
    places = np.random.default_rng(inputs).permutation(inputs)
    return {
        "q_weight": torch.cat([words_of(own, bits) for own, bits in zip(levels, widths, strict=True)], 1).T,
        "q_scale": words_of(roots - 1, 4),
        "q_scale_max": peaks,
        "q_groups": torch.tensor(np.stack([widths, np.cumsum([0, *widths[:-1]])], 1).ravel()).short(),
        "q_invperm": torch.tensor(places).int(),
    }, np.concatenate(in_order, 1)[: shape[0], places]


def _gptq(**changes):
    return gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True} | changes


def _compressed(**changes):
    weights = {"num_bits": 4, "type": "int", "group_size": 32, "strategy": "group", "symmetric": True, "actorder": None}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | changes}}
    return compressed, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


FORMATS = {
    "W4A16": _compressed(),
    "W4A16, shifted and reordered": _compressed(symmetric=False, actorder="group"),
    "W8A16": _compressed(num_bits=8, group_size=None, strategy="channel"),
    "FP8": (fp8, {"quant_method": "fp8"}),
    "FP8 in blocks": (fp8, {"quant_method": "fp8", "weight_block_size": [48, 64]}),
    "GPTQ": _gptq(group_size=64),
    "GPTQ, reordered": _gptq(sym=False, desc_act=True),
    "GPTQ v2": _gptq(sym=False, checkpoint_format="gptq_v2", group_size=-1),
    "GPTQ, 2 bits": _gptq(bits=2, sym=False),
    "GPTQ, 3 bits": _gptq(bits=3, sym=False),
    "GPTQ, 8 bits": _gptq(bits=8, desc_act=True),
    "GPTQ, dynamic": _gptq(dynamic={"+:.*down_proj": {"bits": 8, "group_size": 64}, "-:.*lm_head": {}}),
    "GPTQ, groups of 16": _gptq(group_size=16),
    "AWQ": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    **{f"MLX, {bits} bits": (mlx, {"bits": bits, "group_size": 32}) for bits in (3, 4, 5, 6, 8)},
    "EXL2": (exl2, {"quant_method": "exl2", "bits": 4.0}),
    "EXL2, mixed": (exl2, {"quant_method": "exl2", "bits": 4.65, "widths": [6, 5, 3, 2]}),
}


def save_quantized(source, folder, kind, with_head=False):
    """The quantized model's folder, and that of the floats which it stands for."""
    (write, settings), floats, stored = FORMATS[kind], load_file(source / "model.safetensors"), {}
    if with_head and "lm_head.weight" not in floats:
        floats["lm_head.weight"] = floats["model.embed_tokens.weight"]
    for name, weight in floats.items():
        is_wanted = "_proj" in name or name.endswith((".w1.weight", ".w2.weight", ".w3.weight"))
        if weight.ndim == 2 and (is_wanted or write is mlx or (with_head and name == "lm_head.weight")):
            own = (own for pattern, own in settings.get("dynamic", {}).items() if re.match(pattern[2:], name))
            random = np.random.default_rng(zlib.crc32(name.encode()))
            tensors, values = write(tuple(weight.shape), random, **settings | next(own, {}))
            stored = {name.replace("weight", suffix): each.contiguous() for suffix, each in tensors.items()} | stored
            floats[name] = torch.as_tensor(values).float().contiguous()
        else:
            stored[name] = weight
    key = "quantization" if write is mlx else "quantization_config"
    quantized, plain = copy_with(source, folder / "quantized", **{key: settings}), copy_with(source, folder / "floats")
    save_file(stored, quantized / "model.safetensors")
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    return quantized, plain
