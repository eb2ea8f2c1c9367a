"""Which weights a model has, and what it takes to supply them."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specgui.model.config import ModelConfig
from specgui.model.layers import Attention, Convolution, DeltaNet

if TYPE_CHECKING:
    import torch

Shapes = dict[str, tuple[int, ...]]

# A packing is the bits of each level, in groups of 32 with one scale. With one of these added, a group
# has a second number: one to add to its weights, or a scale of its own for its last 16.
SHIFTED, HALVED = 16, 32
# MXFP4's levels fit 6 bits, but take only these values. So a back end may keep each as its place in this table.
TABLED, MXFP4_LEVELS = 128, (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Small, and worth their precision.
STEERING_KINDS = ("router", "shared_gate", "attention_gate", "recurrent_steps", "attention_inject", "mlp_inject")
BARE_KINDS = ("decay", "sinks", "layer_scale", "router_norm")  # parameters that are no module's `.weight`
EXPERT = re.compile(r"((?:gate_up|down)_(\d+))_(\d+)(.*)")  # a weight's stem, with its layer; its expert; any suffix


def bits_of(packing: int) -> int:
    return packing % SHIFTED


class Packed(NamedTuple):
    """Some rows of a matrix that was stored quantized."""

    levels: NDArray[np.int8]  # [rows, inputs], centred on 0
    scales: NDArray[np.float32]  # [rows, groups, 1 or 2]


class Blocks(NamedTuple):
    """Some rows of a matrix, in one of GGUF's quantized types."""

    kind: str
    rows: NDArray[np.uint8]
    scale: float = 1  # of all its values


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
        rows, rest = sum(shape[0] for shape in shapes), shapes[0][1:]
        return (rows, *rest) if len(rest) == 1 else (rows * math.prod(rest),)  # a convolution's is read tap by tap

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2


class WeightSource(ABC):
    identity = ""  # changes whenever the weights do
    origin: Path | None = None  # the first of its files, by which cached copies of the weights are found again
    may_be_narrowed = True  # whether a back end that lacks a packing may round it to int8 by rows, to save memory
    unproven_format = ""  # its name, if the files could be misread with every shape in order

    @abstractmethod
    def read(self, weight: Weight) -> torch.Tensor: ...

    def read_rows(self, weight: Weight, count: int) -> Iterator[torch.Tensor]:
        """So many at a time, for a matrix that need never be held whole."""
        return iter(self.read(weight).split(count))

    def packing(self, part: str) -> int | None:
        """Set if the tensor is stored quantized. `read_packed` then gives it, without loss unless it `is_rounded`."""
        return None

    def is_rounded(self, part: str) -> bool:
        """Whether its levels fit no packing, so that `read_packed` gives them at 8 bits, and only `read` is exact."""
        return False

    def read_packed(self, part: str) -> Iterator[Packed]:
        """In runs of rows that are multiples of 32, but for the last."""
        raise NotImplementedError

    def has_blocks(self, part: str) -> bool:
        """Whether `read_blocks` gives it too, in a type whose own levels are its packing's."""
        return False

    def read_blocks(self, part: str) -> Iterator[Blocks]:
        """In the runs of `read_packed`."""
        raise NotImplementedError


class PromisedExperts(WeightSource):
    """What a config says of weights that are yet to be fetched. That is enough to size them."""

    def __init__(self, packing: int) -> None:
        self._packing = packing

    def read(self, weight: Weight) -> torch.Tensor:
        raise NotImplementedError

    def packing(self, part: str) -> int | None:
        return self._packing if ".experts." in part else None


class PromisedLayers(PromisedExperts):
    """Likewise, if all the layers' matrices are quantized."""

    may_be_narrowed = False

    def packing(self, part: str) -> int | None:
        return self._packing if ".layers." in part else None


class Part(NamedTuple):
    """The stretch of a model that one device or rank runs."""

    layers: range
    has_head: bool

    @classmethod
    def whole(cls, config: ModelConfig) -> Part:
        return cls(range(config.layer_count), True)


def first_of_stack(name: str) -> str:
    """For an expert's weight, the name of the first expert's."""
    return EXPERT.sub(r"\1_0\4", name) if EXPERT.fullmatch(name) else name


def stack_of_part(part: str) -> str:
    """What a tensor's name has in common with those of the same tensor in its layer's other experts."""
    return re.sub(r"(?<=\.experts\.)\d+", "*", part)


def head_name(config: ModelConfig) -> str:
    return "embedding" if config.tied_head else "head"


def weights_of(config: ModelConfig, part: Part | None = None) -> list[Weight]:
    """Every weight, in the order of use."""

    def outer(name: str, shape: tuple[int, ...], use: float = 1, kind: str = "") -> Weight:
        return Weight(name, {f"{stored}.weight": shape for stored in config.names[name]}, kind or name, use)

    layers, has_head = part or Part.whole(config)
    table, weights, is_read = (config.vocabulary, config.hidden_size), [], has_head and config.tied_head
    if layers.start == 0 or is_read:
        weights.append(outer("embedding", table, int(is_read)))
    if layers.start == 0 and (size := config.layer_input_size * config.layer_count):
        weights.append(outer("layer_embedding", (config.vocabulary, size), 0, "embedding"))
        weights.append(outer("layer_projection", (size, config.hidden_size)))
        weights.append(outer("layer_input_norm", (config.layer_input_size,), kind="norm"))
    for index in layers:
        weights += _LayerWeights(config, index)
    if has_head:
        weights.append(outer("norm", (width := config.streams * config.hidden_size,)))
        if rank := config.stream_rank:
            weights += outer("output_mix_down", (rank, width)), outer("output_mix_up", (width, rank))
    if has_head and not config.tied_head:
        weights.append(outer("head", table))
    return weights


class _LayerWeights:
    def __init__(self, config: ModelConfig, index: int) -> None:
        self._config, self._index, self._layer = config, index, config.layers[index]
        self._hidden = config.hidden_size

    def __iter__(self) -> Iterator[Weight]:
        layer, input_size = self._layer, self._config.layer_input_size
        yield from self._input("attention")
        yield from self._attention(layer.mixer) if isinstance(layer.mixer, Attention) else self._recurrence(layer.mixer)
        yield from map(self._norm, ("after_attention_norm", "after_mlp_norm") if layer.post_norms else ())
        yield from self._input("mlp")
        yield from self._mlp()
        if input_size:
            yield from self._matrix("input_gate", self._hidden, [input_size])
            yield from self._matrix("input_out", input_size, [self._hidden])
            yield self._norm("after_input_norm")
        if layer.is_scaled:
            yield self._vector("layer_scale", (1,))

    def _input(self, block: str) -> Iterator[Weight]:
        streams, rank = self._config.streams, self._config.stream_rank
        yield self._norm(f"{block}_norm", width := streams * self._hidden)
        if streams > 1:
            yield from self._matrix(f"{block}_inject", width, [streams])
            yield from self._matrix(f"{block}_mix_down", width, [rank])
            yield from self._matrix(f"{block}_mix_up", rank, [width])

    def _attention(self, mixer: Attention) -> Iterator[Weight]:
        heads = self._config.heads_of(mixer)
        queries, keys = heads.queries * heads.size, heads.kv * heads.size
        stored = 0 if mixer.lender is not None else 1 if mixer.keys_as_values else 2
        yield from self._matrix("qkv", self._hidden, [queries * (2 if mixer.gate == "values" else 1), *[keys] * stored])
        if mixer.qk_norm:
            norms = self._norm("head_norm", heads.size)
            yield norms if stored else replace(norms, parts=dict(list(norms.parts.items())[:1]))
        if mixer.gate == "heads":
            yield from self._matrix("attention_gate", self._hidden, [heads.queries])
        if mixer.sinks:
            yield self._vector("sinks", (heads.queries,))
        if indexer := mixer.indexer:
            for kind, count in (("index_queries", indexer.heads), ("index_keys", 1)):
                yield from self._matrix(kind, self._hidden, [count * indexer.size])
                yield self._norm(f"{kind}_norm", indexer.size)
        yield from self._matrix("attention_out", queries, [self._hidden])

    def _recurrence(self, mixer: Convolution) -> Iterator[Weight]:
        yield self._vector("convolution", (mixer.channels, 1, mixer.taps))
        if not isinstance(mixer, DeltaNet):
            yield from self._matrix("recurrent_in", self._hidden, [3 * mixer.channels])
            yield from self._matrix("recurrent_out", mixer.channels, [self._hidden])
            return
        values = mixer.value_heads * mixer.value_size
        yield from self._matrix("recurrent_in", self._hidden, [mixer.channels])
        yield from self._matrix("recurrent_steps", self._hidden, [mixer.value_heads] * 2)
        yield self._vector("decay", (mixer.value_heads,))  # the log of each head's rate, and the bias of its step
        yield self._vector("recurrent_norm", (mixer.value_size,))  # never stored less 1, as other norms may be
        yield from self._matrix("recurrent_gate", self._hidden, [values])
        yield from self._matrix("recurrent_out", values, [self._hidden])

    def _mlp(self) -> Iterator[Weight]:
        mlp, hidden = self._layer.mlp, self._hidden
        if mlp.shared_size:
            yield from self._matrix("shared_gate_up", hidden, [mlp.shared_size] * 2)
            yield from self._matrix("shared_down", mlp.shared_size, [hidden])
            if mlp.sharing == "gated":
                yield from self._matrix("shared_gate", hidden, [1])
            else:
                yield from map(self._norm, ("after_shared_norm", "experts_norm", "after_experts_norm"))
                yield self._vector("router_norm", (hidden,))
        if mlp.experts:
            yield from self._matrix("router", hidden, [mlp.experts])
        for expert in range(mlp.experts) or [None]:
            yield from self._matrix("gate_up", hidden, [mlp.intermediate_size] * 2, expert)
            yield from self._matrix("down", mlp.intermediate_size, [hidden], expert)

    def _stored(self, kind: str, expert: int | None = None) -> list[str]:
        return [f"model.layers.{self._index}.{name.format(expert=expert)}" for name in self._config.names[kind]]

    def _vector(self, kind: str, shape: tuple[int, ...]) -> Weight:
        suffix = "" if kind in BARE_KINDS else ".weight"
        return Weight(f"{kind}_{self._index}", {name + suffix: shape for name in self._stored(kind)}, kind)

    def _norm(self, kind: str, length: int = 0) -> Weight:
        return replace(self._vector(kind, (length or self._hidden,)), kind="norm")

    def _matrix(self, kind: str, inputs: int, outputs: list[int], expert: int | None = None) -> Iterator[Weight]:
        mlp, parts = self._layer.mlp, self._stored(kind, expert)
        name = f"{kind}_{self._index}" if expert is None else f"{kind}_{self._index}_{expert}"
        use = 1 if expert is None else mlp.experts_per_token / mlp.experts
        sizes = dict(zip(parts, [sum(outputs)] if len(parts) == 1 else outputs, strict=False))  # one part is fused
        yield Weight(name, {f"{part}.weight": (rows, inputs) for part, rows in sizes.items()}, kind, use)
        if kind in self._layer.biased:
            yield Weight(f"{name}_bias", {f"{part}.bias": (rows,) for part, rows in sizes.items()}, kind)
