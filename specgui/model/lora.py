"""PEFT LoRA adapters. However many are loaded, each adapted matrix gets one pair of thin matrices."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specgui.errors import SpecguiError
from specgui.model import hub
from specgui.model.config import ModelConfig
from specgui.model.config_values import blaming
from specgui.model.formats.checkpoint import TensorFile
from specgui.model.weights import Weight, WeightSource, first_of_stack, head_name, weights_of
from specgui.system.files import read_json_object
from specgui.system.progress import Report

if TYPE_CHECKING:
    import torch

CONFIG, WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "target_parameters"),
)
# Values of init_lora_weights that leave the model's weights as they are. The others, such as PiSSA, OLoRA and LoftQ,
# change them before training, so that the adapter fits only the changed ones.
PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# A quantized copy of a row is nearer than this to the row, as a share of its length. A new token's row is not.
SAME_ROW = 0.3
MERGE = "Merge it into its model with peft, and load the result."


def split_scale(entry: str) -> tuple[str, float]:
    """NAME or NAME:SCALE."""
    match = re.fullmatch(r"(.+):\s*([-+]?(?:\d{1,3}\.?\d*|\.\d+))", entry.strip())
    return (match[1].strip(), float(match[2])) if match else (entry.strip(), 1.0)


@dataclass(frozen=True)
class Update:
    """One adapter's change to some rows of a matrix."""

    file: TensorFile
    module: str
    first_row: int
    scale: float


class Adapters(WeightSource):
    """Checked on opening. Tensors are read only when a back end asks."""

    def __init__(self, entries: Sequence[str], config: ModelConfig, report: Report) -> None:
        self.entries = tuple(entries)
        self._homes = {}  # each stored matrix: the weight that it is part of, and its first row there
        for weight in (weight for weight in weights_of(config) if weight.is_matrix):
            first = 0
            for part, shape in weight.parts.items():
                if weight.kind != "embedding" or weight.name == head_name(config):
                    module = "lm_head" if weight.name == head_name(config) else part.removesuffix(".weight")
                    self._homes[module] = weight, first, shape
                first += shape[0]
        self._updates: defaultdict[str, list[Update]] = defaultdict(list)
        self._saved_heads: dict[str, tuple[TensorFile, str]] = {}  # by the adapter's name
        for name, scale in map(split_scale, entries):
            path = hub.find_extra(name, "an adapter's folder", [CONFIG], WEIGHT_FILES, report)
            self._add(name, path if path.is_dir() else path.parent, scale)
        self._shapes = {weight.name: weight.shape for weight, _, _ in self._homes.values()}
        # A layer's experts run as one product, so each gets the largest rank among them, if need be with zeros.
        self._ranks = Counter[str]()
        for base, updates in self._updates.items():
            rank = sum(update.file.shapes[f"{update.module}.lora_A.weight"][0] for update in updates)
            self._ranks |= Counter({first_of_stack(base): rank})

    @property
    def adapted(self) -> frozenset[str]:
        return frozenset(name for name in self._shapes if self._ranks[first_of_stack(name)])

    def require_same_head(self, base: WeightSource) -> None:
        """peft saves an adapted head whole, and loads it in place of the model's. We can only keep the model's."""
        for name, (file, stored) in self._saved_heads.items():
            ours, theirs = base.read(self._homes["lm_head"][0]), file.read(stored)
            if ours.shape != theirs.shape or not all(map(_same_rows, ours.split(4096), theirs.split(4096))):
                raise SpecguiError(f"{name} changes {stored[:120]}, which is not a LoRA of a matrix. {MERGE}")

    def weights_for(self, base: Sequence[Weight]) -> list[Weight]:
        weights, adapted = [], self.adapted
        for weight in (weight for weight in base if weight.name in adapted):
            rank = self._ranks[first_of_stack(weight.name)]
            for side, shape in (("a", (rank, weight.shape[1])), ("b", (weight.shape[0], rank))):
                weights.append(Weight(f"{weight.name}_lora_{side}", {weight.name: shape}, f"{weight.kind}_lora_{side}"))
        return weights

    def read(self, weight: Weight) -> torch.Tensor:
        import torch
        from torch.nn import functional

        (base,), blocks, rank_axis = weight.parts, [], 0 if weight.name.endswith("a") else 1
        for update in self._updates.get(base, ()):
            down = update.file.read(f"{update.module}.lora_A.weight").float()
            # Rows of equal length give values of equal size, which lose least when they share a scale in 8 bits.
            lengths = down.norm(dim=1).clamp_min(1e-12)
            if rank_axis == 0:
                blocks.append(down / lengths[:, None])
            else:
                up = update.file.read(f"{update.module}.lora_B.weight").float() * lengths * update.scale
                below = self._shapes[base][0] - update.first_row - len(up)
                blocks.append(functional.pad(up, (0, 0, update.first_row, below)))
        spare = self._ranks[first_of_stack(base)] - sum(block.shape[rank_axis] for block in blocks)
        outputs, inputs = self._shapes[base]
        return torch.cat([*blocks, torch.zeros((outputs, spare) if rank_axis else (spare, inputs))], rank_axis)

    def _add(self, name: str, folder: Path, scale: float) -> None:
        if not (settings := read_json_object(folder / CONFIG)):
            raise SpecguiError(f"{name} has no {CONFIG}. Name the folder of a PEFT LoRA adapter.")
        if str(settings.get("peft_type", "LORA")).upper() != "LORA":
            raise SpecguiError(f"{name} is a {str(settings['peft_type'])[:40]} adapter, not a LoRA. {MERGE}")
        if variant := next((key for key in VARIANTS if settings.get(key) not in (None, False, "false", [])), None):
            raise SpecguiError(f"{name} uses {variant}, which is not supported. {MERGE}")
        if (start := str(settings.get("init_lora_weights"))).lower() not in PLAIN_STARTS:
            raise SpecguiError(
                f"{name} was trained over weights that {start[:40]} had changed (init_lora_weights), so it does not "
                f"fit the model's own. {MERGE}"
            )
        file = TensorFile(next((folder / f for f in WEIGHT_FILES if (folder / f).is_file()), folder / WEIGHT_FILES[0]))
        for stored in file.shapes:
            if stored.endswith(".lm_head.base_layer.weight"):
                self._saved_heads[name] = file, stored
            elif not stored.endswith((".lora_A.weight", ".lora_B.weight")):
                raise SpecguiError(f"{name} changes {stored[:120]}, which is not a LoRA of a matrix. {MERGE}")
        modules = sorted({stored.rsplit(".", 2)[0] for stored in file.shapes if "vision_tower" not in stored})
        if not modules:
            raise SpecguiError(f"{name} holds no weights for a language model. Download it again.")
        for module in modules:
            ours = re.sub(r"^(model\.)?language_model\.", r"\1", module.removeprefix("base_model.model."))
            down, up = (file.shapes.get(f"{module}.lora_{side}.weight", ()) for side in "AB")
            weight, first, shape = self._homes.get(ours, (None, 0, (0, 0)))
            if not (weight and down[1:] == shape[1:] and up == (shape[0], down[0]) and down[0]):
                base = str(settings.get("base_model_name_or_path") or "another model")[:200]
                fault = f"its {ours[:120]} has another size" if weight else f"this model has no {ours[:120]}"
                raise SpecguiError(f"The adapter {name} is for {base}: {fault}. Load that model, or another adapter.")
            with blaming(folder / CONFIG):
                own_scale = _scale(settings, module.removeprefix("base_model.model."), down[0])
            self._updates[weight.name].append(Update(file, module, first, scale * own_scale))


def _same_rows(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    distances = (ours.float() - theirs.float()).norm(dim=1)
    return bool((distances <= SAME_ROW * theirs.float().norm(dim=1) + 1e-3).all())


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    # peft takes these keys as patterns. Only plain names are followed here: a pattern could take for ever.
    patterns = {key.replace("\\.", "."): value for key, value in (settings.get("alpha_pattern") or {}).items()}
    if any(not re.fullmatch(r"\^?[\w.]+", key) for key in patterns):
        raise ValueError("alpha_pattern may only name modules")
    matching = (value for key, value in patterns.items() if key == f"^{module}" or f".{module}".endswith(f".{key}"))
    alpha = next(matching, settings.get("lora_alpha", 8))
    scale = float(alpha) / (math.sqrt(rank) if str(settings.get("use_rslora")).lower() == "true" else rank)
    if not math.isfinite(scale):
        raise ValueError("lora_alpha is not a number")
    return scale
