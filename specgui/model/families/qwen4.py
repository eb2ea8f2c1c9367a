"""Qwen 4: Qwen 3.5 with several residual streams, and an indexer that chooses what each token attends to."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError, Raw, count
from specgui.model.families.qwen import require_normalized_router
from specgui.model.families.qwen3_5 import Qwen35, Qwen35Moe
from specgui.model.layers import Attention, DeltaNet, Indexer, Mlp


def _stream_names(block: str, stored: str, in_gguf: str) -> dict[str, dict[str, str]]:
    return {
        "norm" if block == "output" else f"{block}_norm": {f"{stored}.hc_norm": f"{in_gguf}_norm"},
        f"{block}_mix_down": {f"{stored}.input_mix_weight_down": f"{in_gguf}_down"},
        f"{block}_mix_up": {f"{stored}.input_mix_weight_up": f"{in_gguf}_up"},
        f"{block}_inject": {f"{stored}.block_inject_weight": f"{in_gguf}_inject"},
    }


NAMES = {
    **_stream_names("attention", "attn_hyper_connection", "hc_attn"),
    **_stream_names("mlp", "mlp_hyper_connection", "hc_ffn"),
    **_stream_names("output", "model.hyper_connection_mixer", "output_hc"),
    "index_queries": {"self_attn.indexer.q_proj": "indexer.q_proj"},
    "index_keys": {"self_attn.indexer.k_proj": "indexer.k_proj"},
    "index_queries_norm": {"self_attn.indexer.q_layernorm": "indexer.q_norm"},
    "index_keys_norm": {"self_attn.indexer.k_layernorm": "indexer.k_norm"},
}


class Qwen4(Qwen35):
    model_type, multimodal_type, gguf_architecture = "qwen4_text", "qwen4", "qwen4exp"
    attention_types = ("full_attention", "indexed_attention")
    defaults = Qwen35.defaults | {"hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 16, "indexer_head_dim": 256}
    defaults |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
    names = Qwen35.names | NAMES

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        """llama.cpp's gate is always a sigmoid."""
        if len(blocks := set(raw["compress_ratios"]) - {0}) != 1:
            raise ValueError("attention.compress_ratios must give the indexers one size of block")
        return super().from_gguf(raw, stems) | {"indexer_compress_ratio": max(blocks), "output_gate_type": "sigmoid"}

    def config(self) -> ModelConfig:
        if self.raw.get("ple_layer_ids"):
            raise NotBuiltInError("Qwen 4's table of n-grams (ple_layer_ids)")
        config, streams = super().config(), count(self.raw, "hc_count", most=16)
        if streams < 2 or not config.recurrences:
            raise NotBuiltInError("Qwen 4 with one residual stream, or with no linear attention,")
        self.whole_groups("hidden_size")
        # Its multi-token head is not of Qwen 3.5's kind.
        return replace(config, streams=streams, stream_rank=count(self.raw, "hc_lowrank"), has_mtp=False)

    def mixer(self, index: int) -> Attention | DeltaNet:
        if isinstance(mixer := super().mixer(index), Attention):
            return replace(mixer, indexer=self._indexer())
        if (gate := self.raw.get("output_gate_type") or "silu") not in ("sigmoid", "silu"):
            raise NotBuiltInError(f"The output gate {str(gate)[:40]!r}")
        return replace(mixer, gate="sigmoid" if gate == "sigmoid" else "silu")

    def _indexer(self) -> Indexer:
        size, block = self.whole_groups("indexer_head_dim", 256), count(self.raw, "indexer_compress_ratio", most=256)
        blocks, left_over = divmod(count(self.raw, "indexer_budget"), block)
        if left_over or size < self.rotated() or count(self.raw, "indexer_kv_heads", 1) > 1:
            raise ValueError(
                "the indexer must have one key head that holds RoPE's values, and a budget of whole blocks"
            )
        return Indexer(count(self.raw, "indexer_n_heads", most=64), size, block, blocks)


class Qwen4Moe(Qwen4, Qwen35Moe):
    model_type, multimodal_type = "qwen4_moe_text", "qwen4_moe"
    defaults = Qwen4.defaults | {"indexer_n_heads": 4, "norm_topk_prob": True}
    defaults |= {"num_experts": 512, "num_experts_per_tok": 10}
    names = Qwen35Moe.names | NAMES

    def mlp(self, index: int) -> Mlp:
        require_normalized_router(self.raw)
        return super().mlp(index)
