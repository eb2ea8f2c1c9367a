"""Quantized weights in one block of memory. What is slow to make is cached on disk, so that a second start is quick."""

import hashlib
import logging
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from specgui.backends.cpu.native import OWN_PACKINGS, Bytes, Kernels, allocate, claim_pages, packed_size
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.model.weights import STEERING_KINDS, Weight, WeightSource
from specgui.system.files import cache_folder, replacing
from specgui.system.progress import READING_WEIGHTS, Report

log = logging.getLogger(__name__)

LAYOUT_VERSION = 10  # part of the cache key: raise it when the packing or the quantizer changes
CHUNK_VALUES = 1 << 22
PIECE_BYTES = 1 << 24  # of the cached file, each with a checksum
UNUSED_SECONDS = 30 * 24 * 3600  # after which cached weights make way for new ones


@dataclass(frozen=True)
class Precision:
    weights: int = 8
    head: int = 8  # also the embedding; it suffers most from rounding
    cache: int = 16
    as_stored: bool = True  # whether weights that come quantized keep their own packing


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


Layout = dict[str, list[Placed]]


def lay_out(weights: Sequence[Weight], precision: Precision, source: WeightSource | None = None) -> Layout:
    """Without the source, it is taken to hold floats. What is repacked comes last, so that the rest is one stretch."""
    layout: Layout = {weight.name: [] for weight in weights}
    ends = [0, 0]
    for weight in weights:
        first_row = 0
        for run, packing, is_copied in _runs(weight, precision, source):
            size = packed_size(run.shape[0], run.shape[1], packing) if run.is_matrix else 4 * round_up(run.size, GROUP)
            is_repacked = bool(is_copied and source and all(map(source.has_blocks, run.parts)))
            layout[weight.name].append(Placed(run, first_row, packing, is_copied, is_repacked, ends[is_repacked], size))
            first_row, ends[is_repacked] = first_row + run.shape[0], ends[is_repacked] + size
    return {
        name: [replace(run, start=ends[0] + run.start) if run.is_repacked else run for run in runs]
        for name, runs in layout.items()
    }


def _runs(weight: Weight, precision: Precision, source: WeightSource | None) -> Iterator[tuple[Weight, int, bool]]:
    packings = {part: source.packing(part) for part in weight.parts} if source and weight.is_matrix else {}
    bits = precision.head if weight.kind in ("embedding", "head", *STEERING_KINDS) else precision.weights
    if not (precision.as_stored and any(packings.values())):
        yield weight, OWN_PACKINGS[bits] if weight.is_matrix else 0, False
    elif any(shape[0] % PANEL for shape in list(weight.parts.values())[:-1]):
        yield weight, OWN_PACKINGS[8], False  # a panel cannot hold rows of two parts
    else:
        for packing, parts in groupby(weight.parts, packings.get):
            run = Weight(weight.name, {part: weight.parts[part] for part in parts}, weight.kind, weight.use)
            yield run, packing or OWN_PACKINGS[8], bool(packing)


def places(layout: Layout) -> list[Placed]:
    return [placed for runs in layout.values() for placed in runs]


def total_size(layout: Layout) -> int:
    return sum(placed.size for placed in places(layout))


def load_weights(layout: Layout, source: WeightSource, kernels: Kernels, report: Report) -> Bytes:
    """A source with no identity is not cached."""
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


def _quantize(placed: Placed, source: WeightSource, kernels: Kernels, into: Bytes) -> None:
    if not placed.weight.is_matrix:
        values = source.read(placed.weight).float().numpy()
        into.view(np.float32)[:] = np.pad(values, (0, placed.size // 4 - len(values)))
        return
    inputs = placed.weight.shape[1]
    for rows in source.read_rows(placed.weight, round_up(max(1, CHUNK_VALUES // inputs), PANEL)):
        kernels.pack(rows.float().numpy(), placed.packing, into)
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
