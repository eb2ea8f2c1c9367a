"""Phi-3: Mistral with fused tensors, and RoPE on part of each head."""

from specgui.model.config import LLAMA_NAMES
from specgui.model.config_values import positive
from specgui.model.families.mistral import Mistral


class Phi3(Mistral):
    model_type = gguf_architecture = "phi3"
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    names = LLAMA_NAMES | {"qkv": {"self_attn.qkv_proj": "attn_qkv"}, "gate_up": {"mlp.gate_up_proj": "ffn_up"}}

    def biased(self) -> set[str]:
        return set()

    def rotated(self) -> int:
        return max(2, int(self.head_size * positive(self.rope_values(), "partial_rotary_factor", 1, most=1)) // 2 * 2)
