"""A draft head on the CPU kernels: a recorded program for each of its stages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import HeadBackend, Segment
from specgui.backends.cpu.backend import require_small_heads
from specgui.backends.cpu.batch import FlatBatch
from specgui.backends.cpu.cache import Cache
from specgui.backends.cpu.layout import Precision, lay_out
from specgui.backends.cpu.native import Kernels
from specgui.backends.cpu.recorder import Recording, Value
from specgui.backends.cpu.weights import load_weights
from specgui.backends.factory import HeadModel
from specgui.model.heads.base import Stage
from specgui.model.transformer import Transformer
from specgui.sampling import filters
from specgui.sampling.filters import Floats
from specgui.system.progress import Report


class CpuHead(HeadBackend):
    def __init__(self, model: HeadModel, kernels: Kernels, precision: Precision, report: Report) -> None:
        require_small_heads(config := model.config)
        self.head, self.capacity, self.token_ids = model.head, model.capacity, model.token_ids
        layout = lay_out(model.weights(), precision, model.known_source)
        cache = Cache(config, model.capacity, precision.cache)
        weights = [(layout, load_weights(layout, model.source, kernels, report))]

        def record(stage: Stage) -> Recording:
            def function(ops: Recording, *inputs: Value) -> Sequence[Value]:
                return stage.function(Transformer(ops, config), *inputs)

            return Recording(config, model.capacity, weights, cache, kernels.threads, function, stage.input_sizes)

        self._kernels, self._recordings = kernels, {name: record(each) for name, each in self.head.stages().items()}

    def run(self, stage: str, segments: Sequence[Segment], *inputs: Floats) -> list[Floats]:
        recording, batch = self._recordings[stage], FlatBatch(segments)
        for buffer, rows in zip(recording.inputs, inputs, strict=True):
            buffer[: batch.struct.row_count] = rows
        batch.run(self._kernels, recording.program)
        return [result[: batch.struct.output_count].copy() for result in recording.results]

    def stack(self, rows: Sequence[Floats]) -> Floats:
        return np.stack(rows)

    def largest(self, rows: Floats, count: int) -> tuple[NDArray[np.int64], Floats]:
        places = np.array([filters.likeliest(row, count) for row in np.nan_to_num(rows, copy=False)])
        return places, np.take_along_axis(rows, places, 1)

    def close(self) -> None:
        del self._recordings, self._kernels
