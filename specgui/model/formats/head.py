"""A draft head's weights. It borrows its target's embedding and output head, unless it has its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.formats.checkpoint import FLOATS, Checkpoint, TensorFile, listing
from specgui.model.formats.huggingface import EMBEDDING, HEAD
from specgui.model.heads.base import DraftHead
from specgui.model.weights import Weight, WeightSource, head_name, weights_of

if TYPE_CHECKING:
    import torch

OFFSETS = "model.d2t"
# The map of the vocabulary, what only training uses, and a copy of a head that is tied.
HARMLESS = re.compile(r"^model\.(d2t|t2d|verifier_)|^lm_head\.weight|\.rotary_emb\.")


class HeadCheckpoint(Checkpoint):
    """Nothing but a slow reply would reveal a head that is misread, so every tensor must be accounted for."""

    def __init__(self, paths: Sequence[Path], head: DraftHead, target: WeightSource) -> None:
        self._homes = {_usual_name(name): (file, name) for file in map(TensorFile, paths) for name in file.shapes}
        lent = {weight.name: weight for weight in weights_of(head.target)}
        lent = {EMBEDDING: lent["embedding"], HEAD: lent[head_name(head.target)]}
        self._target, self._borrowed = target, {name: lent[name] for name in lent.keys() - self._homes.keys()}
        shapes = {name: file.shapes[stored] for name, (file, stored) in self._homes.items()}
        borrowed = {name: weight.shape for name, weight in self._borrowed.items()}
        super().__init__(paths, head.config, shapes | borrowed, head.weights())
        self.identity += target.identity
        wanted = {part for weight in head.weights() for part in weight.parts}
        if unread := [name for name in shapes.keys() - wanted if not HARMLESS.search(name)]:
            raise SpecguiError(
                f"{paths[0].parent} has {listing(unread)}, for which {head.kind} has no place. "
                "Choose another draft, or auto."
            )
        for file, stored in (self._homes[name] for name in wanted & shapes.keys()):
            if file.types[stored] not in FLOATS:
                raise SpecguiError(f"{stored} is stored as {file.types[stored]}. Use the head's unquantized weights.")
        self.token_ids = self._read_token_ids(head, paths[0].parent)

    def _tensor(self, name: str) -> torch.Tensor:
        borrowed: Weight | None = self._borrowed.get(name)
        return self._target.read(borrowed) if borrowed else self._homes[name][0].read(self._homes[name][1])

    def _read_token_ids(self, head: DraftHead, folder: Path) -> NDArray[np.int64]:
        """The target's id for each of the head's logits."""
        ids = np.arange(head.draft_vocabulary)
        if len(ids) == head.target.vocabulary:
            return ids
        offsets = self._tensor(OFFSETS).long().numpy() if OFFSETS in self._homes else ids[:0]
        if offsets.shape == ids.shape and np.isin(ids + offsets, range(head.target.vocabulary)).all():
            return ids + offsets
        raise SpecguiError(f"{folder} has no sound d2t tensor to map its short vocabulary. Download it again.")


def _usual_name(stored: str) -> str:
    name = re.sub(r"^midlayer\.", "layers.0.", stored.removeprefix("model."))
    return name if name.startswith("lm_head.") else f"model.{name}"
