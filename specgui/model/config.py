"""A model's shape, read from its config.json."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.files import read_json_object


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    theta: float = 10000.0
    scale: float = 1.0
    llama3: Llama3Scaling | None = None

    def table(self, positions: int, head_size: int) -> NDArray[np.float32]:
        """For each position, the cosines and then the sines of its angles."""
        frequencies = self.theta ** -(np.arange(0, head_size, 2) / head_size) / self.scale
        if scaling := self.llama3:
            turns = scaling.original_context * frequencies / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [0, 1])
            frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
        angles = np.outer(np.arange(positions), frequencies)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    trained_context: int
    norm_epsilon: float = 1e-5
    tied_head: bool = False
    rope: Rope = Rope()

    def stretched(self, context: int, scale: float, alpha: float | None) -> "ModelConfig":
        """Adjust RoPE for a context longer than the trained one."""
        if alpha is None:
            ratio = context / (self.trained_context * scale)
            # The fit that tabbyAPI's users know.
            alpha = -0.13436 + 0.80541 * ratio + 0.28833 * ratio**2 if ratio > 1 else 1
        theta = self.rope.theta * alpha ** (self.head_size / max(1, self.head_size - 2))
        return replace(self, rope=replace(self.rope, theta=theta, scale=self.rope.scale * scale))

    def cache_values(self, slots: int) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * slots


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if not (raw := read_json_object(path)):
        raise SpecguiError(f"{folder} has no config.json. Name a model folder in the Hugging Face layout.")
    try:
        _require_llama(raw)
        return _llama_config(raw)
    except KeyError as error:
        raise SpecguiError(f"{path} lacks {error}. Mend it or download it again.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise SpecguiError(f"{path} has a bad value: {error}. Mend it or download it again.") from error


def _require_llama(raw: dict[str, Any]) -> None:
    advice = "Choose a Llama-family model with plain safetensors weights, such as SmolLM2 or Llama 3."
    if (kind := raw.get("model_type")) != "llama":
        raise SpecguiError(f"The architecture {kind!r} is not supported. {advice}")
    if packing := raw.get("quantization_config"):
        raise SpecguiError(f"Weights quantized with {packing.get('quant_method')} cannot be read. {advice}")
    for key, plain in {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}.items():
        if raw.get(key, plain) != plain:
            raise SpecguiError(f"A Llama with {key}={raw[key]!r} is not supported. {advice}")


def _positive(raw: dict[str, Any], key: str, default: float | None = None, most: float = 2**24) -> float:
    value = float(raw[key] if default is None or raw.get(key) is not None else default)
    if not 0 < value <= most:
        raise ValueError(f"{key} is {value:g}, and must be above 0 and at most {most:g}")
    return value


def _llama_config(raw: dict[str, Any]) -> ModelConfig:
    def count(key: str, default: int | None = None, most: int = 2**24) -> int:
        return math.ceil(_positive(raw, key, default, most))

    width, heads = count("hidden_size"), count("num_attention_heads")
    config = ModelConfig(
        vocabulary=count("vocab_size"),
        width=width,
        mlp_width=count("intermediate_size"),
        layers=count("num_hidden_layers", most=1024),
        heads=heads,
        kv_heads=count("num_key_value_heads", heads),
        head_size=count("head_dim", width // heads),
        trained_context=count("max_position_embeddings", 2048),
        norm_epsilon=_positive(raw, "rms_norm_eps", 1e-6),
        tied_head=str(raw.get("tie_word_embeddings")).lower() == "true",
        rope=_rope(raw),
    )
    if config.heads % config.kv_heads or config.head_size % 2:
        raise ValueError("the heads must be of even size, and divide among the key-value heads")
    return config


def _rope(raw: dict[str, Any]) -> Rope:
    # transformers 5 writes rope_parameters; older versions wrote rope_theta and rope_scaling.
    values = {"rope_theta": raw.get("rope_theta")} | (raw.get("rope_parameters") or raw.get("rope_scaling") or {})
    theta = _positive(values, "rope_theta", 10000, most=1e15)
    kind = values.get("rope_type") or values.get("type") or "default"
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, _positive(values, "factor"))
    if kind == "llama3":
        factor, low, high = (_positive(values, key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        original = int(_positive(values, "original_max_position_embeddings"))
        return Rope(theta, llama3=Llama3Scaling(factor, low, high, original))
    raise SpecguiError(f"RoPE scaling of type {kind!r} is not supported. Choose a model with linear or llama3 scaling.")
