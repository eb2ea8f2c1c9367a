"""Gemma 1 to 3. All have GELU, a scaled embedding, and norm weights that are stored less 1."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, ModelConfig
from specgui.model.config_values import Raw, count, optional
from specgui.model.families.base import Family
from specgui.model.layers import Attention, Layer
from specgui.model.rope import Rope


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


class Gemma2(Gemma):
    """Gemma with norms after each block, windows in some layers, and soft caps."""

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
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        """Only the 27B model, known by its depth, does not scale its scores by the size of a head."""
        share, is_27b = raw["hidden_size"] // raw["num_attention_heads"], raw["num_hidden_layers"] == cls.layers_at_27b
        return {"query_pre_attn_scalar": share if is_27b else raw["head_dim"]}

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


class Gemma3(Gemma2):
    """Gemma 2 with normed queries and keys in place of its caps, and a second RoPE for its windows."""

    model_type, multimodal_type, gguf_architecture = "gemma3_text", "gemma3", "gemma3"
    layers_at_27b = 62
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": 0,
    }

    def mixer(self, index: int) -> Attention:
        mixer = super().mixer(index)
        return replace(mixer, rope=1 if mixer.window else 0, qk_norm=True, score_cap=0)

    def ropes(self, context: int) -> tuple[Rope, ...]:
        (rope,) = super().ropes(context)
        # Its trained length counts its linear factor already.
        return rope if rope.scaling else replace(rope, reach=0), self.window_rope(context)
