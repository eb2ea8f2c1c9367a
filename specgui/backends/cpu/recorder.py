"""Records the transformer's operations as a program that C replays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import Structure, addressof
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from specgui.backends.base import Capacity
from specgui.backends.cpu import structs
from specgui.backends.cpu.cache import Cache
from specgui.backends.cpu.native import Bytes, allocate
from specgui.backends.cpu.structs import GROUP, Kind, round_up
from specgui.backends.cpu.weights import Layout, Placed
from specgui.model.config import ModelConfig
from specgui.model.weights import head_name
from specgui.sampling.filters import Floats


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
        cache: Cache,
        threads: int,
        function: Callable[..., Sequence[Value]],
        input_sizes: Sequence[int] = (),
    ) -> None:
        """`function` is given these operations and any inputs. The last that it returns are the logits."""
        self._config, self._cache = config, cache
        self._weights = {name: (runs, memory) for layout, memory in weights for name, runs in layout.items()}
        self._angles = [rope.table(capacity.context, config.rotated) for rope in config.ropes]
        self._steps: list[Step] = []
        inputs = list(map(Value.floats, input_sizes))
        results = function(self, *inputs)

        self._buffers = _assign_buffers(self._steps, capacity.rows, inputs, results)
        self.inputs = [self._floats(value, capacity.rows) for value in inputs]
        self.results = [self._floats(value, capacity.rows) for value in results]
        self._ops = (structs.Op * len(self._steps))(*map(self._encode, self._steps))
        self._seen = allocate(4 * capacity.rows * capacity.context)
        self._scores = allocate(4 * threads * structs.MAX_QUERIES * (round_up(capacity.context, 64) + 80))
        self.program = structs.Program(
            *(addressof(self._ops), len(self._ops)),
            *(config.vocabulary, config.heads, config.kv_heads, config.head_size),
            *(capacity.slots, capacity.context, capacity.rows),
            *(self._seen.ctypes.data, self._scores.ctypes.data, self.results[-1].ctypes.data if results else None),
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
        table = self._weights[weight][0][0]
        out = Value.floats(table.weight.shape[1])
        return self._record(Step(Kind.EMBED, None, out, self._address(weight), format=table.packing, constant=scale))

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

    def concatenate(self, parts: Sequence[Value]) -> Value:
        *starts, size = accumulate((part.size for part in parts), initial=0)
        out = Value.floats(size)
        for part, start in zip(parts, starts, strict=True):
            self._record(Step(Kind.COPY, part, out, first=start))
        return out

    def keep(self, x: Value, table: int) -> None:
        self._record(Step(Kind.KEEP, x, None, self._cache.states[table].ctypes.data))

    def rotate(self, qkv: Value, rope: int) -> Value:
        return self._record(Step(Kind.ROTATE, qkv, None, self._angles[rope].ctypes.data, count=self._config.rotated))

    def store(self, qkv: Value, layer: int) -> None:
        self._record(Step(Kind.STORE, qkv, None, self._cache.address(layer), format=self._cache.bits))

    def attend(self, qkv: Value, layer: int, window: int, scale: float, cap: float, causal: bool) -> Value:
        out, cache, bits = (
            Value.floats(self._config.heads * self._config.head_size),
            self._cache.address(layer),
            self._cache.bits,
        )
        return self._record(
            Step(Kind.ATTEND, qkv, out, cache, format=bits, first=not causal, count=window, constant=scale, cap=cap)
        )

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

    def _floats(self, value: Value, rows: int) -> Floats:
        return self._buffers[value][: rows * value.row_bytes].view(np.float32).reshape(rows, -1)[:, : value.size]

    def _address(self, weight: str, run: Placed | None = None) -> int:
        runs, memory = self._weights[weight]
        return memory.ctypes.data + (run or runs[0]).start

    def _encode(self, step: Step) -> Structure:
        values = (step.source, step.out, step.other)
        source, out, other = (self._buffers[value].ctypes.data if value else None for value in values)
        inputs, outputs, _ = (value.size if value else 0 for value in values)
        numbers = step.kind, step.format, inputs, outputs, step.first, step.count, step.constant, step.cap
        return structs.Op(*numbers, source, out, step.table, other)


def _assign_buffers(
    steps: list[Step], rows: int, inputs: Sequence[Value], results: Sequence[Value]
) -> dict[Value, Bytes]:
    """Reuse a buffer once its value has been read for the last time, so that all layers share a few.

    Only values of one shape share: one row may be some ops ahead of another, and must not write over it.
    """

    def new(value: Value) -> Bytes:
        # One more group, because the gate reads whole vectors past an odd size.
        return allocate(rows * value.row_bytes + 4 * GROUP)

    last_read = {value: index for index, step in enumerate(steps) for value in (step.source, step.other) if value}
    buffers = {value: new(value) for value in inputs}
    free: defaultdict[tuple[int, int], list[Bytes]] = defaultdict(list)
    for index, step in enumerate(steps):
        if step.out and step.out not in buffers:
            spare = free[step.out.size, step.out.row_bytes]
            buffers[step.out] = spare.pop() if spare else new(step.out)
        for value in (step.source, step.other):
            if value and last_read[value] == index and value not in results:
                free[value.size, value.row_bytes].append(buffers[value])
    return buffers
