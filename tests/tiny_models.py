"""Small random models, saved by transformers."""

import json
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
_LOCAL = {"sliding_window": 24, "head_dim": 32, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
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
}


def save_tokenizer(folder, corpus=CORPUS, template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([corpus], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_llama(folder, seed=0, shard_size="1GB", family="llama", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "eos_token_id": END,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Norm weights and biases start at 1 or 0, which would hide one that is left out.
            gain = 3 if "lm_head" in name else 1
            centre = 0 if family.startswith("gemma") else 1  # Gemma adds the 1 itself
            weight.normal_(*((centre, 0.2) if weight.ndim == 1 else (0, gain * weight.shape[-1] ** -0.5)))
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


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
