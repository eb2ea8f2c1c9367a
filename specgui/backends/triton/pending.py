"""What a recorded operation stands for, until another needs its values."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from specgui.backends.triton.kernels import rows
from specgui.backends.triton.scratch import Buffer
from specgui.model.layers import Heads


@dataclass(eq=False)
class Product:
    x: Buffer
    weight: str
    routes: rows.Routes | None
    lora: "Product | None" = None
    bias: Tensor | None = None
    cap: float | None = None
    result: Buffer | None = None  # its terms


@dataclass(eq=False)
class Sum:
    terms: Buffer
    routes: rows.Routes | None = None
    post_norm: Tensor | None = None
    residual: Buffer | None = None
    result: Buffer | None = None


@dataclass(eq=False)
class Normed:
    x: "Value"
    weight: Tensor
    result: Buffer | None = None


@dataclass(eq=False)
class Qkv:
    x: "Value"
    heads: Heads
    head_norm: Tensor | None = None
    norms_values: bool = False
    angles: Tensor | None = None
    result: Buffer | None = None  # the queries, once keys and values are stored


Value: TypeAlias = Buffer | Product | Sum | Normed | Qkv
