"""MLX's affine quantization, as mlx-lm writes it."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, count, unreadable
from specgui.model.formats.checkpoint import FLOATS
from specgui.model.formats.quantized.base import (
    WORDS,
    Matrix,
    Module,
    Numbers,
    Scheme,
    ceil_div,
    centred,
    unpacked,
    words_for,
)
from specgui.model.formats.stacks import Home
from specgui.model.layers import DeltaNet

WIDTHS, GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)
STACK = re.compile(r"(model\.layers\.\d+\.).*(?:switch_mlp|switch_glu|experts)\.(gate|up|down)_proj(\.\w+)")


class Mlx(Scheme):
    """Each matrix may have its own width and group size. Its shapes show them."""

    name, is_shifted = "MLX", True

    def __init__(self, settings: Raw) -> None:
        super().__init__(settings)
        for each in (settings, *(own for own in settings.values() if isinstance(own, dict))):
            if (mode := str(each.get("mode") or "affine")) != "affine":
                raise unreadable(f"MLX's {mode[:40]} mode")
        self.bits = count(settings, "bits", most=8)

    def renamed(self, homes: Mapping[str, Home], config: ModelConfig) -> dict[str, Home]:
        """mlx-lm stacks each layer's experts, and turns a convolution's taps to lie before its last axis."""
        found, folded = {}, set()
        for name, home in homes.items():
            if not ((match := STACK.fullmatch(name)) and len(home.shape) > 1 and home.shape[0] == config.experts):
                found[name] = replace(home, has_taps_first=home.shape[2:] == (1,) and "conv" in name)
                continue
            layer, kind, suffix = match.groups()
            ours = dict(zip(("gate", "up", "down"), [*config.names["gate_up"], *config.names["down"]], strict=True))
            factors = homes.get(factors_name := f"{layer}router.per_expert_scale")  # Gemma 4's, of each one's output
            if (
                factors
                and factors.shape == (config.experts,)
                and kind == "down"
                and {factors.type, home.type} <= {*FLOATS}
            ):
                folded.add(factors_name)
            else:
                factors = None
            for expert in range(config.experts):
                own = replace(home, expert=expert, factor=factors and replace(factors, expert=expert))
                found[layer + ours[kind].format(expert=expert) + suffix] = own
        return {name: home for name, home in found.items() if name not in folded}

    def adjusted(self, config: ModelConfig) -> ModelConfig:
        """mlx-lm adds the 1 to Qwen 3.5's norms as it converts them, though not to Gemma's. It drops the draft head."""
        is_qwen = any(isinstance(mixer, DeltaNet) for mixer in config.recurrences.values())
        return replace(config, norm_offset=0, has_mtp=False) if is_qwen else config

    def matrix(self, module: Module) -> Matrix | None:
        if not module.has("scales"):
            return None
        outputs, inputs = module.shape
        bits, size = module.bits("weight", 1, WIDTHS), module.group_size("scales", 1, GROUP_SIZES)
        words = module.take("weight", (outputs, words_for(inputs, bits)), WORDS)
        scales, lowest = (module.take(suffix, (outputs, ceil_div(inputs, size))) for suffix in ("scales", "biases"))

        def levels(rows: slice) -> NDArray[np.int8]:
            return centred(unpacked(words.array()[rows], bits, inputs), bits)

        def numbers() -> Numbers:
            steps = scales.array().astype(np.float32)
            return Numbers(steps, lowest.array().astype(np.float32) + 2 ** (bits - 1) * steps)

        return Matrix(module.shape, bits, size, levels, numbers, is_shifted=True)
