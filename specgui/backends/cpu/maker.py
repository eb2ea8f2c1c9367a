"""Makes CPU back ends from the model options."""

from specgui import machine
from specgui.backends.cpu.backend import CpuBackend, Precision, memory_needed
from specgui.backends.cpu.native import Kernels
from specgui.backends.maker import Maker, Model
from specgui.model.checkpoint import Checkpoint
from specgui.progress import Report
from specgui.settings import ModelOptions


class CpuMaker(Maker):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self._kernels = Kernels(options.threads or machine.default_threads(), options.kernels)

    def measure_bandwidth(self) -> float:
        return self._kernels.read_bandwidth()

    def memory_needed(self, model: Model) -> int:
        return memory_needed(model.config, model.capacity, self._precision(model))

    def build(self, model: Model, report: Report) -> CpuBackend:
        source = Checkpoint(model.folder, model.config)
        return CpuBackend(model.config, source, model.capacity, self._kernels, self._precision(model), report)

    def _precision(self, model: Model) -> Precision:
        # At 4 bits a small draft loses more in hits than it gains in speed; at 6 it loses almost none.
        bits = {"int8": 8, "int6": 6, "int4": 4}.get(model.quantize, 6 if model.is_draft else 8)
        return Precision(bits, bits if model.is_draft else 8, 8 if self.options.cache_dtype == "8bit" else 16)
