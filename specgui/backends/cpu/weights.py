"""Fills a layout with weights: quantized here, copied as they are stored, or read from the cache."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from specgui.backends.cpu import weight_cache
from specgui.backends.cpu.layout import Layout, Placed, places, total_size
from specgui.backends.cpu.native import Bytes, Kernels, allocate, packed_size
from specgui.backends.cpu.structs import PANEL, round_up
from specgui.model.weights import STEERING_KINDS, WeightSource, first_of_stack
from specgui.system.progress import READING_WEIGHTS, Report

CHUNK_VALUES = 1 << 22
# A matrix is balanced by enlarging the weights of large inputs, which are shrunk to match. As in AWQ, each grows by its
# input's mean square to this power. At 0.25 the rest of its group already loses more than it gains.
BALANCING = 0.15
LEAST_POWER, MOST_POWER = 0.1, 1e8  # in medians: an input that was silent for a few tokens may not be for others

Powers = dict[str, NDArray[np.float64]]  # for each matrix, its inputs' sums of squares


def load_weights(
    layout: Layout,
    source: WeightSource,
    kernels: Kernels,
    report: Report,
    measure: Callable[[Bytes], Powers] | None = None,
) -> Bytes:
    """A source with no identity is not cached. `measure` runs a first quantization, so that a second can be fitted."""
    memory, slow = allocate(total_size(layout)), [placed for placed in places(layout) if not placed.is_repacked]
    cached = memory[: sum(placed.size for placed in slow)]
    file = weight_cache.file_for(source.origin, kernels.path, source.identity, slow)
    report(READING_WEIGHTS, None)
    for placed in (placed for placed in places(layout) if placed.is_repacked):
        report(READING_WEIGHTS, placed.start / len(memory))
        _repack(placed, source, kernels, memory[placed.start :][: placed.size])
    if source.identity and weight_cache.read_into(cached, file, kernels.threads):
        return memory
    activity = "Converting" if any(placed.is_copied for placed in places(layout)) else "Quantizing"
    for placed in slow:
        report(activity, placed.start / len(cached))
        (_copy if placed.is_copied else _quantize)(placed, source, kernels, memory[placed.start :][: placed.size])
    powers = measure(memory) if measure and any(placed.factors for placed in slow) else {}
    for placed in (placed for placed in slow if not placed.is_copied):
        if (name := first_of_stack(placed.weight.name)) in powers and placed.weight.kind not in STEERING_KINDS:
            report("Fitting the weights to their inputs", placed.start / len(cached))
            _quantize(placed, source, kernels, memory[placed.start :][: placed.size], powers[name])
    if source.identity:
        report("Saving the quantized weights", None)
        weight_cache.save(file, cached)
    return memory


def _quantize(
    placed: Placed, source: WeightSource, kernels: Kernels, into: Bytes, powers: NDArray[np.float64] | None = None
) -> None:
    if not placed.weight.is_matrix:
        values = source.read(placed.weight).float().numpy()
        into.view(np.float32)[:] = np.pad(values, (0, placed.size // 4 - len(values)))
        return
    inputs = placed.weight.shape[1]
    importance, gains = np.zeros(inputs), np.ones(inputs, np.float32)
    if powers is not None and np.isfinite(powers).all() and powers.any():
        importance = np.minimum(powers / np.median(powers[powers > 0]) + LEAST_POWER, MOST_POWER)
    if placed.factors:
        gains = np.power(importance, BALANCING, out=gains, where=importance > 0)
        into[placed.factors :].view(np.float32)[:inputs] = 1 / gains
    for rows in source.read_rows(placed.weight, round_up(max(1, CHUNK_VALUES // inputs), PANEL)):
        values = rows.float().numpy()
        kernels.pack(values * gains if importance.any() else values, placed.packing, into, importance / gains**2)
        into = into[packed_size(len(rows), inputs, placed.packing) :]


def _repack(placed: Placed, source: WeightSource, kernels: Kernels, into: Bytes) -> None:
    inputs = placed.weight.shape[1]
    for blocks in (blocks for part in placed.weight.parts for blocks in source.read_blocks(part)):
        kernels.repack(blocks, inputs, into)
        into = into[packed_size(len(blocks.rows), inputs, placed.packing) :]


def _copy(placed: Placed, source: WeightSource, kernels: Kernels, into: Bytes) -> None:
    for part in placed.weight.parts:
        for packed in source.read_packed(part):
            kernels.place(packed, placed.packing, into)
            into = into[packed_size(len(packed.levels), packed.levels.shape[1], placed.packing) :]
