"""LFM2 and LFM3, in which most layers have a short convolution in place of attention."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import LLAMA_NAMES
from specgui.model.config_values import NotBuiltInError, Raw, by_layer, count, flag, positive
from specgui.model.families.base import Family
from specgui.model.layers import Attention, Convolution, Layer
from specgui.model.rope import Rope

OLDER_KEYS = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Lfm2(Family):
    model_type, multimodal_type, gguf_architecture = "lfm2", "lfm2_vl", "lfm2"
    defaults: Raw = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    }
    names = LLAMA_NAMES | {
        "attention_norm": {"operator_norm": "attn_norm"},
        "head_norm": {"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"},
        "attention_out": {"self_attn.out_proj": "attn_output"},
        "recurrent_in": {"conv.in_proj": "shortconv.in_proj"},
        "convolution": {"conv.conv": "shortconv.conv"},
        "recurrent_out": {"conv.out_proj": "shortconv.out_proj"},
        "mlp_norm": {"ffn_norm": "ffn_norm"},
        "gate_up": {"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up"},
        "down": {"feed_forward.w2": "ffn_down"},
        "norm": {"model.embedding_norm": "token_embd_norm"},
    }

    def __init__(self, raw: Raw) -> None:
        super().__init__(raw | {usual: raw[older] for older, usual in OLDER_KEYS.items() if older in raw})

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        kv_heads = by_layer(raw, "num_key_value_heads")
        kinds = raw.get("layer_types") or ["full_attention"] * len(kv_heads)
        return {
            "num_key_value_heads": max(kv_heads),
            "layer_types": [kind if heads else "conv" for kind, heads in zip(kinds, kv_heads, strict=True)],
            "block_auto_adjust_ff_dim": False,
        }

    def mixer(self, index: int) -> Attention | Convolution:
        listed, attending = self.raw.get("layer_types"), self.raw.get("full_attn_idxs")
        if listed[index] != "conv" if listed else attending is None or index in attending:
            return self.attention(index)
        if flag(self.raw, "conv_bias"):
            raise NotBuiltInError("conv_bias")
        return Convolution(self.whole_groups("hidden_size"), self.taps("conv_L_cache"))

    def attention(self, index: int) -> Attention:
        return Attention(qk_norm=True)

    def intermediate_size(self, index: int) -> int:
        raw, size = self.raw, super().intermediate_size(index)
        if not flag(raw, "block_auto_adjust_ff_dim"):
            return size
        if raw["block_ffn_dim_multiplier"] is None:
            return 2 * size // 3
        size, step = int(positive(raw, "block_ffn_dim_multiplier") * (2 * size // 3)), count(raw, "block_multiple_of")
        return -(-size // step) * step


class Lfm3(Lfm2):
    """LFM2 with windows, a gate on each attention head, and norms after each block."""

    model_type, multimodal_type, gguf_architecture = "lfm3", "lfm3_vl", "lfm3"
    defaults = Lfm2.defaults | {
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
        "block_auto_adjust_ff_dim": False,
    }
    names = Lfm2.names | {kind: LLAMA_NAMES[kind] for kind in ("head_norm", "attention_out")}
    names |= {
        "attention_gate": {"self_attn.gate_proj": "attn_gate"},
        "after_attention_norm": {"post_operator_norm": "post_attention_norm"},
        "after_mlp_norm": {"post_ffn_norm": "post_ffw_norm"},
        "norm": {"model.embedding_norm": "output_norm"},
    }

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        return super().from_gguf(raw, stems) | {
            "use_sandwich_norm": "blk.0.post_ffw_norm" in stems,
            "use_attention_gate": any(f"blk.{index}.attn_gate" in stems for index in range(len(raw["layer_types"]))),
        }

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), post_norms=flag(self.raw, "use_sandwich_norm"))

    def attention(self, index: int) -> Attention:
        is_local, has_gate = self.raw["layer_types"][index] == "sliding_attention", flag(self.raw, "use_attention_gate")
        return Attention(int(is_local), self.window(index), qk_norm=True, gate="heads" if has_gate else None)

    def ropes(self, context: int) -> tuple[Rope, ...]:
        return *super().ropes(context), self.window_rope(context)
