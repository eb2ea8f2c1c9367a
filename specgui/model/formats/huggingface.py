"""Hugging Face's folders of safetensors or `.bin` files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import unreadable
from specgui.model.formats.blocks import PACKINGS, packed_from, values_of
from specgui.model.formats.checkpoint import FLOATS, Checkpoint, TensorFile, listing
from specgui.model.formats.stacks import Home, unstacked, with_indexers_split
from specgui.model.weights import Blocks, Packed, Weight, weights_of

if TYPE_CHECKING:
    import torch

# Tensors that give a format away, when its config does not.
TELLTALES = {".q_invperm": "EXL2", ".trellis": "EXL3", ".g_idx": "GPTQ", ".qweight": "GPTQ or AWQ", ".biases": "MLX"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Tensors that cannot change the text: tables that we work out ourselves, scales for an FP8 cache that is not ours,
# the parts that see or hear, and heads that only guess further tokens.
HARMLESS = re.compile(
    r"(^|\.)(rotary_emb|vision_tower|vision_model|connector|multi_modal_projector|mm_projector|mtp|mtp_layers)\."
    r"|(^|\.)(visual|audio_tower|embed_vision|embed_audio)\."
    r"|\.self_attn\.(k|v|kv)_scale$"
)


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, paths: Sequence[Path], config: ModelConfig, more: Sequence[Weight] = ()) -> None:
        weights = [*weights_of(config), *more]
        as_gpt_oss = config.layers[0].mlp.activation == "clamped"
        self._homes = unstacked(with_indexers_split(_homes_in(paths), config.indexers), config.experts, as_gpt_oss)
        if config.tied_head and HEAD in self._homes:  # either name may be the one that was saved
            self._homes.setdefault(EMBEDDING, self._homes.pop(HEAD))
        super().__init__(paths, config, {name: home.shape for name, home in self._homes.items()}, weights)
        wanted = [part for weight in weights for part in weight.parts]
        for name in wanted:
            if (kind := self._homes[name].type) not in (*FLOATS, "MXFP4"):
                raise SpecguiError(f"{name} is stored as {kind}. Use the model's unquantized weights.")
        borrowers = config.attentions.keys() - config.cached_heads.keys()  # which may still have their own weights
        spare = tuple(f"model.layers.{index}.self_attn.{side}_" for index in borrowers for side in "kv")
        unread = {name for name in self._homes.keys() - wanted if not (HARMLESS.search(name) or name.startswith(spare))}
        layers = (f"model.layers.{index}." for index in range(config.layer_count))
        ours = ("model.embed_tokens", "model.per_layer_", "model.norm.", "model.hyper_", "lm_head.", *layers)
        within = {name for name in unread if name.startswith(ours)}
        self._refuse_unread(paths[0].parent, [name for name in within if not self._is_zero_bias(name)])
        if beside := unread - within:  # such as a classifier's head, which transformers leaves out too
            self.notices.append(f"{paths[0].parent} has {listing(beside)}, outside the model that its config names.")
        if (paths[0].parent / "adapter_config.json").is_file():  # often a leftover of merging, so it is not applied
            self.notices.append(f"{paths[0].parent} also holds a LoRA adapter, which is used only if --lora names it.")

    def read_rows(self, weight: Weight, count: int) -> Iterator[torch.Tensor]:
        """A table can have gigabytes. A new map for each stretch lets go of the pages before it."""
        if weight.kind not in ("embedding", "head") or self.origin and self.origin.suffix != ".safetensors":
            return super().read_rows(weight, count)
        return (self.read(weight)[first : first + count] for first in range(0, weight.shape[0], count))

    def packing(self, part: str) -> int | None:
        return PACKINGS.get(self._homes[part].type)

    def read_packed(self, part: str) -> Iterator[Packed]:
        return map(packed_from, self.read_blocks(part))

    def has_blocks(self, part: str) -> bool:
        return bool(self.packing(part))

    def read_blocks(self, part: str) -> Iterator[Blocks]:
        yield self._homes[part].read_blocks()

    def _tensor(self, name: str) -> torch.Tensor:
        import torch

        home = self._homes[name]
        return torch.from_numpy(values_of(home.read_blocks())) if self.has_blocks(name) else home.read()

    def _is_zero_bias(self, name: str) -> bool:
        return name.endswith(".bias") and not self._tensor(name).any()


class OuterWeights(Checkpoint):
    """Only the embedding and the output head, which any architecture has."""

    def __init__(self, paths: Sequence[Path], config: ModelConfig) -> None:
        homes = _homes_in(paths)
        found = [homes[name] for name in (EMBEDDING, HEAD) if name in homes]
        self._homes = {EMBEDDING: found[0], HEAD: found[-1]} if found else {}
        outer = [weight for weight in weights_of(config) if weight.name in ("embedding", "head")]
        super().__init__(paths, config, {name: home.shape for name, home in self._homes.items()}, outer)

    def _tensor(self, name: str) -> torch.Tensor:
        return self._homes[name].read()


def _homes_in(paths: Sequence[Path]) -> dict[str, Home]:
    homes = {}
    for file in map(TensorFile, paths):
        for stored in file.shapes:
            if kind := TELLTALES.get(stored[stored.rfind(".") :]):
                raise unreadable(kind)
            # A model that also sees keeps its text half under one of these prefixes.
            name = re.sub(r"^(model\.)?(?:language|text)_model\.", r"\1", stored)
            if name == "model.norm.weight" and name in homes:  # shards have one between them
                raise SpecguiError(f"{paths[0].parent} holds the weights of several models. Give each its own folder.")
            homes[name] = Home(file, stored)
    return homes


def has_own_head(paths: Sequence[Path]) -> bool:
    """Whether a head is stored that is not a copy of the embedding. Fine-tunes leave one behind a tied flag."""
    homes = _homes_in(paths)
    if HEAD not in homes or EMBEDDING not in homes:
        return False
    head, table = homes[HEAD], homes[EMBEDDING]
    if (head.type, head.shape) != (table.type, table.shape):
        return True
    return any(a != b for a, b in zip(head.file.pieces(head.name), table.file.pieces(table.name), strict=True))
