"""The transformer, defined once over a handful of operations.

The torch back end carries the operations out. The CPU back end records them, and replays the
record in C.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Protocol, TypeVar

from specgui.model.config import Layer, ModelConfig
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

    def rotate(self, qkv: Rows, rope: int) -> Rows:
        """Apply one of the config's `ropes` to the query and key heads."""

    def attend(self, qkv: Rows, layer: int, window: int, scale: float, cap: float) -> Rows:
        """Store each row's keys and values in its slot, then attend to the slots that it may see."""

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


def forward(
    ops: Operations[Rows],
    config: ModelConfig,
    adapted: Container[str] = (),
    part: Part | None = None,
    x: Rows | None = None,
) -> Rows:
    """`adapted` names the matrices that have LoRA weights. A `part` that starts late is given its input, `x`."""

    def project(x: Rows, kind: str, place: str = "", biased: Container[str] = ()) -> Rows:
        y = ops.linear(x, name := kind + place)
        if name in adapted:
            y = ops.add(y, ops.linear(ops.linear(x, f"{name}_lora_a"), f"{name}_lora_b"))
        return ops.bias(y, f"{name}_bias") if kind in biased else y

    def attention(x: Rows, layer: Layer, index: int) -> Rows:
        qkv, mixer = project(x, "qkv", f"_{index}", layer.biased), layer.mixer
        if mixer.qk_norm:
            qkv = ops.norm_heads(qkv, f"head_norm_{index}")
        if mixer.rope is not None:
            qkv = ops.rotate(qkv, mixer.rope)
        mixed = ops.attend(qkv, index, mixer.window, mixer.scale or config.head_size**-0.5, mixer.score_cap)
        return project(mixed, "attention_out", f"_{index}", layer.biased)

    def mlp(layer: Layer, place: str, x: Rows) -> Rows:
        gated = ops.gate(project(x, "gate_up", place, layer.biased), layer.mlp.gelu)
        return project(gated, "down", place, layer.biased)

    def feed_forward(x: Rows, layer: Layer, index: int) -> Rows:
        if not layer.mlp.experts:
            return mlp(layer, f"_{index}", x)
        experts = [partial(mlp, layer, f"_{index}_{expert}") for expert in range(layer.mlp.experts)]
        return ops.mix(x, project(x, "router", f"_{index}"), experts, layer.mlp.experts_per_token)

    part = part or Part.whole(config)
    if x is None:
        x = ops.embed("embedding", config.embedding_scale)
    for index in part.layers:
        layer = config.layers[index]
        for name, block in (("attention", attention), ("mlp", feed_forward)):
            y = block(ops.norm(x, f"{name}_norm_{index}"), layer, index)
            y = ops.sum_ranks(y) if config.shards > 1 else y
            x = ops.add(x, ops.norm(y, f"after_{name}_norm_{index}") if layer.post_norms else y)
    if not part.has_head:
        return x
    logits = project(ops.norm(ops.outputs(x), "norm"), head_name(config))
    return ops.cap(logits, config.logit_cap) if config.logit_cap else logits
