"""EAGLE-3: a layer that guesses one token at a time, from the token before and the state that led to it.

That state is the target's for a token that is known, and the head's own for a guess.
"""

from collections.abc import Iterator
from dataclasses import replace

from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, flag
from specgui.model.families.llama import Llama
from specgui.model.families.qwen import Qwen3
from specgui.model.heads.base import DraftHead, Stage, stored_as
from specgui.model.operations import Rows
from specgui.model.transformer import Transformer
from specgui.model.weights import Weight

TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(DraftHead):
    kind = "EAGLE-3"

    def __init__(self, raw: Raw, target: ModelConfig) -> None:
        super().__init__(raw, target)
        self.config = self._layers_of(Qwen3 if self.layer_values.get("model_type") == "qwen3" else Llama)
        if outputs := (raw.get("eagle_config") or {}).get(TAPS):  # SpecForge names the layer before
            self.taps = self._taps_of(outputs, 1)
        else:
            self.taps = self._taps_of(raw.get(TAPS) or (2, target.layer_count // 2, target.layer_count - 3))

    def stages(self) -> dict[str, Stage]:
        return {"read": Stage(self._read, self.state_sizes), "step": Stage(self._step, [self.config.hidden_size])}

    def own_weights(self) -> Iterator[Weight]:
        if flag(self.raw, "fc_norm"):
            for tap, size in enumerate(self.state_sizes):
                yield stored_as(f"fc_norm_{tap}", f"fc_norm.{tap}.weight", size)
        if flag(self.raw, "norm_before_fc"):
            yield stored_as("input_norm", "input_norm.weight", sum(self.state_sizes))
        yield stored_as("fc", "fc.weight", self.config.hidden_size, sum(self.state_sizes))
        yield stored_as("hidden_norm", "layers.0.hidden_norm.weight", self.config.hidden_size)

    def weights(self) -> list[Weight]:
        def with_two_inputs(qkv: Weight) -> Weight:
            return replace(qkv, parts={name: (rows, 2 * inputs) for name, (rows, inputs) in qkv.parts.items()})

        return [with_two_inputs(weight) if weight.name == "qkv_0" else weight for weight in super().weights()]

    def _read(self, model: Transformer[Rows], *states: Rows) -> tuple[Rows, Rows]:
        """Each row has a token, and the target's states at the token before."""
        ops, has_own_norms = model.ops, flag(self.raw, "fc_norm")
        x = ops.concatenate([ops.norm(x, f"fc_norm_{tap}") if has_own_norms else x for tap, x in enumerate(states)])
        return self._step(model, ops.linear(ops.norm(x, "input_norm") if flag(self.raw, "norm_before_fc") else x, "fc"))

    def _step(self, model: Transformer[Rows], state: Rows) -> tuple[Rows, Rows]:
        """The next state, and logits."""
        ops = model.ops
        token, normed = ops.norm(ops.embed("embedding", 1), "attention_norm_0"), ops.norm(state, "hidden_norm")
        residual = normed if flag(self.raw, "norm_before_residual") else state
        x = model.with_mlp(ops.add(residual, model.attention(ops.concatenate([token, normed]), 0)), 0)
        for index in range(1, self.config.layer_count):
            x = model.layer(x, index)
        x = ops.outputs(x)
        normed = ops.norm(x, "norm")
        return normed if flag(self.raw, "norm_output") else x, model.logits(normed)
