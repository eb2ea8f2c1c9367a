"""GPTQ, as AutoGPTQ and GPTQModel write it. A matrix is stored with a row for each few inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from specgui.model.config_values import Raw, count, flag, unreadable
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
    words_for,
)

WIDTHS = (2, 3, 4, 8)


class Gptq(Scheme):
    name = "GPTQ"

    def __init__(self, settings: Raw) -> None:
        super().__init__(settings)
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        layout = "marlin" if flag(settings, "is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2"):
            raise unreadable(f"GPTQ in the {layout[:40]} layout")
        if str(settings.get("pack_dtype") or "int32") != "int32":
            raise unreadable(f"GPTQ in words of {str(settings['pack_dtype'])[:40]}")
        if extra := next((key for key in ("rotation", "adapter") if settings.get(key)), None):
            raise unreadable(f"GPTQ's {extra}")
        # `dynamic` gives some matrices other settings. Their shapes show which, so its patterns are never run.
        stated = [settings, *(settings | (own or {}) for own in (settings.get("dynamic") or {}).values())]
        self._widths = {count(each, "bits", most=64) for each in stated}
        if others := self._widths - {*WIDTHS}:
            raise unreadable(f"{min(others)}-bit GPTQ")
        self._sizes = [int(each.get("group_size") or -1) for each in stated]
        self._is_symmetric = all(flag(each, "sym") for each in stated)
        self._is_reordered = all(flag(each, "desc_act") and not flag(each, "static_groups") for each in stated)
        self._is_less_one = layout == "gptq"  # the first version stores each zero point less 1
        self.bits, self.is_shifted = count(settings, "bits"), not self._is_symmetric

    def matrix(self, module: Module) -> Matrix | None:
        if not module.has("qweight"):
            return None
        outputs, inputs = module.shape
        bits, size = module.bits("qweight", 0, self._widths), module.group_size("scales", 0, self._sizes)
        words = module.take("qweight", (words_for(inputs, bits), outputs), WORDS)
        scales = module.take("scales", (ceil_div(inputs, size), outputs))
        zeros = module.take("qzeros", (ceil_div(inputs, size), words_for(outputs, bits)), WORDS)
        has_table = module.has("g_idx") or (self._is_reordered and size < inputs)
        groups = module.group_table("g_idx", size) if has_table else size
        is_shifted = bool(self._zero_points(zeros.array(), bits, outputs).any())
        if is_shifted and self._is_symmetric:  # as when a file is labelled with the wrong version
            raise module.fault("qzeros", "is off centre, so `sym` or `checkpoint_format` is wrong")

        def levels(rows: slice) -> NDArray[np.int8]:
            return centred(unpacked(words.array()[:, rows].T, bits, inputs), bits)

        def numbers() -> Numbers:
            zero_points = self._zero_points(zeros.array(), bits, outputs).T if is_shifted else None
            return with_zero_points(scales.array().T, zero_points)

        return Matrix(module.shape, bits, groups, levels, numbers, is_shifted)

    def _zero_points(self, words: NDArray[Any], bits: int, outputs: int) -> NDArray[np.int8]:
        if not self._is_less_one:
            return centred(unpacked(words, bits, outputs), bits)
        if bits == 3:
            return centred((unpacked(words, bits, outputs) + 1).astype(np.uint8) & np.uint8(7), bits)
        # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        ones = np.uint32(0xFFFFFFFF // (2**bits - 1))
        return centred(unpacked(words.view(np.uint32) + ones, bits, outputs), bits)
