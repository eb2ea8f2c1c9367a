"""CPU back ends with random weights in awkward shapes."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from specgui.backends.base import Capacity
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.native import Kernels
from specgui.backends.cpu.weights import Precision
from specgui.model.config import Attention, Layer, Mlp, ModelConfig
from specgui.model.families.gemma import Gemma2
from specgui.model.families.mistral import Mixtral
from specgui.model.rope import Rope
from specgui.model.weights import WeightSource

ODD = ModelConfig(77, 70, (Layer(Attention(), Mlp(555)),) * 2, heads=6, kv_heads=2, head_size=22, trained_context=512)
WIDE_HEADS = ModelConfig(64, 96, (Layer(Attention(), Mlp(64)),), 2, 2, 144, trained_context=512, tied_head=True)
_FANCY = Layer(
    Attention(rope=1, window=37, qk_norm=True, score_cap=3),
    Mlp(45, gelu=True, experts=5, experts_per_token=2),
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
CONFIGS = pytest.mark.parametrize("config", [ODD, EVERYTHING], ids=["llama", "every trait"])
CAPACITY = Capacity(context=300, slots=700, chunk=192, shared_chunk=36, decode_rows=64)
IDS = np.random.default_rng(0).integers(0, 64, 200).tolist()


class RandomWeights(WeightSource):
    def read(self, weight):
        values = np.random.default_rng(zlib.crc32(weight.name.encode())).standard_normal(weight.shape, np.float32)
        return torch.from_numpy(values * weight.shape[1] ** -0.5 if weight.is_matrix else 1 + 0.2 * values)


def backend_on(path, config=ODD, threads=2, precision=None):
    return CpuBackend(config, RandomWeights(), CAPACITY, Kernels(threads, path), precision or Precision())
