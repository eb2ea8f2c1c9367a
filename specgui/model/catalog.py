"""Default and recommended models, and which draft suits which model."""

import re
from dataclasses import dataclass

from specgui.model.config import ModelConfig
from specgui.model.heads.mtp import MTP
from specgui.model.layers import Attention, Layer, Mlp
from specgui.model.weights import weights_of

CPU_DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLLM2_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
LLAMA_8B = "unsloth/Llama-3.1-8B-Instruct"

# Ungated models and their weight counts, largest first.
GPU_DEFAULTS = (
    (LLAMA_8B, 8.1e9),
    ("unsloth/Llama-3.2-3B-Instruct", 3.3e9),
    (CPU_DEFAULT, 1.8e9),
)


@dataclass(frozen=True)
class Recommended:
    name: str
    about: str
    size: int  # of the weights and the tokenizer
    shape: ModelConfig  # as far as memory depends on it, so that its fit is known without the network


def _shape(
    vocabulary: int, hidden: int, mlp: int, layers: int, heads: tuple[int, int, int], tied: bool = True
) -> ModelConfig:
    """`heads` has the number for queries, the number for keys, and their size."""
    return ModelConfig(vocabulary, hidden, (Layer(Attention(), Mlp(mlp)),) * layers, *heads, 8192, tied_head=tied)


# Ungated, and smallest first. The last two sizes are worked out from the number of weights.
RECOMMENDED = (
    Recommended(
        SMOLLM2_DRAFT,
        "the quickest way to try things; often wrong",
        271_170_000,
        _shape(49152, 576, 1536, 30, (9, 3, 64)),
    ),
    Recommended(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "fast on any computer; for short, simple chats",
        725_790_000,
        _shape(49152, 960, 2560, 32, (15, 5, 64)),
    ),
    Recommended(
        CPU_DEFAULT,
        "everyday chat, rewriting and summaries, on a CPU",
        3_424_890_000,
        _shape(49152, 2048, 8192, 24, (32, 32, 64)),
    ),
    Recommended(
        SMOLLM3,
        "thinks before it answers, and calls tools; six languages",
        6_167_530_000,
        _shape(128256, 2048, 11008, 36, (16, 4, 128)),
    ),
    Recommended(
        "Qwen/Qwen3-4B",
        "maths, code and many languages; thinks before it answers",
        8_060_000_000,
        _shape(151936, 2560, 9728, 36, (32, 8, 128)),
    ),
    Recommended(
        LLAMA_8B,
        "general knowledge and long texts; best on a GPU",
        16_080_000_000,
        _shape(128256, 4096, 14336, 32, (32, 8, 128), tied=False),
    ),
)


@dataclass(frozen=True)
class Sibling:
    """Recognised by its vocabulary, so that fine-tunes and renamed folders count too."""

    vocabulary: int
    token: str
    token_id: int
    draft: str
    least_hidden_size: int  # a narrower model is too close to the draft in cost


SIBLINGS = (
    Sibling(49152, "<|im_end|>", 2, SMOLLM2_DRAFT, 900),
    Sibling(128256, "<|eot_id|>", 128009, "unsloth/Llama-3.2-1B-Instruct", 3000),
    Sibling(151936, "<|im_end|>", 151645, "Qwen/Qwen3-0.6B", 2500),
    Sibling(152064, "<|im_end|>", 151645, "Qwen/Qwen2.5-0.5B-Instruct", 3000),
    Sibling(32000, "</s>", 2, "TinyLlama/TinyLlama-1.1B-Chat-v1.0", 4096),
)

# Draft heads, as their makers list them, by the plain name of their target. Each suits only the weights that it was
# trained for, so a fine-tune gets none.
HEADS = {
    "qwen3-1.7b": "AngelSlim/Qwen3-1.7B_eagle3",
    "qwen3-4b": "deepseek-ai/dspark_qwen3_4b_block7",
    "qwen3-8b": "deepseek-ai/dspark_qwen3_8b_block7",
    "qwen3-14b": "deepseek-ai/dspark_qwen3_14b_block7",
    "qwen3-32b": "AngelSlim/Qwen3-32B_eagle3",
    "llama-3.1-8b-instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "llama-3.3-70b-instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
    "deepseek-r1-distill-llama-8b": "yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",
}
# What a copy's name has around its model's: a folder or owner, and a format or quantization.
WRAPPING = re.compile(r"^(.*[/\\])?([a-z-]+_(?=[a-z]))?(meta-)?|([-._](gguf|ud|i?q\d\w*|b?f16|f32|\d{5}-of-\d{5}))*$")

GENERAL_DRAFT = SMOLLM2_DRAFT
# The weights that a token must read, for a draft with another vocabulary to pay. On a GPU, a small model's step costs
# its kernels' launches more than its weights.
WORTH_A_DRAFT_ON_CPU, WORTH_A_DRAFT_ON_GPU = 1e9, 6e9


def gpu_default(free_bytes: int, bytes_per_weight: float) -> str:
    """The largest default that leaves room for its draft, the cache and working memory."""
    fitting = (name for name, weights in GPU_DEFAULTS if weights * bytes_per_weight + 5e9 <= free_bytes)
    return next(fitting, CPU_DEFAULT)


def drafts_for(name: str, config: ModelConfig, specials: dict[str, int], on_cpu: bool) -> list[str]:
    """What `--draft auto` tries, best first."""
    plain = re.sub(r"(?<=..)[:@].*", "", name.lower()).rstrip("/\\")  # a drive's letter has a colon too
    drafts = [MTP if config.has_mtp else None, HEADS.get(WRAPPING.sub("", plain))]
    for sibling in SIBLINGS:
        is_kin = (config.vocabulary, specials.get(sibling.token)) == (sibling.vocabulary, sibling.token_id)
        if is_kin and config.hidden_size >= sibling.least_hidden_size:
            drafts.append(sibling.draft)
    weights = sum(weight.size * weight.use for weight in weights_of(config))
    if weights >= (WORTH_A_DRAFT_ON_CPU if on_cpu else WORTH_A_DRAFT_ON_GPU):
        drafts.append(GENERAL_DRAFT)
    return list(dict.fromkeys(filter(None, drafts)))
