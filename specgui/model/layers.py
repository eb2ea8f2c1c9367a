"""The description of one layer: its mixer, which carries information from token to token, and its MLP."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# Of an MLP's gates. "clamped" is gpt-oss's: a steeper SiLU of at most 7, by which values within 7, plus 1, are gated.
Activation = Literal["silu", "gelu", "clamped"]


class Heads(NamedTuple):
    """How a row of queries, keys and values divides."""

    queries: int
    kv: int
    size: int
    rotated: int  # values at the start of each that RoPE turns


@dataclass(frozen=True)
class Indexer:
    """Chooses the blocks of earlier tokens that a row attends to, besides its own unfinished one.

    A block has one key, made from the mean of its tokens'. Its score sums the heads' products that are above 0.
    """

    heads: int
    size: int
    block: int  # tokens
    budget: int  # blocks


@dataclass(frozen=True)
class Attention:
    rope: int | None = 0  # which of the model's `ropes`, if any
    window: int = 0  # tokens that it sees, with its own; 0 for all
    qk_norm: bool = False  # on each query and key head
    scale: float | None = None  # of scores, if not 1 over the root of the head size
    score_cap: float = 0
    causal: bool = True  # if not, a row also sees the rest of its chain in the batch
    sees_whole_pictures: bool = False  # if so, a picture's rows also see its later ones
    head_size: int = 0  # these two, where they are not the model's
    kv_heads: int = 0
    value_norm: bool = False  # with `qk_norm`, and with no weights
    keys_as_values: bool = False  # as they are before any norm or RoPE
    lender: int | None = None  # an earlier layer, whose keys and values this one reads in place of its own
    # A sigmoid on its output: for each value, projected with its head's queries; or for each head, by its own matrix.
    gate: Literal["values", "heads"] | None = None
    sinks: bool = False  # a learned score for each head, which takes a share of the softmax and adds nothing
    indexer: Indexer | None = None


@dataclass(frozen=True)
class Convolution:
    """A short causal one, channel by channel, between two gates."""

    channels: int
    taps: int

    @property
    def inputs(self) -> int:
        """Values of each token, from which the state moves on."""
        return self.channels

    @property
    def history(self) -> int:
        """The first values of a state: the inputs to the convolution of the last tokens, oldest first."""
        return (self.taps - 1) * self.channels

    @property
    def state_size(self) -> int:
        return self.history


@dataclass(frozen=True)
class DeltaNet(Convolution):
    """Gated DeltaNet. Queries, keys and values pass through the convolution. Each value head then has a matrix from
    keys to values, which decays, and is corrected towards each new pair."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    is_tiled: bool = False  # whether value heads take the key heads in turn, as in a GGUF, and not in runs
    gate: Literal["silu", "sigmoid"] = "silu"  # on its output

    @property
    def inputs(self) -> int:
        """After the channels come each head's strength of correction, and then each one's step of decay."""
        return self.channels + 2 * self.value_heads

    @property
    def state_size(self) -> int:
        return self.history + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Mlp:
    intermediate_size: int
    activation: Activation = "silu"
    experts: int = 0  # 0 if it is dense
    experts_per_token: int = 0
    shared_size: int = 0  # of a further expert, which every token uses
    sharing: Literal["gated", "normed"] = "gated"  # it has a gate, as Qwen's; or each side has its norms, as Gemma's


@dataclass(frozen=True)
class Layer:
    mixer: Attention | Convolution
    mlp: Mlp
    post_norms: bool = False  # after the mixer and the MLP, as well as before
    biased: frozenset[str] = frozenset()  # kinds of matrix
    is_scaled: bool = False  # its whole output, by a learned number
