"""FP8 weights, with a scale for each block, each row, or the whole matrix."""

from collections.abc import Collection
from functools import partial

import numpy as np
from numpy.typing import NDArray

from specgui.model.config_values import Raw, unreadable
from specgui.model.formats.quantized.base import Matrix, Module, Numbers, Scheme, ceil_div
from specgui.model.formats.stacks import Home

E4M3 = ("F8_E4M3",)
Block = tuple[int, int]  # the rows and the inputs that share a scale. -1 stands for all
WHOLE, ROW = (-1, -1), (1, -1)


class Fp8(Scheme):
    """As DeepSeek, Qwen and Mistral publish it. Activations are not rounded to FP8 here, so their scales are unused."""

    name, bits = "FP8", 8

    def __init__(self, settings: Raw) -> None:
        super().__init__(settings)
        for key, usual in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
            if (value := str(settings.get(key) or usual)).lower() != usual:
                raise unreadable(f"FP8 whose {key} is {value[:40]}")
        stated = settings.get("weight_block_size")
        self._blocks = [block_of(stated)] if stated else [WHOLE, ROW]

    @property
    def label(self) -> str:
        return self.name

    def matrix(self, module: Module) -> Matrix | None:
        if not (suffix := next(filter(module.has, ("weight_scale_inv", "weight_scale")), None)):
            return None
        module.skip("input_scale", "activation_scale")
        return fp8_matrix(module, suffix, self._blocks)  # despite its name, the first multiplies too


def block_of(stated: list[int] | str) -> Block:
    rows, inputs = map(int, stated.split("x") if isinstance(stated, str) else stated)
    if min(rows, inputs) < 1:
        raise ValueError("a block must have rows and columns")
    return rows, inputs


def scales_in(module: Module, suffix: str, blocks: Collection[Block]) -> tuple[Home, Block]:
    """With the one of those blocks that their shape bears out, in rows and inputs."""
    found = module.peek(suffix).shape
    for block in blocks:
        rows, inputs = (
            min(size, whole) if size > 0 else whole for size, whole in zip(block, module.shape, strict=True)
        )
        grid = ceil_div(module.shape[0], rows), ceil_div(module.shape[1], inputs)
        if found == grid or (grid[1] == 1 and found == grid[:1]) or (grid == (1, 1) and not found):
            return module.take(suffix, found), (rows, inputs)
    raise module.fault(suffix, f"has the shape {found}, which is not that of the scales of a {module.shape} matrix")


def by_row(numbers: NDArray[np.generic], block: Block, outputs: int) -> NDArray[np.float32]:
    """From one for each block."""
    return numbers.astype(np.float32).reshape(ceil_div(outputs, block[0]), -1).repeat(block[0], 0)[:outputs]


def fp8_matrix(module: Module, suffix: str, blocks: Collection[Block]) -> Matrix:
    codes, (scales, block) = module.take("weight", module.shape, E4M3), scales_in(module, suffix, blocks)

    def numbers() -> Numbers:
        return Numbers(by_row(scales.array(), block, module.shape[0]))

    return Matrix(module.shape, 8, block[1], partial(_decoded, codes), numbers, is_fp8=True)


def _decoded(codes: Home, rows: slice) -> NDArray[np.float32]:
    """A sign, four bits of exponent and three of mantissa. There is no infinity, and the last code is not a number."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(np.where(exponents, 8 + mantissas, 2 * mantissas), exponents - 10).astype(np.float32)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).take(codes.array()[rows])
