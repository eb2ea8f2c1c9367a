"""Granite: Llama with a factor on its embedding, its scores, what each block adds, and its logits."""

from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, ModelConfig
from specgui.model.config_values import NotBuiltInError, count, positive
from specgui.model.families.llama import Llama
from specgui.model.layers import Attention


class Granite(Llama):
    model_type = gguf_architecture = "granite"

    def config(self) -> ModelConfig:
        return replace(
            super().config(),
            embedding_scale=positive(self.raw, "embedding_multiplier", 1),
            residual_scale=positive(self.raw, "residual_multiplier", 1),
            logit_scale=1 / positive(self.raw, "logits_scaling", 1),
        )

    def mixer(self, index: int) -> Attention:
        return Attention(scale=positive(self.raw, "attention_multiplier", 1))


class DenseGranite4(Granite):
    """Granite 4's models without "h" in their names. They have the hybrids' config, but no Mamba and no experts."""

    model_type = "granitemoehybrid"
    names = LLAMA_NAMES | {"gate_up": {"shared_mlp.input_linear": ""}, "down": {"shared_mlp.output_linear": ""}}

    def mixer(self, index: int) -> Attention:
        if self.raw["layer_types"][index] not in ("attention", "full_attention") or self.raw["num_local_experts"]:
            raise NotBuiltInError("Granite with Mamba layers or experts")
        return replace(super().mixer(index), rope=0 if self.raw.get("position_embedding_type") == "rope" else None)

    def intermediate_size(self, index: int) -> int:
        return count(self.raw, "shared_intermediate_size")
