"""Weight matrices in torch: plain, or quantized for torch's weight-only kernels."""

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

INT4_GROUP = 32


class Plain(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        # A copy, so that the checkpoint's file is not kept mapped.
        self.register_buffer("weight", weight.to(dtype, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.device.type == "cpu" and statically_known_true(x.shape[0] == 1):
            # Inductor's own reduction streams the weights on every thread; BLAS often does not.
            return (self.weight.float() * x.float()).sum(1).to(x.dtype)[None]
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
        if x.device.type == "cuda":  # Inductor fuses the widening into the product
            y = functional.linear(x, self.weight.to(x.dtype)) * self.scales
        elif x.device.type == "cpu":  # only the bfloat16 kernel is vectorized
            y = torch._weight_int8pack_mm(x.bfloat16(), self.weight, self.scales).to(x.dtype)
        else:
            y = torch._weight_int8pack_mm(x, self.weight, self.scales)
        return y[:, : self.outputs]


class Int4(nn.Module):
    """A scale and an offset for each group of inputs. The kernels work in bfloat16."""

    weight: Tensor
    scales_and_zeros: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.outputs, self.padding = weight.shape[0], -weight.shape[1] % 128
        weight = functional.pad(weight.float(), (0, self.padding, 0, -self.outputs % 16))
        groups = weight.view(len(weight), -1, INT4_GROUP)
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        scales = ((high - low) / 15).clamp_min(1e-7).bfloat16()
        zeros = (low + 8 * scales).bfloat16()  # the kernels compute (level - 8) * scale + zero
        levels = ((groups - zeros) / scales + 8).round_().clamp_(0, 15).to(torch.int32).view_as(weight)
        if weight.device.type == "cpu":
            packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        else:
            packed = torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8), 8)
        self.register_buffer("weight", packed)
        self.register_buffer("scales_and_zeros", torch.cat([scales, zeros], 2).transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        aten = torch.ops.aten
        product = aten._weight_int4pack_mm_for_cpu if x.device.type == "cpu" else aten._weight_int4pack_mm
        y = product(functional.pad(x, (0, self.padding)).bfloat16(), self.weight, INT4_GROUP, self.scales_and_zeros)
        return y[:, : self.outputs].to(x.dtype)


FORMATS = {"none": Plain, "int8": Int8, "int4": Int4}
