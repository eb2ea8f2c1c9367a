"""Makes Triton back ends from the model options."""

import torch

from specgui.backends.factory import HeadModel, Model
from specgui.backends.torch.device_factory import DeviceFactory
from specgui.backends.triton import check
from specgui.backends.triton.backend import TritonBackend
from specgui.backends.triton.head import TritonHead
from specgui.backends.triton.kernels.common import INTERPRETED
from specgui.backends.triton.network import Network
from specgui.backends.triton.weights import Precision
from specgui.errors import SpecguiError
from specgui.settings import ModelOptions
from specgui.system.files import keep_cache_of
from specgui.system.progress import Report


class TritonFactory(DeviceFactory):
    has_window_slots = True

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        if self.on_cpu != bool(INTERPRETED):
            raise SpecguiError(
                "Triton runs on a CPU only under its interpreter, which is for tests. "
                "Use TRITON_INTERPRET=1 and --device cpu together, or neither."
            )

    def check_kernels(self) -> None:
        if not self.on_cpu:
            keep_cache_of("triton", "TRITON_CACHE_DIR")
            with torch.cuda.device(self.device):
                is_exact = check.require_agreement(self.device, self.usual_dtype)
            if not is_exact:  # torch would be no better at this
                self.notices.append(
                    "On this GPU, rounding depends on a pass's size, so speculation can change a reply."
                )

    def memory_needed(self, model: Model) -> int:
        network = self._network(model, torch.device("meta"))
        return (TritonHead(model.head, network) if isinstance(model, HeadModel) else TritonBackend(network)).nbytes

    def build(self, model: Model, report: Report) -> TritonBackend:
        self.claim_thread()
        description = f"{self._formats_of(model)}, Triton on {self.device}"
        return TritonBackend(self._network(model, self.device), description).load(model.source, report)

    def build_head(self, model: HeadModel, report: Report) -> TritonHead:
        return TritonHead(model.head, self._network(model, self.device)).load(model.source, model.token_ids, report)

    def _network(self, model: Model, device: torch.device) -> Network:
        precision = Precision(self.dtype_of(model), self.quantization(model), model.is_draft)
        shape = model.config, model.weights(), model.known_source, model.capacity
        return Network(*shape, precision, self.cache_dtype(model), device)
