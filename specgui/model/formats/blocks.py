"""GGUF's quantized types, as levels and scales. The CPU kernels do the same in C, in `repack.h`."""

import numpy as np
from numpy.typing import NDArray

from specgui.model.weights import HALVED, SHIFTED, TABLED, Blocks, Packed, bits_of

UNQUANTIZED = ("F32", "F16", "BF16")
PACKINGS = {
    "Q8_0": 8,
    "Q4_0": 4,
    "Q5_0": 6,
    "Q4_1": 4 | SHIFTED,
    "Q4_K": 4 | SHIFTED,
    "Q5_1": 6 | SHIFTED,
    "Q5_K": 6 | SHIFTED,
    "Q6_K": 6 | HALVED,
    "MXFP4": 6 | TABLED,
}


def is_readable(kind: str) -> bool:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

    code = GGMLQuantizationType[kind]
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[code][1]), np.uint8), code)
    except NotImplementedError:
        return False
    return True


def values_of(blocks: Blocks) -> NDArray[np.float32]:
    from gguf import GGMLQuantizationType, dequantize

    with np.errstate(all="ignore"):
        values = dequantize(blocks.rows, GGMLQuantizationType[blocks.kind])
        return values if blocks.scale == 1 else values * np.float32(blocks.scale)


@np.errstate(all="ignore")
def packed_from(blocks: Blocks) -> Packed:
    """The gguf package gives only the values. With each group's scale, they give the levels back exactly."""
    kind, values = blocks.kind, values_of(blocks)
    packing, groups = PACKINGS.get(kind, 8), values.reshape(len(values), -1, 32)
    if kind in PACKINGS:
        scales = _scales(kind, blocks.rows).reshape(*groups.shape[:2], -1) * np.float32(blocks.scale)
    else:
        scales = (np.abs(groups).max(2, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    zero = 2 ** (bits_of(packing) - 1)
    if packing & SHIFTED:  # centre the levels, and move the shift to match
        scales[..., 1] += min(zero, 16) * scales[..., 0]
        steps = (groups - scales[..., 1:]) / scales[..., :1]
    else:
        steps = groups.reshape(*scales.shape, -1) / scales[..., None]
    levels = np.rint(np.nan_to_num(steps, posinf=0, neginf=0)).clip(-zero, zero - 1).astype(np.int8)
    return Packed(levels.reshape(values.shape), scales)


def _scales(kind: str, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Block by block: each group's scale, and then its lowest weight or its second scale."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
    from gguf.quants import Q4_K

    blocks = raw.reshape(-1, GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1])

    def halves(start: int, stop: int | None) -> NDArray[np.float32]:
        return np.ascontiguousarray(blocks[:, start:stop]).view(np.float16).astype(np.float32)

    if kind == "MXFP4":  # a power of 2, halved since the levels are doubled
        return np.exp2(blocks[:, :1].astype(np.float32) - 128)
    if kind == "Q6_K":
        return halves(-2, None) * blocks[:, -18:-2].view(np.int8)
    if kind in ("Q4_K", "Q5_K"):
        return (
            np.stack(Q4_K.get_scale_min(blocks[:, 4:16]), 2) * (halves(0, 4) * np.array([1, -1], np.float32))[:, None]
        )
    return halves(0, 4 if PACKINGS[kind] & SHIFTED else 2)
