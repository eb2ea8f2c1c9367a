"""Qwen 2 and 2.5: biases on queries, keys and values, and an optional window in the later layers."""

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
