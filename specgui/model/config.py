"""A model's shape: what all its layers share, and a description of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from specgui.model.layers import Attention, Convolution, Heads, Indexer, Layer, Mlp
from specgui.model.operations import Permutation
from specgui.model.rope import ListedScaling, Rope

# For each of the transformer's weights, the tensors that are stacked to make it: Hugging Face's name, and GGUF's.
# Each lacks its `.weight`, unless its kind is among `weights.BARE_KINDS`.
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


REMEMBERED_ROWS = 64  # outputs of a pass whose inputs to recurrent layers are kept: as many as can be guesses
FEWEST_CELLS, MOST_CELLS = 8, 256
WINDOWS_KEPT = 4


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
    residual_scale: float = 1  # of what each mixer and MLP adds
    logit_scale: float = 1
    logit_cap: float = 0
    layer_input_size: int = 0  # of an embedding for each layer, which that layer gates and adds
    streams: int = 1  # residual ones, side by side. Each mixer and MLP reads a gated mean of them, and adds to each
    stream_rank: int = 0  # of those gates' projection
    expert_packing: int = 0  # if the config says that the experts are stored quantized
    # For matrices that were quantized with their inputs sorted. A source then gives their columns in that order.
    input_orders: Mapping[str, Permutation] = field(default_factory=dict)
    has_mtp: bool = False  # a multi-token head among its tensors
    overflows_float16: bool = False  # whether its activations pass 65,504
    names: TensorNames = field(default_factory=LLAMA_NAMES.copy)
    kept_states: tuple[int, ...] = ()  # layers whose input is kept in each slot, for a draft head to read
    window_slots: int = 0  # if set, layers with a window have only so many slots, of their own
    rope_sections: tuple[int, ...] = ()  # if RoPE has axes: how many pairs follow time, height and width
    takes_pictures: bool = False  # whether rows may carry embeddings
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
        (size,) = {mixer.window for mixer in self.attentions.values()} - {0} or {0}
        return size

    @property
    def attentions(self) -> dict[int, Attention]:
        return {i: layer.mixer for i, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def recurrences(self) -> dict[int, Convolution]:
        return {i: layer.mixer for i, layer in enumerate(self.layers) if isinstance(layer.mixer, Convolution)}

    @property
    def indexers(self) -> dict[int, Indexer]:
        return {index: mixer.indexer for index, mixer in self.attentions.items() if mixer.indexer}

    @property
    def cached_heads(self) -> dict[int, Heads]:
        """Of each layer that stores keys and values."""
        return {index: self.heads_of(mixer) for index, mixer in self.attentions.items() if mixer.lender is None}

    @property
    def largest_head(self) -> int:
        return max(heads.size for heads in self.cached_heads.values())

    @property
    def largest_group(self) -> int:
        """Of query heads that share a key head."""
        return max(heads.queries // heads.kv for heads in self.cached_heads.values())

    @property
    def layers_stand_alone(self) -> bool:
        """Whether nothing but the residual stream passes from one to the next."""
        return not self.layer_input_size and len(self.cached_heads) == len(self.attentions)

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

    def heads_of(self, mixer: Attention) -> Heads:
        size = mixer.head_size or self.head_size
        return Heads(self.heads, mixer.kv_heads or self.kv_heads, size, size - self.unrotated)

    def angles(self, positions: int) -> list[NDArray[np.float32]]:
        """The table of each of the `ropes`. For indexers, one more: the first, at the start of each block."""
        sizes = {mixer.rope: self.heads_of(mixer).rotated for mixer in self.attentions.values()}
        tables = [rope.table(positions, sizes.get(index, self.rotated)) for index, rope in enumerate(self.ropes)]
        blocks = {indexer.block for indexer in self.indexers.values()}
        return tables + [tables[0][np.arange(positions) // block * block] for block in blocks]

    def rope_axes(self) -> NDArray[np.int32]:
        """For each pair that turns. The three axes take turns, and time has whatever pairs are left."""
        turns, axes = np.divmod(np.arange(self.rotated // 2), 3)
        return np.where(turns < np.take(self.rope_sections or (0, 0, 0), axes), axes, 0).astype(np.int32)

    def with_attentions(self, change: Callable[[Attention], Attention]) -> "ModelConfig":
        mixers = {index: change(mixer) for index, mixer in self.attentions.items()}
        layers = (replace(layer, mixer=mixers.get(index, layer.mixer)) for index, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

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
        return sum(2 * heads.kv * heads.size * self.slots_of(i, slots) for i, heads in self.cached_heads.items())

    def has_window_slots(self, layer: int) -> bool:
        return bool(self.window_slots and self.attentions[layer].window)

    def slots_of(self, layer: int, slots: int) -> int:
        return self.window_slots if self.has_window_slots(layer) else slots

    def with_window_slots(self, slots: int, rows: int) -> "ModelConfig":
        """Enough for a few long chats or many short ones, if that at least halves those layers' memory."""
        wanted = max(WINDOWS_KEPT * (self.window + rows), slots // 8)
        return (
            replace(self, window_slots=wanted) if self.window and 2 * wanted <= slots and not self.recurrences else self
        )

    def cells(self, slots: int) -> int:
        """How many recurrent states go with so many slots. They get half the memory of 16-bit keys and values."""
        size = 4 * sum(mixer.state_size for mixer in self.recurrences.values())
        return size and min(MOST_CELLS, max(FEWEST_CELLS, self.cache_values(slots) // size))

    def recurrent_values(self, slots: int) -> dict[int, int]:
        """The floats that each recurrent layer keeps: a state in each cell, and then the remembered rows."""
        cells = self.cells(slots)
        return {i: cells * mixer.state_size + REMEMBERED_ROWS * mixer.inputs for i, mixer in self.recurrences.items()}

    def state_values(self, slots: int) -> int:
        """What the slots hold besides keys and values: kept states, and indexers' keys."""
        return (len(self.kept_states) * self.hidden_size + sum(each.size for each in self.indexers.values())) * slots
