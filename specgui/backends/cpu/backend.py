"""The CPU back end: one native call for a pass, and one for a whole draft tree."""

import math
import time
from collections.abc import Sequence
from ctypes import addressof, byref
from functools import partial

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Backend, Capacity, DraftRequest, Effort, Guess, Proposal, Result, Segment
from specgui.backends.cpu import structs
from specgui.backends.cpu.native import Kernels, allocate, claim_pages
from specgui.backends.cpu.precedents import CpuPrecedents
from specgui.backends.cpu.recorder import Recording, cached_head_bytes
from specgui.backends.cpu.structs import PANEL, round_up
from specgui.backends.cpu.tuning import SMALL_TREE, TUNING_ROWS, Fetching, fastest_fetching, timed_size
from specgui.backends.cpu.weights import Precision, lay_out, load_weights, places, total_size
from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.lora import Adapters
from specgui.model.weights import WeightSource, bits_of, weights_of
from specgui.system.progress import MEASURING, Report, report_nothing

# Tokenizers number their tokens roughly by frequency, so a draft's head can stop here, and add
# whatever else the conversation has used.
COMMON_TOKENS = 32768
LEAVES_PER_STEP = 3
TIMED_BYTES = 1 << 29  # of weights: too many for the caches, so more layers would only take as long again
SOFTNESS = 1.0  # see Growth in kernels/draft.h


def memory_needed(config: ModelConfig, capacity: Capacity, precision: Precision, source: WeightSource | None) -> int:
    weights = total_size(lay_out(weights_of(config), precision, source))
    return weights + _allocated_slots(capacity) * _slot_bytes(config, precision)


def _allocated_slots(capacity: Capacity) -> int:
    return round_up(capacity.slots, structs.SLOT_BLOCK)


def _slot_bytes(config: ModelConfig, precision: Precision) -> int:
    return config.layer_count * config.kv_heads * cached_head_bytes(config, precision.cache)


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
        if config.head_size > structs.MAX_HEAD or config.heads // config.kv_heads > structs.MAX_QUERIES:
            raise SpecguiError("This model's attention heads are too large for the CPU kernels. Use --backend torch.")
        self.config = config
        self.capacity = capacity
        self.kernels = kernels
        layout = lay_out(weights_of(config), precision, source)
        copied = sorted({bits_of(placed.packing) for placed in places(layout) if placed.is_copied})
        weights = f"{' and '.join(map(str, copied))}-bit as stored" if copied else f"int{precision.weights}"
        self.description = f"{weights}, {kernels.path} kernels, {kernels.threads} threads"
        self.weight_bytes = int(sum(placed.size * placed.weight.use for placed in places(layout)))
        self.slot_bytes, self._cache_bits = _slot_bytes(config, precision), precision.cache
        self._weights = layout, load_weights(layout, source, kernels, report)
        self._cache = allocate(_allocated_slots(capacity) * self.slot_bytes)  # a page takes memory once it is written
        self.fetchings = dict.fromkeys(TUNING_ROWS, Fetching())
        self.adapt(None, report)
        self._nodes = np.zeros(structs.MAX_NODES, structs.NODE)
        self._shortlists = np.zeros(structs.MAX_NODES, structs.SHORTLIST)

    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        weights, adapted = [self._weights], adapters.adapted if adapters else ()
        if adapters:
            layout = lay_out(adapters.weights_for(weights_of(self.config)), Precision())
            weights.append((layout, load_weights(layout, adapters, self.kernels, report)))
        self._recording = Recording(
            self.config, self.capacity, weights, adapted, self._cache, self._cache_bits, self.kernels.threads
        )

    def tune(self, report: Report = report_nothing) -> None:
        packings = {placed.packing for placed in places(self._weights[0]) if placed.weight.is_matrix}
        most_abreast = max(map(self.kernels.library.sg_most_rows_abreast, packings))
        batches = {rows: _FlatBatch([Segment.chain([], [0] * rows, range(rows), rows)]) for rows in TUNING_ROWS}
        self._run(batches[max(batches)], self._recording.program)  # the first pass pays for touching its buffers
        for rows, batch in batches.items():
            report(MEASURING, None)
            blocks = self._recording.blocks()
            self.fetchings[rows] = fastest_fetching(blocks, partial(self._run, batch), rows, most_abreast)

    def time_pass(self, segment: Segment) -> float:
        """Runs the first layers and the head, so that a large model starts soon."""
        batch, layers = _FlatBatch([segment]), self.config.layer_count
        timed_layers = math.ceil(layers * TIMED_BYTES / self.weight_bytes)
        # Pages that were never written are all one page of zeros, which would be read too quickly.
        read = round_up(len(segment.context), structs.SLOT_BLOCK) * self.slot_bytes // layers
        for cache in np.split(self._cache, layers)[:timed_layers]:
            claim_pages(cache[:read])
        if timed_layers >= layers:
            return super().time_pass(segment)
        *body, head = map(self.fetchings[timed_size(batch.struct.row_count)].apply, self._recording.blocks())
        started = time.perf_counter()
        for block in body[: len(body) // layers * timed_layers]:
            self._run(batch, block)
        before_head = time.perf_counter()
        self._run(batch, head)
        return (before_head - started) * layers / timed_layers + time.perf_counter() - before_head

    def forward(self, segments: Sequence[Segment], held: object = None) -> Result:
        batch = _FlatBatch(segments)
        self._run(batch, self._program(batch.struct.row_count))
        return Result(self._recording.logits.__getitem__)

    def draft(
        self, requests: Sequence[DraftRequest], spare_slots: Sequence[int], effort: Effort, vocabulary: int
    ) -> Proposal:
        conversations = [np.array(request.conversation, np.int32) for request in requests]
        segments = [request.opening for request in requests] + [row for request in requests for row in request.unread]
        if any(segment.outputs != 1 for segment in segments):
            raise ValueError("each opening and unread guess needs exactly one output")
        batch = _FlatBatch(segments, self._head_panels(conversations))
        biases = [self._padded_bias(request) for request in requests]
        roots = (structs.Root * len(requests))(*map(_root, requests, batch.table_starts, conversations, biases))
        spare, prices = np.array(spare_slots, np.int32), np.array(effort.prices, np.float32)
        growth = structs.Growth(
            addressof(roots),
            *(array.ctypes.data for array in (spare, self._nodes, self._shortlists, prices)),
            *(len(requests), len(spare), vocabulary, len(prices)),
            min(self.capacity.decode_rows, LEAVES_PER_STEP + len(requests) - 1),
            *(effort.step_cost, effort.row_share, SOFTNESS),
        )
        program = self._program(SMALL_TREE)
        if not self.kernels.library.sg_draft(self.kernels.pool, *map(byref, (program, batch.struct, growth))):
            raise ValueError("the draft request names a token, slot or position out of range")
        return Proposal(self._read_guesses(requests, growth.node_count), growth.steps)

    def new_precedents(self, vocabulary: int) -> CpuPrecedents:
        return CpuPrecedents(self.kernels.library, vocabulary)

    def close(self) -> None:
        del self._recording, self._weights, self._cache, self.kernels

    def _program(self, rows: int) -> structs.Program:
        return self.fetchings[timed_size(rows)].apply(self._recording.program)

    def _run(self, batch: "_FlatBatch", program: structs.Program) -> None:
        if not self.kernels.library.sg_forward(self.kernels.pool, byref(program), byref(batch.struct)):
            raise ValueError("the batch names a token, slot or position out of range")

    def _head_panels(self, conversations: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
        wanted = np.zeros(round_up(self.config.vocabulary, PANEL) // PANEL, bool)
        wanted[: COMMON_TOKENS // PANEL] = True
        for tokens in conversations:
            wanted[tokens // PANEL] = True
        return np.flatnonzero(wanted).astype(np.int32)

    def _padded_bias(self, request: DraftRequest) -> NDArray[np.float32] | None:
        if request.bias is None:
            return None
        padded = np.zeros(round_up(self.config.vocabulary, PANEL), np.float32)
        padded[: len(request.bias)] = request.bias[: len(padded)]
        return padded

    def _read_guesses(self, requests: Sequence[DraftRequest], node_count: int) -> list[list[Guess]]:
        guesses: list[list[Guess]] = [[] for _ in requests]
        places = [-1] * len(requests)  # of each node among its own request's guesses
        for root, parent, token, _, slot, confidence, _ in self._nodes[len(requests) : node_count].tolist():
            drawn_with = None
            if requests[root].chain:
                tokens, probabilities = self._shortlists[len(places)].tolist()
                drawn_with = {int(t): float(p) for t, p in zip(tokens, probabilities, strict=True) if p > 0}
            places.append(len(guesses[root]))
            guesses[root].append(Guess(places[parent], token, confidence, drawn_with, slot if slot >= 0 else None))
        return guesses


def _root(
    request: DraftRequest, table_start: int, conversation: NDArray[np.int32], bias: NDArray[np.float32] | None
) -> structs.Root:
    rule, opening = request.rule, request.opening
    return structs.Root(
        *(rule.stream, rule.position, request.depth, rule.top_k, request.chain),
        *(rule.temperature, rule.top_p, rule.min_p),
        *(table_start, len(opening.context) + len(opening.slots), len(conversation), len(request.unread)),
        *(conversation.ctypes.data, None if bias is None else bias.ctypes.data),
        addressof(request.precedents.struct) if isinstance(request.precedents, CpuPrecedents) else None,
    )


class _FlatBatch:
    """Segments as the arrays that C reads. It keeps them alive for as long as `struct` is in use."""

    def __init__(self, segments: Sequence[Segment], panels: NDArray[np.int32] | None = None) -> None:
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
