"""DFlash: a few layers that guess a whole block in one pass, attending to keys made from the target's states.

DSpark adds a bias from the token before, so that a block's guesses agree with each other, and says how sure it is.
"""

from collections.abc import Iterator
from dataclasses import replace

from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, count, flag, optional, positive
from specgui.model.families.qwen import Qwen3
from specgui.model.heads.base import DraftHead, Stage, stored_as
from specgui.model.layers import Attention
from specgui.model.operations import Rows
from specgui.model.transformer import Transformer
from specgui.model.weights import Weight

LONGEST_BLOCK = 64


class DFlash(DraftHead):
    kind = "DFlash"
    guesses_at_first_row = False  # unless its config says. If not, row i guesses what stands in its own place

    def __init__(self, raw: Raw, target: ModelConfig) -> None:
        super().__init__(raw := raw | (raw.get("dflash_config") or {}), target)
        if raw.get("conv_kernel_size") or raw.get("speculators_model_type") == "dflash2":
            raise self._unsupported("DFlash 2's convolutions")
        if positive(raw, "output_multiplier", 1) != 1:
            raise self._unsupported("an output_multiplier")
        is_llama = self.layer_values.get("model_type") == "llama"  # its layers are Qwen 3's all the same
        config = self._layers_of(Qwen3, **({"head_dim": None} if is_llama else {}))
        self.config = replace(
            config,
            layers=tuple(
                replace(config.layers[i], mixer=self._in_block(mixer)) for i, mixer in config.attentions.items()
            ),
            tied_head=target.tied_head and self.draft_vocabulary == target.vocabulary,
            embedding_scale=positive(raw, "input_embedding_scale", 1),
            logit_cap=optional(raw, "final_logit_softcapping"),
        )
        inputs = raw.get("aux_hidden_state_layer_ids")
        self.taps = self._taps_of(inputs) if inputs else self._taps_of(raw["target_layer_ids"], 1)
        self.block_size, self.mask_token = count(raw, "block_size", 16, LONGEST_BLOCK), int(raw["mask_token_id"])
        if not 0 <= self.mask_token < target.vocabulary:
            raise ValueError("mask_token_id is outside the vocabulary")
        if "sample_from_anchor" in raw:
            self.guesses_at_first_row = flag(raw, "sample_from_anchor")

    def stages(self) -> dict[str, Stage]:
        return {"read": Stage(self._read, self.state_sizes), "block": Stage(self._block)}

    def own_weights(self) -> Iterator[Weight]:
        yield stored_as("fc", "fc.weight", self.config.hidden_size, sum(self.state_sizes))
        yield stored_as("hidden_norm", "hidden_norm.weight", self.config.hidden_size)

    def _in_block(self, mixer: Attention) -> Attention:
        """Unless the config says, only layers with a window are causal."""
        if self.raw.get("is_causal") is not None:
            return replace(mixer, causal=flag(self.raw, "is_causal"))
        return replace(mixer, causal=bool(mixer.window) and not flag(self.raw, "sliding_window_non_causal"))

    def _read(self, model: Transformer[Rows], *states: Rows) -> tuple[()]:
        context = model.ops.norm(model.ops.linear(model.ops.concatenate(states), "fc"), "hidden_norm")
        for index in range(self.config.layer_count):
            model.stored_qkv(context, index)
        return ()

    def _block(self, model: Transformer[Rows]) -> tuple[Rows, Rows]:
        """The rows are the last token, and then masks. Gives their states and their logits."""
        x = model.ops.embed("embedding", self.config.embedding_scale)
        for index in range(self.config.layer_count):
            x = model.layer(x, index)
        normed = model.ops.norm(model.ops.outputs(x), "norm")
        return normed, model.logits(normed)


class DSpark(DFlash):
    kind = "DSpark"
    guesses_at_first_row = True

    def __init__(self, raw: Raw, target: ModelConfig) -> None:
        super().__init__(raw, target)
        self.rank, self.has_confidence = int(optional(raw, "markov_rank")), flag(raw, "enable_confidence_head")
        self._confidence_sees_token = bool(self.rank) and flag(raw, "confidence_head_with_markov")
        if self.rank and (markov := str(raw.get("markov_head_type", "vanilla"))) != "vanilla":
            raise self._unsupported(f"a Markov head of the type {markov[:40]!r}")

    def stages(self) -> dict[str, Stage]:
        return super().stages() | {"follow": Stage(self._follow, [self.config.hidden_size, self.draft_vocabulary])}

    def own_weights(self) -> Iterator[Weight]:
        yield from super().own_weights()
        if self.rank:
            yield stored_as(
                "markov_in", "markov_head.markov_w1.weight", self.config.vocabulary, self.rank, kind="embedding"
            )
            yield stored_as("markov_out", "markov_head.markov_w2.weight", self.draft_vocabulary, self.rank)
        if self.has_confidence:
            inputs = self.config.hidden_size + (self.rank if self._confidence_sees_token else 0)
            yield stored_as("confidence", "confidence_head.proj.weight", 1, inputs, kind="router")
            yield stored_as("confidence_bias", "confidence_head.proj.bias", 1, kind="router")

    def _follow(self, model: Transformer[Rows], state: Rows, logits: Rows) -> list[Rows]:
        """Each row is a place in a block, with the token before it. Gives logits, and any log-odds of being right."""
        ops = model.ops
        if self.rank:
            before = ops.embed("markov_in", 1)
            logits = ops.add(logits, ops.linear(before, "markov_out"))
            state = ops.concatenate([state, before]) if self._confidence_sees_token else state
        return (
            [logits, ops.bias(ops.linear(state, "confidence"), "confidence_bias")] if self.has_confidence else [logits]
        )
