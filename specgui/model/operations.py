"""The operations of which the transformer is made.

The torch back end carries them out. The CPU and Triton back ends record them, and replay the record: in C, or as a
CUDA graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from specgui.model.layers import Activation, Attention, Heads

Rows = TypeVar("Rows")
Squashing = Literal["none", "sigmoid", "silu", "gelu"]


@dataclass(frozen=True, eq=False)
class Permutation(Sequence[range]):
    """The order in which a weight takes its inputs, as stretches of one column each."""

    weight: str
    columns: NDArray[np.integer]

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, place: Any) -> Any:
        return range(column := self.columns.item(place), column + 1)


class Operations(Protocol[Rows]):
    """Each acts on the rows of one flat batch. Weights are named as in `weights_of`."""

    def embed(self, weight: str, scale: float) -> Rows: ...

    def patch(self, x: Rows) -> Rows:
        """With pictures' embeddings in the rows that carry them."""

    def norm(self, x: Rows, weight: str, stretch: int = 0) -> Rows:
        """RMSNorm, of each stretch of a row: by default, of the weight's length. A short weight is repeated."""

    def norm_heads(self, qkv: Rows, heads: Heads, weight: str, values_too: bool) -> Rows:
        """RMSNorm on each query and key head. That of the values has no weights."""

    def linear(self, x: Rows, weight: str) -> Rows: ...

    def bias(self, x: Rows, weight: str) -> Rows: ...

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def multiply(self, x: Rows, y: Rows, squashing: Squashing) -> Rows:
        """By a function of `y`. If that is narrower, each of its values serves a stretch of `x`."""

    def scale(self, x: Rows, factor: float | str) -> Rows:
        """By a number, or by a weight that holds one."""

    def columns(self, x: Rows, stretches: Sequence[range]) -> Rows:
        """Side by side."""

    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        """Side by side."""

    def keep(self, x: Rows, table: int) -> None:
        """Put each row in its slot, in the table for one of the config's `kept_states`."""

    def rotate(self, qkv: Rows, heads: Heads, rope: int) -> Rows:
        """Apply one of the config's `ropes` to the query and key heads, at each row's position and any offsets."""

    def store(self, qkv: Rows, layer: int) -> None:
        """Put each row's keys and values in its slot."""

    def attend(self, qkv: Rows, layer: int, mixer: Attention, sinks: str | None, chosen: Rows | None) -> Rows:
        """To that layer's keys in the slots that each row may see, which include its own. `mixer` has its scale."""

    def pool(self, keys: Rows, layer: int) -> Rows:
        """Put each row's key for the indexer in its slot. A row that ends a block gets the mean of the block's."""

    def choose(self, queries: Rows, keys: Rows, layer: int) -> Rows:
        """Put the key of each row that ends a block in place of its own, and give the indexer's choice for `attend`."""

    def convolve(self, inputs: Rows, layer: int, weight: str) -> Rows:
        """The layer's channels, over each row and those before it. For DeltaNet, through SiLU.

        Like `delta_rule`, it goes on from a segment's `start`, and writes its part of the `saves`.
        """

    def delta_rule(self, qkv: Rows, inputs: Rows, layer: int, decay: str) -> Rows: ...

    def remember(self, inputs: Rows, layer: int) -> None:
        """Keep the rows that need logits, until the next pass."""

    def recall(self, layer: int) -> Rows:
        """What was remembered of the outputs that the batch has in place of tokens."""

    def gate(self, gate_up: Rows, activation: Activation) -> Rows:
        """The activation of the first half, times the second."""

    def mix(self, x: Rows, scores: Rows, experts: Sequence[Callable[[Rows], Rows]], per_token: int) -> Rows:
        """For each row, the sum of its best-scoring experts, weighted by a softmax over them.

        They differ only in their weights, so a back end may record the first for all.
        """

    def sum_ranks(self, x: Rows) -> Rows:
        """Add up the shares of all tensor-parallel ranks."""

    def outputs(self, x: Rows) -> Rows:
        """Keep the rows that need logits."""

    def cap(self, x: Rows, limit: float) -> Rows:
        """Squeeze to within the limit, by tanh."""
