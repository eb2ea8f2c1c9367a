"""The transformer's operations in torch. A pass reads nothing back, unless it has experts to choose."""

import math
import mmap
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from specgui.backends.torch import indexer, linear, recurrent
from specgui.model import transformer
from specgui.model.config import REMEMBERED_ROWS, ModelConfig
from specgui.model.layers import Activation, Attention, DeltaNet, Heads
from specgui.model.operations import Permutation, Squashing
from specgui.model.weights import Part, Weight, WeightSource, weights_of
from specgui.system.progress import Report, report_nothing

MOST_COMPILED_EXPERTS = 8  # as Mixtral has
FP8, FP8_LIMIT = torch.float8_e4m3fn, 448
# From `Inputs` and the cache to logits: a `Network`, or something compiled from one.
Pass = Callable[[tuple[Tensor, ...], list[Tensor]], Tensor]


class Inputs(NamedTuple):
    tokens: Tensor  # [rows]
    angles: Tensor  # [rows, …]: each rope's table, side by side
    slots: Tensor  # [rows]: where to write
    visible: Tensor  # [keys]: every slot that any row attends to, once
    mask: Tensor  # [rows, keys]: which of those each row attends to
    outputs: Tensor  # the rows that need logits
    near: Tensor | None = None  # the mask within the sliding window, for a model that has one
    links: Tensor | None = None  # for a model with recurrent layers, which has `near` too
    positions: Tensor | None = None  # [keys], for a model with indexers, which has `links` too
    # With rows of a picture, any of those three that the model has no use for is empty.
    patched: Tensor | None = None  # the rows that carry embeddings
    embeddings: Tensor | None = None


def empty_cache(config: ModelConfig, slots: int, dtype: torch.dtype, devices: Sequence[torch.device]) -> list[Tensor]:
    """A tensor for each layer, on that layer's device, so that a compiler can update each in place. Then one for
    each of the config's `indexers`, and one for each of its `kept_states`.

    The slot after the last is for padding rows. FP8 is kept as its bytes. A recurrent layer's is flat, and a layer that
    borrows its keys has next to none.
    """
    kept = torch.uint8 if dtype == FP8 else dtype
    sizes: dict[int, tuple[tuple[int, ...], torch.dtype]]
    sizes = {
        i: ((config.slots_of(i, slots) + 1, 2 * heads.kv, heads.size), kept) for i, heads in config.cached_heads.items()
    }
    sizes |= {i: ((values,), torch.float32) for i, values in config.recurrent_values(slots).items()}
    layers = [_zeros(*sizes.get(index, ((1,), kept)), device) for index, device in enumerate(devices)]
    wide = torch.bfloat16 if dtype == FP8 else dtype
    index_keys = [_zeros((slots + 1, each.size), wide, devices[index]) for index, each in config.indexers.items()]
    return layers + index_keys + empty_states(config, slots, wide, devices)


def index_keys_in(cache: Sequence[Tensor], config: ModelConfig, layer: int) -> Tensor:
    return cache[config.layer_count + list(config.indexers).index(layer)]


def why_not_compiled(config: ModelConfig) -> str | None:
    if config.experts > MOST_COMPILED_EXPERTS:
        return f"a compiled pass would read all its {config.experts} experts"
    return "its recurrent layers cannot be compiled" if config.recurrences else None


def slot_bytes_in(cache: Sequence[Tensor], config: ModelConfig) -> int:
    return sum(layer[0].nbytes for layer in cache[: config.layer_count] if layer.ndim == 3)


def empty_states(config: ModelConfig, slots: int, dtype: torch.dtype, devices: Sequence[torch.device]) -> list[Tensor]:
    homes = [devices[min(layer, len(devices) - 1)] for layer in config.kept_states]
    return [_zeros((slots + 1, config.hidden_size), dtype, device) for device in homes]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # torch would write every page. A fresh map is zeros already, and a page takes memory only once it is written.
    pages = torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)
    return pages.resize_(shape)  # not a view, which a compiler would not update in place


class Network(nn.Module):
    """A model, or a `part` of it, on one device."""

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str = "none",
        report: Report = report_nothing,
        part: Part | None = None,
        sum_ranks: Callable[[Tensor], Tensor] | None = None,
        listed: Sequence[Weight] = (),
    ) -> None:
        """A draft head's weights are `listed`, since they are not just those of its config."""
        super().__init__()
        self.config, self.device, self.dtype, self.sum_ranks = config, device, dtype, sum_ranks
        self.part = part or Part.whole(config)
        self.listed = listed or weights_of(config, self.part)
        self.angle_sizes = [table.shape[1] for table in config.angles(1)]
        self.weights = nn.ModuleDict()
        self.adapted: frozenset[str] = frozenset()
        for index, weight in enumerate(self.listed):
            report("Reading weights", index / len(self.listed))
            self.weights[weight.name] = linear.load(weight, source, device, dtype, quantize)
            if (order := config.input_orders.get(weight.name)) is not None:
                self.weights[weight.name].register_buffer("order", torch.tensor(order.columns, device=device))

    @property
    def layer_devices(self) -> list[torch.device]:
        return [self.device] * len(self.part.layers)

    @property
    def weight_bytes(self) -> int:
        """Read for one token."""
        return int(sum(w.use * buffer.nbytes for w in self.listed for buffer in self.weights[w.name].buffers()))

    def adapt(self, weights: Sequence[Weight], source: WeightSource | None) -> None:
        """Replace the LoRA matrices with those of `weights` that are for this part."""
        ours = [weight for weight in weights if next(iter(weight.parts)) in self.weights]
        loaded = {w.name: linear.load(w, source, self.device, self.dtype, "none") for w in ours if source}
        for name in [name for name in self.weights if "_lora_" in name]:
            del self.weights[name]
        self.weights.update(loaded)
        self.adapted = frozenset(base for weight in ours for base in weight.parts)

    def forward(self, inputs: tuple[Tensor, ...], cache: list[Tensor], x: Tensor | None = None) -> Tensor:
        result = transformer.forward(Operations(self, Inputs(*inputs), cache), self.config, self.adapted, self.part, x)
        return result.float() if self.part.has_head else result

    def advance(self, inputs: tuple[Tensor, ...], cache: list[Tensor]) -> None:
        transformer.advance(Operations(self, Inputs(*inputs), cache), self.config, self.part)


class Operations:
    def __init__(self, network: Network, inputs: Inputs, cache: list[Tensor]) -> None:
        self._network, self._config, self._inputs, self._cache = network, network.config, inputs, cache
        self._links = [] if inputs.links is None else inputs.links.tolist()
        self._masks: dict[tuple[bool, int], Tensor] = {}  # by whether it is a window's, and the heads in a group

    def embed(self, weight: str, scale: float) -> Tensor:
        x = functional.embedding(self._inputs.tokens, self._plain(weight))
        return x if scale == 1 else x * scale

    def patch(self, x: Tensor) -> Tensor:
        rows, embeddings = self._inputs.patched, self._inputs.embeddings
        return x if rows is None or embeddings is None else x.index_copy(0, rows, embeddings.to(x.dtype))

    def norm(self, x: Tensor, weight: str, stretch: int = 0) -> Tensor:
        size = stretch or len(self._plain(weight))
        return self._normed(x.unflatten(1, (-1, size)), self._plain(weight).view(-1, size)).flatten(1)

    def norm_heads(self, qkv: Tensor, heads: Heads, weight: str, values_too: bool) -> Tensor:
        (queries, keys, values), weights = _by_head(qkv, heads), self._plain(weight).view(-1, heads.size)
        values = self._normed(values, 1) if values_too else values
        return torch.cat([self._normed(queries, weights[0]), self._normed(keys, weights[-1]), values], 1).flatten(1)

    def linear(self, x: Tensor, weight: str) -> Tensor:
        return self._network.weights[weight](x)

    def bias(self, x: Tensor, weight: str) -> Tensor:
        return x + self._plain(weight)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor, squashing: Squashing) -> Tensor:
        return (x.unflatten(1, (y.shape[1], -1)) * _activated(y, squashing)[..., None]).flatten(1)

    def scale(self, x: Tensor, factor: float | str) -> Tensor:
        return (x * (self._plain(factor) if isinstance(factor, str) else factor)).to(x.dtype)

    def columns(self, x: Tensor, stretches: Sequence[range]) -> Tensor:
        if isinstance(stretches, Permutation):
            return x.index_select(1, self._network.weights[stretches.weight].get_buffer("order"))
        return torch.cat([x[:, stretch.start : stretch.stop] for stretch in stretches], 1)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def keep(self, x: Tensor, table: int) -> None:
        states = self._cache[table - len(self._config.kept_states)]
        states[self._inputs.slots] = x.to(states.dtype)

    def rotate(self, qkv: Tensor, heads: Heads, rope: int) -> Tensor:
        def turned(x: Tensor, angles: Tensor) -> Tensor:
            (cos, sin), (low, high) = angles[:, None].chunk(2, -1), x[..., : heads.rotated].chunk(2, -1)
            rest = [x[..., heads.rotated :]] if heads.rotated < heads.size else []
            return torch.cat([low * cos - high * sin, high * cos + low * sin, *rest], -1).to(qkv.dtype)

        (queries, keys, values), angles = _by_head(qkv, heads), self._inputs.angles.split(self._network.angle_sizes, 1)
        for_keys, for_queries = angles[rope][:, : heads.rotated], angles[rope][:, -heads.rotated :]
        return torch.cat([turned(queries, for_queries), turned(keys, for_keys), values], 1).flatten(1)

    def store(self, qkv: Tensor, layer: int) -> None:
        entries = qkv.unflatten(1, (-1, self._cache[layer].shape[2]))[:, self._config.heads :]
        if self._cache[layer].dtype == torch.uint8:
            entries = entries.clamp(-FP8_LIMIT, FP8_LIMIT).to(FP8).view(torch.uint8)
        self._cache[layer][self._inputs.slots] = entries

    def attend(self, qkv: Tensor, layer: int, mixer: Attention, sinks: str | None, chosen: Tensor | None) -> Tensor:
        heads, cache, rows = self._config.heads_of(mixer), self._cache[layer], qkv.shape[0]
        queries, group = qkv.unflatten(1, (-1, heads.size))[:, : heads.queries], heads.queries // heads.kv
        is_fp8 = cache.dtype == torch.uint8
        mask = self._mask(bool(mixer.window), group) if chosen is None else chosen.repeat(group, 1)
        if not mixer.causal:  # the last keys are the rows' own, since a head's passes are never padded
            mask = torch.cat([mask[:, :-rows], mask[:, -rows:] | mask[:rows, -rows:].T.repeat(group, 1)], 1)
        seen = cache[self._inputs.visible]
        keys, values = (seen.view(FP8).to(qkv.dtype) if is_fp8 else seen).transpose(0, 1)[None].chunk(2, 1)
        # A group's heads become extra rows, so each key is read once for all heads and all samples.
        queries = queries.transpose(0, 1).contiguous().view(1, heads.kv, group * rows, heads.size)
        if mixer.score_cap or sinks:  # no fused kernel does these
            scores = (queries @ keys.mT).float() * mixer.scale
            scores = (self.cap(scores, mixer.score_cap) if mixer.score_cap else scores).masked_fill(~mask, -torch.inf)
            weights = scores.softmax(-1)
            if sinks:
                sunk = self._plain(sinks)[:, None].expand(-1, rows).reshape(heads.kv, -1, 1)
                weights = weights * (scores.logsumexp(-1, keepdim=True) - sunk).sigmoid()
            mixed = weights.to(values.dtype) @ values
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=mixer.scale)
        return mixed[0].unflatten(1, (group, rows)).permute(2, 0, 1, 3).flatten(1)

    def pool(self, keys: Tensor, layer: int) -> Tensor:
        return self._paths.pool(keys, index_keys_in(self._cache, self._config, layer), self._config.indexers[layer])

    def choose(self, queries: Tensor, keys: Tensor, layer: int) -> Tensor:
        stored = index_keys_in(self._cache, self._config, layer)
        return self._paths.choose(queries, keys, stored, self._config.indexers[layer])

    def convolve(self, inputs: Tensor, layer: int, weight: str) -> Tensor:
        mixer = self._config.recurrences[layer]
        return recurrent.convolve(inputs, self._plain(weight), self._memory(layer)[0], self._links, mixer)

    def delta_rule(self, qkv: Tensor, inputs: Tensor, layer: int, decay: str) -> Tensor:
        assert isinstance(mixer := self._config.recurrences[layer], DeltaNet)
        return recurrent.delta_rule(qkv, inputs, self._plain(decay), self._memory(layer)[0], self._links, mixer)

    def remember(self, inputs: Tensor, layer: int) -> None:
        rows = inputs[self._inputs.outputs[:REMEMBERED_ROWS]]
        self._memory(layer)[1][: len(rows)] = rows

    def recall(self, layer: int) -> Tensor:
        return self._memory(layer)[1][self._inputs.tokens].to(self._network.dtype)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        if activation != "clamped":
            return _activated(gate, activation) * up
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)

    def mix(self, x: Tensor, scores: Tensor, experts: Sequence[Callable[[Tensor], Tensor]], per_token: int) -> Tensor:
        best, chosen = scores.float().topk(per_token)
        shares = torch.zeros_like(scores).scatter(1, chosen, best.softmax(1).to(scores.dtype))
        total = torch.zeros_like(x)
        if torch.compiler.is_compiling():  # a graph cannot depend on values, so every expert sees every row
            return sum((expert(x) * shares[:, index, None] for index, expert in enumerate(experts)), total)
        on_host = chosen.cpu()
        for index in on_host.unique().tolist():
            rows = (on_host == index).any(1).nonzero()[:, 0].to(x.device)
            total.index_add_(0, rows, experts[index](x[rows]) * shares[rows, index, None])
        return total

    def sum_ranks(self, x: Tensor) -> Tensor:
        assert self._network.sum_ranks is not None
        return self._network.sum_ranks(x)

    def outputs(self, x: Tensor) -> Tensor:
        return x[self._inputs.outputs]

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return torch.tanh(x.float() / limit) * limit

    @cached_property
    def _paths(self) -> indexer.Paths:
        assert self._inputs.positions is not None
        return indexer.Paths(self._inputs.visible, self._inputs.positions, self._inputs.mask, self._inputs.slots)

    def _mask(self, is_window: bool, group: int) -> Tensor:
        if (is_window, group) not in self._masks:
            near = self._inputs.near
            self._masks[is_window, group] = (near if is_window and near is not None else self._inputs.mask).repeat(
                group, 1
            )
        return self._masks[is_window, group]

    def _memory(self, layer: int) -> tuple[Tensor, Tensor]:
        return recurrent.split_memory(self._cache[layer], self._config.recurrences[layer])

    def _plain(self, weight: str) -> Tensor:
        return self._network.weights[weight].get_buffer("weight")

    def _normed(self, x: Tensor, weight: Tensor | float) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._config.norm_epsilon)
        return (wide * scale * weight).to(x.dtype)


def _by_head(qkv: Tensor, heads: Heads) -> Sequence[Tensor]:
    return qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], 1)


def _activated(x: Tensor, function: Squashing) -> Tensor:
    if function == "gelu":
        return functional.gelu(x, approximate="tanh")
    return functional.silu(x) if function == "silu" else x.sigmoid() if function == "sigmoid" else x
