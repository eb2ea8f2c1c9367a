"""Finds the reader for a model's quantized matrices."""

from pathlib import Path

from specgui.model.config_values import Raw, blaming
from specgui.model.formats.quantized.awq import Awq
from specgui.model.formats.quantized.base import Scheme
from specgui.model.formats.quantized.compressed_tensors import CompressedTensors
from specgui.model.formats.quantized.exl2 import Exl2
from specgui.model.formats.quantized.fp8 import Fp8
from specgui.model.formats.quantized.gptq import Gptq
from specgui.model.formats.quantized.mlx import Mlx
from specgui.system.files import read_json_object

SCHEMES: dict[str, type[Scheme]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "awq": Awq,
    "exl2": Exl2,
}
# Where the settings were kept before config.json had a place for them.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
KEYS = ("quantization_config", "compression_config", "quantization")  # of config.json. The last is MLX's


def read_scheme(folder: Path, is_named_as_exl2: bool) -> Scheme | None:
    """None for floats, and for a method that has no reader here."""
    raw = read_json_object(folder / "config.json")
    with blaming(folder / "config.json"):
        if isinstance(raw.get("quantization"), dict):
            return Mlx(raw["quantization"])
        for holder in (raw, raw.get("text_config") or {}):
            if settings := holder.get("quantization_config") or holder.get("compression_config"):
                return _scheme(settings)
    for name, method in SIDE_FILES.items():
        if settings := read_json_object(folder / name):
            with blaming(folder / name):
                return _scheme({"quant_method": method} | settings)
    return Exl2({}) if is_named_as_exl2 else None


def without_scheme(raw: Raw) -> Raw:
    """The config of the model that was quantized."""
    kept = {key: value for key, value in raw.items() if key not in KEYS}
    return kept | {"text_config": without_scheme(text)} if isinstance(text := raw.get("text_config"), dict) else kept


def _scheme(settings: Raw) -> Scheme | None:
    kind = SCHEMES.get(str(settings.get("quant_method")).strip().lower())
    return kind(settings) if kind else None
