"""Qwen 3: Qwen 2 with normed queries and keys in place of its biases."""

from dataclasses import replace

from specgui.model.config import Attention
from specgui.model.families.base import Family
from specgui.model.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_type = gguf_architecture = "qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}
    biased = Family.biased

    def mixer(self, index: int) -> Attention:
        return replace(super().mixer(index), qk_norm=True)
