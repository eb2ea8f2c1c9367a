"""Gemma 3: Gemma 2 with normed queries and keys in place of its caps, and a second RoPE for its windows."""

from dataclasses import replace

from specgui.model.config import Attention
from specgui.model.families.gemma2 import Gemma2
from specgui.model.rope import Rope, read_rope


class Gemma3(Gemma2):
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
        (rope,), parameters = super().ropes(context), self.raw.get("rope_parameters") or {}
        local = {"rope_theta": self.raw.get("rope_local_base_freq")} | parameters.get("sliding_attention", {})
        # Its trained length counts its linear factor already.
        return rope if rope.scaling else replace(rope, reach=0), read_rope(local, context, self.head_size)
