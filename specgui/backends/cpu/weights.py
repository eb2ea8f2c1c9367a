"""Quantized weights in one block of memory, cached on disk so that a second start is quick."""

import hashlib
import logging
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from specgui.backends.cpu.native import OWN_PACKINGS, Bytes, Kernels, allocate, claim_pages, packed_size
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.model.weights import Weight, WeightSource
from specgui.system.files import cache_folder, replacing
from specgui.system.progress import READING_WEIGHTS, Report

log = logging.getLogger(__name__)

LAYOUT_VERSION = 7  # part of the cache key: raise it when the packing or the quantizer changes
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
    start: int
    size: int


Layout = dict[str, list[Placed]]


def lay_out(weights: Sequence[Weight], precision: Precision, source: WeightSource | None = None) -> Layout:
    """Without the source, it is taken to hold floats."""
    layout: Layout = {weight.name: [] for weight in weights}
    start = 0
    for weight in weights:
        first_row = 0
        for run, packing, is_copied in _runs(weight, precision, source):
            size = packed_size(run.shape[0], run.shape[1], packing) if run.is_matrix else 4 * round_up(run.size, GROUP)
            layout[weight.name].append(Placed(run, first_row, packing, is_copied, start, size))
            first_row, start = first_row + run.shape[0], start + size
    return layout


def _runs(weight: Weight, precision: Precision, source: WeightSource | None) -> Iterator[tuple[Weight, int, bool]]:
    packings = {part: source.packing(part) for part in weight.parts} if source and weight.is_matrix else {}
    bits = precision.head if weight.kind in ("embedding", "head", "router") else precision.weights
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
    memory = allocate(total_size(layout))
    key = hashlib.sha256(repr((LAYOUT_VERSION, source.identity, layout)).encode()).hexdigest()[:32]
    file = cache_folder() / "weights" / f"{_mark(source.origin)}-{key}.bin"
    report(READING_WEIGHTS, None)
    if source.identity and _read_cached(file, memory, kernels.threads):
        with suppress(OSError):
            file.touch()
        return memory
    activity = "Converting" if any(placed.is_copied for placed in places(layout)) else "Quantizing"
    for placed in places(layout):
        report(activity, placed.start / len(memory))
        (_copy if placed.is_copied else _quantize)(placed, source, kernels, memory[placed.start :][: placed.size])
    if source.identity:
        report("Saving the quantized weights", None)
        _save(file, memory)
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
    tensor = source.read(placed.weight)
    if not placed.weight.is_matrix:
        into.view(np.float32)[:] = np.pad(tensor.float().numpy(), (0, placed.size // 4 - len(tensor)))
        return
    outputs, inputs = tensor.shape
    step = round_up(max(1, CHUNK_VALUES // inputs), PANEL)
    for first in range(0, outputs, step):
        rows = tensor[first : first + step].float().numpy()
        kernels.pack(rows, placed.packing, into[packed_size(first, inputs, placed.packing) :])


def _copy(placed: Placed, source: WeightSource, kernels: Kernels, into: Bytes) -> None:
    for part in placed.weight.parts:
        for packed in source.read_packed(part):
            kernels.place(packed, placed.packing, into)
            into = into[packed_size(len(packed.levels), packed.levels.shape[1], placed.packing) :]
