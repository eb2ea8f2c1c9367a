"""Qwen 2 to 3. They may have a window in their later layers."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import LLAMA_NAMES
from specgui.model.config_values import NotBuiltInError, Raw, count, flag
from specgui.model.families.base import Family, expert_names
from specgui.model.layers import Attention, Mlp


def require_normalized_router(raw: Raw) -> None:
    if not flag(raw, "norm_topk_prob"):
        raise NotBuiltInError("A router without norm_topk_prob")


class Qwen2(Family):
    model_type = gguf_architecture = "qwen2"
    defaults = {"sliding_window": 4096, "max_window_layers": 28}

    def mixer(self, index: int) -> Attention:
        if not flag(self.raw, "use_sliding_window"):
            return Attention()
        return Attention(window=self.window(index, index >= int(self.raw["max_window_layers"])))

    def biased(self) -> set[str]:
        return {"qkv"}  # whatever its config says


class Qwen3(Qwen2):
    """Qwen 2 with normed queries and keys in place of its biases."""

    model_type = gguf_architecture = "qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}
    biased = Family.biased

    def mixer(self, index: int) -> Attention:
        return replace(super().mixer(index), qk_norm=True)


class Qwen3Moe(Qwen3):
    """Qwen 3 with many small experts."""

    model_type, gguf_architecture, has_experts = "qwen3_moe", "qwen3moe", True
    defaults = {"sliding_window": 4096, "num_key_value_heads": 4, "moe_intermediate_size": 768}
    names = LLAMA_NAMES | expert_names("mlp.experts") | {"router": {"mlp.gate": "ffn_gate_inp"}}

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        return {"norm_topk_prob": True}  # as llama.cpp has it

    def mixer(self, index: int) -> Attention:
        return Attention(window=self.window(index) if flag(self.raw, "use_sliding_window") else 0, qk_norm=True)

    def mlp(self, index: int) -> Mlp:
        if self.raw.get("mlp_only_layers") or count(self.raw, "decoder_sparse_step", 1) > 1:
            raise NotBuiltInError("A mixture of experts with dense layers among them")
        require_normalized_router(self.raw)
        return self.with_experts(super().mlp(index))
