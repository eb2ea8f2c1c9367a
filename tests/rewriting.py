"""Rewrites a Hugging Face folder in other programs' formats."""

import json
import re
import shutil
import subprocess

import gguf
import newer_gguf
import torch
from safetensors.torch import load_file
from support import llama_cpp

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_moe": "qwen3moe",
    "qwen4_moe_text": "qwen4exp",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
}
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def read_folder(folder):
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", None)
    config["head_dim"] = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config
    return config | {"rope_theta": rope.get("full_attention", rope)["rope_theta"]}, load_file(
        folder / "model.safetensors"
    )


def with_stacks(tensors):
    """Each layer's 16 experts in two tensors, as Qwen 3.5 is published."""
    for stem in {name.partition(".0.gate_proj")[0] for name in tensors if ".experts.0.gate_proj" in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.{expert}.{kind}_proj.weight") for expert in range(16)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return tensors


def interleaved(name, weight, size):
    """Queries and keys as Meta has them: rows i and i + size / 2 of each head become neighbours."""
    if not re.search(r"[qk]_proj", name):
        return weight
    order = [
        head + i + half for head in range(0, len(weight), size) for i in range(size // 2) for half in (0, size // 2)
    ]
    return weight[order]


def _with_metas_names(source, folder):
    config, weights = read_folder(source)
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"].clone())
    renamed = {}
    for name, weight in weights.items():
        new = name
        for theirs, metas in META_NAMES.items():
            new = re.sub(theirs, metas, new)
        renamed[new] = interleaved(name, weight, config["head_dim"])
    params = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": -1,
        "multiple_of": 32,
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
    }
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    return renamed


def save_meta(source, folder, shards, embedding_axis=1):
    weights = _with_metas_names(source, folder)
    for number in range(shards):
        shard = {}
        for name, weight in weights.items():
            axis = embedding_axis if "embeddings" in name else int(name.split(".")[-2] in ("wo", "w2"))
            shard[name] = weight if weight.ndim == 1 else weight.chunk(shards, axis)[number].clone()
        torch.save(shard, folder / f"consolidated.{number:02}.pth")
    return folder


def save_gpt_fast(source, folder, int8=False):
    weights = _with_metas_names(source, folder)
    for name in [name for name in weights if ".wq." in name]:
        parts = [weights.pop(name.replace("wq", kind)) for kind in ("wq", "wk", "wv")]
        weights[name.replace("wq", "wqkv")] = torch.cat(parts)
    for name, weight in list(weights.items()) if int8 else ():
        if weight.ndim == 2 and "embeddings" not in name:
            scales = weights[name.replace(".weight", ".scales")] = (weight.abs().amax(1) / 127.5).bfloat16()
            weights[name] = (weight.float() / scales[:, None]).round().clamp(-128, 127).to(torch.int8)
    torch.save(weights, path := folder / ("model_int8.pth" if int8 else "model.pth"))
    return path


def save_gpt_fast_int4(source, folder, size=32):
    """In torch's layout for this CPU. Also saves, as `floats.pth`, what torch's own product makes of each matrix."""
    weights, aten = torch.load(save_gpt_fast(source, folder)), torch.ops.aten
    floats = dict(weights)
    for name in [name for name, weight in weights.items() if weight.ndim == 2 and "embeddings" not in name]:
        inputs = weights[name].shape[1]
        padding = -inputs % 1024 if inputs % max(128, size) else 0
        groups = torch.nn.functional.pad(weights[name].float(), (0, padding)).unflatten(1, (-1, size))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low).clamp_min(1e-6) / 15).bfloat16()
        zeros = (low + 8 * scales).bfloat16()
        levels = ((groups - zeros) / scales + 8).round().clamp(0, 15).flatten(1).int()
        weights[name] = packed = aten._convert_weight_to_int4pack_for_cpu(levels, 8)
        numbers = torch.cat([scales, zeros], 2).transpose(0, 1).contiguous()
        weights[name.replace("weight", "scales_and_zeros")] = numbers
        floats[name] = aten._weight_int4pack_mm_for_cpu(
            torch.eye(inputs, inputs + padding), packed, size, numbers.float()
        ).T
    (folder / "model.pth").unlink()
    torch.save(floats, folder / "floats.pth")
    torch.save(weights, path := folder / f"model_int4.g{size}.pth")
    return path


def save_gguf(source, path, add_vocabulary=None, edit=None, **writing):
    """By llama.cpp's conventions, with the gguf package's own table of names.

    `edit` is given the writer and the tensors, by their names in the file, before those are added.
    """
    config, weights = read_folder(source)
    family, size = config["model_type"], config["head_dim"]
    architecture = ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(path, architecture, **writing)
    own_keys, extra = newer_gguf.adapted(architecture, config, weights)
    for key, write in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "sliding_window": writer.add_sliding_window,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "head_dim": lambda size: (writer.add_key_length(size), writer.add_value_length(size)),
    }.items():
        if config.get(key):
            write(config[key])
    for key, value in own_keys.items():
        adders = {list: writer.add_array, float: writer.add_float32, int: writer.add_uint32, str: writer.add_string}
        adders[type(value)](f"{architecture}.{key}", value)
    if add_vocabulary:
        add_vocabulary(writer)
    else:
        _add_json_vocabulary(writer, source, config)
    known = "qwen35moe" if architecture == "qwen4exp" else architecture  # the package is yet to have that one
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    for name in [name for name in weights if ".experts.0." in name]:
        stack = [weights.pop(name.replace("experts.0", f"experts.{n}")) for n in range(config["num_local_experts"])]
        name = re.sub(r"model\.(.*)block_sparse_moe.experts.0", r"\1feed_forward.experts", name)
        weights[name.replace("experts.0", "experts")] = torch.stack(stack)
    tensors = {name: tensor.contiguous().numpy() for name, tensor in extra.items()}
    for name, weight in weights.items():
        weight = (
            interleaved(name, weight, size) if architecture in ("llama", "smollm3", "mistral3", "granite") else weight
        )
        weight = weight.float() + (architecture in ("gemma", "gemma2", "gemma3") and name.endswith("norm.weight"))
        tensors[names.get_name(name, (".weight", ".bias"))] = weight.contiguous().numpy()
    if edit:
        edit(writer, tensors)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    if (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(source))[0]
        plain = config["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def _add_json_vocabulary(writer, source, config):
    file, chat = (
        json.loads((source / name).read_text("utf-8")) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    spellings = {token: name for name, token in file["model"]["vocab"].items()}
    spellings |= {added["id"]: added["content"] for added in file["added_tokens"]}
    kinds = dict.fromkeys(spellings, gguf.TokenType.NORMAL)
    kinds |= {added["id"]: gguf.TokenType.CONTROL for added in file["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in str(file["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list([spellings.get(token, f"[PAD{token}]") for token in range(config["vocab_size"])])
    writer.add_token_types([kinds.get(token, gguf.TokenType.UNUSED) for token in range(config["vocab_size"])])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in file["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])


def quantized(path, kind):
    result = path.with_name(f"{path.stem}-{kind}.gguf")
    subprocess.run([llama_cpp("llama-quantize"), path, result, kind, "2"], check=True, capture_output=True)
    return result
