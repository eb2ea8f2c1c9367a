"""Records the transformer's operations as a program that C replays."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from ctypes import Structure, addressof
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from specgui.backends.base import Capacity
from specgui.backends.cpu import structs
from specgui.backends.cpu.native import Bytes, allocate
from specgui.backends.cpu.structs import GROUP, Kind, round_up
from specgui.backends.cpu.weights import Layout, Placed
from specgui.model import transformer
from specgui.model.config import ModelConfig
from specgui.model.weights import head_name


def cached_head_bytes(config: ModelConfig, bits: int) -> int:
    """Of one key and one value, as kernels/cache.h lays them out."""
    return 2 * round_up(config.head_size, GROUP) * bits // 8 + (4 if bits == 16 else 8)


@dataclass(eq=False)
class Value:
    """Rows that will exist when the program runs."""

    size: int
    row_bytes: int

    @classmethod
    def floats(cls, size: int) -> "Value":
        return cls(size, 4 * round_up(size, GROUP))


@dataclass
class Step:
    """An `Op`, before its values have memory. With no `out`, it works in place."""

    kind: Kind
    source: Value | None
    out: Value | None = None
    table: int | None = None
    other: Value | None = None
    format: int = 0
    first: int = 0
    count: int = 0
    constant: float = 0
    cap: float = 0


class Recording:
    """Implements `transformer.Operations`, and keeps alive the memory that the program points into."""

    def __init__(
        self,
        config: ModelConfig,
        capacity: Capacity,
        weights: Sequence[tuple[Layout, Bytes]],
        adapted: Container[str],
        cache: Bytes,
        cache_bits: int,
        threads: int,
    ) -> None:
        self._config, self._cache, self._cache_bits = config, cache, cache_bits
        self._weights = {name: (runs, memory) for layout, memory in weights for name, runs in layout.items()}
        self._angles = [rope.table(capacity.context, config.rotated) for rope in config.ropes]
        self._steps: list[Step] = []
        logits = transformer.forward(self, config, adapted)

        self._buffers = _assign_buffers(self._steps, capacity.rows)
        self._ops = (structs.Op * len(self._steps))(*map(self._encode, self._steps))
        self._seen = allocate(4 * capacity.rows * capacity.context)
        self._scores = allocate(4 * threads * structs.MAX_QUERIES * (round_up(capacity.context, 64) + 80))
        rows = self._buffers[logits][: capacity.rows * logits.row_bytes].view(np.float32).reshape(capacity.rows, -1)
        self.logits = rows[:, : config.vocabulary]
        self.program = structs.Program(
            *(addressof(self._ops), len(self._ops)),
            *(config.vocabulary, config.heads, config.kv_heads, config.head_size),
            *(capacity.slots, capacity.context, capacity.rows),
            *(self._seen.ctypes.data, self._scores.ctypes.data, rows.ctypes.data),
        )

    def blocks(self) -> list[Structure]:
        """The program, cut before each norm. Run in order, on a batch whose rows are all outputs, they make a pass."""
        cuts = [index for index, step in enumerate(self._steps) if step.kind == Kind.NORM]
        blocks = []
        for start, end in pairwise([0, *cuts[1:], len(self._steps)]):
            blocks.append(structs.Program.from_buffer_copy(self.program))
            blocks[-1].ops, blocks[-1].op_count = addressof(self._ops[start]), end - start
        return blocks

    def embed(self, weight: str, scale: float) -> Value:
        out, packing = Value.floats(self._config.hidden_size), self._weights[weight][0][0].packing
        return self._record(Step(Kind.EMBED, None, out, self._address(weight), format=packing, constant=scale))

    def norm(self, x: Value, weight: str) -> Value:
        out = Value.floats(x.size)
        return self._record(Step(Kind.NORM, x, out, self._address(weight), constant=self._config.norm_epsilon))

    def norm_heads(self, qkv: Value, weight: str) -> Value:
        return self._record(Step(Kind.HEAD_NORM, qkv, None, self._address(weight), constant=self._config.norm_epsilon))

    def linear(self, x: Value, weight: str) -> Value:
        runs, kind = self._weights[weight][0], Kind.HEAD if weight == head_name(self._config) else Kind.LINEAR
        out = Value.floats(sum(run.weight.shape[0] for run in runs))
        for run in runs:
            packets = Value(x.size, round_up(x.size, GROUP * structs.STRIP) // GROUP * structs.PACKET_BYTES)
            self._record(Step(Kind.QUANTIZE, x, packets, format=run.packing))
            table, rows = self._address(weight, run), run.weight.shape[0]
            self._record(Step(kind, packets, out, table, format=run.packing, first=run.first_row, count=rows))
        return out

    def bias(self, x: Value, weight: str) -> Value:
        return self._record(Step(Kind.ADD, x, x, self._address(weight)))

    def add(self, x: Value, y: Value) -> Value:
        return self._record(Step(Kind.ADD, x, Value.floats(x.size), other=y))

    def rotate(self, qkv: Value, rope: int) -> Value:
        return self._record(Step(Kind.ROTATE, qkv, None, self._angles[rope].ctypes.data, count=self._config.rotated))

    def attend(self, qkv: Value, layer: int, window: int, scale: float, cap: float) -> Value:
        config, bits = self._config, self._cache_bits
        cache = self._cache.ctypes.data + layer * (len(self._cache) // config.layer_count)
        self._record(Step(Kind.STORE, qkv, None, cache, format=bits))
        out = Value.floats(config.heads * config.head_size)
        return self._record(Step(Kind.ATTEND, qkv, out, cache, format=bits, count=window, constant=scale, cap=cap))

    def gate(self, gate_up: Value, gelu: bool) -> Value:
        return self._record(Step(Kind.GATE, gate_up, Value.floats(gate_up.size // 2), count=gelu))

    def mix(self, x: Value, scores: Value, experts: Sequence[Callable[[Value], Value]], per_token: int) -> Value:
        total = self._record(Step(Kind.ROUTE, scores, Value.floats(x.size), count=per_token))
        for index, expert in enumerate(experts):
            rows = Value.floats(x.size)
            self._record(Step(Kind.GATHER, x, rows, other=scores, first=index, count=len(experts)))
            self._record(Step(Kind.SCATTER, expert(rows), total, other=scores, first=index, count=len(experts)))
        return total

    def sum_ranks(self, x: Value) -> Value:
        raise NotImplementedError("tensor parallelism runs on the torch back end")

    def outputs(self, x: Value) -> Value:
        return self._record(Step(Kind.SELECT, x, Value.floats(x.size)))

    def cap(self, x: Value, limit: float) -> Value:
        return self._record(Step(Kind.CAP, x, cap=limit))

    def _record(self, step: Step) -> Value:
        self._steps.append(step)
        result = step.out or step.source
        assert result
        return result

    def _address(self, weight: str, run: Placed | None = None) -> int:
        runs, memory = self._weights[weight]
        return memory.ctypes.data + (run or runs[0]).start

    def _encode(self, step: Step) -> Structure:
        values = (step.source, step.out, step.other)
        source, out, other = (self._buffers[value].ctypes.data if value else None for value in values)
        inputs, outputs, _ = (value.size if value else 0 for value in values)
        numbers = step.kind, step.format, inputs, outputs, step.first, step.count, step.constant, step.cap
        return structs.Op(*numbers, source, out, step.table, other)


def _assign_buffers(steps: list[Step], rows: int) -> dict[Value, Bytes]:
    """Reuse a buffer once its value has been read for the last time, so that all layers share a few.

    Only values of one shape share: one row may be some ops ahead of another, and must not write over it.
    """
    last_read = {value: index for index, step in enumerate(steps) for value in (step.source, step.other) if value}
    buffers: dict[Value, Bytes] = {}
    free: defaultdict[tuple[int, int], list[Bytes]] = defaultdict(list)
    for index, step in enumerate(steps):
        if step.out and step.out not in buffers:
            spare = free[step.out.size, step.out.row_bytes]
            # One more group, because the gate reads whole vectors past an odd size.
            buffers[step.out] = spare.pop() if spare else allocate(rows * step.out.row_bytes + 4 * GROUP)
        for value in (step.source, step.other):
            if value and last_read[value] == index:
                free[value.size, value.row_bytes].append(buffers[value])
    return buffers
