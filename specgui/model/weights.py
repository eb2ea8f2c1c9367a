"""Which weights a model has, and what it takes to supply them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specgui.model.config import ModelConfig

if TYPE_CHECKING:
    import torch

Shapes = dict[str, tuple[int, ...]]

# A packing is the bits of each level, in groups of 32 with one scale. With one of these added, a group
# has a second number: one to add to its weights, or a scale of its own for its last 16.
SHIFTED, HALVED = 16, 32


def bits_of(packing: int) -> int:
    return packing % SHIFTED


class Packed(NamedTuple):
    """Some rows of a matrix that was stored quantized."""

    levels: NDArray[np.int8]  # [rows, inputs], centred on 0
    scales: NDArray[np.float32]  # [rows, groups, 1 or 2]


@dataclass(frozen=True)
class Weight:
    """A vector or a matrix: one or more checkpoint tensors, by their Hugging Face names, stacked by rows."""

    name: str
    parts: Shapes
    kind: str = ""
    use: float = 1  # the share of it that one token reads

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2


class WeightSource(ABC):
    identity = ""  # changes whenever the weights do

    @abstractmethod
    def read(self, weight: Weight) -> torch.Tensor: ...

    def packing(self, part: str) -> int | None:
        """Set if the tensor is stored quantized. `read_packed` then gives it without loss."""
        return None

    def read_packed(self, part: str) -> Iterator[Packed]:
        """In runs of rows that are multiples of 32, but for the last."""
        raise NotImplementedError


class Part(NamedTuple):
    """The stretch of a model that one device or rank runs."""

    layers: range
    has_head: bool

    @classmethod
    def whole(cls, config: ModelConfig) -> Part:
        return cls(range(config.layer_count), True)


def head_name(config: ModelConfig) -> str:
    return "embedding" if config.tied_head else "head"


def weights_of(config: ModelConfig, part: Part | None = None) -> list[Weight]:
    """Every weight, in the order of use."""
    layers, has_head = part or Part.whole(config)
    table, weights, is_read = (config.vocabulary, config.hidden_size), [], has_head and config.tied_head
    if layers.start == 0 or is_read:
        weights.append(Weight("embedding", {"model.embed_tokens.weight": table}, "embedding", int(is_read)))
    for layer in layers:
        weights += _layer_weights(config, layer)
    if has_head:
        weights.append(Weight("norm", {"model.norm.weight": (config.hidden_size,)}, "norm"))
    if has_head and not config.tied_head:
        weights.append(Weight("head", {"lm_head.weight": table}, "head"))
    return weights


def _layer_weights(config: ModelConfig, layer: int) -> Iterator[Weight]:
    width, mlp, size = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.heads * size, config.kv_heads * size

    def norm(name: str, length: int, *stored: str) -> Weight:
        return Weight(f"{name}_{layer}", {f"model.layers.{layer}.{part}.weight": (length,) for part in stored}, "norm")

    def matrix(kind: str, inputs: int, outputs: dict[str, int], expert: int | None = None) -> Iterator[Weight]:
        name = f"{kind}_{layer}" if expert is None else f"{kind}_{layer}_{expert}"
        use = 1 if expert is None else config.experts_per_token / config.experts
        stored = {f"model.layers.{layer}.{part}": rows for part, rows in outputs.items()}
        yield Weight(name, {f"{part}.weight": (rows, inputs) for part, rows in stored.items()}, kind, use)
        if kind in config.biased:
            yield Weight(f"{name}_bias", {f"{part}.bias": (rows,) for part, rows in stored.items()}, kind)

    yield norm("attention_norm", width, "input_layernorm")
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    yield from matrix("qkv", width, {"self_attn.qkv_proj": queries + 2 * keys} if config.joined else qkv)
    if config.head_norms:
        yield norm("head_norm", size, "self_attn.q_norm", "self_attn.k_norm")
    yield from matrix("attention_out", queries, {"self_attn.o_proj": width})
    yield norm("after_attention_norm" if config.post_norms else "mlp_norm", width, "post_attention_layernorm")
    if config.post_norms:
        yield norm("mlp_norm", width, "pre_feedforward_layernorm")
        yield norm("after_mlp_norm", width, "post_feedforward_layernorm")
    if not config.experts:
        gate_up = {"mlp.gate_up_proj": 2 * mlp} if config.joined else {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}
        yield from matrix("gate_up", width, gate_up)
        yield from matrix("down", mlp, {"mlp.down_proj": width})
        return
    yield from matrix("router", width, {"block_sparse_moe.gate": config.experts})
    for expert in range(config.experts):
        home = f"block_sparse_moe.experts.{expert}"
        yield from matrix("gate_up", width, {f"{home}.w1": mlp, f"{home}.w3": mlp}, expert)
        yield from matrix("down", mlp, {f"{home}.w2": width}, expert)
