"""The CPU back end: one native call for a pass."""

from collections.abc import Mapping, Sequence
from ctypes import Structure
from functools import partial

import numpy as np

from specgui.backends.base import Backend, Capacity, Result, Segment, checked_moves, trial_segment
from specgui.backends.cpu import structs
from specgui.backends.cpu.batch import FlatBatch
from specgui.backends.cpu.build import library_file
from specgui.backends.cpu.cache import Cache, slot_bytes
from specgui.backends.cpu.calibration import input_powers
from specgui.backends.cpu.layout import Precision, lay_out, places
from specgui.backends.cpu.native import Kernels, stored_bits
from specgui.backends.cpu.recorder import Recording, Value
from specgui.backends.cpu.tuning import TUNING_ROWS, Fetching, fastest_fetching, timed_size
from specgui.backends.cpu.weights import load_weights
from specgui.errors import SpecguiError
from specgui.model import transformer
from specgui.model.config import ModelConfig
from specgui.model.lora import Adapters
from specgui.model.weights import WeightSource, weights_of
from specgui.sampling.filters import Floats
from specgui.system import machine
from specgui.system.measurements import remembered
from specgui.system.progress import MEASURING, Report, report_nothing


def require_small_heads(config: ModelConfig) -> None:
    if config.largest_head > structs.MAX_HEAD or config.largest_group > structs.MAX_QUERIES:
        raise SpecguiError("This model's attention heads are too large for the CPU kernels. Use --backend torch.")


class CpuBackend(Backend):
    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        capacity: Capacity,
        kernels: Kernels,
        precision: Precision,
        report: Report = report_nothing,
    ) -> None:
        require_small_heads(config)
        self.config = config
        self.capacity = capacity
        self.kernels = kernels
        layout = lay_out(weights_of(config), precision, source)
        copied = sorted({stored_bits(placed.packing) for placed in places(layout) if placed.is_copied})
        weights = f"{' and '.join(map(str, copied))}-bit as stored" if copied else f"int{precision.weights}"
        self.description = f"{weights}, {kernels.path} kernels, {kernels.threads} threads"
        self.weight_bytes = int(sum(placed.size * placed.weight.use for placed in places(layout)))
        built, sizes = library_file(kernels.path).parts[-2:], [(run.packing, run.size) for run in places(layout)]
        self.identity = repr((machine.processor(), built, kernels.threads, precision, sizes))
        self.slot_bytes = slot_bytes(config, precision.cache)
        measure = partial(input_powers, config, layout, kernels, report)
        self._weights = layout, load_weights(layout, source, kernels, report, measure)
        self._cache = Cache(config, capacity, precision.cache)
        self.fetchings = dict.fromkeys(TUNING_ROWS, Fetching())
        self.adapt(None, report)

    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        weights, adapted = [self._weights], adapters.adapted if adapters else ()
        if adapters:
            layout = lay_out(adapters.weights_for(weights_of(self.config)), Precision())
            weights.append((layout, load_weights(layout, adapters, self.kernels, report)))

        def forward(ops: Recording) -> list[Value]:
            return [transformer.forward(ops, self.config, adapted)]

        def advance(ops: Recording) -> list[Value]:
            transformer.advance(ops, self.config)
            return []

        record = partial(Recording, self.config, self.capacity, weights, self._cache, self.kernels.threads)
        self._recording, self._advancing = record(forward), record(advance) if self.cells else None

    def states(self, slots: Sequence[int]) -> list[Floats]:
        return list((self._cache.states[:, slots].astype(np.uint32) << 16).view(np.float32))

    def tune(self, report: Report = report_nothing) -> None:
        def race(rows: int) -> Fetching:
            report(MEASURING, None)
            run = partial(FlatBatch([trial_segment(self, rows)], has_cells=bool(self.cells)).run, self.kernels)
            return fastest_fetching(self._recording.blocks(), run, rows)

        chosen = remembered(repr((self.identity, TUNING_ROWS, Fetching._fields)), lambda: list(map(race, TUNING_ROWS)))
        self.fetchings = {rows: Fetching(*fields) for rows, fields in zip(TUNING_ROWS, chosen, strict=True)}

    def forward(self, segments: Sequence[Segment], held: object = None) -> Result:
        batch = FlatBatch(segments, has_cells=bool(self.cells))
        batch.run(self.kernels, self.program(batch.struct.row_count))
        return Result(self._recording.results[0].__getitem__)

    def move_windows(self, moves: Mapping[int, int]) -> None:
        self._cache.window_slots[list(moves)] = checked_moves(self, moves)

    def advance(self, segments: Sequence[Segment]) -> None:
        assert self._advancing
        FlatBatch(segments, has_cells=True).run(self.kernels, self._advancing.program)

    def close(self) -> None:
        del self._recording, self._advancing, self._weights, self._cache, self.kernels

    def program(self, rows: int) -> Structure:
        return self.fetchings[timed_size(rows)].apply(self._recording.program)
