"""CPU back ends with random weights in awkward shapes."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from specgui.backends.base import Capacity
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.layout import Precision
from specgui.backends.cpu.native import Kernels
from specgui.model.config import ModelConfig
from specgui.model.families import gemma4
from specgui.model.families.gemma import Gemma2
from specgui.model.families.gpt_oss import GptOss
from specgui.model.families.lfm import Lfm3
from specgui.model.families.mistral import Mixtral
from specgui.model.families.qwen3_5 import Qwen35Moe
from specgui.model.families.qwen4 import Qwen4Moe
from specgui.model.layers import Attention, Convolution, DeltaNet, Indexer, Layer, Mlp
from specgui.model.rope import Rope
from specgui.model.weights import WeightSource

ODD = ModelConfig(77, 70, (Layer(Attention(), Mlp(555)),) * 2, heads=6, kv_heads=2, head_size=22, trained_context=512)
WIDE_HEADS = ModelConfig(64, 96, (Layer(Attention(), Mlp(64)),), 2, 2, 144, trained_context=512, tied_head=True)
_FANCY = Layer(
    Attention(rope=1, window=37, qk_norm=True, score_cap=3),
    Mlp(45, "gelu", experts=5, experts_per_token=2),
    post_norms=True,
    biased=frozenset({"qkv", "down"}),
)
EVERYTHING = replace(
    ODD,
    layers=(_FANCY, replace(_FANCY, mixer=replace(_FANCY.mixer, rope=0, window=0))),
    ropes=(Rope(), Rope(100)),
    unrotated=6,
    logit_cap=4,
    names=Gemma2.names | {kind: Mixtral.names[kind] for kind in ("router", "gate_up", "down")},
)
_SHARED = Mlp(40, "clamped", experts=9, experts_per_token=3, shared_size=50)
HYBRID = ModelConfig(
    77,
    96,
    (
        Layer(DeltaNet(2 * 2 * 32 + 6 * 64, 4, key_heads=2, value_heads=6, key_size=32, value_size=64), _SHARED),
        Layer(Attention(qk_norm=True, gate="values", sinks=True), replace(_SHARED, sharing="normed"), is_scaled=True),
        Layer(Convolution(96, 7), _SHARED, biased=frozenset({"router", "gate_up", "down"})),
        Layer(
            Attention(rope=1, qk_norm=True, head_size=288, kv_heads=1, value_norm=True, keys_as_values=True), Mlp(33)
        ),
        Layer(Attention(qk_norm=True, gate="heads", lender=1), Mlp(33)),
    ),
    heads=6,
    kv_heads=2,
    head_size=22,
    trained_context=512,
    ropes=(Rope(query_growth=(0.3, 50)), Rope(turning=0.25)),
    residual_scale=0.2,
    names=gemma4.NAMES | gemma4.WITH_EXPERTS | GptOss.names | Lfm3.names | Qwen35Moe.names,
)
SPARSE = replace(
    HYBRID,
    layers=(HYBRID.layers[0], *[Layer(Attention(indexer=Indexer(heads=3, size=96, block=3, budget=2)), Mlp(33))] * 2),
    streams=3,
    stream_rank=21,
    names=Qwen4Moe.names,
)
CONFIGS = pytest.mark.parametrize(
    "config", [ODD, EVERYTHING, HYBRID, SPARSE], ids=["llama", "every trait", "hybrid", "sparse"]
)
CAPACITY = Capacity(context=300, slots=700, chunk=192, shared_chunk=36, decode_rows=64)
IDS = np.random.default_rng(0).integers(0, 64, 200).tolist()


class RandomWeights(WeightSource):
    def read(self, weight):
        values = np.random.default_rng(zlib.crc32(weight.name.encode())).standard_normal(weight.shape, np.float32)
        return torch.from_numpy(values * weight.shape[1] ** -0.5 if weight.is_matrix else 1 + 0.2 * values)


def backend_on(path, config=ODD, threads=2, precision=None):
    return CpuBackend(config, RandomWeights(), CAPACITY, Kernels(threads, path), precision or Precision())


def units_in(panels):
    return (panels[:, :64].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
