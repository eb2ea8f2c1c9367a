"""Makes CPU back ends from the model options."""

from specgui.backends.base import Capacity
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.cache import cache_bytes
from specgui.backends.cpu.compiler import find_compiler
from specgui.backends.cpu.head import CpuHead
from specgui.backends.cpu.layout import Precision, lay_out, total_size
from specgui.backends.cpu.native import Kernels
from specgui.backends.cpu.structs import MAX_ROWS
from specgui.backends.factory import BackendFactory, HeadModel, Model
from specgui.settings import ModelOptions, Quantization
from specgui.system import machine
from specgui.system.progress import Report

# Whole tiles of rows. A shared pass takes about as long as four plain ones, so that other replies keep moving.
CHUNK, SHARED_CHUNK, DECODE_ROWS = 144, 36, 64


class CpuFactory(BackendFactory):
    has_window_slots = True

    def __init__(self, options: ModelOptions, for_sizes: bool = False) -> None:
        """Sizes need no kernels, which are slow to build. Without a compiler, only trying shows if there are any."""
        super().__init__(options)
        if not (for_sizes and find_compiler()):
            self._kernels = Kernels(options.threads or machine.default_threads(), options.kernels)

    def capacity(self, context: int, cache_tokens: int) -> Capacity:
        chunk = min(self.options.chunk_size or CHUNK, MAX_ROWS - DECODE_ROWS)
        return Capacity(context, cache_tokens + DECODE_ROWS, chunk, min(chunk, SHARED_CHUNK), DECODE_ROWS)

    def memory_needed(self, model: Model) -> int:
        precision = self._precision(model)
        weights = total_size(lay_out(model.weights(), precision, model.known_source))
        return weights + cache_bytes(model.config, model.capacity, precision.cache)

    def build(self, model: Model, report: Report) -> CpuBackend:
        return CpuBackend(model.config, model.source, model.capacity, self._kernels, self._precision(model), report)

    def build_head(self, model: HeadModel, report: Report) -> CpuHead:
        return CpuHead(model, self._kernels, self._precision(model), report)

    def quantization(self, model: Model) -> Quantization:
        if model.quantize != "auto" or model.is_packed:
            return model.quantize
        # At 4 bits a small draft loses more in hits than it gains in speed; at 6 it loses almost none.
        return "int6" if model.is_draft else "int8"

    def _precision(self, model: Model) -> Precision:
        quantize, cache = self.quantization(model), 8 if self.options.cache_dtype == "8bit" else 16
        bits = {"int6": 6, "int4": 4}.get(quantize, 8)
        is_calibrated = bits == 4 and not isinstance(model, HeadModel)  # a head cannot run without its target
        head_bits = bits if model.is_draft else 6 if bits == 4 else 8
        return Precision(bits, head_bits, cache, as_stored=quantize == "auto", is_calibrated=is_calibrated)
