"""The CPU back end: one native call for a pass."""

from collections.abc import Mapping, Sequence
from ctypes import Structure, byref
from functools import partial

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend, Capacity, Result, Segment, checked_moves, links_of, patches_of, trial_segment
from specgui.backends.cpu import structs
from specgui.backends.cpu.build import library_file
from specgui.backends.cpu.cache import Cache, slot_bytes
from specgui.backends.cpu.native import Kernels, stored_bits
from specgui.backends.cpu.recorder import Recording, Value
from specgui.backends.cpu.tuning import TUNING_ROWS, Fetching, fastest_fetching, timed_size
from specgui.backends.cpu.weights import Precision, lay_out, load_weights, places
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
        self._weights = layout, load_weights(layout, source, kernels, report)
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


class FlatBatch:
    """Segments as the arrays that C reads. It keeps them alive for as long as `struct` is in use."""

    def __init__(
        self, segments: Sequence[Segment], panels: NDArray[np.int32] | None = None, has_cells: bool = False
    ) -> None:
        rows: list[tuple[int, ...]] = []
        outputs: list[int] = []
        tables: list[NDArray[np.int32]] = []
        self.table_starts: list[int] = []
        start = 0
        for segment in segments:
            first, length = len(rows), len(segment.context)
            for token, slot, parent in zip(segment.tokens, segment.slots, segment.parents, strict=True):
                rows.append((token, slot, first + parent if parent >= 0 else -1, start, length))
            outputs += range(len(rows) - segment.outputs, len(rows))
            tables += np.asarray(segment.context, np.int32), np.asarray(segment.slots, np.int32)
            self.table_starts.append(start)
            start += length + len(segment.slots)
        self._arrays = np.array(rows, np.int32), np.concatenate(tables), np.array(outputs, np.int32), panels
        pointers = (None if array is None else array.ctypes.data for array in self._arrays)
        self.struct = structs.Batch(*pointers, len(rows), start, len(outputs), 0 if panels is None else len(panels))
        if has_cells:
            self._links = links_of(segments)
            self.struct.links = self._links.ctypes.data
        if patches := patches_of(segments):
            self._patches = (
                patches.table,
                np.concatenate(patches.embeddings or [np.zeros(0, np.float32)], dtype=np.float32),
            )
            self.struct.patches, self.struct.embeddings = (array.ctypes.data for array in self._patches)
            self.struct.embedding_count = len(self._patches[1])

    def run(self, kernels: Kernels, program: Structure) -> None:
        if not kernels.library.sg_forward(kernels.pool, byref(program), byref(self.struct)):
            raise ValueError("the batch names a token, slot or position out of range")
