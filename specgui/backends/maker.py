"""What it takes to make a back end for a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specgui import machine, memory
from specgui.backends.base import Backend, Capacity
from specgui.model import catalog, hub
from specgui.model.checkpoint import Checkpoint
from specgui.model.config import ModelConfig
from specgui.progress import Report
from specgui.settings import ModelOptions, Quantization

WORKING_MEMORY = 300_000_000


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path
    config: ModelConfig
    capacity: Capacity
    quantize: Quantization
    is_draft: bool


class Maker(ABC):
    chunk = 144  # the default for --chunk-size

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.notices: list[str] = []

    def default_model(self) -> str:
        return catalog.CPU_DEFAULT

    def available_memory(self) -> int:
        return machine.available_memory()

    def require_memory(self, models: Sequence[Model], reclaimable: int) -> None:
        needed = sum(map(self.memory_needed, models)) + WORKING_MEMORY
        memory.require_memory(" with ".join(m.name for m in models), needed, self.available_memory() + reclaimable)

    def fetch(self, model: Model, report: Report) -> None:
        """Get the weights, and check that they are whole."""
        hub.fetch_weights(model.name, model.folder, report)
        Checkpoint(model.folder, model.config)

    @abstractmethod
    def measure_bandwidth(self) -> float:
        """The device's memory speed, in bytes a second."""

    @abstractmethod
    def memory_needed(self, model: Model) -> int: ...

    @abstractmethod
    def build(self, model: Model, report: Report) -> Backend: ...
