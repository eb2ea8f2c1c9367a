"""Quantized weights in one block of memory. What is slow to make is cached on disk, so that a second start is quick."""

import hashlib
import logging
import os
import time
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from specgui.backends.cpu.native import OWN_PACKINGS, Bytes, Kernels, allocate, claim_pages, packed_size
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.model.weights import STEERING_KINDS, Weight, WeightSource, first_of_stack
from specgui.system.files import cache_folder, replacing
from specgui.system.progress import READING_WEIGHTS, Report

log = logging.getLogger(__name__)

LAYOUT_VERSION = 11  # part of the cache key: raise it when the packing or the quantizer changes
CHUNK_VALUES = 1 << 22
PIECE_BYTES = 1 << 24  # of the cached file, each with a checksum
UNUSED_SECONDS = 30 * 24 * 3600  # after which cached weights make way for new ones
# A matrix is balanced by enlarging the weights of large inputs, which are shrunk to match. As in AWQ, each grows by its
# input's mean square to this power. At 0.25 the rest of its group already loses more than it gains.
BALANCING = 0.15
LEAST_POWER, MOST_POWER = 0.1, 1e8  # in medians: an input that was silent for a few tokens may not be for others


@dataclass(frozen=True)
class Precision:
    weights: int = 8
    head: int = 8  # also the embedding; it suffers most from rounding
    cache: int = 16
    as_stored: bool = True  # whether weights that come quantized keep their own packing
    is_calibrated: bool = False  # whether matrices are fitted to their inputs, and the sensitive ones get 6 bits


@dataclass(frozen=True)
class Placed:
    """Rows of a weight that share a packing. A GGUF file may give q, k and v different ones."""

    weight: Weight
    first_row: int
    packing: int
    is_copied: bool
    is_repacked: bool  # copied in C, about as quickly as a cached copy could be read
    start: int
    size: int
    factors: int = 0  # if it is balanced: from its start to a float for each input, which follow the panels


Layout = dict[str, list[Placed]]
Powers = dict[str, NDArray[np.float64]]  # for each matrix, its inputs' sums of squares


def lay_out(weights: Sequence[Weight], precision: Precision, source: WeightSource | None = None) -> Layout:
    """Without the source, it is taken to hold floats. What is repacked comes last, so that the rest is one stretch."""
    layout: Layout = {weight.name: [] for weight in weights}
    ends, sensitive = [0, 0], _sensitive_parts(weights) if precision.is_calibrated else ()
    for weight in weights:
        first_row = 0
        for run, packing, is_copied in _runs(weight, precision, source, sensitive):
            size = packed_size(run.shape[0], run.shape[1], packing) if run.is_matrix else 4 * round_up(run.size, GROUP)
            is_repacked = bool(is_copied and source and all(map(source.has_blocks, run.parts)))
            is_balanced = precision.is_calibrated and run.is_matrix and run.kind not in ("embedding", *STEERING_KINDS)
            factors, size = (size, size + 4 * round_up(run.shape[1], GROUP)) if is_balanced else (0, size)
            placed = Placed(run, first_row, packing, is_copied, is_repacked, ends[is_repacked], size, factors)
            layout[weight.name].append(placed)
            first_row, ends[is_repacked] = first_row + run.shape[0], ends[is_repacked] + size
    return {
        name: [replace(run, start=ends[0] + run.start) if run.is_repacked else run for run in runs]
        for name, runs in layout.items()
    }


def _sensitive_parts(weights: Sequence[Weight]) -> set[str]:
    """Those of the values, and the MLP's last matrix in the first sixth of the layers and the last."""
    downs = [(int(weight.name.split("_")[1]), weight) for weight in weights if weight.kind == "down"]
    layers = 1 + max((layer for layer, _ in downs), default=0)
    middle = range(layers // 6, layers - layers // 6)
    outer = {part for layer, weight in downs if layer not in middle for part in weight.parts}
    return outer | {part for weight in weights if weight.kind == "qkv" for part in list(weight.parts)[2:]}


def _runs(
    weight: Weight, precision: Precision, source: WeightSource | None, sensitive: Container[str]
) -> Iterator[tuple[Weight, int, bool]]:
    """Each with its packing, and whether that is the one that it is stored in."""
    if not weight.is_matrix:
        yield weight, 0, False
        return
    stored = {part: source and precision.as_stored and source.packing(part) for part in weight.parts}
    bits = precision.head if weight.kind in ("embedding", "head") else precision.weights
    bits = 8 if any(stored.values()) or weight.kind in STEERING_KINDS else bits

    def choice(part: str) -> tuple[int, bool]:
        return stored[part] or OWN_PACKINGS[6 if part in sensitive else bits], bool(stored[part])

    if any(shape[0] % PANEL for shape in list(weight.parts.values())[:-1]):
        yield weight, OWN_PACKINGS[bits], False  # a panel cannot hold rows of two parts
        return
    for chosen, parts in groupby(weight.parts, choice):
        yield replace(weight, parts={part: weight.parts[part] for part in parts}), *chosen


def places(layout: Layout) -> list[Placed]:
    return [placed for runs in layout.values() for placed in runs]


def total_size(layout: Layout) -> int:
    return sum(placed.size for placed in places(layout))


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
    key = hashlib.sha256(repr((LAYOUT_VERSION, kernels.path, source.identity, slow)).encode()).hexdigest()[:32]
    file = cache_folder() / "weights" / f"{_mark(source.origin)}-{key}.bin"
    report(READING_WEIGHTS, None)
    for placed in (placed for placed in places(layout) if placed.is_repacked):
        report(READING_WEIGHTS, placed.start / len(memory))
        _repack(placed, source, kernels, memory[placed.start :][: placed.size])
    if source.identity and _read_cached(file, cached, kernels.threads):
        with suppress(OSError):
            file.touch()
        return memory
    activity = "Converting" if any(placed.is_copied for placed in places(layout)) else "Quantizing"
    for placed in slow:
        report(activity, placed.start / len(cached))
        (_copy if placed.is_copied else _quantize)(placed, source, kernels, memory[placed.start :][: placed.size])
    powers = measure(memory) if measure else {}
    for placed in slow:
        if (name := first_of_stack(placed.weight.name)) in powers and placed.weight.kind not in STEERING_KINDS:
            report("Fitting the weights to their inputs", placed.start / len(cached))
            _quantize(placed, source, kernels, memory[placed.start :][: placed.size], powers[name])
    if source.identity:
        report("Saving the quantized weights", None)
        _save(file, cached)
    return memory


def copies_of(files: Iterable[Path]) -> list[Path]:
    """The cached weights that were made from any of these files, at any precision, and before any change to them."""
    marks = set(map(_mark, files))
    return [copy for copy in (cache_folder() / "weights").glob("*.bin") if copy.name.partition("-")[0] in marks]


def _mark(origin: Path | None) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(origin)) if origin else b"").hexdigest()[:16]


def _save(file: Path, memory: Bytes) -> None:
    try:
        for other in file.parent.glob("*.bin"):
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                other.unlink(missing_ok=True)
        with replacing(file) as partial, partial.open("wb") as out:
            out.write(memory.data)
            out.writelines(_checksum(memory[start:][:PIECE_BYTES]) for start in range(0, len(memory), PIECE_BYTES))
    except OSError as error:
        log.warning("The quantized weights were not cached (%s), so the next start will be slow too.", error)


def _checksum(memory: Bytes) -> bytes:
    return zlib.crc32(memory.data).to_bytes(4, "little")


def _read_cached(file: Path, memory: Bytes, threads: int) -> bool:
    def read(start: int) -> bytes:
        piece = memory[start:][:PIECE_BYTES]
        claim_pages(piece)  # if the read did that, Linux would hold up other threads that allocate
        with file.open("rb") as part:
            part.seek(start)
            part.readinto(piece.data)
        return _checksum(piece)

    try:
        with file.open("rb") as cached, ThreadPoolExecutor(threads) as readers:
            checksums = b"".join(readers.map(read, range(0, len(memory), PIECE_BYTES)))
            cached.seek(len(memory))
            return cached.read(len(checksums) + 1) == checksums
    except OSError:
        return False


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
