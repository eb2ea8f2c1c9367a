"""A model's shape: what all its layers share, and a description of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from specgui.model.rope import ListedScaling, Rope

# For each of the transformer's weights, the tensors that are stacked to make it: Hugging Face's name, and GGUF's.
TensorNames = Mapping[str, Mapping[str, str]]
LLAMA_NAMES: dict[str, Mapping[str, str]] = {
    "embedding": {"model.embed_tokens": "token_embd"},
    "attention_norm": {"input_layernorm": "attn_norm"},
    "qkv": {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
    "head_norm": {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    "attention_out": {"self_attn.o_proj": "attn_output"},
    "mlp_norm": {"post_attention_layernorm": "ffn_norm"},
    "gate_up": {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up"},
    "down": {"mlp.down_proj": "ffn_down"},
    "norm": {"model.norm": "output_norm"},
    "head": {"lm_head": "output"},
}


@dataclass(frozen=True)
class Attention:
    rope: int | None = 0  # which of the model's `ropes`, if any
    window: int = 0  # tokens that it sees, with its own; 0 for all
    qk_norm: bool = False  # on each query and key head
    scale: float | None = None  # of scores, if not 1 over the root of the head size
    score_cap: float = 0
    causal: bool = True  # if not, a row also sees the rest of its chain in the batch


@dataclass(frozen=True)
class Mlp:
    intermediate_size: int
    gelu: bool = False  # or else SiLU
    experts: int = 0  # 0 if it is dense
    experts_per_token: int = 0


@dataclass(frozen=True)
class Layer:
    mixer: Attention  # what carries information from one token to another
    mlp: Mlp
    post_norms: bool = False  # after the mixer and the MLP, as well as before
    biased: frozenset[str] = frozenset()  # kinds of matrix


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden_size: int
    layers: tuple[Layer, ...]
    heads: int
    kv_heads: int
    head_size: int
    trained_context: int
    norm_epsilon: float = 1e-5
    tied_head: bool = False
    ropes: tuple[Rope, ...] = (Rope(),)  # the first is the one that a longer context stretches
    unrotated: int = 0  # values at the end of each head that RoPE leaves alone
    norm_offset: float = 0  # added to norm weights as they are read
    embedding_scale: float = 1
    logit_cap: float = 0
    overflows_float16: bool = False  # whether its activations pass 65,504
    names: TensorNames = field(default_factory=LLAMA_NAMES.copy)
    kept_states: tuple[int, ...] = ()  # layers whose input is kept in each slot, for a draft head to read
    shards: int = 1  # above 1, the heads and the MLPs here are one rank's share

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def rotated(self) -> int:
        return self.head_size - self.unrotated

    @property
    def rope(self) -> Rope:
        return self.ropes[0]

    @property
    def window(self) -> int:
        """Of the layers that have one. The torch back end makes one mask for them all."""
        (size,) = {layer.mixer.window for layer in self.layers} - {0} or {0}
        return size

    @property
    def experts(self) -> int:
        return max(layer.mlp.experts for layer in self.layers)

    @property
    def plain_context(self) -> int:
        """The longest trained context that needs neither stretching nor LongRoPE's long factors."""
        scaling = self.rope.scaling
        if isinstance(scaling, ListedScaling) and scaling.short != scaling.long:
            return min(self.trained_context, scaling.original_context)
        return self.trained_context

    def stretched(self, context: int, scale: float, alpha: float | None) -> "ModelConfig":
        """Adjust RoPE for a context. Unless `alpha` is given, theta rises only for what no factor provides for."""
        rope = self.rope if scale == 1 else self.rope.with_factor(scale)
        if alpha is None:
            provided = max(self.trained_context, self.rope.reach) * rope.factor / self.rope.factor
            alpha = rope.alpha_for(context / provided)
        theta = rope.theta * alpha ** (self.rotated / max(1, self.rotated - 2))
        return replace(self, ropes=(replace(rope, theta=theta), *self.ropes[1:]))

    def with_mlps(self, change: Callable[[Mlp], Mlp]) -> "ModelConfig":
        return replace(self, layers=tuple(replace(layer, mlp=change(layer.mlp)) for layer in self.layers))

    def cache_values(self, slots: int) -> int:
        return 2 * self.layer_count * self.kv_heads * self.head_size * slots

    def state_values(self, slots: int) -> int:
        return len(self.kept_states) * self.hidden_size * slots
