"""What most families have in common. Each overrides only where it differs."""

from collections.abc import Container
from dataclasses import replace

from specgui.model.config import LLAMA_NAMES, ModelConfig, TensorNames
from specgui.model.config_values import NotBuiltInError, Raw, count, flag, positive
from specgui.model.layers import Attention, Convolution, Layer, Mlp
from specgui.model.rope import Rope, YarnScaling, read_rope

MOST_EXPERTS, MOST_TAPS = 512, 16


def expert_names(stem: str, *matrices: str) -> dict[str, dict[str, str]]:
    """`matrices` are the gate's, the up and the down projection's names within one expert."""
    gate, up, down = (f"{stem}.{{expert}}.{name}" for name in matrices or ("gate_proj", "up_proj", "down_proj"))
    return {"gate_up": {gate: "ffn_gate", up: "ffn_up"}, "down": {down: "ffn_down"}}


class Family:
    """Maps a config in the Hugging Face vocabulary onto layers. Other formats translate into that vocabulary."""

    model_type: str
    multimodal_type: str | None = None  # of a model that has this one as its `text_config`, unless that names another
    gguf_architecture: str | None = None
    gguf_pairs_rows = False  # whether the converter has put the rows that RoPE turns together side by side
    has_experts = False
    reads_per_layer_config = False
    reads_quantization: str | None = None  # a `quant_method`
    defaults: Raw = {}  # what transformers assumes where a config is silent
    names: TensorNames = LLAMA_NAMES

    def __init__(self, raw: Raw) -> None:
        self.raw = self.defaults | raw
        self.hidden_size, self.heads = count(self.raw, "hidden_size"), count(self.raw, "num_attention_heads", most=4096)
        self.head_size = count(self.raw, "head_dim", self.hidden_size // self.heads, most=4096)

    @classmethod
    def from_gguf(cls, raw: Raw, stems: Container[str]) -> Raw:
        """What a GGUF file leaves unsaid, or says in its own way. `stems` are its tensors' names, less any suffix."""
        return {}

    def config(self) -> ModelConfig:
        raw, kv_heads = self.raw, count(self.raw, "num_key_value_heads", self.heads)
        context = count(raw, "max_position_embeddings", 2048)
        ropes = self.ropes(context)
        config = ModelConfig(
            vocabulary=count(raw, "vocab_size"),
            hidden_size=self.hidden_size,
            layers=tuple(map(self.layer, range(count(raw, "num_hidden_layers", most=1024)))),
            heads=self.heads,
            kv_heads=kv_heads,
            head_size=self.head_size,
            # Qwen's cards add YaRN, and leave the length as it was.
            trained_context=max(context, ropes[0].reach) if isinstance(ropes[0].scaling, YarnScaling) else context,
            norm_epsilon=positive(raw, "rms_norm_eps", 1e-6),
            tied_head=flag(raw, "tie_word_embeddings"),
            ropes=ropes,
            unrotated=self.head_size - self.rotated(),
            names=self.names,
        )
        if not config.attentions:
            raise NotBuiltInError("A model with no attention layer")
        if any(heads.queries % heads.kv or heads.size % 2 for heads in config.cached_heads.values()):
            raise ValueError("the heads must be of even size, and divide among the key-value heads")
        return config

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), self.mlp(index), biased=frozenset(self.biased()))

    def mixer(self, index: int) -> Attention | Convolution:
        return Attention()

    def mlp(self, index: int) -> Mlp:
        if (activation := self.activation()) not in ("silu", "swish", "gelu_pytorch_tanh"):
            raise NotBuiltInError(f"The activation {activation[:40]!r}")
        return Mlp(self.intermediate_size(index), "gelu" if activation == "gelu_pytorch_tanh" else "silu")

    def intermediate_size(self, index: int) -> int:
        return count(self.raw, "intermediate_size")

    def with_experts(self, mlp: Mlp) -> Mlp:
        key = "num_local_experts" if self.raw.get("num_local_experts") else "num_experts"
        experts = count(self.raw, key, most=MOST_EXPERTS)
        return replace(
            mlp,
            intermediate_size=count(self.raw, "moe_intermediate_size", mlp.intermediate_size),
            experts=experts,
            experts_per_token=count(self.raw, "num_experts_per_tok", most=experts),
        )

    def taps(self, key: str) -> int:
        if (taps := count(self.raw, key, most=MOST_TAPS)) < 2:
            raise ValueError(f"{key} must be at least 2")
        return taps

    def whole_groups(self, key: str, most: int = 2**24) -> int:
        """A size that the kernels take only in multiples of 32."""
        if (size := count(self.raw, key, most=most)) % 32:
            raise NotBuiltInError(f"A {key} of {size}")
        return size

    def activation(self) -> str:
        return str(self.raw.get("hidden_act") or "silu").strip().lower()

    def biased(self) -> set[str]:
        return {"qkv", "attention_out"} if flag(self.raw, "attention_bias") else set()

    def window(self, index: int, usually: bool = True) -> int:
        """For families that have one. `usually` says whether this layer does, unless the config lists each."""
        if not self.raw.get("sliding_window"):
            return 0
        listed = self.raw.get("layer_types")
        return count(self.raw, "sliding_window") if (listed[index] == "sliding_attention" if listed else usually) else 0

    def rotated(self) -> int:
        """transformers rotates most families' heads whole, whatever their config says."""
        return self.head_size

    def ropes(self, context: int) -> tuple[Rope, ...]:
        return (read_rope(self.rope_values(), context, self.rotated()),)

    def window_rope(self, context: int) -> Rope:
        """For families whose windows have a second one."""
        given = (self.raw.get("rope_parameters") or {}).get("sliding_attention", {})
        return read_rope({"rope_theta": self.raw.get("rope_local_base_freq")} | given, context, self.head_size)

    def rope_values(self) -> Raw:
        # transformers 5 writes rope_parameters. Older versions wrote rope_theta and rope_scaling, and model cards
        # still say to add the latter, so it wins.
        parameters: Raw = self.raw.get("rope_parameters") or {}
        given: Raw = parameters.get("full_attention", parameters)
        values = {key: given.get(key, self.raw.get(key)) for key in ("rope_theta", "partial_rotary_factor")}
        values |= self.raw.get("rope_scaling") or given
        if original := self.raw.get("original_max_position_embeddings"):
            values["original_max_position_embeddings"] = original
        return values
