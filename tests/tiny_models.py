"""Small random models, saved by transformers."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from specgui.model import hub
from specgui.system.progress import report_nothing

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = "system user assistant Hello there friend, the quick brown fox jumps over the lazy dog: hello world http://a"
END = 2
OUTPUTS = r"o_proj|out_proj|down_proj|w2|post_(operator|ffn)_norm|post_feedforward_layernorm\."
_LOCAL = {"sliding_window": 24, "head_dim": 32, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
_DELTA_NET = {
    "damping": 0.1,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
# With fewer heads, blocks would often tie at 0, and transformers breaks ties in no stated way.
_QWEN_4 = _DELTA_NET | {"hc_count": 3, "hc_lowrank": 24, "indexer_n_heads": 16, "indexer_head_dim": 64}
_QWEN_4 |= {"indexer_budget": 12, "num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
SHORT_BUDGET = {"indexer_budget": 2, "indexer_compress_ratio": 2, "hc_count": 2, "linear_num_value_heads": 2}
_GEMMA_4 = {"family": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
_GEMMA_4 |= {"final_logit_softcapping": 8.0, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_4 |= {"num_hidden_layers": 4, "vocab_size_per_layer_input": 320, "damping": 0.2}
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": END,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 1e6}
FAMILIES = {
    "Llama 2": {"num_key_value_heads": 4},
    "Llama 3": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    "Llama 3.1": {"rope_parameters": LLAMA3_ROPE},
    "Llama 3.2": {"rope_parameters": LLAMA3_ROPE | {"factor": 32.0}, "tie_word_embeddings": True},
    "Code Llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "vocab_size": 336},
    "Llama with biases": {"attention_bias": True, "mlp_bias": True},
    "Mistral": {"family": "mistral", "sliding_window": 24},
    "Mixtral": {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen 2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "Qwen 2.5": {
        "family": "qwen2",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "Qwen 3": {"family": "qwen3", "head_dim": 32},
    "Gemma": {"family": "gemma", "head_dim": 32, "num_key_value_heads": 1},
    "Gemma 2": {"family": "gemma2", "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0} | _LOCAL,
    "Gemma 3": {"family": "gemma3_text", "num_hidden_layers": 6} | _LOCAL,
    "SmolLM3": {"family": "smollm3", "num_hidden_layers": 5, "pad_token_id": 0},
    "Phi-3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 24},
    "Qwen 3 MoE": {"family": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True, "damping": 0.4} | _EXPERTS,
    "Qwen 3.5": {"family": "qwen3_5_text", "tie_word_embeddings": True} | _DELTA_NET,
    "Qwen 3.5 MoE": {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64} | _DELTA_NET | _EXPERTS,
    "Qwen 4": {"family": "qwen4_text"} | _QWEN_4,
    "Qwen 4 MoE": {"family": "qwen4_moe_text", "shared_expert_intermediate_size": 64, "output_gate_type": "sigmoid"}
    | _QWEN_4
    | _EXPERTS,
    "Gemma 4 E": _GEMMA_4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "Gemma 4 MoE": _GEMMA_4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 32},
    "gpt-oss": {"family": "gpt_oss", "head_dim": 32, "sliding_window": 24, "num_local_experts": 8}
    | {"intermediate_size": 64},
    "LFM2": {"family": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32}
    | {"damping": 0.4},
    "LFM3": {"family": "lfm3", "num_hidden_layers": 5, "head_dim": 32, "sliding_window": 24}
    | {"pad_token_id": 0, "bos_token_id": 1, "damping": 0.05},
    "Ministral 3": {"family": "ministral3", "head_dim": 32, "pad_token_id": 0, "max_position_embeddings": 512}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "Granite": {"family": "granite", "embedding_multiplier": 12.0, "residual_multiplier": 0.5}
    | {"attention_multiplier": 0.125, "logits_scaling": 2.0},
}


def save_tokenizer(folder, corpus=CORPUS, template=CHATML, more_specials=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([corpus], trainer)
    tokenizer.add_special_tokens(list(more_specials))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_llama(folder, seed=0, shard_size="1GB", family="llama", damping=1, **changes):
    """`damping` shrinks what each block adds, as in a trained model. A deep random one would magnify any rounding."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | changes))
    randomize(model, family, damping)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def randomize(model, family, damping):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Norm weights and biases start at 1 or 0, which would hide one that is left out.
            gain = 3 if "lm_head" in name else damping if re.search(OUTPUTS, name) else 1
            if name.endswith("A_log"):  # so slow a decay that a state reaches far back
                weight.normal_(-3, 1)
            elif family == "gpt_oss" and "gate_up_proj" in name:  # past its clamps now and then
                weight.normal_(0, 0.4)
            elif family == "gemma4_text" and "q_norm" in name:  # nothing else scales its scores
                weight.normal_(0.3, 0.06)
            elif "embed_tokens" in name and family.endswith("moe_text"):  # so that rounding seldom changes an expert
                weight.normal_(0, 0.3)
            elif weight.ndim == 1:  # some families add the 1 themselves
                weight.normal_(0 if "norm" in name and not weight.any() else gain, 0.2 * gain)
            else:
                weight.normal_(0, gain * weight.shape[-1] ** -0.5)
        for name, scalar in model.named_buffers():
            if name.endswith("layer_scalar"):
                scalar.uniform_(0.5, 1)


def copy_with(source, folder, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def save_perturbed(source, folder, change=None, **config):
    torch.manual_seed(1)
    change = change or (lambda name, weight: weight + 0.06 * weight.std() * torch.randn_like(weight))
    weights = {name: change(name, weight) for name, weight in load_file(source / "model.safetensors").items()}
    save_file(weights, copy_with(source, folder, **config) / "model.safetensors", {"format": "pt"})
    return folder


def oracle(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()


def expected_logits(model, ids):
    """`model` is a folder, or a model of transformers' or peft's."""
    with torch.no_grad():
        # Only eager attention caps Gemma 2's scores.
        model = model if callable(model) else oracle(model, attn_implementation="eager")
        return model(torch.tensor([ids])).logits[0].numpy()


def save_adapter(base, folder, seed=0, **options):
    """A PEFT adapter with both matrices random: the second starts at 0, which would hide a missing one."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(oracle(base), config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.3 * weight.shape[-1] ** -0.5)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def smollm_folder():
    found = hub.find_model(SMOLLM, report_nothing)
    hub.fetch_weights(SMOLLM, found, report_nothing)
    return found.folder


def recommending(tiny, folder, **values):
    (copy_with(tiny, folder) / "generation_config.json").write_text(json.dumps(values))
    return folder
