"""The transformer's operations in torch. A pass reads nothing back, unless it has experts to choose."""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from specgui.backends.torch import linear
from specgui.model import transformer
from specgui.model.config import ModelConfig
from specgui.model.weights import Part, Weight, WeightSource, weights_of
from specgui.system.progress import Report, report_nothing

FP8, FP8_LIMIT = torch.float8_e4m3fn, 448
# From `Inputs` and the cache to logits: a `Network`, or something compiled from one.
Pass = Callable[[tuple[Tensor, ...], list[Tensor]], Tensor]


class Inputs(NamedTuple):
    tokens: Tensor  # [rows]
    angles: Tensor  # [rows, ropes * rotated]: cosines, then sines, for each
    slots: Tensor  # [rows]: where to write
    visible: Tensor  # [keys]: every slot that any row attends to, once
    mask: Tensor  # [rows, keys]: which of those each row attends to
    outputs: Tensor  # the rows that need logits
    near: Tensor | None = None  # the mask within the sliding window, for a model that has one


def empty_cache(config: ModelConfig, slots: int, dtype: torch.dtype, devices: Sequence[torch.device]) -> list[Tensor]:
    """A tensor for each layer, on that layer's device, so that a compiler can update each in place. Then one for
    each of the config's `kept_states`.

    The slot after the last is for padding rows. FP8 is kept as its bytes.
    """
    shape = (slots + 1, 2 * config.kv_heads, config.head_size)
    layers = [_zeros(shape, torch.uint8 if dtype == FP8 else dtype, device) for device in devices]
    return layers + empty_states(config, slots, torch.bfloat16 if dtype == FP8 else dtype, devices)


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
        self.weights = nn.ModuleDict()
        self.adapted: frozenset[str] = frozenset()
        for index, weight in enumerate(self.listed):
            report("Reading weights", index / len(self.listed))
            self.weights[weight.name] = linear.load(weight, source, device, dtype, quantize)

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


class Operations:
    def __init__(self, network: Network, inputs: Inputs, cache: list[Tensor]) -> None:
        self._network, self._config, self._inputs, self._cache = network, network.config, inputs, cache
        self._group = self._config.heads // self._config.kv_heads
        self._mask = inputs.mask.repeat(self._group, 1)
        self._near = self._mask if inputs.near is None else inputs.near.repeat(self._group, 1)

    def embed(self, weight: str, scale: float) -> Tensor:
        x = functional.embedding(self._inputs.tokens, self._plain(weight))
        return x if scale == 1 else x * scale

    def norm(self, x: Tensor, weight: str) -> Tensor:
        return self._normed(x, self._plain(weight))

    def norm_heads(self, qkv: Tensor, weight: str) -> Tensor:
        config = self._config
        heads = qkv.unflatten(1, (-1, config.head_size))
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads], 1)
        for_queries, for_keys = self._plain(weight).chunk(2)
        return torch.cat([self._normed(queries, for_queries), self._normed(keys, for_keys), values], 1).flatten(1)

    def linear(self, x: Tensor, weight: str) -> Tensor:
        return self._network.weights[weight](x)

    def bias(self, x: Tensor, weight: str) -> Tensor:
        return x + self._plain(weight)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def keep(self, x: Tensor, table: int) -> None:
        states = self._cache[self._config.layer_count + table]
        states[self._inputs.slots] = x.to(states.dtype)

    def rotate(self, qkv: Tensor, rope: int) -> Tensor:
        config = self._config
        heads = qkv.unflatten(1, (-1, config.head_size))
        turning, values = heads.split([config.heads + config.kv_heads, config.kv_heads], 1)
        cos, sin = self._inputs.angles[:, None].chunk(len(config.ropes), -1)[rope].chunk(2, -1)
        low, high = turning[..., : config.rotated].chunk(2, -1)
        rest = [turning[..., config.rotated :]] if config.unrotated else []
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin, *rest], -1).to(qkv.dtype)
        return torch.cat([turned, values], 1).flatten(1)

    def store(self, qkv: Tensor, layer: int) -> None:
        entries = qkv.unflatten(1, (-1, self._config.head_size))[:, self._config.heads :]
        if self._cache[layer].dtype == torch.uint8:
            entries = entries.clamp(-FP8_LIMIT, FP8_LIMIT).to(FP8).view(torch.uint8)
        self._cache[layer][self._inputs.slots] = entries

    def attend(self, qkv: Tensor, layer: int, window: int, scale: float, cap: float, causal: bool) -> Tensor:
        config, cache, rows = self._config, self._cache[layer], qkv.shape[0]
        queries = qkv.unflatten(1, (-1, config.head_size))[:, : config.heads]
        is_fp8, mask = cache.dtype == torch.uint8, self._near if window else self._mask
        if not causal:  # the last keys are the rows' own, since a head's passes are never padded
            mask = torch.cat([mask[:, :-rows], mask[:, -rows:] | mask[:rows, -rows:].T.repeat(self._group, 1)], 1)
        seen = cache[self._inputs.visible]
        keys, values = (seen.view(FP8).to(qkv.dtype) if is_fp8 else seen).transpose(0, 1)[None].chunk(2, 1)
        # A group's heads become extra rows, so each key is read once for all heads and all samples.
        queries = queries.transpose(0, 1).contiguous().view(1, config.kv_heads, self._group * rows, config.head_size)
        if cap:  # no fused kernel does this
            scores = self.cap((queries @ keys.mT).float() * scale, cap)
            mixed = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(values.dtype) @ values
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return mixed[0].unflatten(1, (self._group, rows)).permute(2, 0, 1, 3).flatten(1)

    def gate(self, gate_up: Tensor, gelu: bool) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up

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

    def _plain(self, weight: str) -> Tensor:
        return self._network.weights[weight].get_buffer("weight")

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._config.norm_epsilon)
        return (wide * scale * weight).to(x.dtype)
