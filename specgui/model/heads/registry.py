"""Tells a draft head from its config."""

from pathlib import Path

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, blaming, refuse_quantized
from specgui.model.heads.base import DraftHead, OtherTargetError
from specgui.model.heads.dflash import DFlash, DSpark
from specgui.model.heads.eagle import Eagle3
from specgui.system.files import read_json_object

SPECULATORS: dict[str, type[DraftHead]] = {"eagle3": Eagle3, "dflash": DFlash, "dflash2": DFlash, "dspark": DSpark}


def is_head(raw: Raw) -> bool:
    """Of any kind, built in or not. Most claim the `model_type` of a whole model."""
    return any(
        key in raw for key in ("speculators_model_type", "draft_vocab_size", "num_target_layers", "dflash_config")
    )


def head_class(raw: Raw) -> type[DraftHead]:
    if name := str(raw.get("speculators_model_type") or ""):
        kind = SPECULATORS.get(name)
    elif "markov_rank" in raw:  # DeepSpec's layout
        kind = DSpark
    elif "dflash_config" in raw:
        kind = DFlash
    else:  # the original layout, and SpecForge's
        kind = Eagle3 if "draft_vocab_size" in raw else None
    if not kind:
        shown = (name or str(raw.get("architectures")))[:60]
        raise SpecguiError(
            f"The draft head {shown} is not built in. Choose an EAGLE-3, DFlash or DSpark head, or auto."
        )
    return kind


def read_head(folder: Path, target: ModelConfig) -> DraftHead:
    if target.streams > 1:
        raise OtherTargetError("this one has several residual streams")
    raw = read_json_object(folder / "config.json")
    with blaming(folder / "config.json"):
        refuse_quantized(raw)
        return head_class(raw)(raw, target)
