"""compressed-tensors, which llm-compressor writes for vLLM: integers of up to 8 bits, and FP8."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specgui.model.config_values import Raw, count, unreadable
from specgui.model.formats.quantized import fp8
from specgui.model.formats.quantized.base import (
    INDICES,
    WORDS,
    Matrix,
    Module,
    Numbers,
    Scheme,
    ceil_div,
    centred,
    unpacked,
    with_zero_points,
    words_for,
)

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
BYTES = ("I8",)


class Group(NamedTuple):
    """How the config says that some of the matrices are quantized."""

    bits: int
    is_float: bool
    block: fp8.Block
    is_shifted: bool
    is_reordered: bool


class CompressedTensors(Scheme):
    """Which group a matrix is in shows in its tensors, so the config's patterns of names are never run."""

    name = "compressed-tensors"

    def __init__(self, settings: Raw) -> None:
        super().__init__(settings)
        if settings.get("transform_config"):
            raise unreadable("compressed-tensors' transforms (SpinQuant, QuIP)")
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unreadable(f"compressed-tensors' {str(sparse)[:40]}")
        listed = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        self._groups = [_group(group["weights"], group.get("format") or settings["format"]) for group in listed]
        self.bits = max((group.bits for group in self._groups), default=16)  # with none, only the cache is quantized
        self.is_shifted = any(group.is_shifted for group in self._groups)

    @property
    def label(self) -> str:
        return f"{self.name} FP8" if any(group.is_float for group in self._groups) else super().label

    def matrix(self, module: Module) -> Matrix | None:
        if not (module.has("weight_scale") or module.has("weight_packed")):
            return None
        module.skip(*(f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point")))
        if not module.has("weight_packed") and module.peek("weight").type in fp8.E4M3:
            return fp8.fp8_matrix(module, "weight_scale", [group.block for group in self._groups if group.is_float])
        return _integers(module, [group for group in self._groups if not group.is_float])


def _group(weights: Raw, format_: str) -> Group:
    bits, kind = count(weights, "num_bits", 8, most=64), str(weights.get("type", "int")).lower()
    if format_ not in FORMATS:
        raise unreadable(f"compressed-tensors' format {str(format_)[:40]}")
    if not (kind == "int" and bits <= 8 or (kind, bits) == ("float", 8)):
        raise unreadable(f"compressed-tensors' {bits}-bit {kind[:40]} type")
    size = int(weights.get("group_size") or 0)
    strategy = str(weights.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")).lower()
    blocks = {"tensor": fp8.WHOLE, "channel": fp8.ROW, "group": (1, size)}
    if strategy not in (*blocks, "block"):
        raise unreadable(f"compressed-tensors' strategy {strategy[:40]}")
    block = blocks.get(strategy) or fp8.block_of(weights["block_structure"])
    is_reordered = strategy == "group" and weights.get("actorder") in (True, "group", "dynamic")
    return Group(bits, kind == "float", block, str(weights.get("symmetric")).lower() == "false", is_reordered)


def _integers(module: Module, groups: list[Group]) -> Matrix:
    (outputs, inputs), is_packed, bits = module.shape, module.has("weight_packed"), 8
    if is_packed:
        bits = module.bits("weight_packed", 1, {group.bits for group in groups})
        groups = [group for group in groups if group.bits == bits]
        stored = module.take("weight_packed", (outputs, words_for(inputs, bits)), WORDS)
        if tuple(module.take("weight_shape", (2,), INDICES).array()) != module.shape:
            raise module.fault("weight_shape", f"is not {module.shape}")
    else:
        stored = module.take("weight", module.shape, BYTES)
    scales, block = fp8.scales_in(module, "weight_scale", [group.block for group in groups])
    is_shifted = module.has("weight_zero_point") or all(group.is_shifted for group in groups)
    zero_points = _zero_points(module, bits, block) if is_shifted else None
    zero_points = zero_points if zero_points is not None and zero_points.any() else None
    is_reordered = module.has("weight_g_idx") or all(group.is_reordered for group in groups)
    table = module.group_table("weight_g_idx", block[1]) if is_reordered else block[1]

    def levels(rows: slice) -> NDArray[np.int8]:
        own = stored.array()[rows]
        return centred(unpacked(own, bits, inputs), bits) if is_packed else np.array(own)

    def numbers() -> Numbers:
        zeros: Any = None if zero_points is None else fp8.by_row(zero_points, block, outputs)
        return with_zero_points(fp8.by_row(scales.array(), block, outputs), zeros)

    return Matrix(module.shape, bits, table, levels, numbers, is_shifted=zero_points is not None)


def _zero_points(module: Module, bits: int, block: fp8.Block) -> NDArray[np.int8]:
    if module.peek("weight_zero_point").type in BYTES:
        return np.array(module.take("weight_zero_point", module.peek("weight_scale").shape, BYTES).array())
    rows, columns = map(ceil_div, module.shape, block)
    words = module.take("weight_zero_point", (words_for(rows, bits), columns), WORDS).array()
    return centred(unpacked(words.T, bits, rows), bits).T  # these are packed along the outputs
