"""Gemma: GELU, a scaled embedding, and norm weights that are stored less 1."""

from dataclasses import replace

from specgui.model.config import ModelConfig
from specgui.model.families.base import Family


class Gemma(Family):
    model_type = gguf_architecture = "gemma"
    defaults = {"head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
    activation_key = "hidden_act"

    def config(self) -> ModelConfig:
        return replace(super().config(), norm_offset=1, embedding_scale=self.hidden_size**0.5, overflows_float16=True)

    def activation(self) -> str:
        # Plain "gelu" is a slip in the first configs: the models were trained with tanh.
        named = str(self.raw.get(self.activation_key) or "gelu").strip().lower()
        return "gelu_pytorch_tanh" if named == "gelu" else named
