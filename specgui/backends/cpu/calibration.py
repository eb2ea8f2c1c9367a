"""Measures how large each input of each matrix is, so that rounded weights can be most precise where that counts."""

from dataclasses import replace

import numpy as np

from specgui.backends.base import COMMON_TOKENS, Capacity, Segment
from specgui.backends.cpu.batch import FlatBatch
from specgui.backends.cpu.cache import Cache
from specgui.backends.cpu.layout import Layout
from specgui.backends.cpu.native import Bytes, Kernels
from specgui.backends.cpu.recorder import Recording, Value
from specgui.backends.cpu.weights import Powers
from specgui.model import transformer
from specgui.model.config import ModelConfig
from specgui.system.progress import Report

# Random tokens serve about as well as text, and favour no language. A pass is short, since it keeps every input.
TOKENS, ROWS = 256, 16


class Listening(Recording):
    """A pass that leaves each matrix's input in `heard`. A layer's experts share the first one's name."""

    def __init__(self, config: ModelConfig, layout: Layout, memory: Bytes, threads: int) -> None:
        def forward(ops: Recording) -> list[Value]:
            logits = transformer.forward(ops, config)
            return [*self._inputs.values(), logits]

        self._inputs, capacity = dict[str, Value](), Capacity(TOKENS, TOKENS, ROWS, ROWS, 0)
        super().__init__(config, capacity, [(layout, memory)], Cache(config, capacity, 16), threads, forward)
        self.heard = {name: self._floats(value, ROWS * value.copies) for name, value in self._inputs.items()}

    def linear(self, x: Value, weight: str) -> Value:
        self._inputs[weight] = x
        return super().linear(x, weight)


def input_powers(config: ModelConfig, layout: Layout, kernels: Kernels, report: Report, memory: Bytes) -> Powers:
    recording = Listening(replace(config, window_slots=0), layout, memory, kernels.threads)
    powers = {name: np.zeros(rows.shape[1]) for name, rows in recording.heard.items()}
    tokens = np.random.default_rng(0).integers(min(config.vocabulary, COMMON_TOKENS), size=TOKENS).tolist()
    for start in range(0, TOKENS, ROWS):
        report("Measuring the model's activations", start / TOKENS)
        chain = Segment.chain(range(start), tokens[start:][:ROWS], range(start, start + ROWS), ROWS)
        batch = FlatBatch([replace(chain, start=0, saves={ROWS - 1: 0})], has_cells=bool(config.recurrences))
        batch.run(kernels, recording.program)
        for name, rows in recording.heard.items():
            powers[name] += np.square(rows, dtype=np.float64).sum(0)
    return powers
