"""The transformer, defined once over the operations of `operations.py`."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Generic

from specgui.model.config import ModelConfig
from specgui.model.layers import Convolution, DeltaNet, Heads, Indexer
from specgui.model.operations import Operations, Rows, Squashing
from specgui.model.weights import Part, head_name


class Transformer(Generic[Rows]):
    """The parts of a layer, from which draft heads are made too. `adapted` names the matrices with LoRA weights."""

    def __init__(self, ops: Operations[Rows], config: ModelConfig, adapted: Container[str] = ()) -> None:
        self.ops, self.config, self.adapted = ops, config, adapted

    def layer(self, x: Rows, index: int, layer_inputs: Rows | None = None) -> Rows:
        ops, layer = self.ops, self.config.layers[index]
        normed, strengths = self._input(x, "attention", index)
        if isinstance(layer.mixer, DeltaNet):
            mixed = self._delta_net(normed, index, layer.mixer.gate)
        elif isinstance(layer.mixer, Convolution):
            mixed = self._gated_convolution(normed, index, layer.mixer.channels)
        else:
            mixed = self.attention(normed, index)
        x = self.with_mlp(self._joined(x, mixed, "attention", index, strengths), index)
        if layer_inputs is not None:
            own = ops.columns(layer_inputs, [_stretch(index, self.config.layer_input_size)])
            gated = ops.multiply(own, self._project(x, "input_gate", index), "gelu")
            x = self._joined(x, self._project(gated, "input_out", index), "input", index)
        return ops.scale(x, f"layer_scale_{index}") if layer.is_scaled else x

    def with_mlp(self, x: Rows, index: int) -> Rows:
        normed, strengths = self._input(x, "mlp", index)
        return self._joined(x, self._feed_forward(x, normed, index), "mlp", index, strengths)

    def attention(self, x: Rows, index: int) -> Rows:
        ops, mixer = self.ops, self.config.attentions[index]
        heads, qkv, gate = self.config.heads_of(mixer), self._project(x, "qkv", index), None
        if mixer.gate == "values":
            ungated, gates = _without_gates(heads)
            qkv, gate = ops.columns(qkv, ungated), ops.columns(qkv, gates)
        elif mixer.gate == "heads":
            gate = self._project(x, "attention_gate", index)
        mixed = ops.attend(
            self._prepared(qkv, index),
            index if mixer.lender is None else mixer.lender,
            replace(mixer, scale=mixer.scale or heads.size**-0.5),
            f"sinks_{index}" if mixer.sinks else None,
            self._chosen(x, index, mixer.indexer) if mixer.indexer else None,
        )
        return self._project(mixed if gate is None else ops.multiply(mixed, gate, "sigmoid"), "attention_out", index)

    def stored_qkv(self, x: Rows, index: int) -> Rows:
        return self._prepared(self._project(x, "qkv", index), index)

    def recur(self, inputs: Rows, index: int) -> Rows:
        """All of a recurrent layer that reads or writes its state."""
        convolved = self.ops.convolve(inputs, index, f"convolution_{index}")
        if not isinstance(self.config.layers[index].mixer, DeltaNet):
            return convolved
        return self.ops.delta_rule(convolved, inputs, index, f"decay_{index}")

    def layer_inputs(self, embedded: Rows) -> Rows:
        """Each layer's own, side by side: a projection of the token's embedding, and a second embedding."""
        ops, config = self.ops, self.config
        projected = ops.scale(self._project(embedded, "layer_projection"), config.hidden_size**-0.5)
        looked_up = ops.embed("layer_embedding", config.layer_input_size**0.5)
        return ops.scale(ops.add(ops.norm(projected, "layer_input_norm"), looked_up), 0.5**0.5)

    def final_norm(self, x: Rows) -> Rows:
        if self.config.streams == 1:
            return self.ops.norm(x, "norm")
        return self._mean_stream(self.ops.norm(x, "norm", self.config.hidden_size), "output", None)

    def logits(self, normed: Rows) -> Rows:
        logits = self._project(self._scaled(normed, self.config.logit_scale), head_name(self.config))
        return self.ops.cap(logits, self.config.logit_cap) if self.config.logit_cap else logits

    def _input(self, x: Rows, block: str, index: int) -> tuple[Rows, Rows | None]:
        """What a mixer or an MLP reads. Of several streams, also how strongly it adds to each, before a sigmoid."""
        if self.config.streams == 1:
            return self.ops.norm(x, f"{block}_norm_{index}"), None
        normed = self.ops.norm(x, f"{block}_norm_{index}", self.config.hidden_size)
        strengths = self.ops.scale(self._project(normed, f"{block}_inject", index), 1 / self.config.streams)
        return self._mean_stream(normed, block, index), strengths

    def _mean_stream(self, normed: Rows, block: str, index: int | None) -> Rows:
        ops, count = self.ops, self.config.streams
        low = ops.scale(self._project(normed, f"{block}_mix_down", index), 1 / count)
        gates = self._project(ops.multiply(low, low, "sigmoid"), f"{block}_mix_up", index)
        gated = ops.multiply(normed, gates, "sigmoid")
        streams = (ops.columns(gated, [_stretch(number, self.config.hidden_size)]) for number in range(count))
        return ops.scale(reduce(ops.add, streams), 1 / count)

    def _chosen(self, x: Rows, index: int, indexer: Indexer) -> Rows:
        ops, config = self.ops, self.config

        def prepared(y: Rows, kind: str, count: int, rope: int) -> Rows:
            heads = Heads(count, 0, indexer.size, config.rotated)
            return ops.rotate(ops.norm_heads(y, heads, f"{kind}_norm_{index}", False), heads, rope)

        queries = prepared(self._project(x, "index_queries", index), "index_queries", indexer.heads, 0)
        pooled = ops.pool(self._project(x, "index_keys", index), index)
        return ops.choose(queries, prepared(pooled, "index_keys", 1, len(config.ropes)), index)

    def _prepared(self, qkv: Rows, index: int) -> Rows:
        """With its norms and RoPE, and its keys and values stored."""
        ops, mixer = self.ops, self.config.attentions[index]
        heads = self.config.heads_of(mixer)
        if mixer.lender is not None:
            heads = heads._replace(kv=0)
        elif mixer.keys_as_values:
            queries, end = heads.queries * heads.size, (heads.queries + heads.kv) * heads.size
            qkv = ops.columns(qkv, [range(end), range(queries, end)])
        if mixer.qk_norm:
            qkv = ops.norm_heads(qkv, heads, f"head_norm_{index}", mixer.value_norm)
        if mixer.rope is not None:
            qkv = ops.rotate(qkv, heads, mixer.rope)
        if heads.kv:
            ops.store(qkv, index)
        return qkv

    def _delta_net(self, x: Rows, index: int, squashing: Squashing) -> Rows:
        ops = self.ops
        inputs = ops.concatenate([self._project(x, kind, index) for kind in ("recurrent_in", "recurrent_steps")])
        gate = self._project(x, "recurrent_gate", index)
        ops.remember(inputs, index)
        normed = ops.norm(self.recur(inputs, index), f"recurrent_norm_{index}")
        return self._project(ops.multiply(normed, gate, squashing), "recurrent_out", index)

    def _gated_convolution(self, x: Rows, index: int, channels: int) -> Rows:
        ops, projected = self.ops, self._project(x, "recurrent_in", index)
        before, after, values = (ops.columns(projected, [_stretch(third, channels)]) for third in range(3))
        ops.remember(inputs := ops.multiply(values, before, "none"), index)
        return self._project(ops.multiply(self.recur(inputs, index), after, "none"), "recurrent_out", index)

    def _feed_forward(self, x: Rows, normed: Rows, index: int) -> Rows:
        ops, mlp = self.ops, self.config.layers[index].mlp

        def dense(x: Rows, prefix: str = "", expert: int | None = None) -> Rows:
            gated = ops.gate(self._project(x, f"{prefix}gate_up", index, expert), mlp.activation)
            return self._project(gated, f"{prefix}down", index, expert)

        def routed(x: Rows, judged: Rows) -> Rows:
            experts = [partial(dense, expert=expert) for expert in range(mlp.experts)]
            return ops.mix(x, self._project(judged, "router", index), experts, mlp.experts_per_token)

        def norm(x: Rows, name: str) -> Rows:
            return ops.norm(x, f"{name}_norm_{index}")

        if not mlp.shared_size:
            return routed(normed, normed) if mlp.experts else dense(normed)
        shared = dense(normed, "shared_")
        if mlp.sharing == "gated":
            shared = ops.multiply(shared, self._project(normed, "shared_gate", index), "sigmoid")
            return ops.add(shared, routed(normed, normed))
        judged = ops.scale(norm(x, "router"), self.config.hidden_size**-0.5)
        return ops.add(norm(shared, "after_shared"), norm(routed(norm(x, "experts"), judged), "after_experts"))

    def _project(self, x: Rows, kind: str, layer: int | None = None, expert: int | None = None) -> Rows:
        ops, name = self.ops, "_".join(str(part) for part in (kind, layer, expert) if part is not None)
        order = self.config.input_orders.get(name)
        y = ops.linear(x if order is None else ops.columns(x, order), name)
        if name in self.adapted:
            y = ops.add(y, ops.linear(ops.linear(x, f"{name}_lora_a"), f"{name}_lora_b"))
        return ops.bias(y, f"{name}_bias") if layer is not None and kind in self.config.layers[layer].biased else y

    def _joined(self, residual: Rows, y: Rows, name: str, index: int, strengths: Rows | None = None) -> Rows:
        y = self.ops.sum_ranks(y) if self.config.shards > 1 else y
        y = self.ops.norm(y, f"after_{name}_norm_{index}") if self.config.layers[index].post_norms else y
        if strengths is not None:
            copies = self.ops.columns(y, [range(self.config.hidden_size)] * self.config.streams)
            y = self.ops.scale(self.ops.multiply(copies, strengths, "sigmoid"), 2)
        return self.ops.add(residual, self._scaled(y, self.config.residual_scale))

    def _scaled(self, x: Rows, factor: float) -> Rows:
        return x if factor == 1 else self.ops.scale(x, factor)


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
        x = ops.patch(x) if config.takes_pictures else x
        x = ops.columns(x, [range(config.hidden_size)] * config.streams) if config.streams > 1 else x
    layer_inputs = model.layer_inputs(x) if config.layer_input_size else None
    for index in part.layers:
        x = model.layer(kept(x, index), index, layer_inputs)
    if not part.has_head:
        return x
    return model.logits(model.final_norm(ops.outputs(kept(x, config.layer_count))))


def advance(ops: Operations[Rows], config: ModelConfig, part: Part | None = None) -> None:
    """Take recurrent states along rows of the last pass, by the same sums as in that pass."""
    for index in (part or Part.whole(config)).layers:
        if index in config.recurrences:
            Transformer(ops, config).recur(ops.recall(index), index)


def _stretch(number: int, length: int) -> range:
    return range(number * length, (number + 1) * length)


def _without_gates(heads: Heads) -> tuple[Sequence[range], Sequence[range]]:
    """The columns of a qkv in which each query head is followed by its gates; and those of the gates."""
    stretches = [_stretch(number, heads.size) for number in range(2 * heads.queries)]
    return [*stretches[::2], range(stretches[-1].stop, 2 * (heads.queries + heads.kv) * heads.size)], stretches[1::2]
