"""The transformer, defined once over a handful of operations.

The torch back end carries the operations out. The CPU and Triton back ends record them, and replay the record: in C,
or as a CUDA graph.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from specgui.model.config import ModelConfig
from specgui.model.weights import Part, head_name

Rows = TypeVar("Rows")


class Operations(Protocol[Rows]):
    """Each acts on the rows of one flat batch. Weights are named as in `weights_of`."""

    def embed(self, weight: str, scale: float) -> Rows: ...

    def norm(self, x: Rows, weight: str) -> Rows:
        """RMSNorm."""

    def norm_heads(self, qkv: Rows, weight: str) -> Rows:
        """RMSNorm on each query and key head."""

    def linear(self, x: Rows, weight: str) -> Rows: ...

    def bias(self, x: Rows, weight: str) -> Rows: ...

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        """Side by side."""

    def keep(self, x: Rows, table: int) -> None:
        """Put each row in its slot, in the table for one of the config's `kept_states`."""

    def rotate(self, qkv: Rows, rope: int) -> Rows:
        """Apply one of the config's `ropes` to the query and key heads."""

    def store(self, qkv: Rows, layer: int) -> None:
        """Put each row's keys and values in its slot."""

    def attend(self, qkv: Rows, layer: int, window: int, scale: float, cap: float, causal: bool) -> Rows:
        """To the slots that each row may see, which include its own."""

    def gate(self, gate_up: Rows, gelu: bool) -> Rows:
        """The activation of the first half, times the second."""

    def mix(self, x: Rows, scores: Rows, experts: Sequence[Callable[[Rows], Rows]], per_token: int) -> Rows:
        """For each row, the sum of its best-scoring experts, weighted by a softmax over them."""

    def sum_ranks(self, x: Rows) -> Rows:
        """Add up the shares of all tensor-parallel ranks."""

    def outputs(self, x: Rows) -> Rows:
        """Keep the rows that need logits."""

    def cap(self, x: Rows, limit: float) -> Rows:
        """Squeeze to within the limit, by tanh."""


class Transformer(Generic[Rows]):
    """The parts of a layer, from which draft heads are made too. `adapted` names the matrices with LoRA weights."""

    def __init__(self, ops: Operations[Rows], config: ModelConfig, adapted: Container[str] = ()) -> None:
        self.ops, self.config, self.adapted = ops, config, adapted

    def layer(self, x: Rows, index: int) -> Rows:
        mixed = self.attention(self.ops.norm(x, f"attention_norm_{index}"), index)
        return self.with_mlp(self._joined(x, mixed, "attention", index), index)

    def with_mlp(self, x: Rows, index: int) -> Rows:
        return self._joined(x, self._feed_forward(self.ops.norm(x, f"mlp_norm_{index}"), index), "mlp", index)

    def attention(self, x: Rows, index: int) -> Rows:
        layer, qkv = self.config.layers[index], self.stored_qkv(x, index)
        mixer, scale = layer.mixer, layer.mixer.scale or self.config.head_size**-0.5
        mixed = self.ops.attend(qkv, index, mixer.window, scale, mixer.score_cap, mixer.causal)
        return self._project(mixed, "attention_out", f"_{index}", layer.biased)

    def stored_qkv(self, x: Rows, index: int) -> Rows:
        layer = self.config.layers[index]
        qkv = self._project(x, "qkv", f"_{index}", layer.biased)
        if layer.mixer.qk_norm:
            qkv = self.ops.norm_heads(qkv, f"head_norm_{index}")
        if layer.mixer.rope is not None:
            qkv = self.ops.rotate(qkv, layer.mixer.rope)
        self.ops.store(qkv, index)
        return qkv

    def logits(self, normed: Rows) -> Rows:
        logits = self._project(normed, head_name(self.config))
        return self.ops.cap(logits, self.config.logit_cap) if self.config.logit_cap else logits

    def _project(self, x: Rows, kind: str, place: str = "", biased: Container[str] = ()) -> Rows:
        ops, name = self.ops, kind + place
        y = ops.linear(x, name)
        if name in self.adapted:
            y = ops.add(y, ops.linear(ops.linear(x, f"{name}_lora_a"), f"{name}_lora_b"))
        return ops.bias(y, f"{name}_bias") if kind in biased else y

    def _feed_forward(self, x: Rows, index: int) -> Rows:
        layer = self.config.layers[index]

        def mlp(place: str, x: Rows) -> Rows:
            gated = self.ops.gate(self._project(x, "gate_up", place, layer.biased), layer.mlp.gelu)
            return self._project(gated, "down", place, layer.biased)

        if not layer.mlp.experts:
            return mlp(f"_{index}", x)
        experts = [partial(mlp, f"_{index}_{expert}") for expert in range(layer.mlp.experts)]
        return self.ops.mix(x, self._project(x, "router", f"_{index}"), experts, layer.mlp.experts_per_token)

    def _joined(self, residual: Rows, y: Rows, name: str, index: int) -> Rows:
        y = self.ops.sum_ranks(y) if self.config.shards > 1 else y
        y = self.ops.norm(y, f"after_{name}_norm_{index}") if self.config.layers[index].post_norms else y
        return self.ops.add(residual, y)


def forward(
    ops: Operations[Rows],
    config: ModelConfig,
    adapted: Container[str] = (),
    part: Part | None = None,
    x: Rows | None = None,
) -> Rows:
    """A `part` that starts late is given its input, `x`."""

    def kept(x: Rows, entering: int) -> Rows:
        if entering in config.kept_states:
            ops.keep(x, config.kept_states.index(entering))
        return x

    model, part = Transformer(ops, config, adapted), part or Part.whole(config)
    if x is None:
        x = ops.embed("embedding", config.embedding_scale)
    for index in part.layers:
        x = model.layer(kept(x, index), index)
    if not part.has_head:
        return x
    return model.logits(ops.norm(ops.outputs(kept(x, config.layer_count)), "norm"))
