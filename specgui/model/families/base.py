"""What most families have in common. Each overrides only where it differs."""

from specgui.model.config import LLAMA_NAMES, Attention, Layer, Mlp, ModelConfig, TensorNames
from specgui.model.config_values import NotBuiltInError, Raw, count, flag, positive
from specgui.model.rope import Rope, YarnScaling, read_rope


class Family:
    """Maps a config in the Hugging Face vocabulary onto layers. Other formats translate into that vocabulary."""

    model_type: str
    multimodal_type: str | None = None  # of a model that has this one as its `text_config`
    gguf_architecture: str | None = None
    gguf_pairs_rows = False  # whether the converter has put the rows that RoPE turns together side by side
    has_experts = False
    defaults: Raw = {}  # what transformers assumes where a config is silent
    names: TensorNames = LLAMA_NAMES

    def __init__(self, raw: Raw) -> None:
        self.raw = self.defaults | raw
        self.hidden_size, self.heads = count(self.raw, "hidden_size"), count(self.raw, "num_attention_heads", most=4096)
        self.head_size = count(self.raw, "head_dim", self.hidden_size // self.heads, most=4096)

    @classmethod
    def from_gguf(cls, raw: Raw) -> Raw:
        """What a GGUF file leaves unsaid."""
        return {}

    def config(self) -> ModelConfig:
        raw, kv_heads = self.raw, count(self.raw, "num_key_value_heads", self.heads)
        if self.heads % kv_heads or self.head_size % 2:
            raise ValueError("the heads must be of even size, and divide among the key-value heads")
        context = count(raw, "max_position_embeddings", 2048)
        ropes = self.ropes(context)
        return ModelConfig(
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

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), self.mlp(index), biased=frozenset(self.biased()))

    def mixer(self, index: int) -> Attention:
        return Attention()

    def mlp(self, index: int) -> Mlp:
        if (activation := self.activation()) not in ("silu", "swish", "gelu_pytorch_tanh"):
            raise NotBuiltInError(f"The activation {activation[:40]!r}")
        return Mlp(count(self.raw, "intermediate_size"), gelu=activation == "gelu_pytorch_tanh")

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
