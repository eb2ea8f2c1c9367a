"""Finds the half of a model that sees, if it has one."""

from pathlib import Path

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import blaming
from specgui.model.formats.gguf_file import GgufFile
from specgui.model.formats.quantized.mlx import Mlx
from specgui.model.formats.stored import SINGLE, Stored
from specgui.system.files import read_json_object
from specgui.vision.base import VisionFamily
from specgui.vision.gemma import Gemma3Vision, Gemma4Vision
from specgui.vision.qwen import Qwen35Vision
from specgui.vision.smolvlm import SmolVlm
from specgui.vision.weights import OwnTensors, Projector, TowerWeights

FAMILIES: tuple[type[VisionFamily], ...] = (SmolVlm, Gemma3Vision, Gemma4Vision, Qwen35Vision)


def own_tower(stored: Stored, text: ModelConfig) -> tuple[VisionFamily, TowerWeights] | None:
    raw = read_json_object(stored.folder / "config.json") if stored.format in SINGLE else {}
    family = next((each for each in FAMILIES if raw.get("model_type") in each.model_types), None)
    if not (family and raw.get("vision_config") and (weights := OwnTensors(stored.paths)).values):
        return None
    if isinstance(stored.scheme, Mlx):
        raise SpecguiError("MLX rearranges a vision tower's weights. For pictures, use the original or a GGUF.")
    preprocessing = read_json_object(stored.folder / "processor_config.json").get("image_processor")
    preprocessing = preprocessing or read_json_object(stored.folder / "preprocessor_config.json")
    with blaming(stored.folder / "config.json"):
        return family(raw, dict(preprocessing), text), weights


def family_for(architecture: str) -> type[VisionFamily] | None:
    return next((each for each in FAMILIES if architecture in each.architectures), None)


def projector_at(path: Path, family: type[VisionFamily], text: ModelConfig) -> tuple[VisionFamily, TowerWeights]:
    file = GgufFile([path])
    kind = file.metadata.get("clip.vision.projector_type") or file.metadata.get("clip.projector_type")
    if kind != family.projector_type or file.metadata.get("clip.vision.projection_dim") != text.hidden_size:
        raise SpecguiError(f"{path.name} is not this model's projector. Get the mmproj file that was made with it.")
    with blaming(path):
        found = family.from_gguf(file, text)
        return found, Projector(file, found)
