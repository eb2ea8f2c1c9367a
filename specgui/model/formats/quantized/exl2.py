"""exllamav2's EXL2. A matrix's inputs are sorted by importance, and cut into groups that each have their own width."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from specgui.model.config_values import Raw, positive
from specgui.model.formats.quantized.base import INDICES, WORDS, Matrix, Module, Numbers, Scheme, centred, unpacked

WIDTHS = (2, 3, 4, 5, 6, 8)


class Exl2(Scheme):
    name, is_proven = "EXL2", False

    def __init__(self, settings: Raw) -> None:
        super().__init__(settings)
        self.bits = positive(settings, "bits", 4, most=16)  # a mean, which early files do not state

    @property
    def label(self) -> str:
        return super().label if self.settings.get("bits") else self.name

    def matrix(self, module: Module) -> Matrix | None:
        if not module.has("q_weight"):
            return None
        outputs, inputs = module.shape
        padded, height, count = outputs + -outputs % 32, module.size("q_weight", 0), module.size("q_scale", 0)
        words = module.take("q_weight", (height, padded), WORDS)
        roots, peaks = module.take("q_scale", (count, padded // 8), WORDS), module.take("q_scale_max", (count,))
        widths, starts = module.take("q_groups", (2 * count,), INDICES).array().astype(np.int64).reshape(-1, 2).T
        heights = np.diff(starts, append=height)
        if starts[0] or heights.min() < 1 or not np.isin(widths, WIDTHS).all() or (heights % widths).any():
            raise module.fault("q_groups", "does not describe groups of whole words")
        sizes, places = 32 * heights // widths, np.array(module.take("q_invperm", (inputs,), INDICES).array())
        if sizes.sum() != inputs:
            raise module.fault("q_groups", f"describes {sizes.sum()} inputs, not {inputs}")
        if not np.array_equal(np.sort(places), np.arange(inputs)):
            raise module.fault("q_invperm", "is not a permutation")
        module.skip("q_perm")  # its inverse

        def levels(rows: slice) -> NDArray[np.int8]:
            stretches, own = [], words.array()[:, rows].T
            for bits, run in groupby(range(count), widths.tolist().__getitem__):
                first, *_, last = [*run] * 2
                stretch = own[:, starts[first] : starts[last] + heights[last]]
                stretches.append(centred(unpacked(stretch, bits, sizes[first : last + 1].sum()), bits))
            return np.concatenate(stretches, 1).take(places, 1)

        def numbers() -> Numbers:
            """A scale is stored as its square root, in sixteenths of the root of its group's largest."""
            shares = (unpacked(roots.array(), 4, outputs).T + np.float32(1)) / 16
            return Numbers(shares**2 * peaks.array().astype(np.float32))

        groups = np.arange(count, dtype=np.int32).repeat(sizes)[places]
        return Matrix(module.shape, int(widths.max()), groups, levels, numbers, is_mixed=len(set(widths)) > 1)
