"""Makes CPU back ends from the model options."""

from specgui import machine
from specgui.backends.cpu.backend import CpuBackend, memory_needed
from specgui.backends.cpu.native import Kernels
from specgui.backends.cpu.weights import Precision
from specgui.backends.maker import Maker, Model
from specgui.progress import Report
from specgui.settings import ModelOptions, Quantization


class CpuMaker(Maker):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self._kernels = Kernels(options.threads or machine.default_threads(), options.kernels)

    def measure_bandwidth(self) -> float:
        return self._kernels.read_bandwidth()

    def memory_needed(self, model: Model) -> int:
        return memory_needed(model.config, model.capacity, self._precision(model), model.known_source)

    def build(self, model: Model, report: Report) -> CpuBackend:
        return CpuBackend(model.config, model.source, model.capacity, self._kernels, self._precision(model), report)

    def quantization(self, model: Model) -> Quantization:
        if model.quantize != "auto" or model.is_packed:
            return model.quantize
        # At 4 bits a small draft loses more in hits than it gains in speed; at 6 it loses almost none.
        return "int6" if model.is_draft else "int8"

    def _precision(self, model: Model) -> Precision:
        quantize, cache = self.quantization(model), 8 if self.options.cache_dtype == "8bit" else 16
        bits = {"int6": 6, "int4": 4}.get(quantize, 8)
        return Precision(bits, bits if model.is_draft else 8, cache, as_stored=quantize == "auto")
