"""Records the transformer's operations as a program that C replays."""

import ctypes
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from specgui.backends.base import Capacity
from specgui.backends.cpu import structs
from specgui.backends.cpu.native import Bytes, allocate
from specgui.backends.cpu.structs import GROUP, Kind, round_up
from specgui.backends.cpu.weights import Placed
from specgui.model import transformer
from specgui.model.config import ModelConfig


def cache_entry_bytes(config: ModelConfig, bits: int) -> int:
    padded = round_up(config.head_size, 16)
    return 2 * padded if bits == 16 else padded + 4


@dataclass(eq=False)
class Value:
    """Rows that will exist when the program runs."""

    width: int
    row_bytes: int

    @classmethod
    def floats(cls, width: int) -> "Value":
        return cls(width, 4 * round_up(width, GROUP))


@dataclass
class Step:
    kind: Kind
    source: Value | None
    out: Value | None
    table: int | None = None
    bits: int = 0
    constant: float = 0
    residual: Value | None = None


class Recording:
    """Implements `transformer.Operations`, and owns the memory that the program points into."""

    def __init__(
        self,
        config: ModelConfig,
        capacity: Capacity,
        layout: dict[str, Placed],
        weights: Bytes,
        cache_bits: int,
        threads: int,
    ) -> None:
        self._config, self._layout, self._weights, self._cache_bits = config, layout, weights, cache_bits
        self._layer_bytes = 2 * config.kv_heads * capacity.slots * cache_entry_bytes(config, cache_bits)
        self._cache = allocate(config.layers * self._layer_bytes)
        self._cache.fill(0)  # claim the pages now, not in the middle of a reply
        self._angles = config.rope.table(capacity.context, config.head_size)
        self._steps: list[Step] = []
        logits = transformer.forward(self, config)
        self._steps[-1].kind = Kind.HEAD

        self._buffers = _assign_buffers(self._steps, capacity.rows)
        self._ops = (structs.Op * len(self._steps))(*map(self._encode, self._steps))
        self._seen = allocate(4 * capacity.rows * capacity.context)
        self._scores = allocate(4 * threads * structs.MAX_QUERIES * (round_up(capacity.context, 64) + 80))
        rows = self._buffers[logits][: capacity.rows * logits.row_bytes].view(np.float32).reshape(capacity.rows, -1)
        self.logits = rows[:, : config.vocabulary]
        self.program = structs.Program(
            *(ctypes.addressof(self._ops), len(self._ops)),
            *(config.vocabulary, config.heads, config.kv_heads, config.head_size),
            *(capacity.slots, capacity.context, capacity.rows),
            *(self._seen.ctypes.data, self._scores.ctypes.data, rows.ctypes.data),
        )

    def embed(self, weight: str) -> Value:
        return self._record(Kind.EMBED, None, self._config.width, self._address(weight), self._layout[weight].bits)

    def norm(self, x: Value, weight: str) -> Value:
        return self._record(Kind.NORM, x, x.width, self._address(weight), constant=self._config.norm_epsilon)

    def linear(self, x: Value, weight: str, residual: Value | None = None) -> Value:
        placed = self._layout[weight]
        packets = Value(x.width, round_up(x.width, GROUP * structs.STRIP) // GROUP * structs.PACKET_BYTES)
        out = Value.floats(placed.weight.shape[0])
        self._steps.append(Step(Kind.QUANTIZE, x, packets, bits=placed.bits))
        self._steps.append(Step(Kind.LINEAR, packets, out, self._address(weight), placed.bits, residual=residual))
        return out

    def rotate(self, qkv: Value) -> Value:
        self._steps.append(Step(Kind.ROTATE, qkv, None, self._angles.ctypes.data))
        return qkv

    def attend(self, qkv: Value, layer: int) -> Value:
        cache, size = self._cache.ctypes.data + layer * self._layer_bytes, self._config.head_size
        self._steps.append(Step(Kind.STORE, qkv, None, cache, self._cache_bits))
        return self._record(Kind.ATTEND, qkv, self._config.heads * size, cache, self._cache_bits, size**-0.5)

    def gate(self, gate_up: Value) -> Value:
        return self._record(Kind.GATE, gate_up, gate_up.width // 2)

    def outputs(self, x: Value) -> Value:
        return self._record(Kind.SELECT, x, x.width)

    def _record(
        self, kind: Kind, x: Value | None, width: int, table: int | None = None, bits: int = 0, constant: float = 0
    ) -> Value:
        out = Value.floats(width)
        self._steps.append(Step(kind, x, out, table, bits, constant))
        return out

    def _address(self, weight: str) -> int:
        return self._weights.ctypes.data + self._layout[weight].start

    def _encode(self, step: Step) -> structs.Op:
        values = (step.source, step.out, step.residual)
        source, out, residual = (self._buffers[value].ctypes.data if value else None for value in values)
        inputs, width, _ = (value.width if value else 0 for value in values)
        return structs.Op(step.kind, step.bits, inputs, width, step.constant, source, out, step.table, residual)


def _assign_buffers(steps: list[Step], rows: int) -> dict[Value, Bytes]:
    """Reuse a buffer once its value has been read for the last time, so that all layers share a few."""
    last_read = {value: index for index, step in enumerate(steps) for value in (step.source, step.residual) if value}
    buffers: dict[Value, Bytes] = {}
    free: defaultdict[int, list[Bytes]] = defaultdict(list)
    for index, step in enumerate(steps):
        if step.out:
            spare = free[step.out.row_bytes]
            # One more group, because the gate reads whole vectors past an odd width.
            buffers[step.out] = spare.pop() if spare else allocate(rows * step.out.row_bytes + 4 * GROUP)
        for value in (step.source, step.residual):
            if value and last_read[value] == index:
                free[value.row_bytes].append(buffers[value])
    return buffers
