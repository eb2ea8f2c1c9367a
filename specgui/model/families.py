"""From a config in the Hugging Face vocabulary to a `ModelConfig`. Other formats translate into that vocabulary."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.rope import ListedScaling, Llama3Scaling, Rope, YarnScaling, yarn_magnitude

Raw = dict[str, Any]

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
_LATER_GEMMA = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
# What transformers assumes where a config is silent.
DEFAULTS: dict[str, Raw] = {
    "llama": {},
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": {"sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": _LATER_GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30, "sliding_window_pattern": 2},
    "gemma3_text": _LATER_GEMMA
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window_pattern": 6},
    "phi3": {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
}
ELSEWHERE = "Try --backend transformers."


class UnknownFamilyError(SpecguiError):
    """Our transformer cannot run the model, but transformers may."""


def read_family(raw: Raw, origin: Path) -> ModelConfig:
    """`origin` is the file to blame."""
    with blaming(origin):
        refuse_quantized(raw)
        if raw.get("model_type") == "gemma3":  # the text half of a model that also sees
            raw = raw["text_config"] | {"model_type": "gemma3_text"}
        if (family := str(raw.get("model_type")).lower()) not in DEFAULTS:
            raise UnknownFamilyError(f"The architecture {family[:60]!r} is not built in. {ELSEWHERE}")
        raw = DEFAULTS[family] | raw
        return _with_ropes(_with_traits(_shape(raw), family, raw), family, raw)


@contextmanager
def blaming(origin: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise SpecguiError(f"{origin} lacks {error}. Mend it or download it again.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise SpecguiError(f"{origin} has a bad value: {str(error)[:200]}. Mend it or download it again.") from error


def refuse_quantized(raw: Raw) -> None:
    if packing := raw.get("quantization_config"):
        raise unreadable(str(packing.get("quant_method", "an unknown method"))[:40].upper())


def unreadable(kind: str) -> SpecguiError:
    return SpecguiError(
        f"Weights quantized with {kind} cannot be read. Use a GGUF of the model, or its original with --quantize int4."
    )


def _positive(raw: Raw, key: str, default: float | None = None, most: float = 2**24) -> float:
    value = float(raw[key] if default is None or raw.get(key) is not None else default)
    if not 0 < value <= most:
        raise ValueError(f"{key} is {value:g}, and must be above 0 and at most {most:g}")
    return value


def _count(raw: Raw, key: str, default: int | None = None, most: int = 2**24) -> int:
    return math.ceil(_positive(raw, key, default, most))


def _optional(raw: Raw, key: str) -> float:
    return _positive(raw, key) if raw.get(key) else 0


def _flag(raw: Raw, key: str) -> bool:
    return str(raw.get(key)).lower() == "true"


def _shape(raw: Raw) -> ModelConfig:
    width, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads", most=4096)
    config = ModelConfig(
        vocabulary=_count(raw, "vocab_size"),
        hidden_size=width,
        intermediate_size=_count(raw, "intermediate_size"),
        layer_count=_count(raw, "num_hidden_layers", most=1024),
        heads=heads,
        kv_heads=_count(raw, "num_key_value_heads", heads),
        head_size=_count(raw, "head_dim", width // heads, most=4096),
        trained_context=_count(raw, "max_position_embeddings", 2048),
        norm_epsilon=_positive(raw, "rms_norm_eps", 1e-6),
        tied_head=_flag(raw, "tie_word_embeddings"),
    )
    if config.heads % config.kv_heads or config.head_size % 2:
        raise ValueError("the heads must be of even size, and divide among the key-value heads")
    return config


def _with_traits(config: ModelConfig, family: str, raw: Raw) -> ModelConfig:
    is_gemma, is_later_gemma = family.startswith("gemma"), family in ("gemma2", "gemma3_text")
    activation = _activation(family, raw)
    if _flag(raw, "use_bidirectional_attention") or str(raw.get("is_causal")).lower() == "false":
        raise SpecguiError("This model makes embeddings, and cannot write text. Choose a chat model.")
    if raw.get("per_layer_config"):
        raise UnknownFamilyError(f"Layers that differ by per_layer_config are not built in. {ELSEWHERE}")
    experts = _count(raw, "num_local_experts", most=256) if family == "mixtral" else 0
    windowed = _windowed_layers(config, family, raw)
    return replace(
        config,
        window=_count(raw, "sliding_window") if windowed else 0,
        windowed=windowed,
        biased=_biased(family, raw),
        head_norms=family in ("qwen3", "gemma3_text"),
        post_norms=is_later_gemma,
        norm_offset=int(is_gemma),
        gelu=activation == "gelu_pytorch_tanh",
        embedding_scale=config.hidden_size**0.5 if is_gemma else 1,
        score_divisor=_optional(raw, "query_pre_attn_scalar") if is_later_gemma else 0,
        score_cap=_optional(raw, "attn_logit_softcapping") if family == "gemma2" else 0,
        logit_cap=_optional(raw, "final_logit_softcapping") if is_later_gemma else 0,
        experts=experts,
        experts_per_token=experts and _count(raw, "num_experts_per_tok", most=experts),
        joined=family == "phi3",
        overflows_float16=is_gemma,
    )


def _activation(family: str, raw: Raw) -> str:
    is_gemma = family.startswith("gemma")
    key = "hidden_activation" if family in ("gemma2", "gemma3_text") else "hidden_act"
    activation = str(raw.get(key) or ("gelu_pytorch_tanh" if is_gemma else "silu")).strip().lower()
    if is_gemma and activation == "gelu":  # a slip in the first Gemma configs: the models were trained with tanh
        return "gelu_pytorch_tanh"
    if activation not in ("silu", "swish", "gelu_pytorch_tanh"):
        raise UnknownFamilyError(f"The activation {activation[:40]!r} is not built in. {ELSEWHERE}")
    return activation


def _biased(family: str, raw: Raw) -> frozenset[str]:
    kinds = set()
    if family == "qwen2":  # whatever its config says
        kinds.add("qkv")
    elif family != "phi3" and _flag(raw, "attention_bias"):
        kinds |= {"qkv", "attention_out"}
    if family == "llama" and _flag(raw, "mlp_bias"):
        kinds |= {"gate_up", "down"}
    return frozenset(kinds)


def _windowed_layers(config: ModelConfig, family: str, raw: Raw) -> frozenset[int]:
    layers, is_qwen = range(config.layer_count), family.startswith("qwen")
    if family in ("llama", "gemma") or not raw.get("sliding_window"):
        return frozenset()
    if is_qwen and not _flag(raw, "use_sliding_window"):
        return frozenset()
    if raw.get("layer_types"):
        return frozenset(layer for layer in layers if raw["layer_types"][layer] == "sliding_attention")
    if is_qwen:
        return frozenset(layers[int(raw["max_window_layers"]) :])
    if family.startswith("gemma"):
        return frozenset(layer for layer in layers if (layer + 1) % _count(raw, "sliding_window_pattern"))
    return frozenset(layers)


def _with_ropes(config: ModelConfig, family: str, raw: Raw) -> ModelConfig:
    # transformers 5 writes rope_parameters. Older versions wrote rope_theta and rope_scaling, and model cards still
    # say to add the latter, so it wins.
    parameters: Raw = raw.get("rope_parameters") or {}
    given: Raw = parameters.get("full_attention", parameters)
    values = {key: given.get(key, raw.get(key)) for key in ("rope_theta", "partial_rotary_factor")}
    values |= raw.get("rope_scaling") or given
    if original := raw.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    if family == "phi3":  # transformers rotates the others' heads whole, whatever their config says
        rotated = int(config.head_size * _positive(values, "partial_rotary_factor", 1, most=1)) // 2 * 2
        config = replace(config, unrotated=config.head_size - max(2, rotated))
    rope = _rope(values, config)
    if family == "gemma3_text":
        local = {"rope_theta": raw.get("rope_local_base_freq")} | parameters.get("sliding_attention", {})
        config = replace(config, window_rope=_rope(local, config))
        if not rope.scaling:
            rope = replace(rope, reach=0)  # its trained length counts its linear factor already
    if isinstance(rope.scaling, YarnScaling):  # Qwen's cards add YaRN, and leave the length as it was
        config = replace(config, trained_context=max(config.trained_context, rope.reach))
    return replace(config, rope=rope)


def _rope(values: Raw, config: ModelConfig) -> Rope:
    theta = _positive(values, "rope_theta", 10000, most=1e15)
    kind = "longrope" if "short_factor" in values else values.get("rope_type") or values.get("type") or "default"
    if kind == "default":
        return Rope(theta)
    if kind == "dynamic":
        return Rope(theta, dynamic_factor=_positive(values, "factor", 1))
    original = _count(values, "original_max_position_embeddings", config.trained_context)
    if kind == "linear":
        factor = _positive(values, "factor")
        return Rope(theta, factor, reach=int(original * factor))
    factor = _positive(values, "factor", config.trained_context / original)
    if kind == "llama3":
        low, high = _positive(values, "low_freq_factor"), _positive(values, "high_freq_factor")
        return Rope(theta, scaling=Llama3Scaling(factor, low, high, original))
    if kind == "yarn" and theta > 1:
        return _yarn(values, theta, factor, original)
    if kind == "longrope":
        short, long = (tuple(map(float, values[key])) for key in ("short_factor", "long_factor"))
        if not (len(short) == len(long) == config.rotated // 2 and all(1e-6 < x < 1e9 for x in short + long)):
            raise ValueError(f"short_factor and long_factor must each have {config.rotated // 2} positive numbers")
        magnitude = _positive(values, "attention_factor", math.sqrt(1 + math.log(max(1, factor), original)))
        return Rope(theta, 1, ListedScaling(short, long, original), magnitude)
    raise UnknownFamilyError(f"RoPE scaling of type {str(kind)[:40]!r} is not built in. {ELSEWHERE}")


def _yarn(values: Raw, theta: float, factor: float, original: int) -> Rope:
    fast, slow = _optional(values, "beta_fast") or 32, _optional(values, "beta_slow") or 1
    whole_pairs = "truncate" not in values or _flag(values, "truncate")
    magnitude = yarn_magnitude(factor)
    if (above := _optional(values, "mscale")) and (below := _optional(values, "mscale_all_dim")):
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    return Rope(
        theta,
        scaling=YarnScaling(factor, fast, slow, original, whole_pairs),
        magnitude=_positive(values, "attention_factor", magnitude),
        reach=int(original * factor),
    )
