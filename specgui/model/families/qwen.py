"""Qwen 2 to 3. They may have a window in their later layers."""

from dataclasses import replace

from specgui.model.config import Attention
from specgui.model.config_values import flag
from specgui.model.families.base import Family


class Qwen2(Family):
    model_type = gguf_architecture = "qwen2"
    defaults = {"sliding_window": 4096, "max_window_layers": 28}

    def mixer(self, index: int) -> Attention:
        if not flag(self.raw, "use_sliding_window"):
            return Attention()
        return Attention(window=self.window(index, index >= int(self.raw["max_window_layers"])))

    def biased(self) -> set[str]:
        return {"qkv"}  # whatever its config says


class Qwen3(Qwen2):
    """Qwen 2 with normed queries and keys in place of its biases."""

    model_type = gguf_architecture = "qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}
    biased = Family.biased

    def mixer(self, index: int) -> Attention:
        return replace(super().mixer(index), qk_norm=True)
