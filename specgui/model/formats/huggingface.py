"""Hugging Face's folders of safetensors or `.bin` files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import unreadable
from specgui.model.formats.checkpoint import FLOATS, Checkpoint, TensorFile, listing
from specgui.model.weights import weights_of

if TYPE_CHECKING:
    import torch

# Tensors that give a format away, when its config does not.
TELLTALES = {".q_invperm": "EXL2", ".trellis": "EXL3", ".g_idx": "GPTQ", ".qweight": "GPTQ or AWQ", ".biases": "MLX"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Tensors that cannot change the text: tables that we work out ourselves, scales for an FP8 cache that is not ours,
# the parts that see, and heads that only guess further tokens.
HARMLESS = re.compile(
    r"(^|\.)(rotary_emb|vision_tower|vision_model|multi_modal_projector|mm_projector|mtp|mtp_layers)\."
    r"|\.self_attn\.(k|v|kv)_scale$"
)


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, paths: Sequence[Path], config: ModelConfig) -> None:
        self._homes = _homes_in(paths)
        if config.tied_head and HEAD in self._homes:  # either name may be the one that was saved
            self._homes.setdefault(EMBEDDING, self._homes.pop(HEAD))
        super().__init__(paths, config, {name: file.shapes[stored] for name, (file, stored) in self._homes.items()})
        wanted = [part for weight in weights_of(config) for part in weight.parts]
        for name in wanted:
            file, stored = self._homes[name]
            if file.types[stored] not in FLOATS:
                raise SpecguiError(f"{name} is stored as {file.types[stored]}. Use the model's unquantized weights.")
        unread = {name for name in self._homes.keys() - wanted if not HARMLESS.search(name)}
        layers = (f"model.layers.{index}." for index in range(config.layer_count))
        ours = ("model.embed_tokens.", "model.norm.", "lm_head.", *layers)
        within = {name for name in unread if name.startswith(ours)}
        self._refuse_unread(paths[0].parent, [name for name in within if not self._is_zero_bias(name)])
        if beside := unread - within:  # such as a classifier's head, which transformers leaves out too
            self.notices.append(f"{paths[0].parent} has {listing(beside)}, outside the model that its config names.")
        if (paths[0].parent / "adapter_config.json").is_file():  # often a leftover of merging, so it is not applied
            self.notices.append(f"{paths[0].parent} also holds a LoRA adapter, which is used only if --lora names it.")

    def _tensor(self, name: str) -> torch.Tensor:
        file, stored = self._homes[name]
        return file.read(stored)

    def _is_zero_bias(self, name: str) -> bool:
        return name.endswith(".bias") and not self._tensor(name).any()


class OuterWeights(Checkpoint):
    """Only the embedding and the output head, which any architecture has."""

    def __init__(self, paths: Sequence[Path], config: ModelConfig) -> None:
        homes = _homes_in(paths)
        found = [homes[name] for name in (EMBEDDING, HEAD) if name in homes]
        self._homes = {EMBEDDING: found[0], HEAD: found[-1]} if found else {}
        outer = [weight for weight in weights_of(config) if weight.kind in ("embedding", "head")]
        super().__init__(paths, config, {name: file.shapes[key] for name, (file, key) in self._homes.items()}, outer)

    def _tensor(self, name: str) -> torch.Tensor:
        file, stored = self._homes[name]
        return file.read(stored)


def _homes_in(paths: Sequence[Path]) -> dict[str, tuple[TensorFile, str]]:
    """For each tensor, its file and its name there."""
    homes = {}
    for file in map(TensorFile, paths):
        for stored in file.shapes:
            if kind := TELLTALES.get(stored[stored.rfind(".") :]):
                raise unreadable(kind)
            # Gemma 3 keeps its text half under one of two prefixes.
            name = re.sub(r"^(model\.)?language_model\.", r"\1", stored)
            if name == "model.norm.weight" and name in homes:  # shards have one between them
                raise SpecguiError(f"{paths[0].parent} holds the weights of several models. Give each its own folder.")
            homes[name] = file, stored
    return homes


def has_own_head(paths: Sequence[Path]) -> bool:
    """Whether a head is stored that is not a copy of the embedding. Fine-tunes leave one behind a tied flag."""
    homes = _homes_in(paths)
    if HEAD not in homes or EMBEDDING not in homes:
        return False
    (file, name), (other_file, other_name) = homes[HEAD], homes[EMBEDDING]
    if (file.types[name], file.shapes[name]) != (other_file.types[other_name], other_file.shapes[other_name]):
        return True
    return any(a != b for a, b in zip(file.pieces(name), other_file.pieces(other_name), strict=True))
