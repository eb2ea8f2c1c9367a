"""Hugging Face's folders of safetensors or `.bin` files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import unreadable
from specgui.model.formats.blocks import PACKINGS, packed_from, values_of
from specgui.model.formats.checkpoint import FLOATS, Checkpoint, TensorFile, listing
from specgui.model.formats.quantized import packing
from specgui.model.formats.quantized.base import Matrix, Module, Scheme
from specgui.model.formats.stacks import Home, unstacked, with_indexers_split
from specgui.model.operations import Permutation
from specgui.model.weights import EXPERT, Blocks, Packed, Weight, weights_of

if TYPE_CHECKING:
    import torch

# Tensors that give a format away, when its config does not.
TELLTALES = {".q_invperm": "EXL2", ".g_idx": "GPTQ", ".qweight": "GPTQ or AWQ", ".biases": "MLX"}
TELLTALES |= {".weight_packed": "compressed-tensors", ".weight_scale_inv": "FP8"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Tensors that cannot change the text: tables that we work out ourselves, scales for an FP8 cache that is not ours,
# the parts that see or hear, and heads that only guess further tokens.
HARMLESS = re.compile(
    r"(^|\.)(rotary_emb|vision_tower|vision_model|connector|multi_modal_projector|mm_projector|mtp|mtp_layers)\."
    r"|(^|\.)(visual|audio_tower|embed_vision|embed_audio)\."
    r"|\.self_attn\.([kv]_proj\.)?(q|k|v|kv)_(scale|zero_point)$"
)


class Tensors:
    """Those in a model's files, by the names that its family has for them."""

    def __init__(self, paths: Sequence[Path], scheme: Scheme | None, config: ModelConfig) -> None:
        self.paths, self.scheme, homes = paths, scheme, _homes_in(paths, scheme)
        homes = with_indexers_split(scheme.renamed(homes, config) if scheme else homes, config.indexers)
        self.homes = unstacked(homes, config.experts, config.layers[0].mlp.activation == "clamped")
        self.used: set[str] = set()  # by the quantized matrices that have been asked for
        self._matrices: dict[tuple[str, tuple[int, ...]], Matrix | None] = {}

    def matrix(self, part: str, shape: tuple[int, ...]) -> Matrix | None:
        """If that tensor is stored quantized."""
        if self.scheme and len(shape) == 2 and (part, shape) not in self._matrices:
            module = Module(self.paths[0].parent, part.removesuffix(".weight"), (shape[0], shape[1]), self.homes)
            self._matrices[part, shape] = self.scheme.matrix(module)
            self.used |= module.used
        return self._matrices.get((part, shape))

    def completed(self, config: ModelConfig) -> ModelConfig:
        """With what only the weights show."""
        config = replace(config, tied_head=config.tied_head and not self._has_own_head(config))
        orders = {}
        # A layer's experts run as one product, and an embedding has no inputs to reorder.
        for weight in (w for w in weights_of(config) if w.kind != "embedding" and not EXPERT.fullmatch(w.name)):
            matrices = [matrix for part in weight.parts.items() if (matrix := self.matrix(*part))]
            if len(matrices) == len(weight.parts) and (order := packing.shared_order(matrices)) is not None:
                orders[weight.name] = Permutation(weight.name, order)
        return replace(config, input_orders=orders)

    def _has_own_head(self, config: ModelConfig) -> bool:
        """Whether a head is stored that is not a copy of the embedding. Fine-tunes leave one behind a tied flag."""
        if EMBEDDING in self.homes and self.matrix(HEAD, (config.vocabulary, config.hidden_size)):
            return True
        if HEAD not in self.homes or EMBEDDING not in self.homes:
            return False
        head, table = self.homes[HEAD], self.homes[EMBEDDING]
        if (head.type, head.shape) != (table.type, table.shape):
            return True
        return any(a != b for a, b in zip(head.file.pieces(head.name), table.file.pieces(table.name), strict=True))


class SomeWeights(Checkpoint):
    """Those that are named, whatever else the files hold."""

    def __init__(self, tensors: Tensors, config: ModelConfig, weights: Sequence[Weight]) -> None:
        self._homes, wanted = dict(tensors.homes), {part: shape for w in weights for part, shape in w.parts.items()}
        self._matrices = {part: matrix for part, shape in wanted.items() if (matrix := tensors.matrix(part, shape))}
        orders = [
            (weight, config.input_orders[weight.name]) for weight in weights if weight.name in config.input_orders
        ]
        self._orders = {part: order.columns for weight, order in orders for part in weight.parts}
        self._exact = packing.exact_packings(wanted, self._matrices, self._orders)
        if config.tied_head and HEAD in self._homes:  # either name may be the one that was saved
            self._homes.setdefault(EMBEDDING, self._homes.pop(HEAD))
        shapes = {name: each.shape for name, each in (self._homes | self._matrices).items()}
        super().__init__(tensors.paths, config, shapes, weights)
        for name in wanted.keys() - self._matrices.keys():
            if (kind := self._homes[name].type) not in (*FLOATS, "MXFP4"):
                raise SpecguiError(f"{name} is stored as {kind}. Use the model's unquantized weights.")
        if scheme := tensors.scheme:
            self.identity += repr((scheme.settings, sorted(self._orders)))
            self.may_be_narrowed, self.unproven_format = False, "" if scheme.is_proven else scheme.name

    def read_rows(self, weight: Weight, count: int) -> Iterator[torch.Tensor]:
        """A table can have gigabytes. A new map for each stretch lets go of the pages before it."""
        import torch

        if weight.kind not in ("embedding", "head") or self.origin and self.origin.suffix != ".safetensors":
            return super().read_rows(weight, count)
        if (part := next(iter(weight.parts))) in self._matrices:
            return map(torch.from_numpy, packing.values_of(self._matrices[part], self._orders.get(part), count))
        return (self.read(weight)[first : first + count] for first in range(0, weight.shape[0], count))

    def packing(self, part: str) -> int | None:
        if part in self._matrices:
            return self._exact[part] or packing.ROUNDED
        return PACKINGS.get(self._homes[part].type)

    def is_rounded(self, part: str) -> bool:
        return part in self._matrices and not self._exact[part]

    def read_packed(self, part: str) -> Iterator[Packed]:
        if part not in self._matrices:
            return map(packed_from, self.read_blocks(part))
        chunks = packing.packed_from(self._matrices[part], self._orders.get(part), self._exact[part])
        return (self._sound(part, chunk) for chunk in chunks)

    def has_blocks(self, part: str) -> bool:
        return part not in self._matrices and bool(self.packing(part))

    def read_blocks(self, part: str) -> Iterator[Blocks]:
        yield self._homes[part].read_blocks()

    def _tensor(self, name: str) -> torch.Tensor:
        import torch

        if name in self._matrices:
            return torch.from_numpy(np.concatenate([*packing.values_of(self._matrices[name], self._orders.get(name))]))
        home = self._homes[name]
        return torch.from_numpy(values_of(home.read_blocks())) if self.has_blocks(name) else home.read()


class HuggingFaceCheckpoint(SomeWeights):
    """A whole model, so that every tensor must be accounted for."""

    def __init__(self, tensors: Tensors, config: ModelConfig, more: Sequence[Weight] = ()) -> None:
        weights, folder = [*weights_of(config), *more], tensors.paths[0].parent
        super().__init__(tensors, config, weights)
        read = {part for weight in weights for part in weight.parts} | tensors.used
        borrowers = config.attentions.keys() - config.cached_heads.keys()  # which may still have their own weights
        spare = tuple(f"model.layers.{index}.self_attn.{side}_" for index in borrowers for side in "kv")
        unread = {name for name in self._homes.keys() - read if not (HARMLESS.search(name) or name.startswith(spare))}
        layers = (f"model.layers.{index}." for index in range(config.layer_count))
        ours = ("model.embed_tokens", "model.per_layer_", "model.norm.", "model.hyper_", "lm_head.", *layers)
        within = {name for name in unread if name.startswith(ours)}
        self._refuse_unread(folder, [name for name in within if not self._is_zero_bias(name)])
        if beside := unread - within:  # such as a classifier's head, which transformers leaves out too
            self.notices.append(f"{folder} has {listing(beside)}, outside the model that its config names.")
        if (folder / "adapter_config.json").is_file():  # often a leftover of merging, so it is not applied
            self.notices.append(f"{folder} also holds a LoRA adapter, which is used only if --lora names it.")
        if not more:  # a head's model has been opened already
            self.packing_notices = packing.notices(self._matrices, self._exact)

    def _is_zero_bias(self, name: str) -> bool:
        return name.endswith(".bias") and not self._tensor(name).any()


def outer_weights(tensors: Tensors, config: ModelConfig) -> Checkpoint:
    """The embedding and the output head, which any architecture has. The head's inputs are in their own order."""
    outer = [weight for weight in weights_of(config) if weight.name in ("embedding", "head")]
    if found := [tensors.homes[name] for name in (EMBEDDING, HEAD) if name in tensors.homes]:
        tensors = copy(tensors)  # the config of an architecture that is not built in does not say if they are tied
        tensors.homes = tensors.homes | {EMBEDDING: found[0], HEAD: found[-1]}
    return SomeWeights(tensors, replace(config, input_orders={}), outer)


def _homes_in(paths: Sequence[Path], scheme: Scheme | None) -> dict[str, Home]:
    homes = {}
    for file in map(TensorFile, paths):
        for stored in file.shapes:
            if stored.endswith(".trellis"):
                raise unreadable("EXL3")
            if not scheme and (kind := TELLTALES.get(stored[stored.rfind(".") :])):
                raise SpecguiError(
                    f"{paths[0].parent} holds {kind} weights, but its config.json does not say how they were "
                    "quantized. Use the config.json that came with them."
                )
            # A model that also sees keeps its text half under one of these prefixes.
            name = re.sub(r"^(model\.)?(?:language|text)_model\.", r"\1", stored)
            if name == "model.norm.weight" and name in homes:  # shards have one between them
                raise SpecguiError(f"{paths[0].parent} holds the weights of several models. Give each its own folder.")
            homes[name] = Home(file, stored)
    return homes
