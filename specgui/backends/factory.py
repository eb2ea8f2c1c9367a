"""What it takes to make a back end for a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend, Capacity, HeadBackend
from specgui.model import catalog
from specgui.model.config import ModelConfig
from specgui.model.formats.checkpoint import Checkpoint
from specgui.model.formats.head import HeadCheckpoint
from specgui.model.formats.huggingface import outer_weights
from specgui.model.formats.quantized.packing import ROUNDED, packing_for
from specgui.model.formats.stored import SINGLE, Stored
from specgui.model.heads.base import DraftHead
from specgui.model.heads.mtp import Mtp
from specgui.model.weights import Part, PromisedExperts, PromisedLayers, Weight, WeightSource, weights_of
from specgui.settings import ModelOptions, Quantization
from specgui.system import machine, memory
from specgui.system.progress import Report

WORKING_MEMORY = 300_000_000


@dataclass(frozen=True)
class Model:
    name: str
    stored: Stored
    config: ModelConfig
    capacity: Capacity
    quantize: Quantization
    is_draft: bool

    @cached_property
    def source(self) -> Checkpoint:
        return self.stored.open(self.config)

    def weights(self, part: Part | None = None) -> list[Weight]:
        return weights_of(self.config, part)

    @property
    def known_source(self) -> WeightSource | None:
        """Hugging Face's files may be yet to be fetched. The other formats are on disk by now."""
        if self.stored.format in SINGLE and (scheme := self.stored.scheme):
            promised = PromisedLayers(packing_for(scheme.bits, scheme.is_shifted) or ROUNDED)
            return self.source if self.stored.is_whole else promised
        if self.config.expert_packing:
            return self.source if self.stored.is_whole else PromisedExperts(self.config.expert_packing)
        return None if self.stored.format in (*SINGLE, "export", "ExecuTorch") else self.source

    @property
    def is_packed(self) -> bool:
        source, matrices = self.known_source, (weight for weight in self.weights() if weight.is_matrix)
        return source is not None and any(source.packing(part) for weight in matrices for part in weight.parts)


@dataclass(frozen=True)
class HeadModel(Model):
    head: DraftHead
    target: Model

    @cached_property
    def source(self) -> Checkpoint:
        stored, config = self.target.stored, self.target.config
        if isinstance(self.head, Mtp):
            return stored.open(replace(config, input_orders={}), self.head.weights())
        lender = outer_weights(stored.tensors(config), config) if stored.format in SINGLE else self.target.source
        return HeadCheckpoint(self.stored.paths, self.head, lender)

    @property
    def token_ids(self) -> NDArray[np.int64]:
        """The target's, for each of the head's logits."""
        return self.source.token_ids if isinstance(self.source, HeadCheckpoint) else np.arange(self.config.vocabulary)

    def weights(self, part: Part | None = None) -> list[Weight]:
        return self.head.weights()


class BackendFactory(ABC):
    """One for each kind of back end. It answers what loading must know before any weights are read."""

    on_cpu = True
    takes_pictures = takes_drafts = True
    smaller_formats: tuple[Quantization, ...] = ("int8", "int6", "int4")  # for `auto` to fall back on, in order
    keeps_packings = True  # whether its kernels take every packing of a file
    has_window_slots = False  # whether its back ends can keep windowed layers in fewer slots

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.notices: list[str] = []

    def default_model(self) -> str:
        return catalog.CPU_DEFAULT

    def read_config(self, stored: Stored) -> ModelConfig:
        return stored.read_config()

    def available_memory(self) -> int:
        return machine.available_memory()

    def tower_place(self) -> tuple[str, str]:
        """The device and the dtype of a vision tower, as torch names them."""
        return "cpu", "float32"

    def require_memory(self, models: Sequence[Model], reclaimable: int) -> None:
        needed = sum(map(self.memory_needed, models)) + WORKING_MEMORY
        memory.require_memory(" with ".join(m.name for m in models), needed, self.available_memory() + reclaimable)

    def spare_memory(self, models: Sequence[Model], reclaimable: int) -> int:
        """What is left for a larger cache."""
        return self.available_memory() + reclaimable - WORKING_MEMORY - sum(map(self.memory_needed, models))

    def check_options(self, model: Model) -> None:  # noqa: B027
        """Refuse what can be refused before the weights are downloaded."""

    def check_weights(self, model: Model) -> None:
        self.notices += model.source.notices
        if self.keeps_packings and self.quantization(model) == "auto":
            self.notices += [f"{model.name} {notice}" for notice in model.source.packing_notices]

    def quantization(self, model: Model) -> Quantization:
        """What `auto` comes to. It stays `auto` for weights that keep the packing of their file."""
        return "none" if model.quantize == "auto" and not model.is_packed else model.quantize

    @abstractmethod
    def capacity(self, context: int, cache_tokens: int) -> Capacity: ...

    @abstractmethod
    def memory_needed(self, model: Model) -> int: ...

    @abstractmethod
    def build(self, model: Model, report: Report) -> Backend: ...

    @abstractmethod
    def build_head(self, model: HeadModel, report: Report) -> HeadBackend: ...
