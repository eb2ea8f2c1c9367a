"""The Triton back end. A pass is one upload, one graph, and one read of the tokens that it drew."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from specgui.backends.base import Backend, Placed, Result, Segment, checked_moves
from specgui.backends.torch.backend import peak_memory_of
from specgui.backends.torch.batch import upload
from specgui.backends.torch.network import slot_bytes_in
from specgui.backends.triton.batch import pick
from specgui.backends.triton.kernels import sampling
from specgui.backends.triton.kernels.drafting import Placements
from specgui.backends.triton.network import Network
from specgui.backends.triton.program import Program
from specgui.backends.triton.recorder import Recorder
from specgui.backends.triton.tiles import BUCKETS
from specgui.backends.triton.weights import Precision, Weights
from specgui.model import transformer
from specgui.model.lora import Adapters
from specgui.model.weights import WeightSource, weights_of
from specgui.system.progress import Report

PREPARED_TOKENS, SCANNED_TOKENS, SCANNING_WARPS = 1024, 4096, 16  # at a time, by one program


class Searches(NamedTuple):
    """A draft's, which the device may still be working on."""

    depths: Sequence[int]
    placing: Program  # fills the blanks of the target's batch


class TritonBackend(Backend):
    program: Program

    def __init__(self, network: Network, description: str = "") -> None:
        """`load` makes it ready."""
        self.network, self.config, self.capacity = network, network.config, network.capacity
        self.description, self.device_type = description, network.device.type
        self.weight_bytes = network.weights.bytes_for_a_token
        self.slot_bytes = slot_bytes_in(network.cache, self.config)
        self.readout = torch.zeros((5, self.capacity.decode_rows), dtype=torch.int32, device=network.device)
        self.drawn, parents, tokens, confidences, passes = self.readout
        self.placements = Placements(parents, tokens, confidences.view(torch.float32), passes)
        self.record()

    @property
    def nbytes(self) -> int:
        return self.network.nbytes + self.recorder.scratch.nbytes + self.advancer.scratch.nbytes + self.readout.nbytes

    def load(self, source: WeightSource, report: Report) -> "TritonBackend":
        self.network.read(source, report)
        self.capture(report)
        return self

    def record(self) -> None:
        network, fields = self.network, self.network.batch.now
        self.recorder = recorder = Recorder(network, self.capacity.rows)
        adapted = {name.removesuffix("_lora_a") for name in network.adapters.matrices} if network.adapters else ()
        logits = recorder.computed(transformer.forward(recorder, self.config, adapted))
        scores, noises = (recorder.buffer(logits.count, logits.table.width, torch.float32) for _ in range(2))
        self.logits = logits.table
        count, samplers, tables = fields.draw_count, pick(sampling.Samplers, fields), (scores.table, noises.table)
        across, scanned = (cdiv(self.logits.width, PREPARED_TOKENS),), scanned_tokens(self.logits.width)
        recorder.for_rows(sampling.prepare_draws, count, across, self.logits, samplers, *tables, PREPARED_TOKENS)
        recorder.for_rows(sampling.draw, count, (), *tables, samplers, self.drawn, scanned, warps=SCANNING_WARPS)
        self.advancer = Recorder(network, self.capacity.decode_rows)
        transformer.advance(self.advancer, self.config)

    def capture(self, report: Report) -> None:
        network = self.network
        network.batch.clear()
        self.program = Program(self.recorder.steps, network.buckets(self.capacity.rows), network.device, report)
        sizes = [self.capacity.decode_rows] if self.cells else []
        self._advancing = Program(self.advancer.steps, sizes, network.device, report)

    def forward(self, segments: Sequence[Segment], held: object = None) -> Result:
        assert held is None or isinstance(held, Searches)
        batch, logits = self.network.batch, self.logits
        asked = [token for segment in segments for token in segment.tokens]
        sampled = batch.lay_out(segments, searches=held.depths if held else ())
        batch.upload()
        if held:
            held.placing.run(1)
        self.program.run(len(asked))
        # Waits for the pass, even one with no draws, so that the engine can time it.
        readout = self.readout.cpu().numpy()
        drawn, parents, tokens = readout[:3, : len(asked)].tolist()
        confidences, placed = readout[3, : len(asked)].view(np.float32).tolist(), defaultdict[int, list[Placed]](list)
        for row, placeholder in enumerate(asked):
            if placeholder < 0:
                placed[placeholder].append((parents[row], tokens[row], confidences[row]))
        return Result(
            lambda output: logits.data[output, : logits.width].cpu().numpy(),
            {output: drawn[output] for output in sampled},
            placed=placed,
            share_drafted=int(readout[4, 0]) / max(held.depths) if held else 1,
        )

    def move_windows(self, moves: Mapping[int, int]) -> None:
        checked_moves(self, moves)
        self.network.batch.move_windows(moves)

    def advance(self, segments: Sequence[Segment]) -> None:
        """The host does not wait for it."""
        self.network.batch.lay_out(segments)
        self.network.batch.upload()
        self._advancing.run(1)

    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        network, loaded = self.network, None
        if adapters:
            listed = adapters.weights_for(weights_of(self.config))
            loaded = Weights(listed, self.config, Precision(network.dtype), None, network.device)
            loaded.read(adapters, report)
        # If capturing is cancelled or fails, the old graphs must still find what they point to.
        before = dict(vars(self)), network.adapters
        try:
            network.adapters = loaded
            self.record()
            self.capture(report)
        except BaseException:
            vars(self).update(before[0])
            network.adapters = before[1]
            raise

    def states(self, slots: Sequence[int]) -> list[Tensor]:
        places = upload(np.array(slots, np.int64), self.network.device)
        return [table[places] for table in self.network.cache[self.config.layer_count :]]

    def padded_rows(self, rows: int) -> int:
        """Within the least tile, a row costs only its own attention and draw."""
        return BUCKETS[bisect_left(BUCKETS, rows)] if BUCKETS[0] < rows <= BUCKETS[-1] else rows

    def peak_memory(self) -> int:
        return peak_memory_of(self.network.device)

    def close(self) -> None:
        del self.program, self.recorder, self.network, self.logits, self.advancer, self._advancing


def scanned_tokens(vocabulary: int) -> int:
    return max(16, min(SCANNED_TOKENS, next_power_of_2(vocabulary)))
