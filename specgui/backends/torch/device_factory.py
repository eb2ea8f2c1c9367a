"""What the factories share whose back ends keep their tensors in torch, on one kind of device."""

import torch

from specgui.backends.base import Capacity
from specgui.backends.factory import BackendFactory, Model
from specgui.backends.torch import devices
from specgui.backends.torch.batch import DECODE_ROWS
from specgui.errors import SpecguiError
from specgui.model import catalog
from specgui.settings import ModelOptions
from specgui.system import machine


class DeviceFactory(BackendFactory):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.device = devices.choose_device(options.device)
        self.on_cpu = self.device.type == "cpu"
        # A model that is spread over GPUs has one type and one format, so the oldest of them decides.
        is_spread = self.device.type == "cuda" and (options.gpu_split or options.tensor_parallel > 1)
        self.used = [torch.device(name) for name in devices.present_devices()[:-1]] if is_spread else [self.device]
        self.usual_dtype = devices.choose_dtype(options.dtype, min(self.used, key=devices.has_bfloat16))
        self.bytes_per_weight = {"int8": 1.2, "int6": 1.0, "int4": 0.8}  # with room for the embedding and the head
        if options.kernels != "auto":
            raise SpecguiError("--kernels applies only to the CPU back end. Leave it out, or use --backend cpu.")

    def default_model(self) -> str:
        if self.on_cpu:
            return super().default_model()
        size = self.bytes_per_weight.get(self.options.quantize, self.usual_dtype.itemsize)
        return catalog.gpu_default(self.available_memory(), size)

    def available_memory(self) -> int:
        return devices.free_memory(self.device)

    def tower_place(self) -> tuple[str, str]:
        """Gemma's towers overflow float16."""
        return str(self.device), "bfloat16" if self.usual_dtype == torch.bfloat16 else "float32"

    def capacity(self, context: int, cache_tokens: int) -> Capacity:
        chunk = self.options.chunk_size or (144 if self.on_cpu else 512)
        # A GPU reads a whole chunk in a moment. On a CPU, that would hold other replies up.
        shared_chunk = min(chunk, 36) if self.on_cpu else chunk
        return Capacity(context, cache_tokens + DECODE_ROWS, chunk, shared_chunk, DECODE_ROWS)

    def dtype_of(self, model: Model) -> torch.dtype:
        if self.options.dtype == "auto" and self._would_overflow(model):
            return torch.float32
        return self.usual_dtype

    def cache_dtype(self, model: Model) -> torch.dtype:
        return devices.cache_dtype(self.options.cache_dtype, self.dtype_of(model))

    def check_weights(self, model: Model) -> None:
        super().check_weights(model)
        self._note_fallbacks(model)

    def claim_thread(self) -> None:
        """Both settings belong to the calling thread, which is the one that will decode."""
        shared = max(1, machine.default_threads() // self.options.tensor_parallel)
        torch.set_num_threads(self.options.threads or shared)
        if self.device.index:
            torch.cuda.set_device(self.device)

    def _formats_of(self, model: Model) -> str:
        quantize = self.quantization(model)
        weights = {"none": "", "auto": "weights as stored, "}.get(quantize, f"{quantize} weights, ")
        return weights + devices.name_of(self.dtype_of(model))

    def _would_overflow(self, model: Model) -> bool:
        return model.config.overflows_float16 and self.usual_dtype == torch.float16

    def _note_fallbacks(self, model: Model) -> None:
        if self._would_overflow(model) and self.options.dtype == "auto":
            self.notices.append(
                f"{model.name} overflows float16, and this GPU has no bfloat16, so it runs in float32. "
                "That takes twice the memory for the cache, and for weights that are not quantized."
            )
        elif self._would_overflow(model):
            self.notices.append(f"{model.name} overflows float16, and may write nonsense. Leave out --dtype.")
