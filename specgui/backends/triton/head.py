"""A draft head on the Triton back end: a recorded program for each of its stages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from specgui.backends.base import Segment
from specgui.backends.torch.head import TensorHead
from specgui.backends.triton.kernels.common import Table
from specgui.backends.triton.network import Network
from specgui.backends.triton.program import Program
from specgui.backends.triton.recorder import Recorder
from specgui.model.heads.base import DraftHead, Stage
from specgui.model.transformer import Transformer
from specgui.model.weights import WeightSource
from specgui.system.progress import Report


class Recording:
    def __init__(self, network: Network, stage: Stage, most_rows: int) -> None:
        self.recorder = recorder = Recorder(network, most_rows)
        inputs = [recorder.input(size) for size in stage.input_sizes]
        results = [recorder.computed(rows) for rows in stage.function(Transformer(recorder, network.config), *inputs)]
        self.inputs, self.results = ([buffer.table for buffer in buffers] for buffers in (inputs, results))


class TritonHead(TensorHead):
    def __init__(self, head: DraftHead, network: Network) -> None:
        """`load` makes it ready."""
        self.head, self.capacity, self._network = head, network.capacity, network
        self._recordings = {
            name: Recording(network, stage, self.capacity.rows if name == "read" else self.capacity.decode_rows)
            for name, stage in head.stages().items()
        }
        self.programs: dict[str, Program] = {}

    @property
    def nbytes(self) -> int:
        return self._network.nbytes + sum(each.recorder.scratch.nbytes for each in self._recordings.values())

    def load(self, source: WeightSource, token_ids: NDArray[np.int64], report: Report) -> "TritonHead":
        network, self.token_ids = self._network, token_ids
        network.read(source, report)
        for name, recording in self._recordings.items():
            buckets = network.buckets(recording.recorder.most_rows)
            self.programs[name] = Program(recording.recorder.steps, buckets, network.device, report)
        return self

    def run(self, stage: str, segments: Sequence[Segment], *inputs: Tensor) -> list[Tensor]:
        recording, batch = self._recordings[stage], self._network.batch
        batch.lay_out(segments)
        batch.upload()
        for table, rows in zip(recording.inputs, inputs, strict=True):
            _first(table, len(rows)).copy_(rows)
        self.programs[stage].run(sum(len(segment.tokens) for segment in segments))
        return [_first(table, sum(segment.outputs for segment in segments)).clone() for table in recording.results]

    def close(self) -> None:
        del self.programs, self._recordings, self._network


def _first(table: Table, rows: int) -> Tensor:
    return table.data[:rows, : table.width]
