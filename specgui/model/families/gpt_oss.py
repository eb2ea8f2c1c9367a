"""gpt-oss: experts with a clamped gate, usually stored as MXFP4; attention sinks; and short windows."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, ModelConfig
from specgui.model.config_values import NotBuiltInError, Raw, positive
from specgui.model.families.base import Family, expert_names
from specgui.model.layers import Attention, Mlp
from specgui.model.weights import TABLED

GATE = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


class GptOss(Family):
    model_type, gguf_architecture, has_experts, reads_quantization = "gpt_oss", "gpt-oss", True, "mxfp4"
    defaults = GATE | {
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "attention_bias": True,
        "num_experts_per_tok": 4,
    }
    names = LLAMA_NAMES | expert_names("mlp.experts")
    names |= {
        "mlp_norm": {"post_attention_layernorm": "post_attention_norm"},
        "router": {"mlp.router": "ffn_gate_inp"},
        "sinks": {"self_attn.sinks": "attn_sinks.weight"},
    }

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        return {"rope_scaling": {"truncate": False} | raw["rope_scaling"]}  # early files do not say

    def config(self) -> ModelConfig:
        packing = 6 | TABLED if self.raw.get("quantization_config") else 0
        return replace(super().config(), expert_packing=packing, overflows_float16=True)

    def mixer(self, index: int) -> Attention:
        return Attention(window=self.window(index, index % 2 == 0), sinks=True)

    def mlp(self, index: int) -> Mlp:
        if other := next((key for key, usual in GATE.items() if positive(self.raw, key, usual) != usual), None):
            raise NotBuiltInError(f"A {other} other than {GATE[other]:g}")
        return self.with_experts(Mlp(self.intermediate_size(index), "clamped"))

    def biased(self) -> set[str]:
        return super().biased() | {"router", "gate_up", "down"}
