"""The transformer's operations in torch. A pass is pure tensor work: it reads nothing back."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from specgui.backends.torch.linear import FORMATS, INT4_GROUP, Plain
from specgui.model import transformer
from specgui.model.checkpoint import WeightSource
from specgui.model.config import ModelConfig
from specgui.progress import Report, report_nothing

FP8, FP8_LIMIT = torch.float8_e4m3fn, 448
# From `Inputs` and the cache to logits: a `Network`, or something compiled from one.
Pass = Callable[[tuple[Tensor, ...], list[Tensor]], Tensor]


class Inputs(NamedTuple):
    tokens: Tensor  # [rows]
    angles: Tensor  # [rows, head size]: cosines, then sines
    slots: Tensor  # [rows]: where to write
    visible: Tensor  # [keys]: every slot that any row attends to, once
    mask: Tensor  # [rows, keys]: which of those each row attends to
    outputs: Tensor  # the rows that need logits


def _is_quantized(weight: transformer.Weight) -> bool:
    return weight.is_matrix and weight.name != "embedding"


def weight_memory(config: ModelConfig, dtype: torch.dtype, quantize: str) -> int:
    packed = {"none": dtype.itemsize, "int8": 1, "int4": 0.5 + 4 / INT4_GROUP}[quantize]
    weights = transformer.weights_of(config)
    return int(sum(math.prod(w.shape) * (packed if _is_quantized(w) else dtype.itemsize) for w in weights))


def empty_cache(config: ModelConfig, slots: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A tensor for each layer, so that a compiler can update each in place. FP8 is kept as its bytes."""
    shape = (slots, 2 * config.kv_heads, config.head_size)
    return [
        torch.zeros(shape, dtype=torch.uint8 if dtype == FP8 else dtype, device=device) for _ in range(config.layers)
    ]


class Network(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str = "none",
        report: Report = report_nothing,
    ) -> None:
        super().__init__()
        self.config = config
        self.weights = nn.ModuleDict()
        weights = transformer.weights_of(config)
        for index, weight in enumerate(weights):
            report("Reading weights", index / len(weights))
            kind = FORMATS[quantize] if _is_quantized(weight) else Plain
            self.weights[weight.name] = kind(source.read(weight).to(device), dtype)

    @property
    def weight_bytes(self) -> int:
        """Read by each pass, so without an embedding that is only looked up."""
        read = (module for name, module in self.weights.items() if name != "embedding" or self.config.tied_head)
        return sum(buffer.nbytes for module in read for buffer in module.buffers())

    def forward(self, inputs: tuple[Tensor, ...], cache: list[Tensor]) -> Tensor:
        return transformer.forward(_Operations(self, Inputs(*inputs), cache), self.config).float()


class _Operations:
    def __init__(self, network: Network, inputs: Inputs, cache: list[Tensor]) -> None:
        self._weights, self._config, self._inputs, self._cache = network.weights, network.config, inputs, cache
        self._group = self._config.heads // self._config.kv_heads
        self._mask = inputs.mask.repeat(self._group, 1)

    def embed(self, weight: str) -> Tensor:
        return functional.embedding(self._inputs.tokens, self._weights[weight].get_buffer("weight"))

    def norm(self, x: Tensor, weight: str) -> Tensor:
        wide = x.float()
        scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._config.norm_epsilon)
        return scaled.to(x.dtype) * self._weights[weight].get_buffer("weight")

    def linear(self, x: Tensor, weight: str, residual: Tensor | None = None) -> Tensor:
        y = self._weights[weight](x)
        return y if residual is None else residual + y

    def rotate(self, qkv: Tensor) -> Tensor:
        config = self._config
        heads = qkv.unflatten(1, (-1, config.head_size))
        turning, values = heads.split([config.heads + config.kv_heads, config.kv_heads], 1)
        cos, sin = self._inputs.angles[:, None].chunk(2, -1)
        low, high = turning.chunk(2, -1)
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
        return torch.cat([turned, values], 1)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        config, cache, rows = self._config, self._cache[layer], qkv.shape[0]
        queries, entries = qkv.split([config.heads, 2 * config.kv_heads], 1)
        is_fp8 = cache.dtype == torch.uint8
        if is_fp8:
            entries = entries.clamp(-FP8_LIMIT, FP8_LIMIT).to(FP8).view(torch.uint8)
        cache[self._inputs.slots] = entries
        seen = cache[self._inputs.visible]
        keys, values = (seen.view(FP8).to(qkv.dtype) if is_fp8 else seen).transpose(0, 1)[None].chunk(2, 1)
        # A group's heads become extra rows, so each key is read once for all heads and all samples.
        queries = queries.transpose(0, 1).contiguous().view(1, config.kv_heads, self._group * rows, config.head_size)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, self._mask)
        return mixed[0].unflatten(1, (self._group, rows)).permute(2, 0, 1, 3).flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up

    def outputs(self, x: Tensor) -> Tensor:
        return x[self._inputs.outputs]
