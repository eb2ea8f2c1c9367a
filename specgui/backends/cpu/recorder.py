"""Records the transformer's operations as a program that C replays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import Structure, addressof
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Capacity
from specgui.backends.cpu import structs
from specgui.backends.cpu.cache import Cache
from specgui.backends.cpu.layout import Layout, Placed
from specgui.backends.cpu.native import Bytes, allocate
from specgui.backends.cpu.structs import ACTIVATIONS, GROUP, Kind, Sight, round_up
from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.layers import Activation, Attention, DeltaNet, Heads
from specgui.model.operations import Squashing
from specgui.model.weights import EXPERT, head_name
from specgui.sampling.filters import Floats


@dataclass(eq=False)
class Value:
    """Rows that will exist when the program runs."""

    size: int
    row_bytes: int
    copies: int = 1  # rows for each of the batch's: inside a mixture, one for each of its experts


@dataclass
class Step:
    """An `Op`, before its values have memory. With no `out`, it works in place."""

    kind: Kind
    source: Value | None
    out: Value | None = None
    table: int | None = None
    other: Value | int | None = None
    format: int = 0
    first: int = 0
    count: int = 0
    constant: float = 0
    cap: float = 0
    third: int | None = None
    stride: int = 0
    heads: Sequence[int] = (0, 0, 0)
    has_window_slots: bool = False


class Recording:
    """Implements `Operations`, and keeps alive the memory that the program points into."""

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
        self._context, self._steps = capacity.context, list[Step]()
        self._tables: list[NDArray[np.int32]] = []
        self._axes = config.rope_axes()
        self._packets: dict[tuple[Value, int, int | None], Value] = {}  # so that matrices with one input share them
        self._experts, self._copies = 0, 1  # while a mixture is being recorded
        inputs = list(map(self._new, input_sizes))
        results = function(self, *inputs)

        self._buffers = _assign_buffers(self._steps, capacity.rows, inputs, results)
        self.inputs = [self._floats(value, capacity.rows) for value in inputs]
        self.results = [self._floats(value, capacity.rows) for value in results]
        self._ops = (structs.Op * len(self._steps))(*map(self._encode, self._steps))
        self._seen = allocate(4 * capacity.rows * capacity.context)
        self._scores = allocate(4 * 2 * threads * structs.MAX_QUERIES * (round_up(capacity.context, 64) + 80))
        self._branches = allocate(4 * threads * structs.BRANCH_FLOATS if cache.cells else 0)
        self.program = structs.Program(
            *(addressof(self._ops), len(self._ops)),
            *(config.vocabulary, config.largest_group, cache.cells),
            *(capacity.slots, capacity.context, capacity.rows),
            *(self._seen.ctypes.data, self._scores.ctypes.data, self.results[-1].ctypes.data if results else None),
            self._branches.ctypes.data,
        )
        if config.window_slots:
            self._seen_in_windows = allocate(len(self._seen))
            self.program.window_slots = cache.window_slots.ctypes.data
            self.program.seen_in_windows = self._seen_in_windows.ctypes.data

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
        out = self._new(table.weight.shape[1])
        return self._record(Step(Kind.EMBED, None, out, self._address(weight), format=table.packing, constant=scale))

    def patch(self, x: Value) -> Value:
        return self._record(Step(Kind.PATCH, x))

    def norm(self, x: Value, weight: str, stretch: int = 0) -> Value:
        step = Step(Kind.NORM, x, self._new(x.size), self._address(weight), constant=self._config.norm_epsilon)
        return self._record(
            replace(step, first=bool(stretch), count=stretch or self._weights[weight][0][0].weight.size)
        )

    def norm_heads(self, qkv: Value, heads: Heads, weight: str, values_too: bool) -> Value:
        table, epsilon = self._address(weight), self._config.norm_epsilon
        return self._record(Step(Kind.HEAD_NORM, qkv, None, table, first=values_too, constant=epsilon, heads=heads))

    def linear(self, x: Value, weight: str) -> Value:
        runs, kind = self._weights[weight][0], Kind.HEAD if weight == head_name(self._config) else Kind.LINEAR
        out = self._new(sum(run.weight.shape[0] for run in runs))
        for number, run in enumerate(runs):
            table = self._address(weight, run)
            packets = self._quantized(x, run.packing, table + run.factors if run.factors else None)
            place = run.packing, run.first_row, run.weight.shape[0]
            self._record(Step(kind, packets, out, table, None, *place, stride=self._stride(weight, number)))
        return out

    def bias(self, x: Value, weight: str) -> Value:
        return self._record(Step(Kind.ADD, x, x, self._address(weight), stride=self._stride(weight)))

    def add(self, x: Value, y: Value) -> Value:
        return self._record(Step(Kind.ADD, x, self._new(x.size), other=y))

    def multiply(self, x: Value, y: Value, squashing: Squashing) -> Value:
        activation = ACTIVATIONS.index(squashing)
        return self._record(Step(Kind.MULTIPLY, x, self._new(x.size), other=y, first=y.size, count=activation))

    def scale(self, x: Value, factor: float | str) -> Value:
        table, constant = (self._address(factor), 0) if isinstance(factor, str) else (None, factor)
        return self._record(Step(Kind.SCALE, x, self._new(x.size), table, constant=constant))

    def columns(self, x: Value, stretches: Sequence[range]) -> Value:
        self._tables.append(table := np.array([(stretch.start, len(stretch)) for stretch in stretches], np.int32))
        out = self._new(sum(map(len, stretches)))
        return self._record(Step(Kind.COLUMNS, x, out, table.ctypes.data, count=len(table)))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        *starts, size = accumulate((part.size for part in parts), initial=0)
        out = self._new(size)
        for part, start in zip(parts, starts, strict=True):
            self._record(Step(Kind.COPY, part, out, first=start))
        return out

    def keep(self, x: Value, table: int) -> None:
        self._record(Step(Kind.KEEP, x, None, self._cache.states[table].ctypes.data))

    def rotate(self, qkv: Value, heads: Heads, rope: int) -> Value:
        table, for_queries = self._angles[rope].ctypes.data, self._angles[rope].shape[1] - heads.rotated
        axes = self._axes.ctypes.data if self._config.rope_sections else None
        return self._record(
            Step(Kind.ROTATE, qkv, None, table, axes, first=for_queries, count=heads.rotated, heads=heads)
        )

    def store(self, qkv: Value, layer: int) -> None:
        cache, heads = self._cache, self._config.cached_heads[layer]
        step = Step(Kind.STORE, qkv, None, cache.address(layer), format=cache.bits, heads=heads)
        self._record(replace(step, has_window_slots=self._config.has_window_slots(layer)))

    def attend(self, qkv: Value, layer: int, mixer: Attention, sinks: str | None, chosen: Value | None) -> Value:
        heads, cache = self._config.heads_of(mixer), self._cache
        step = Step(Kind.ATTEND, qkv, self._new(heads.queries * heads.size), cache.address(layer), heads=heads)
        sight = Sight.WHOLE_PICTURES if mixer.sees_whole_pictures else Sight.CAUSAL
        step.format, step.first, step.count = cache.bits, sight if mixer.causal else Sight.WHOLE_CHAINS, mixer.window
        step.constant, step.cap, step.other = mixer.scale or 1, mixer.score_cap, self._address(sinks) if sinks else None
        if indexer := mixer.indexer:
            step = replace(step, kind=Kind.ATTEND_CHOSEN, other=chosen, first=indexer.block, count=indexer.budget)
        return self._record(replace(step, has_window_slots=self._config.has_window_slots(layer)))

    def pool(self, keys: Value, layer: int) -> Value:
        table, block = self._cache.index_keys[layer].ctypes.data, self._config.indexers[layer].block
        self._record(Step(Kind.INDEX, keys, None, table, first=1))
        return self._record(Step(Kind.POOL, None, self._new(keys.size), table, first=block))

    def choose(self, queries: Value, keys: Value, layer: int) -> Value:
        table, indexer = self._cache.index_keys[layer].ctypes.data, self._config.indexers[layer]
        self._record(Step(Kind.INDEX, keys, None, table, first=indexer.block))
        step = Step(Kind.CHOOSE, queries, Value(0, 4 * self._context), table, heads=(indexer.heads, 1, indexer.size))
        return self._record(replace(step, first=indexer.block, count=indexer.budget))

    def convolve(self, inputs: Value, layer: int, weight: str) -> Value:
        mixer, tables = self._config.recurrences[layer], (self._cache.address(layer), self._address(weight))
        out, activation = (
            self._new(mixer.channels),
            ACTIVATIONS.index("silu" if isinstance(mixer, DeltaNet) else "none"),
        )
        step = Step(
            Kind.CONVOLVE, inputs, out, *tables, first=activation, count=mixer.taps, stride=4 * mixer.state_size
        )
        return self._record(step)

    def delta_rule(self, qkv: Value, inputs: Value, layer: int, decay: str) -> Value:
        assert isinstance(mixer := self._config.recurrences[layer], DeltaNet)
        out, matrices = self._new(mixer.value_heads * mixer.value_size), self._cache.address(layer) + 4 * mixer.history
        step = Step(Kind.DELTA_RULE, qkv, out, matrices, inputs, first=mixer.is_tiled, count=mixer.key_size)
        step.third, step.stride = self._address(decay), 4 * mixer.state_size
        step.heads = mixer.value_heads, mixer.key_heads, mixer.value_size
        return self._record(step)

    def remember(self, inputs: Value, layer: int) -> None:
        self._record(Step(Kind.REMEMBER, inputs, None, self._remembered(layer)))

    def recall(self, layer: int) -> Value:
        out = self._new(self._config.recurrences[layer].inputs)
        return self._record(Step(Kind.RECALL, None, out, self._remembered(layer)))

    def gate(self, gate_up: Value, activation: Activation) -> Value:
        return self._record(Step(Kind.GATE, gate_up, self._new(gate_up.size // 2), count=ACTIVATIONS.index(activation)))

    def mix(self, x: Value, scores: Value, experts: Sequence[Callable[[Value], Value]], per_token: int) -> Value:
        choices = self._record(Step(Kind.ROUTE, scores, Value(0, structs.CHOICE_BYTES * per_token), count=per_token))
        self._experts, self._copies = len(experts), per_token
        results = experts[0](self._record(Step(Kind.GATHER, x, self._new(x.size), other=choices, count=per_token)))
        self._experts, self._copies = 0, 1
        return self._record(Step(Kind.SCATTER, results, self._new(x.size), other=choices, count=per_token))

    def sum_ranks(self, x: Value) -> Value:
        raise NotImplementedError("tensor parallelism runs on the torch back end")

    def outputs(self, x: Value) -> Value:
        return self._record(Step(Kind.SELECT, x, self._new(x.size)))

    def cap(self, x: Value, limit: float) -> Value:
        return self._record(Step(Kind.CAP, x, cap=limit))

    @cached_property
    def _angles(self) -> list[Floats]:
        return self._config.angles(self._context)

    def _new(self, size: int) -> Value:
        return Value(size, 4 * round_up(size, GROUP), self._copies)

    def _quantized(self, x: Value, packing: int, factors: int | None) -> Value:
        if (x, packing, factors) not in self._packets:
            row_bytes = round_up(x.size, GROUP * structs.STRIP) // GROUP * structs.PACKET_BYTES
            step = Step(Kind.QUANTIZE, x, Value(x.size, row_bytes, self._copies), factors, format=packing)
            self._packets[x, packing, factors] = self._record(step)
        return self._packets[x, packing, factors]

    def _stride(self, weight: str, run: int = 0) -> int:
        """From the first expert's weight to the next one's."""
        if self._experts < 2:
            return 0
        stack = [self._weights[EXPERT.sub(rf"\1_{expert}\4", weight)][0] for expert in range(self._experts)]
        is_uniform = len({tuple((each.packing, each.is_repacked, each.size) for each in runs) for runs in stack}) == 1
        if not is_uniform:
            raise SpecguiError("The experts of one layer are stored in different types. Add --quantize int8 or int4.")
        return stack[1][run].start - stack[0][run].start

    def _remembered(self, layer: int) -> int:
        return self._cache.address(layer) + 4 * self._cache.cells * self._config.recurrences[layer].state_size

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
        source, out = (self._buffers[value].ctypes.data if value else None for value in (step.source, step.out))
        other = self._buffers[step.other].ctypes.data if isinstance(step.other, Value) else step.other
        inputs, outputs = (value.size if value else 0 for value in (step.source, step.out))
        numbers = step.kind, step.format, inputs, outputs, step.first, step.count, step.constant, step.cap
        return structs.Op(
            *numbers, source, out, step.table, other, step.third, step.stride, *step.heads[:3], step.has_window_slots
        )


def _assign_buffers(
    steps: list[Step], rows: int, inputs: Sequence[Value], results: Sequence[Value]
) -> dict[Value, Bytes]:
    """Reuse a buffer once its value has been read for the last time, so that all layers share a few.

    Only values of one shape share: one row may be some ops ahead of another, and must not write over it.
    """

    def new(value: Value) -> Bytes:
        # One more group, because the gate reads whole vectors past an odd size.
        return allocate(rows * value.copies * value.row_bytes + 4 * GROUP)

    def read_by(step: Step) -> set[Value]:
        return {value for value in (step.source, step.other) if isinstance(value, Value)}

    last_read = {value: index for index, step in enumerate(steps) for value in read_by(step)}
    buffers = {value: new(value) for value in inputs}
    free: defaultdict[tuple[int, ...], list[Bytes]] = defaultdict(list)
    for index, step in enumerate(steps):
        if step.out and step.out not in buffers:
            spare = free[astuple(step.out)]
            buffers[step.out] = spare.pop() if spare else new(step.out)
        for value in read_by(step):
            if last_read[value] == index and value not in results:
                free[astuple(value)].append(buffers[value])
    return buffers
