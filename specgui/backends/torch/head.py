"""A draft head on the torch back end. It runs eagerly, and reads a shortlist back after each pass."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specgui.backends.base import HeadBackend, Segment
from specgui.backends.factory import HeadModel
from specgui.backends.torch.backend import attention_kernel
from specgui.backends.torch.batch import HostBatch, upload
from specgui.backends.torch.network import Inputs, Network, Operations
from specgui.model.transformer import Transformer
from specgui.sampling.filters import Floats


class TensorHead(HeadBackend):
    """One whose rows are torch's tensors."""

    def stack(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(rows))

    def largest(self, rows: Tensor, count: int) -> tuple[NDArray[np.int64], Floats]:
        values, places = rows.float().nan_to_num().topk(min(count, rows.shape[1]))
        return places.cpu().numpy(), values.cpu().numpy()


class TorchHead(TensorHead):
    def __init__(self, model: HeadModel, network: Network, cache: list[Tensor], attention: str) -> None:
        self.head, self.capacity, self.token_ids = model.head, model.capacity, model.token_ids
        self._network, self._cache, self._attention, self._stages = network, cache, attention, model.head.stages()
        self._angles = np.hstack(model.config.angles(model.capacity.context))

    @torch.no_grad()
    def run(self, stage: str, segments: Sequence[Segment], *inputs: Tensor) -> list[Tensor]:
        network, batch = self._network, HostBatch(segments)
        arrays = batch.padded(batch.shape, network.config, self._angles, self.capacity.slots, network.config.window)
        ops = Operations(network, Inputs(*(upload(array, network.device) for array in arrays)), self._cache)
        with attention_kernel(self._attention):
            given = (rows.to(network.dtype) for rows in inputs)
            return list(self._stages[stage].function(Transformer(ops, network.config), *given))

    def close(self) -> None:
        del self._network, self._cache
