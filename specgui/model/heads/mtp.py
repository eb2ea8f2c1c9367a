"""A model's own multi-token head, as Qwen 3.5 has in its `mtp.*` tensors. It drafts as EAGLE-3 does."""

from collections.abc import Iterator
from dataclasses import replace

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.heads.base import DraftHead, Stage
from specgui.model.operations import Rows
from specgui.model.transformer import Transformer
from specgui.model.weights import Weight

MTP = "mtp"  # its name as a draft


class Mtp(DraftHead):
    kind = "MTP"

    def __init__(self, target: ModelConfig) -> None:
        if not target.has_mtp:
            raise SpecguiError("The model has no multi-token head of its own. Choose another draft, or auto.")
        self.target, self.draft_vocabulary, self.taps = target, target.vocabulary, (target.layer_count,)
        self.config = replace(target, layers=(target.layers[max(target.attentions)],), input_orders={})

    def stages(self) -> dict[str, Stage]:
        return {"read": Stage(self._read, self.state_sizes), "step": Stage(self._step, self.state_sizes)}

    def own_weights(self) -> Iterator[Weight]:
        size = self.config.hidden_size
        yield Weight("target_norm", {"model.norm.weight": (size,)}, "norm")
        for side in ("embedding", "hidden"):
            yield Weight(f"{side}_norm", {f"mtp.pre_fc_norm_{side}.weight": (size,)}, "norm")
        yield Weight("fc", {"mtp.fc.weight": (size, 2 * size)}, "fc")

    def weights(self) -> list[Weight]:
        """The embedding and the output head are the target's."""

        def as_stored(weight: Weight) -> Weight:
            return replace(weight, parts={"mtp" + name.removeprefix("model"): s for name, s in weight.parts.items()})

        borrowed = {"embedding", "head", *(weight.name for weight in self.own_weights())}
        return [weight if weight.name in borrowed else as_stored(weight) for weight in super().weights()]

    def _read(self, model: Transformer[Rows], state: Rows) -> tuple[Rows, Rows]:
        """Each row has a token, and the target's state at the token before."""
        return self._step(model, model.ops.norm(state, "target_norm"))

    def _step(self, model: Transformer[Rows], state: Rows) -> tuple[Rows, Rows]:
        ops = model.ops
        both = ops.concatenate([ops.norm(ops.embed("embedding", 1), "embedding_norm"), ops.norm(state, "hidden_norm")])
        normed = ops.norm(ops.outputs(model.layer(ops.linear(both, "fc"), 0)), "norm")
        return normed, model.logits(normed)
