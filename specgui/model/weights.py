"""Which weights a model has, and what it takes to supply them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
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
    origin: Path | None = None  # the first of its files, by which cached copies of the weights are found again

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

    def outer(name: str, shape: tuple[int, ...], use: float = 1) -> Weight:
        return Weight(name, {f"{stored}.weight": shape for stored in config.names[name]}, name, use)

    layers, has_head = part or Part.whole(config)
    table, weights, is_read = (config.vocabulary, config.hidden_size), [], has_head and config.tied_head
    if layers.start == 0 or is_read:
        weights.append(outer("embedding", table, int(is_read)))
    for index in layers:
        weights += _layer_weights(config, index)
    if has_head:
        weights.append(outer("norm", (config.hidden_size,)))
    if has_head and not config.tied_head:
        weights.append(outer("head", table))
    return weights


def _layer_weights(config: ModelConfig, index: int) -> Iterator[Weight]:
    layer, hidden, mlp = config.layers[index], config.hidden_size, config.layers[index].mlp
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def stored(kind: str, expert: int | None = None) -> list[str]:
        return [f"model.layers.{index}.{name.format(expert=expert)}" for name in config.names[kind]]

    def norm(kind: str, length: int = hidden) -> Weight:
        return Weight(f"{kind}_{index}", {f"{name}.weight": (length,) for name in stored(kind)}, "norm")

    def matrix(kind: str, inputs: int, outputs: list[int], expert: int | None = None) -> Iterator[Weight]:
        name = f"{kind}_{index}" if expert is None else f"{kind}_{index}_{expert}"
        use, parts = 1 if expert is None else mlp.experts_per_token / mlp.experts, stored(kind, expert)
        sizes = dict(zip(parts, [sum(outputs)] if len(parts) == 1 else outputs, strict=True))  # one part is fused
        yield Weight(name, {f"{part}.weight": (rows, inputs) for part, rows in sizes.items()}, kind, use)
        if kind in layer.biased:
            yield Weight(f"{name}_bias", {f"{part}.bias": (rows,) for part, rows in sizes.items()}, kind)

    yield norm("attention_norm")
    yield from matrix("qkv", hidden, [queries, keys, keys])
    if layer.mixer.qk_norm:
        yield norm("head_norm", config.head_size)
    yield from matrix("attention_out", queries, [hidden])
    yield from map(norm, ("after_attention_norm", "mlp_norm", "after_mlp_norm") if layer.post_norms else ("mlp_norm",))
    if mlp.experts:
        yield from matrix("router", hidden, [mlp.experts])
    for expert in range(mlp.experts) or [None]:
        yield from matrix("gate_up", hidden, [mlp.intermediate_size] * 2, expert)
        yield from matrix("down", mlp.intermediate_size, [hidden], expert)
