"""Llama 2 and 3, and the many models of their shape, such as SmolLM2. Mistral's GGUF files claim it too."""

from specgui.model.config_values import flag
from specgui.model.families.base import Family


class Llama(Family):
    model_type = gguf_architecture = "llama"
    gguf_pairs_rows = True

    def biased(self) -> set[str]:
        return super().biased() | ({"gate_up", "down"} if flag(self.raw, "mlp_bias") else set())
