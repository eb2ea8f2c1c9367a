"""Gemma 4. Its full layers have larger heads than its windows. The small models have an embedding for each layer, and
their later layers reuse keys and values; one has experts beside its MLP."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError, Raw, by_layer, count, flag
from specgui.model.families.base import expert_names
from specgui.model.families.gemma import Gemma2
from specgui.model.layers import Attention, Layer, Mlp
from specgui.model.rope import Rope, read_rope

GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
NAMES = Gemma2.names | {
    "layer_scale": {"layer_scalar": "layer_output_scale.weight"},
    "layer_embedding": {"model.embed_tokens_per_layer": "per_layer_token_embd"},
    "layer_projection": {"model.per_layer_model_projection": "per_layer_model_proj"},
    "layer_input_norm": {"model.per_layer_projection_norm": "per_layer_proj_norm"},
    "input_gate": {"per_layer_input_gate": "inp_gate"},
    "input_out": {"per_layer_projection": "proj"},
    "after_input_norm": {"post_per_layer_input_norm": "post_norm"},
}
# The formats' readers multiply each expert's down projection by its `per_expert_scale`.
WITH_EXPERTS = expert_names("experts") | {
    "shared_gate_up": NAMES["gate_up"],
    "shared_down": NAMES["down"],
    "router": {"router.proj": "ffn_gate_inp"},
    "router_norm": {"router.scale": "ffn_gate_inp.scale"},
    "after_shared_norm": {"post_feedforward_layernorm_1": "post_ffw_norm_1"},
    "experts_norm": {"pre_feedforward_layernorm_2": "pre_ffw_norm_2"},
    "after_experts_norm": {"post_feedforward_layernorm_2": "post_ffw_norm_2"},
}


class Gemma4(Gemma2):
    model_type, multimodal_type, gguf_architecture = "gemma4_text", "gemma4", "gemma4"
    defaults = {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "rope_parameters": {"full_attention": GLOBAL_ROPE},
    }
    reads_per_layer_config = True

    def __init__(self, raw: Raw) -> None:
        super().__init__({"num_experts_per_tok": raw.get("top_k_experts")} | raw)
        self.layer_count = count(self.raw, "num_hidden_layers", most=1024)
        self.first_borrower = self.layer_count - int(self.raw.get("num_kv_shared_layers") or 0)

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        full = [index for index, kind in enumerate(raw["layer_types"]) if kind == "full_attention"]
        kv_heads, sizes = (by_layer(raw, key) for key in ("num_key_value_heads", "intermediate_size"))
        return {
            "head_dim": raw["local_head_dim"],
            "num_key_value_heads": kv_heads[0],
            "per_layer_config": {i: {"head_dim": raw["head_dim"], "num_key_value_heads": kv_heads[i]} for i in full},
            "intermediate_size": sizes[0],
            "use_double_wide_mlp": sizes[-1] > sizes[0],
            "attention_k_eq_v": f"blk.{full[0]}.attn_v" not in stems,
            "enable_moe_block": bool(raw.get("num_local_experts")),
            "hidden_size_per_layer_input": raw.get("hidden_size_per_layer_input", 0),
            "rope_parameters": None,
        }

    def config(self) -> ModelConfig:
        config, key = super().config(), "hidden_size_per_layer_input"
        if self.raw[key] and count(self.raw, "vocab_size_per_layer_input", config.vocabulary) != config.vocabulary:
            raise NotBuiltInError("A second vocabulary for the layers' embeddings")
        return replace(
            config,
            norm_offset=0,
            layer_input_size=self.whole_groups(key) if self.raw[key] else 0,
            names=NAMES | WITH_EXPERTS if config.experts else NAMES,
        )

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), is_scaled=True)

    def mixer(self, index: int) -> Attention:
        window, own = self._window_of(index), self._heads_of(index)
        lenders = [other for other in range(self.first_borrower) if self._window_of(other) == window]
        return Attention(
            rope=1 if window else 0,
            window=window,
            qk_norm=True,
            value_norm=True,
            scale=1,
            head_size=count(own, "head_dim", self.head_size, most=4096),
            kv_heads=count(own, "num_key_value_heads", count(self.raw, "num_key_value_heads")),
            keys_as_values=flag(self.raw, "attention_k_eq_v") and not window,
            lender=lenders[-1] if index >= self.first_borrower else None,
        )

    def intermediate_size(self, index: int) -> int:
        is_double = flag(self.raw, "use_double_wide_mlp") and index >= self.first_borrower
        return super().intermediate_size(index) * (2 if is_double else 1)

    def mlp(self, index: int) -> Mlp:
        dense = super().mlp(index)
        if not flag(self.raw, "enable_moe_block"):
            return dense
        return replace(self.with_experts(dense), shared_size=dense.intermediate_size, sharing="normed")

    def ropes(self, context: int) -> tuple[Rope, ...]:
        size = count(self._heads_of(self.layer_count - 1), "head_dim", self.head_size)
        return read_rope(self.rope_values(), context, size), self.window_rope(context)

    def _window_of(self, index: int) -> int:
        return self.window(index, (index + 1) % 6 > 0) if index < self.layer_count - 1 else 0

    def _heads_of(self, index: int) -> Raw:
        """What a full layer has otherwise than the model. transformers now lists that layer by layer."""
        if self._window_of(index):
            return {}
        if (listed := self.raw.get("per_layer_config")) is None:
            kv_heads = self.raw.get("num_global_key_value_heads") if flag(self.raw, "attention_k_eq_v") else None
            return {"head_dim": self.raw["global_head_dim"], "num_key_value_heads": kv_heads}
        first, *others = (own for _, own in listed.items() or [(0, {})])
        full = {index for index in range(self.layer_count) if not self._window_of(index)}
        is_usual = first.keys() <= {"head_dim", "num_key_value_heads"} and all(own == first for own in others)
        if listed and not (is_usual and set(map(int, listed)) == full):
            raise NotBuiltInError("This per_layer_config")
        return first
