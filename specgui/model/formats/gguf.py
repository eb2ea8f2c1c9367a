"""The config of a model in a GGUF file."""

import re
from dataclasses import replace

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, blaming
from specgui.model.families.base import Family
from specgui.model.families.registry import gguf_family, read_family
from specgui.model.formats.blocks import values_of
from specgui.model.formats.gguf_file import GgufFile
from specgui.model.rope import Rope
from specgui.model.weights import Blocks

KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "mrope_section": "rope.dimension_sections",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_inner_size": "ssm.inner_size",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "compress_ratios": "attention.compress_ratios",
    "ple_layer_ids": "ple.layers",
    "conv_L_cache": "shortconv.l_cache",
    "local_head_dim": "attention.key_length_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
ROPE_LISTS = ("rope_freqs", "rope_factors_short", "rope_factors_long")


def read_config(file: GgufFile) -> ModelConfig:
    if file.metadata.get("general.type", "model") != "model":
        raise SpecguiError(f"{file.paths[0].name} is an adapter or a projector, not a model. Name the model's file.")
    family, own, architecture = family_of(file), file.own_metadata, file.architecture
    with blaming(file.paths[0]):
        raw = {ours: own[theirs] for ours, theirs in KEYS.items() if theirs in own}
        raw |= {
            "model_type": family.model_type,
            "num_hidden_layers": raw["num_hidden_layers"] - own.get("nextn_predict_layers", 0),
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "is_causal": own.get("attention.causal"),
            "rope_scaling": _rope_scaling(own, file),
        }
        size = raw.setdefault("head_dim", raw["hidden_size"] // raw["num_attention_heads"])
        rotated = own.get("rope.dimension_count", size)
        raw["partial_rotary_factor"] = min(1, (rotated + 0.5) / size)
        if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
            raw["layer_types"] = ["sliding_attention" if is_local else "full_attention" for is_local in pattern]
        elif pattern:
            raw["sliding_window_pattern"] = pattern
        config = read_family(
            raw | family.from_gguf(raw, {name.rpartition(".")[0] for name in file.tensors}), file.paths[0]
        )
        if rotated < config.rotated:
            raise ValueError(f"rope.dimension_count is {rotated}, but {architecture} rotates all {size} of a head")
        biased = _biased(file, config)
        return replace(
            config,
            layers=tuple(replace(layer, biased=biased) for layer in config.layers),
            ropes=(_with_file_factors(config, own), *config.ropes[1:]),
            norm_offset=0,  # the converter has added it
        )


def family_of(file: GgufFile) -> type[Family]:
    return gguf_family(file.architecture, bool(file.own_metadata.get("expert_count")))


def _biased(file: GgufFile, config: ModelConfig) -> frozenset[str]:
    """No key tells which matrices have biases: llama.cpp adds whichever it finds."""
    stems = {match[1] for name in file.tensors if (match := re.fullmatch(r"blk\.\d+\.(\w+)\.bias", name))}
    stems |= {stem.removesuffix("_exps") for stem in stems}
    kinds = ("qkv", "attention_out", "router", "gate_up", "down")
    return frozenset(kind for kind in kinds if stems.intersection(config.names.get(kind, {}).values()))


def _rope_scaling(own: Raw, file: GgufFile) -> Raw:
    lists = {}
    for name in ROPE_LISTS:
        if tensor := file.tensors.get(f"{name}.weight"):
            if tensor.size >= 1 << 16:
                raise ValueError(f"{name} is longer than any head")
            lists[name] = values_of(Blocks(tensor.kind, tensor.raw())).ravel().tolist()
    kind, factor = _scaling_of(own)
    if lists and kind == "yarn":
        raise ValueError(f"YaRN cannot go with {min(lists)}")
    if factors := lists.get("rope_freqs"):  # Llama 3.1's scaling, worked out; or 1e30 for pairs that do not turn
        if 1e30 * 0.99 < factors[-1] < 1e31 and set(factors) == {1, factors[-1]} and factors == sorted(factors):
            return {"rope_type": "proportional", "partial_rotary_factor": (factors.count(1) + 0.5) / len(factors)}
        return {"short_factor": factors, "long_factor": factors, "attention_factor": 1}
    if lists:
        short, long = lists["rope_factors_short"], lists["rope_factors_long"]
        return {"short_factor": short, "long_factor": long, "attention_factor": 1}
    stated = {ours: own[theirs] for ours, theirs in YARN_KEYS.items() if theirs in own}
    return {"rope_type": kind, "factor": factor, "mscale": 1} | stated


def _scaling_of(own: Raw) -> tuple[str, float]:
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    return (kind, factor) if factor and kind != "none" else ("default", 1)


def _with_file_factors(config: ModelConfig, own: Raw) -> Rope:
    """llama.cpp applies these two on top of any other scaling."""
    rope, (kind, factor) = config.rope, _scaling_of(own)
    magnitude = rope.magnitude * own.get("rope.scaling.attn_factor", 1)
    if not (0 < magnitude < 1e6 and 0 < factor < 1e9):
        raise ValueError("rope.scaling's factors must be positive numbers")
    if kind == "linear" and rope.scaling:
        rope = replace(rope, scale=factor, reach=int(config.trained_context * factor))
    return replace(rope, magnitude=magnitude)
