"""Mistral, which is Llama with a sliding window, and Mixtral."""

from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, Attention, Mlp
from specgui.model.config_values import Raw, count
from specgui.model.families.base import Family

EXPERT = "block_sparse_moe.experts.{expert}"


class Mistral(Family):
    model_type = "mistral"
    defaults: Raw = {"sliding_window": 4096}

    def mixer(self, index: int) -> Attention:
        return Attention(window=self.window(index))


class Mixtral(Mistral):
    """Mistral with experts."""

    model_type, gguf_architecture = "mixtral", "llama"
    gguf_pairs_rows = has_experts = True
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}
    names = LLAMA_NAMES | {
        "router": {"block_sparse_moe.gate": "ffn_gate_inp"},
        "gate_up": {f"{EXPERT}.w1": "ffn_gate", f"{EXPERT}.w3": "ffn_up"},
        "down": {f"{EXPERT}.w2": "ffn_down"},
    }

    def mlp(self, index: int) -> Mlp:
        experts = count(self.raw, "num_local_experts", most=256)
        per_token = count(self.raw, "num_experts_per_tok", most=experts)
        return replace(super().mlp(index), experts=experts, experts_per_token=per_token)
