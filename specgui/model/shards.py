"""One tensor-parallel rank's share of a model: whole heads, and columns of each MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.weights import Weight, WeightSource, weights_of

if TYPE_CHECKING:
    import torch


def shard_config(config: ModelConfig, rank: int, ranks: int) -> ModelConfig:
    if not _is_divisible(config):
        raise SpecguiError("This model's layers cannot yet be cut among ranks. Use --gpu-split, or one GPU.")
    if config.kv_heads % ranks:
        counts = ", ".join(str(count) for count in range(1, config.kv_heads + 1) if config.kv_heads % count == 0)
        raise SpecguiError(
            f"The model's {config.kv_heads} key-value heads do not divide among {ranks} ranks. Use one of: {counts}."
        )
    cut = config.with_mlps(lambda mlp: replace(mlp, intermediate_size=len(range(rank, mlp.intermediate_size, ranks))))
    return replace(cut, heads=config.heads // ranks, kv_heads=config.kv_heads // ranks, shards=ranks, input_orders={})


def _is_divisible(config: ModelConfig) -> bool:
    is_plain = not any(m.gate or m.sinks or m.value_norm for m in config.attentions.values())
    return is_plain and not (config.recurrences or any(layer.mlp.shared_size for layer in config.layers))


class Shard(WeightSource):
    """Cuts each weight as it is read, so that no more than one is ever held whole."""

    def __init__(self, whole: WeightSource, config: ModelConfig, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = whole, rank, ranks
        self._weights = {weight.name: weight for weight in weights_of(config)}
        self._orders = config.input_orders
        keys = config.kv_heads * config.head_size
        self._qkv = [config.heads * config.head_size, keys, keys]

    def read(self, weight: Weight) -> torch.Tensor:
        import torch

        tensor = self._whole.read(self._weights.get(weight.name, weight))
        if weight.name in self._orders:  # a rank has a stretch of the inputs in their own order
            tensor = tensor[:, self._orders[weight.name].columns.argsort()]
        # A LoRA's first matrix is cut as its base's inputs are, and the second as its outputs are.
        if (kind := weight.kind.removesuffix("_lora_b")) in ("qkv", "gate_up"):
            sections = tensor.split(self._qkv) if kind == "qkv" else tensor.chunk(2)
            return torch.cat([section.tensor_split(self._ranks)[self._rank] for section in sections])
        if weight.kind.removesuffix("_lora_a") not in ("attention_out", "down"):
            return tensor
        if weight.is_matrix:
            return tensor.tensor_split(self._ranks, 1)[self._rank].contiguous()
        return torch.zeros_like(tensor) if self._rank else tensor  # a bias that the sum over ranks must count once
