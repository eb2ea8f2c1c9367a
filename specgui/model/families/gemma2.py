"""Gemma 2: Gemma with norms after each block, windows in some layers, and soft caps."""

from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, Attention, Layer, ModelConfig
from specgui.model.config_values import Raw, count, optional
from specgui.model.families.gemma import Gemma


class Gemma2(Gemma):
    model_type = gguf_architecture = "gemma2"
    activation_key, layers_at_27b = "hidden_activation", 46
    defaults = Gemma.defaults | {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }
    names = LLAMA_NAMES | {
        "after_attention_norm": {"post_attention_layernorm": "post_attention_norm"},
        "mlp_norm": {"pre_feedforward_layernorm": "ffn_norm"},
        "after_mlp_norm": {"post_feedforward_layernorm": "post_ffw_norm"},
    }

    @classmethod
    def from_gguf(cls, raw: Raw) -> Raw:
        """Only the 27B model, known by its depth, does not scale its scores by the size of a head."""
        is_27b = raw["num_hidden_layers"] == cls.layers_at_27b
        return {
            "query_pre_attn_scalar": raw["hidden_size"] // raw["num_attention_heads"] if is_27b else raw["head_dim"]
        }

    def config(self) -> ModelConfig:
        return replace(super().config(), logit_cap=optional(self.raw, "final_logit_softcapping"))

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), post_norms=True)

    def mixer(self, index: int) -> Attention:
        return Attention(
            window=self.window(index, (index + 1) % count(self.raw, "sliding_window_pattern", 1) > 0),
            scale=(optional(self.raw, "query_pre_attn_scalar") or self.head_size) ** -0.5,
            score_cap=optional(self.raw, "attn_logit_softcapping"),
        )
