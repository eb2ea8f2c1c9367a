"""Qwen 3.5 and its successors: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, ModelConfig
from specgui.model.config_values import NotBuiltInError, Raw, count, flag, positive
from specgui.model.families.base import Family
from specgui.model.families.qwen import Qwen3Moe
from specgui.model.layers import Attention, DeltaNet, Mlp


class Qwen35(Family):
    """Its RoPE has an axis for each of time, height and width, which text moves along together."""

    model_type, multimodal_type, gguf_architecture = "qwen3_5_text", "qwen3_5", "qwen35"
    attention_types: tuple[str, ...] = ("full_attention",)
    defaults = {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    names = LLAMA_NAMES | {
        "mlp_norm": {"post_attention_layernorm": "post_attention_norm"},
        "recurrent_in": {"linear_attn.in_proj_qkv": "attn_qkv"},
        "recurrent_steps": {"linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha"},
        "convolution": {"linear_attn.conv1d": "ssm_conv1d"},
        "decay": {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"},
        "recurrent_norm": {"linear_attn.norm": "ssm_norm"},
        "recurrent_gate": {"linear_attn.in_proj_z": "attn_gate"},
        "recurrent_out": {"linear_attn.out_proj": "ssm_out"},
    }

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        is_recurrent = (f"blk.{index}.ssm_out" in stems for index in range(count(raw, "num_hidden_layers", most=1024)))
        return {
            "layer_types": ["linear_attention" if it_is else "full_attention" for it_is in is_recurrent],
            "linear_value_head_dim": raw["linear_inner_size"] // raw["linear_num_value_heads"],
            "tiled_value_heads": True,
        }

    def config(self) -> ModelConfig:
        sections = self.rope_values().get("mrope_section") or self.raw.get("mrope_section") or (11, 11, 10)
        time, height, width = map(int, sections[:3])
        has_mtp = bool(self.raw.get("mtp_num_hidden_layers"))
        return replace(super().config(), norm_offset=1, has_mtp=has_mtp, rope_sections=(time, height, width))

    def mixer(self, index: int) -> Attention | DeltaNet:
        raw, listed = self.raw, self.raw.get("layer_types")
        is_due = (index + 1) % count(raw, "full_attention_interval") == 0
        if listed[index] in self.attention_types if listed else is_due:
            return Attention(qk_norm=True, gate="values")
        if listed and listed[index] != "linear_attention":
            raise NotBuiltInError(f"A layer of the type {str(listed[index])[:40]!r}")
        key_heads, value_heads = count(raw, "linear_num_key_heads"), count(raw, "linear_num_value_heads", most=1024)
        key_size, value_size = (self.whole_groups(f"linear_{side}_head_dim", 256) for side in ("key", "value"))
        if value_heads % key_heads or self.activation() == "gelu_pytorch_tanh":
            raise ValueError("the linear value heads must divide among their key heads, and use SiLU")
        channels, taps = 2 * key_heads * key_size + value_heads * value_size, self.taps("linear_conv_kernel_dim")
        return DeltaNet(channels, taps, key_heads, value_heads, key_size, value_size, flag(raw, "tiled_value_heads"))

    def rotated(self) -> int:
        return max(2, int(self.head_size * positive(self.rope_values(), "partial_rotary_factor", most=1)) // 2 * 2)


class Qwen35Moe(Qwen35):
    """With many small experts, and a shared one."""

    model_type, multimodal_type, gguf_architecture = "qwen3_5_moe_text", "qwen3_5_moe", "qwen35moe"
    has_experts = True
    names = Qwen35.names | {kind: Qwen3Moe.names[kind] for kind in ("router", "gate_up", "down")}
    names |= {
        "shared_gate_up": {
            "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
            "mlp.shared_expert.up_proj": "ffn_up_shexp",
        },
        "shared_down": {"mlp.shared_expert.down_proj": "ffn_down_shexp"},
        "shared_gate": {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"},
    }

    def intermediate_size(self, index: int) -> int:
        return count(self.raw, "moe_intermediate_size")

    def mlp(self, index: int) -> Mlp:
        shared_size = count(self.raw, "shared_expert_intermediate_size")
        return replace(self.with_experts(super().mlp(index)), shared_size=shared_size)
