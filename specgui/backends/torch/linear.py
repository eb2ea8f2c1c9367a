"""Weight matrices in torch: plain, or quantized for torch's weight-only kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from specgui.model.weights import STEERING_KINDS, Packed, Weight, WeightSource, bits_of

INT4_GROUP = 32
STREAMS = 4  # parts of a matrix that Inductor sums in one loop: a core reads several places faster than one


class Plain(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        # A copy, so that the checkpoint's file is not kept mapped.
        self.register_buffer("weight", weight.to(dtype, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.device.type == "cpu" and statically_known_true(x.shape[0] == 1):
            # Inductor's own reduction streams the weights on every thread; BLAS often does not.
            sums = [(part.float() * x.float()).sum(1) for part in self.weight.chunk(STREAMS)]
            return torch.cat(sums).to(x.dtype)[None]
        return functional.linear(x, self.weight)


class Int8(nn.Module):
    """One scale for each output."""

    weight: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.outputs, self.padding = weight.shape[0], -weight.shape[1] % 32
        weight = functional.pad(weight.float(), (0, self.padding, 0, -self.outputs % 32))
        scales = (weight.abs().amax(1) / 127).clamp_min(1e-7).to(torch.bfloat16 if weight.is_cpu else dtype)
        self.register_buffer("weight", (weight / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8))
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (0, self.padding))
        if x.device.type == "cuda":
            y = widened_product(x, self.weight, self.scales)
        elif x.device.type == "cpu":  # only the bfloat16 kernel is vectorized
            y = torch._weight_int8pack_mm(x.bfloat16(), self.weight, self.scales).to(x.dtype)
        else:
            y = torch._weight_int8pack_mm(x, self.weight, self.scales)
        return y[:, : self.outputs]


def widened_product(x: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    """Inductor fuses the widening into the product."""
    if x.dtype == torch.float16:  # sums of unscaled levels, each up to 127, would pass its largest number
        return functional.linear(x, levels.to(x.dtype) * scales[:, None])
    return functional.linear(x, levels.to(x.dtype)) * scales


class Int4(nn.Module):
    """A scale and an offset for each group of inputs. The kernels work in bfloat16."""

    weight: Tensor
    scales_and_zeros: Tensor

    def __init__(self, levels: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """A weight is (level - 8) * scale + zero. `scales` and `zeros` are [outputs, groups, 1]."""
        super().__init__()
        self.outputs, self.padding = levels.shape[0], -levels.shape[1] % 128
        levels = functional.pad(levels.to(torch.int32), (0, self.padding, 0, -self.outputs % 16))
        pairs = torch.cat([scales, zeros], 2).bfloat16()
        pairs = functional.pad(pairs, (0, 0, 0, self.padding // INT4_GROUP, 0, -self.outputs % 16))
        if levels.device.type == "cpu":
            packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        else:
            packed = torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8), 8)
        self.register_buffer("weight", packed)
        self.register_buffer("scales_and_zeros", pairs.transpose(0, 1).contiguous())

    @classmethod
    def fitted(cls, weight: Tensor, dtype: torch.dtype) -> "Int4":
        groups = functional.pad(weight.float(), (0, -weight.shape[1] % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        scales = ((high - low) / 15).clamp_min(1e-7).bfloat16()
        zeros = (low + 8 * scales).bfloat16()
        levels = ((groups - zeros) / scales + 8).round_().clamp_(0, 15)
        return cls(levels.flatten(1)[:, : weight.shape[1]], scales, zeros)

    @classmethod
    def copied(cls, chunks: Sequence[Packed], device: torch.device) -> "Int4":
        """The file's own levels; only its scales are rounded."""
        levels = torch.cat([torch.from_numpy(chunk.levels) for chunk in chunks]).to(device) + 8
        pairs = [functional.pad(torch.from_numpy(c.scales), (0, 2 - c.scales.shape[2])) for c in chunks]
        return cls(levels, *torch.cat(pairs).to(device).split(1, 2))

    def forward(self, x: Tensor) -> Tensor:
        aten = torch.ops.aten
        product = aten._weight_int4pack_mm_for_cpu if x.device.type == "cpu" else aten._weight_int4pack_mm
        y = product(functional.pad(x, (0, self.padding)).bfloat16(), self.weight, INT4_GROUP, self.scales_and_zeros)
        return y[:, : self.outputs].to(x.dtype)


FORMATS: dict[str, Callable[[Tensor, torch.dtype], nn.Module]] = {"none": Plain, "int8": Int8, "int4": Int4.fitted}


def _format_of(weight: Weight, quantize: str, source: WeightSource | None) -> str:
    """`auto` follows a file that is quantized already, as nearly as torch's kernels can."""
    if not weight.is_matrix or weight.kind in ("embedding", *STEERING_KINDS):
        return "none"
    if quantize != "auto":
        return quantize
    bits = {bits_of(source and source.packing(part) or 0) for part in weight.parts}
    if bits == {4}:
        return "copied"
    return "int8" if bits != {0} and source and source.may_be_narrowed else "none"


def needs_int4_kernel(weight: Weight, quantize: str, source: WeightSource | None) -> bool:
    return _format_of(weight, quantize, source) in ("int4", "copied")


def is_widened(weight: Weight, quantize: str, source: WeightSource) -> bool:
    """From a file's levels to floats. The small matrices that steer always are."""
    is_packed = weight.is_matrix and weight.kind not in STEERING_KINDS and any(map(source.packing, weight.parts))
    return is_packed and _format_of(weight, quantize, source) == "none"


def bytes_of(weight: Weight, dtype: torch.dtype, quantize: str, source: WeightSource | None) -> int:
    each = {"none": dtype.itemsize, "int8": 1}.get(_format_of(weight, quantize, source), 0.5 + 4 / INT4_GROUP)
    return int(weight.size * each)


def load(weight: Weight, source: WeightSource, device: torch.device, dtype: torch.dtype, quantize: str) -> nn.Module:
    if (kind := _format_of(weight, quantize, source)) == "copied":
        return Int4.copied([chunk for part in weight.parts for chunk in source.read_packed(part)], device)
    # A norm's weights with their 1 added, or a rate of decay, would lose too much in half precision.
    is_wide = not (weight.is_matrix or weight.name.endswith("_bias"))
    return FORMATS[kind](source.read(weight).to(device), torch.float32 if is_wide else dtype)
