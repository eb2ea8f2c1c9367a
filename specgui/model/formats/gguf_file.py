"""A GGUF file's header: its metadata, and where its tensors lie.

The gguf package's reader makes an array for each token and merge, which is slow for a real vocabulary.
The package is used for what it knows of tensor types.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.formats.checkpoint import reading

NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
TEXT, LIST = 8, 9
LARGEST_HEADER = 128 << 20
MOST_ENTRIES = 2_000_000  # in all lists together


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # rows first
    start: int
    size: int
    scale: float = 1  # of all its values, from a `.scale` tensor beside it

    def raw(self) -> NDArray[np.uint8]:
        """A row of bytes for each row of a matrix, or each value of a vector."""
        with reading(self.path, ValueError):
            return np.fromfile(self.path, np.uint8, self.size, offset=self.start).reshape(self.shape[0], -1)


class GgufFile:
    def __init__(self, paths: Sequence[Path]) -> None:
        """A split model has several paths."""
        self.paths = paths
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for path in reversed(paths):
            with reading(path, ValueError, TypeError, struct.error), path.open("rb") as file:
                self._read(_Reader(file, path.stat().st_size), path)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @cached_property
    def own_metadata(self) -> dict[str, Any]:
        """With the architecture's name taken off its keys."""
        return {key.removeprefix(f"{self.architecture}."): value for key, value in self.metadata.items()}

    def _read(self, reader: "_Reader", path: Path) -> None:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if reader.take(4) != b"GGUF":
            raise SpecguiError(f"{path} is not a GGUF file. If it is in the older GGML format, get a GGUF of it.")
        if (version := reader.number("I")) not in (2, 3):
            raise SpecguiError(f"{path} is GGUF version {version}, and only 2 and 3 can be read. Get another copy.")
        tensor_count, key_count = reader.count(), reader.count()
        metadata = {reader.text(): reader.value(reader.number("I")) for _ in range(key_count)}
        listed = [
            (reader.text(), reader.numbers("Q", reader.number("I"))[::-1], reader.number("I"), reader.number("Q"))
            for _ in range(tensor_count)
        ]
        if not isinstance(alignment := metadata.get("general.alignment", 32), int) or alignment < 1:
            raise ValueError("its alignment is not a positive number")
        data = -(-reader.position // alignment) * alignment
        for name, shape, code, offset in listed:
            if code not in GGML_QUANT_SIZES:
                raise SpecguiError(f"{path} has tensors of the unknown type {code}. Use its Q4_K_M or Q8_0 version.")
            block, block_bytes = GGML_QUANT_SIZES[code]
            if not 0 < len(shape) <= 4 or not all(shape) or shape[-1] % block:
                raise ValueError(f"{name[:80]} has an impossible shape")
            size = math.prod(shape) // block * block_bytes
            if data + offset + size > reader.size:
                raise ValueError(f"it ends before {name[:80]} does")
            self.tensors[name] = StoredTensor(path, GGMLQuantizationType(code).name, tuple(shape), data + offset, size)
        self.metadata |= metadata


class _Reader:
    """No length in the file is believed beyond what the file, and the limits, can hold."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self.size, self.position, self._entries = file, size, 0, 0

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > min(self.size, LARGEST_HEADER):
            raise ValueError("its header does not end")
        return self._file.read(length)

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        count = self.number("Q")
        self._entries += count
        if self._entries > MOST_ENTRIES:
            raise ValueError("its header has too many entries")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == TEXT:
            return self.text()
        if kind in NUMBERS:
            return self.number(NUMBERS[kind])
        inner, count = (self.number("I"), self.count()) if kind == LIST else (None, 0)
        if inner == TEXT:
            return [self.text() for _ in range(count)]
        if inner in NUMBERS:
            return self.numbers(NUMBERS[inner], count)
        raise ValueError("its header has a value of unknown type")
