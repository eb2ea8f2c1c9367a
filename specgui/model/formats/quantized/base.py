"""What a format's reader supplies, and the checks that it makes on the way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw
from specgui.model.formats.checkpoint import FLOATS, misfit
from specgui.model.formats.stacks import Home

WORDS, INDICES = ("I32", "U32"), ("I16", "I32", "I64")


class Numbers(NamedTuple):
    """Each is [outputs, groups]. A weight is its level times its group's scale, plus any shift."""

    scales: NDArray[np.float32]
    shifts: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Matrix:
    """A quantized matrix whose shapes have been checked. Its levels and numbers are read on demand."""

    shape: tuple[int, int]
    bits: int  # of its widest level
    groups: int | NDArray[np.integer]  # how many neighbouring inputs make one, or else each input's own
    levels: Callable[[slice], NDArray[Any]]  # of those rows, centred on 0. They start at a multiple of 32
    numbers: Callable[[], Numbers]
    is_shifted: bool = False
    is_fp8: bool = False  # if so, its levels are floats
    is_mixed: bool = False  # whether some of its levels have fewer bits

    @property
    def group_of_input(self) -> NDArray[np.integer]:
        return np.arange(self.shape[1]) // self.groups if isinstance(self.groups, int) else self.groups


@dataclass
class Module:
    """The tensors that stand for one matrix. It notes which a reader has used, so that no other is skipped."""

    folder: Path
    stem: str
    shape: tuple[int, int]  # as the model's config has it
    homes: Mapping[str, Home]
    used: set[str] = field(default_factory=set)

    def has(self, suffix: str) -> bool:
        return f"{self.stem}.{suffix}" in self.homes

    def size(self, suffix: str, axis: int) -> int:
        """Before the rest of its shape can be known."""
        shape = self.peek(suffix).shape
        if len(shape) <= axis or not shape[axis]:
            raise self.fault(suffix, f"has the shape {shape}")
        return shape[axis]

    def peek(self, suffix: str) -> Home:
        if not self.has(suffix):
            raise self.fault(suffix, "is missing")
        return self.homes[f"{self.stem}.{suffix}"]

    def take(self, suffix: str, shape: tuple[int, ...], types: Collection[str] = FLOATS) -> Home:
        home = self.peek(suffix)
        if home.shape != shape:
            raise self.fault(suffix, f"has the shape {home.shape}, not {shape}")
        if home.type not in types:
            raise self.fault(suffix, f"is stored as {home.type}")
        self.used.add(f"{self.stem}.{suffix}")
        return home

    def skip(self, *suffixes: str) -> None:
        self.used.update(f"{self.stem}.{suffix}" for suffix in suffixes)

    def bits(self, suffix: str, axis: int, known: Collection[int]) -> int:
        """Of each input, from the number of 32-bit words along that axis."""
        words = self.size(suffix, axis)
        if not (fitting := [bits for bits in known if words_for(self.shape[1], bits) == words]):
            widths = " or ".join(map(str, sorted(known)))
            raise self.fault(suffix, f"does not hold {self.shape[1]} inputs of {widths} bits")
        return fitting[0]

    def group_size(self, suffix: str, axis: int, stated: Collection[int]) -> int:
        """The one among those that the config states which gives as many groups as there are along that axis."""
        inputs, groups = self.shape[1], self.size(suffix, axis)
        sizes = (min(size, inputs) if size > 0 else inputs for size in stated)  # -1 stands for a whole row
        if not (fitting := [size for size in sizes if ceil_div(inputs, size) == groups]):
            raise self.fault(suffix, f"has {groups} groups for {inputs} inputs")
        return max(fitting, key=lambda size: inputs % size == 0)

    def group_table(self, suffix: str, size: int) -> int | NDArray[np.integer]:
        """For `Matrix.groups`, from a tensor that has each input's group."""
        inputs = self.shape[1]
        table = np.array(self.take(suffix, (inputs,), INDICES).array())
        if table.min() < 0 or table.max() >= ceil_div(inputs, size):
            raise self.fault(suffix, "names a group that has no scale")
        return size if np.array_equal(table, np.arange(inputs) // size) else table

    def fault(self, suffix: str, what: str) -> SpecguiError:
        return misfit(self.folder, f"{self.stem}.{suffix}", what)


class Scheme(ABC):
    """A format, with what a model's config says of it. Constructing it refuses the variants that are not read."""

    name: str
    bits: float  # as the config states them. Some matrices may have others
    is_shifted = False  # likewise
    is_proven = True  # whether the reader has been checked against files that the format's own tool wrote

    def __init__(self, settings: Raw) -> None:
        self.settings = settings

    @property
    def label(self) -> str:
        return f"{self.name} {self.bits:g}-bit"

    def renamed(self, homes: Mapping[str, Home], config: ModelConfig) -> dict[str, Home]:
        """As transformers has them, for a format that has its own names or layouts."""
        return dict(homes)

    def adjusted(self, config: ModelConfig) -> ModelConfig:
        return config

    @abstractmethod
    def matrix(self, module: Module) -> Matrix | None:
        """None if it was left in floats."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def unpacked(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first fields of each row. They run from the lowest bit of its first word up, with no gaps."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    octets = np.pad(octets, [(0, 0), (0, -octets.shape[1] % bits)]).reshape(len(words), -1, bits)
    fields = np.empty((*octets.shape[:2], 8), np.uint8)  # eight fields take as many bytes as each has bits
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        fields[..., place] = octets[..., byte] >> shift
        if shift + bits > 8:
            fields[..., place] |= octets[..., byte + 1] << (8 - shift)
    return (fields & (2**bits - 1)).reshape(len(words), -1)[:, :count]


def centred(fields: NDArray[np.uint8], bits: int) -> NDArray[np.int8]:
    return (fields - np.uint8(2 ** (bits - 1))).view(np.int8)


def with_zero_points(scales: NDArray[Any], zero_points: NDArray[np.int8] | None) -> Numbers:
    """The zero points are centred, as the levels are."""
    scales = scales.astype(np.float32)
    return Numbers(scales, None if zero_points is None else -scales * zero_points)
