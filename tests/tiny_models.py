"""Small random models, saved by transformers."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = "system user assistant Hello there friend, the quick brown fox jumps over the lazy dog: hello world http://a"
END = 2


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


def save_llama(folder, seed=0, shard_size="1GB", **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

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
    model = LlamaForCausalLM(LlamaConfig(**shape | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Norm weights start at 1, which would hide one that is left out.
            gain = 3 if "lm_head" in name else 1
            weight.normal_(*((1, 0.2) if weight.ndim == 1 else (0, gain * weight.shape[1] ** -0.5)))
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


def oracle(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
