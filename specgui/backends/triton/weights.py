"""A model's weights as the kernels read them. They are loaded and quantized a piece at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from specgui.backends.triton.kernels.products import Matrix
from specgui.backends.triton.tiles import WIDEST_TILE
from specgui.model.config import ModelConfig
from specgui.model.weights import (
    EXPERT,
    HALVED,
    MXFP4_LEVELS,
    SHIFTED,
    STEERING_KINDS,
    TABLED,
    Packed,
    Weight,
    WeightSource,
    bits_of,
    first_of_stack,
)
from specgui.system.progress import READING_WEIGHTS, Report

FLOAT_STEP, PACKED_STEP = 64, 128  # inputs that a product takes at a time
PIECE_VALUES = 1 << 21  # quantizing takes about 40 bytes for each


class Format(NamedTuple):
    bits: int = 0  # 0 for floats
    group: int = 32  # inputs with one scale
    is_shifted: bool = False
    is_mxfp4: bool = False

    @classmethod
    def of(cls, packing: int | None) -> "Format":
        if packing and packing & TABLED:
            return cls(4, is_mxfp4=True)
        return cls(bits_of(packing), 16 if packing & HALVED else 32, bool(packing & SHIFTED)) if packing else cls()

    @classmethod
    def holding(cls, formats: Sequence["Format"]) -> "Format":
        """The narrowest that keeps the levels of them all."""
        if len(set(formats)) == 1:
            return formats[0]
        bits, groups, shifted, _ = zip(*(cls(6) if each.is_mxfp4 else each for each in formats), strict=True)
        return cls(max(bits), min(groups), any(shifted)) if all(bits) else cls()


OWN_FORMATS = {"int8": Format(8), "int6": Format(6), "int4": Format(4, is_shifted=True)}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    quantize: str = "none"  # auto keeps what the file has
    is_draft: bool = False

    def format_of(self, weight: Weight, part: str, source: WeightSource | None) -> Format:
        if weight.kind in STEERING_KINDS or self.quantize == "none":
            return Format()
        if self.quantize == "auto":
            return Format.of(source.packing(part) if source else None)
        is_delicate = weight.kind in ("embedding", "head") and not self.is_draft  # they suffer most from rounding
        return OWN_FORMATS["int8" if is_delicate else self.quantize]


class Weights:
    """A layer's experts are stacked, under the name of the first. Constructing this takes the memory."""

    def __init__(
        self,
        listed: Sequence[Weight],
        config: ModelConfig,
        precision: Precision,
        source: WeightSource | None,
        device: torch.device,
    ) -> None:
        """With no `source`, it is taken to hold floats."""
        self._precision, self._device = precision, device
        self._stacks = defaultdict[str, dict[int, Weight]](dict)
        self.matrices: dict[str, tuple[Matrix, ...]] = {}
        self.vectors: dict[str, Tensor] = {}
        self.inputs: dict[str, int] = {}
        self.nbytes = self.bytes_for_a_token = 0
        experts = {}
        for weight in listed:
            match, name = EXPERT.fullmatch(weight.name), first_of_stack(weight.name)
            self._stacks[name][int(match[3]) if match else 0] = weight
            experts[name] = config.layers[int(match[2])].mlp.experts if match else 1
        for name, stack in self._stacks.items():
            before, first = self.nbytes, next(iter(stack.values()))
            if first.is_matrix:
                self._add_matrix(name, [*stack.values()], experts[name], source)
            else:
                self.vectors[name] = self._zeros((experts[name], first.size), torch.float32)
            self.bytes_for_a_token += int(first.use * (self.nbytes - before))

    def read(self, source: WeightSource, report: Report) -> None:
        for index, (name, stack) in enumerate(self._stacks.items()):
            for expert, weight in stack.items():
                report(READING_WEIGHTS, index / len(self._stacks))
                if weight.is_matrix:
                    self._read_matrix(weight, source, self.matrices[name], expert)
                else:
                    self.vectors[name][expert] = source.read(weight)

    def _add_matrix(self, name: str, stack: Sequence[Weight], experts: int, source: WeightSource | None) -> None:
        formats = [self._precision.format_of(weight, part, source) for weight in stack for part in weight.parts]
        outputs, inputs = stack[0].shape
        self.inputs[name], last = inputs, [*stack[0].parts.values()][-1][0]
        # A GGUF file often gives v more bits than q and k.
        if stack[0].kind == "qkv" and len(set(formats)) > 1 and (outputs - last) % WIDEST_TILE == 0:
            lead = self._empty(outputs - last, inputs, experts, Format.holding(formats[:-1]))
            self.matrices[name] = lead, self._empty(last, inputs, experts, formats[-1])
        else:
            self.matrices[name] = (self._empty(outputs, inputs, experts, Format.holding(formats)),)

    def _empty(self, outputs: int, inputs: int, experts: int, format_: Format) -> Matrix:
        bits, group, is_shifted, is_mxfp4 = format_
        step = PACKED_STEP if bits else min(FLOAT_STEP, max(16, triton.next_power_of_2(inputs)))
        steps = triton.cdiv(inputs, step)

        def table(columns: int, dtype: torch.dtype) -> Tensor:
            return self._zeros((experts * steps, outputs, columns), dtype)

        if bits:
            levels = table(step * (4 if bits == 6 else bits) // 32, torch.int32)
            top_bits = table(step * 2 // 16, torch.int16) if bits == 6 else None
            scales: Tensor | None = table(step // group, torch.float16)
            shifts = table(step // group, torch.float16) if is_shifted else None
        else:
            levels, top_bits, scales, shifts = table(step, self._precision.dtype), None, None, None
        return Matrix(
            levels, top_bits, scales, shifts, outputs, steps, *map(tl.constexpr, (step, bits, group, is_mxfp4))
        )

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self._device)
        self.nbytes += tensor.nbytes
        return tensor

    def _read_matrix(self, weight: Weight, source: WeightSource, matrices: Sequence[Matrix], expert: int) -> None:
        matrix, first = matrices[0], 0
        for part, shape in weight.parts.items():
            if first == matrix.outputs:
                matrix, first = matrices[1], 0
            for tables in self._pieces(replace(weight, parts={part: shape}), source, matrix):
                homes = matrix.levels, matrix.top_bits, matrix.scales, matrix.shifts
                for into, values in zip(homes, tables, strict=False):
                    if into is not None:
                        _place(into[expert * matrix.steps :][: matrix.steps, first:], values)
                first += len(tables[0])

    def _pieces(self, weight: Weight, source: WeightSource, matrix: Matrix) -> Iterator[Sequence[Tensor]]:
        """Some rows at a time of the matrix's tables."""
        (part,), bits, inputs = weight.parts, matrix.BITS.value, matrix.steps * matrix.STEP.value
        if bits and self._precision.quantize == "auto":
            for piece in source.read_packed(part):
                levels, *numbers = _widened(piece, source.packing(part) or 0, matrix.GROUP.value, self._device)
                levels = _padded(levels, inputs)
                yield *_packed(_mxfp4_codes(levels) - 8 if matrix.MXFP4.value else levels, bits), *numbers
            return
        for rows in source.read(weight).split(max(1, PIECE_VALUES // inputs)):
            values = _padded(rows.to(self._device), inputs)
            if bits:
                levels, *numbers = _quantized(values.float(), bits, matrix.shifts is not None)
                yield *_packed(levels, bits), *numbers
            else:
                yield (values,)


def _padded(values: Tensor, columns: int) -> Tensor:
    return functional.pad(values, (0, columns - values.shape[1]))


def _place(into: Tensor, values: Tensor) -> None:
    steps, _, columns = into.shape
    into[:, : len(values)] = _padded(values, steps * columns).unflatten(1, (steps, columns)).transpose(0, 1)


def _quantized(values: Tensor, bits: int, is_shifted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Levels that are centred on 0, and each group's scale and shift."""
    groups, zero = values.unflatten(1, (-1, 32)), 2 ** (bits - 1)
    low, high = groups.amin(2), groups.amax(2)
    scales = ((high - low) / (2 * zero - 1) if is_shifted else torch.maximum(high, -low) / (zero - 1)).half().float()
    shifts = (low + zero * scales).half().float() if is_shifted else torch.zeros_like(scales)
    levels = ((groups - shifts[..., None]) / scales[..., None]).nan_to_num_(0).round_().clamp_(-zero, zero - 1)
    return levels.flatten(1), scales, shifts


def _widened(piece: Packed, packing: int, group: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A file's levels, with a scale and a shift for each `group` of them."""
    numbers = torch.from_numpy(piece.scales).to(device)
    scales = numbers.flatten(1) if packing & HALVED else numbers[..., 0]
    shifts = numbers[..., 1] if packing & SHIFTED else torch.zeros_like(scales)
    repeats = Format.of(packing).group // group
    levels = torch.from_numpy(piece.levels).to(device)
    return levels, scales.repeat_interleave(repeats, 1), shifts.repeat_interleave(repeats, 1)


def _mxfp4_codes(levels: Tensor) -> Tensor:
    sizes = torch.tensor(MXFP4_LEVELS[:8], dtype=levels.dtype, device=levels.device)
    return torch.bucketize(levels.abs(), sizes, out_int32=True) + 8 * (levels < 0)


def _packed(levels: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A matrix's `levels` and `top_bits`. Only 6 bits use the second."""

    def words(fields: Tensor, size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        shifts = torch.arange(0, 8 * dtype.itemsize, size, dtype=torch.int32, device=fields.device)
        planes = fields.unflatten(1, (-1, len(shifts), PACKED_STEP // len(shifts)))
        return (planes << shifts[:, None]).sum(2, dtype=torch.int32).flatten(1).to(dtype)

    unsigned = levels.int() + 2 ** (bits - 1)
    return (
        (words(unsigned & 15, 4), words(unsigned >> 4, 2, torch.int16))
        if bits == 6
        else (words(unsigned, bits), unsigned)
    )
