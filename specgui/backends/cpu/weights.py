"""Quantized weights in one block of memory, cached on disk so that a second start is quick."""

import hashlib
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from specgui.backends.cpu.native import Bytes, Kernels, allocate, packed_size
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.files import cache_folder, replacing
from specgui.model.checkpoint import WeightSource
from specgui.model.config import ModelConfig
from specgui.model.transformer import Weight, head_name, weights_of
from specgui.progress import Report

log = logging.getLogger(__name__)

LAYOUT_VERSION = 2  # part of the cache key: raise it when the packing or the quantizer changes
CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Placed:
    weight: Weight
    bits: int  # 32 for a vector of floats
    start: int
    size: int


def lay_out(config: ModelConfig, bits: int, head_bits: int) -> dict[str, Placed]:
    layout, start = {}, 0
    for weight in weights_of(config):
        if weight.is_matrix:
            its_bits = head_bits if weight.name in ("embedding", head_name(config)) else bits
            size = packed_size(weight.shape[0], weight.shape[1], its_bits)
        else:
            its_bits, size = 32, 4 * round_up(weight.shape[0], GROUP)
        layout[weight.name] = Placed(weight, its_bits, start, size)
        start += size
    return layout


def total_size(layout: dict[str, Placed]) -> int:
    return sum(placed.size for placed in layout.values())


def load_weights(layout: dict[str, Placed], source: WeightSource, kernels: Kernels, report: Report) -> Bytes:
    memory = allocate(total_size(layout))
    key = hashlib.sha256(repr((LAYOUT_VERSION, source.identity, layout)).encode()).hexdigest()[:32]
    file = cache_folder() / "weights" / f"{key}.bin"
    report("Reading weights", None)
    if _read_cached(file, memory):
        return memory
    for placed in layout.values():
        report("Quantizing", placed.start / len(memory))
        _quantize(placed, source, kernels, memory[placed.start : placed.start + placed.size])
    report("Saving the quantized weights", None)
    try:
        with replacing(file) as partial, partial.open("wb") as out:
            out.write(memory.data)
            out.write(_checksum(memory))
    except OSError as error:
        log.warning("The quantized weights were not cached (%s), so the next start will be slow too.", error)
    return memory


def _checksum(memory: Bytes) -> bytes:
    return zlib.crc32(memory.data).to_bytes(4, "little")


def _read_cached(file: Path, memory: Bytes) -> bool:
    try:
        with file.open("rb") as cached:
            return cached.readinto(memory.data) == len(memory) and cached.read(5) == _checksum(memory)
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
        kernels.pack(rows, placed.bits, into[packed_size(first, inputs, placed.bits) :])
