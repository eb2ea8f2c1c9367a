"""What a GGUF file says in its own way for some families. llama.cpp reading these files is the check on this one.

Each function changes a config and its tensors in place, and gives more keys, and tensors under their final names.
"""

import re

import torch


def adapted(architecture, config, weights):
    config.setdefault("num_local_experts", config.get("num_experts"))
    changes = {"qwen35": _qwen35, "qwen35moe": _qwen35, "gemma4": _gemma4, "gpt-oss": _gpt_oss, "lfm2": _lfm2}
    changes |= {"mistral3": _ministral3, "granite": _granite, "qwen4exp": _qwen4}
    return changes[architecture](config, weights) if architecture in changes else ({}, {})


def _by_layer(weights, suffix, name):
    """Takes those tensors out."""
    found = {old: re.fullmatch(rf"model\.layers\.(\d+)\.{suffix}", old) for old in list(weights)}
    return {f"blk.{match[1]}.{name}": weights.pop(old) for old, match in found.items() if match}


def _qwen35(config, weights):
    keys, values, size = (config[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "key_head_dim"))
    guessing, last = config.get("mtp_num_hidden_layers", 0), config["num_hidden_layers"]
    config["num_hidden_layers"], tensors = last + guessing, {}
    own = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
    for name in [name for name in weights if name.startswith("mtp.")]:
        rest = name.removeprefix("mtp.").removeprefix("layers.0.").removesuffix(".weight")
        weight = weights.pop(name)
        if rest in own:
            tensors[f"blk.{last}.nextn.{own[rest]}.weight"] = weight + (weight.ndim == 1)
        else:
            weights[f"model.layers.{last}.{rest}.weight"] = weight

    def tiled(rows):
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    for name, weight in weights.items():
        if re.search("in_proj_qkv|conv1d", name):
            weights[name] = torch.cat([weight[: 2 * keys * size], tiled(weight[2 * keys * size :])]).squeeze(1)
        elif re.search("in_proj_[zab]|A_log|dt_bias", name):
            weights[name] = tiled(weight)
        elif "linear_attn.out_proj" in name:
            weights[name] = tiled(weight.T).T
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            weights[name] = weight + 1
    tensors |= {name: -log.exp() for name, log in _by_layer(weights, "linear_attn.A_log", "ssm_a").items()}
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": size,
        "ssm.group_count": keys,
        "ssm.time_step_rank": values,
        "ssm.inner_size": values * config["linear_value_head_dim"],
        "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
        "rope.dimension_sections": [*config["rope_parameters"]["mrope_section"], 0],
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size", 0),
        "nextn_predict_layers": guessing,
    }, tensors | _by_layer(weights, "linear_attn.dt_bias", "ssm_dt.bias")


def _qwen4(config, weights):
    keys, tensors = _qwen35(config, weights)
    for ours, theirs in {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}.items():
        tensors[f"output_hc_{theirs}.weight"] = weights.pop(f"model.hyper_connection_mixer.{ours}.weight")
        for block, stem in (("attn", "hc_attn"), ("mlp", "hc_ffn")):
            tensors |= _by_layer(weights, f"{block}_hyper_connection.{ours}.weight", f"{stem}_{theirs}.weight")
    for block, stem in (("attn", "hc_attn"), ("mlp", "hc_ffn")):
        for name, inject in _by_layer(weights, f"{block}_hyper_connection.block_inject_weight.weight", stem).items():
            tensors[f"{name}_down_inject.weight"] = torch.cat([tensors.pop(f"{name}_down.weight"), inject])
    size = config["indexer_head_dim"]
    for name, both in _by_layer(weights, "self_attn.indexer.index_qk_proj.weight", "indexer").items():
        tensors |= {f"{name}.q_proj.weight": both[:-size], f"{name}.k_proj.weight": both[-size:]}
    for side in "qk":
        tensors |= _by_layer(weights, f"self_attn.indexer.{side}_layernorm.weight", f"indexer.{side}_norm.weight")
    return keys | {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [0, config["indexer_compress_ratio"]],
    }, tensors


def _gemma4(config, weights):
    full, is_local = (
        [*config["per_layer_config"].values()][0],
        [kind != "full_attention" for kind in config["layer_types"]],
    )
    local_size, kv_heads, size = config["head_dim"], config["num_key_value_heads"], full["head_dim"]
    sizes = [len(weights[f"model.layers.{layer}.mlp.up_proj.weight"]) for layer in range(len(is_local))]
    config |= {"head_dim": size, "intermediate_size": sizes, "num_experts_per_tok": config["top_k_experts"]}
    config["num_key_value_heads"] = [
        kv_heads if local else full.get("num_key_value_heads", kv_heads) for local in is_local
    ]
    tensors = {"rope_freqs.weight": torch.where(torch.arange(size // 2) < size // 8, 1, 1e30)}
    for suffix, name in {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    }.items():
        tensors |= _by_layer(weights, suffix, name)
    return {
        "attention.key_length_swa": local_size,
        "attention.value_length_swa": local_size,
        "attention.sliding_window_pattern": is_local,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": size,
        "rope.dimension_count_swa": local_size,
    }, tensors


def _yarn(config):
    rope = config["rope_parameters"]
    original = {"rope.scaling.original_context_length": rope["original_max_position_embeddings"]}
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]} | original


def _gpt_oss(config, weights):
    config["moe_intermediate_size"], tensors = config["intermediate_size"], {}
    for stored, suffix in (("", "weight"), ("_bias", "bias")):
        for name, stack in _by_layer(weights, f"mlp.experts.gate_up_proj{stored}", f"ffn_{{}}_exps.{suffix}").items():
            stack = stack if stored else stack.mT
            tensors |= {name.format("gate"): stack[:, ::2], name.format("up"): stack[:, 1::2]}
        for name, stack in _by_layer(weights, f"mlp.experts.down_proj{stored}", f"ffn_down_exps.{suffix}").items():
            tensors[name] = stack if stored else stack.mT
    return _yarn(config), tensors | _by_layer(weights, "self_attn.sinks", "attn_sinks.weight")


def _lfm2(config, weights):
    config["num_key_value_heads"] = [config["num_key_value_heads"] * (kind != "conv") for kind in config["layer_types"]]
    config["rms_norm_eps"] = config["norm_eps"]
    config["intermediate_size"] = len(weights["model.layers.0.feed_forward.w1.weight"])
    taps = _by_layer(weights, "conv.conv.weight", "shortconv.conv.weight")
    return {"shortconv.l_cache": config["conv_L_cache"]}, {name: weight[:, 0] for name, weight in taps.items()}


def _ministral3(config, weights):
    growth = config["rope_parameters"]["llama_4_scaling_beta"]
    return _yarn(config) | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": growth}, {}


def _granite(config, weights):
    keys = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
    keys |= {f"{part}_scale": f"{part}_multiplier" for part in ("embedding", "residual")}
    return {theirs: config[ours] for theirs, ours in keys.items()}, {}
