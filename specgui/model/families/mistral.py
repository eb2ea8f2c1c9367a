"""Mistral, which is Llama with a sliding window; Mixtral; and Ministral 3."""

from dataclasses import replace

from specgui.model.config import LLAMA_NAMES
from specgui.model.config_values import Raw, count, optional
from specgui.model.families.base import Family, expert_names
from specgui.model.layers import Attention, Mlp
from specgui.model.rope import Rope


class Mistral(Family):
    model_type, multimodal_type = "mistral", "mistral3"
    defaults: Raw = {"sliding_window": 4096}

    def mixer(self, index: int) -> Attention:
        return Attention(window=self.window(index))


class Mixtral(Mistral):
    """Mistral with experts."""

    model_type, gguf_architecture = "mixtral", "llama"
    gguf_pairs_rows = has_experts = True
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}
    names = LLAMA_NAMES | expert_names("block_sparse_moe.experts", "w1", "w3", "w2")
    names |= {"router": {"block_sparse_moe.gate": "ffn_gate_inp"}}

    def mlp(self, index: int) -> Mlp:
        return self.with_experts(super().mlp(index))


class Ministral3(Mistral):
    """Mistral whose queries grow longer past its original context."""

    model_type, gguf_architecture, gguf_pairs_rows = "ministral3", "mistral3", True
    defaults = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def ropes(self, context: int) -> tuple[Rope, ...]:
        (rope,), values = super().ropes(context), self.rope_values()
        if rate := optional(values, "llama_4_scaling_beta"):
            rope = replace(rope, query_growth=(rate, count(values, "original_max_position_embeddings")))
        return (rope,)
