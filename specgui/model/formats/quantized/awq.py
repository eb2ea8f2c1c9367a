"""AWQ in its usual layout, GEMM. A matrix is stored with a row for each input, and eight outputs in a word."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from specgui.model.config_values import Raw, count, unreadable
from specgui.model.formats.quantized.base import (
    WORDS,
    Matrix,
    Module,
    Numbers,
    Scheme,
    ceil_div,
    centred,
    unpacked,
    with_zero_points,
)


class Awq(Scheme):
    name, bits, is_shifted = "AWQ", 4, True

    def __init__(self, settings: Raw) -> None:
        super().__init__(settings)
        layouts = {str(settings.get(key) or "gemm").lower() for key in ("version", "format", "checkpoint_format")}
        if others := (layouts | {str(settings.get("backend")).lower()} & {"llm-awq"}) - {"gemm"}:
            raise unreadable(f"AWQ in the {min(others)[:40]} layout")
        if (bits := count(settings, "bits", count(settings, "w_bit", 4))) != 4:
            raise unreadable(f"{bits}-bit AWQ")
        self._size = int(settings.get("group_size") or settings.get("q_group_size") or 128)

    def matrix(self, module: Module) -> Matrix | None:
        if not module.has("qweight"):
            return None
        (outputs, inputs), size = module.shape, module.group_size("scales", 0, [self._size])
        words = module.take("qweight", (inputs, ceil_div(outputs, 8)), WORDS)
        scales = module.take("scales", (ceil_div(inputs, size), outputs))
        zeros = module.take("qzeros", (ceil_div(inputs, size), ceil_div(outputs, 8)), WORDS)

        def numbers() -> Numbers:
            return with_zero_points(scales.array().T, _rows(zeros.array(), slice(0, outputs)))

        return Matrix(module.shape, 4, size, lambda rows: _rows(words.array(), rows), numbers, is_shifted=True)


def _rows(words: NDArray[Any], rows: slice) -> NDArray[np.int8]:
    """A word has its four even outputs, and then its four odd ones."""
    own = words[:, rows.start // 8 : ceil_div(rows.stop, 8)]
    fields = unpacked(own, 4, 8 * own.shape[1]).reshape(len(own), -1, 2, 4)
    return centred(fields.transpose(1, 3, 2, 0).reshape(-1, len(own))[: rows.stop - rows.start], 4)
