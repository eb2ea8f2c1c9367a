"""What every kind of draft head has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, count
from specgui.model.families.base import Family
from specgui.model.weights import Shapes, Weight, weights_of


class Stage(NamedTuple):
    """One kind of pass."""

    function: Callable[..., Sequence[Any]]  # from a `Transformer` and some rows, to rows
    input_sizes: Sequence[int] = ()


class DraftHead(ABC):
    """Made from its config, which is checked against the target's."""

    kind: str
    config: ModelConfig  # of its own layers; the vocabulary is the target's, in which it reads
    taps: tuple[int, ...]  # the target's layers whose input it reads; one past the last stands for that one's output
    block_size = 1  # rows for each reply, in its first pass

    def __init__(self, raw: Raw, target: ModelConfig) -> None:
        self.raw, self.target = raw, target
        self.layer_values: Raw = raw.get("transformer_layer_config") or raw  # speculators' layout nests them
        self.draft_vocabulary = count(raw, "draft_vocab_size", target.vocabulary)
        self._require(
            "hidden size", raw.get("target_hidden_size") or self.layer_values["hidden_size"], target.hidden_size
        )
        self._require("vocabulary", self.layer_values["vocab_size"], target.vocabulary)
        self._require("layer count", raw.get("num_target_layers") or target.layer_count, target.layer_count)

    @abstractmethod
    def stages(self) -> dict[str, Stage]: ...

    @abstractmethod
    def own_weights(self) -> Iterator[Weight]:
        """Beyond those of a model with its config."""

    def weights(self) -> list[Weight]:
        usual = weights_of(self.config)
        short: Shapes = {"lm_head.weight": (self.draft_vocabulary, self.config.hidden_size)}
        return [*self.own_weights(), *(replace(w, parts=short) if w.name == "head" else w for w in usual)]

    @property
    def state_sizes(self) -> list[int]:
        return [self.target.hidden_size] * len(self.taps)

    def _layers_of(self, family: type[Family], **defaults: object) -> ModelConfig:
        """Heads list their windows layer by layer, whatever their family."""
        if (name := str(self.layer_values.get("model_type"))) not in ("llama", "qwen3"):
            raise self._unsupported(f"layers of the kind {name[:40]!r}")
        built = family(defaults | self.layer_values)
        config = built.config()
        layers = (
            replace(config.layers[index], mixer=replace(mixer, window=built.window(index, usually=False)))
            for index, mixer in config.attentions.items()
        )
        return replace(config, layers=tuple(layers), tied_head=False)

    def _taps_of(self, layers: Sequence[int], offset: int = 0) -> tuple[int, ...]:
        taps = tuple(int(layer) + offset for layer in layers)
        if not taps or min(taps) < 0 or max(taps) > self.target.layer_count or len(set(taps)) < len(taps):
            raise OtherTargetError(f"it reads layers {list(taps)[:8]}, and the model has {self.target.layer_count}")
        return taps

    def _require(self, what: str, expected: int, actual: int) -> None:
        if int(expected) != actual:
            raise OtherTargetError(f"it expects a {what} of {int(expected):,}, and the model has {actual:,}")

    def _unsupported(self, what: str) -> SpecguiError:
        return SpecguiError(f"A draft head with {what} is not built in. Choose another draft, or auto.")


class OtherTargetError(SpecguiError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The draft head was made for another model: {reason}. Choose this model's own, or auto.")


def stored_as(name: str, tensor: str, *shape: int, kind: str = "") -> Weight:
    return Weight(name, {f"model.{tensor}": shape}, kind or ("norm" if len(shape) == 1 else name))
