"""Default models, and which small model drafts for which large one."""

from dataclasses import dataclass

from specgui.model.config import ModelConfig

CPU_DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLLM2_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUGGESTED = (CPU_DEFAULT, "HuggingFaceTB/SmolLM2-360M-Instruct", SMOLLM2_DRAFT)

# Ungated models and their weight counts, largest first.
GPU_DEFAULTS = (
    ("unsloth/Llama-3.1-8B-Instruct", 8.1e9),
    ("unsloth/Llama-3.2-3B-Instruct", 3.3e9),
    (CPU_DEFAULT, 1.8e9),
)


@dataclass(frozen=True)
class KnownDraft:
    """Recognised by its vocabulary, so that fine-tunes and renamed folders count too."""

    vocabulary: int
    token: str
    token_id: int
    draft: str
    least_hidden_size: int  # a narrower model is too close to the draft in cost


KNOWN_DRAFTS = (
    KnownDraft(49152, "<|im_end|>", 2, SMOLLM2_DRAFT, 900),
    KnownDraft(128256, "<|eot_id|>", 128009, "unsloth/Llama-3.2-1B-Instruct", 3000),
    KnownDraft(151936, "<|im_end|>", 151645, "Qwen/Qwen3-0.6B", 2500),
    KnownDraft(152064, "<|im_end|>", 151645, "Qwen/Qwen2.5-0.5B-Instruct", 3000),
    KnownDraft(32000, "</s>", 2, "TinyLlama/TinyLlama-1.1B-Chat-v1.0", 4096),
)


def gpu_default(free_bytes: int, bytes_per_weight: float) -> str:
    """The largest default that leaves room for its draft, the cache and working memory."""
    fitting = (name for name, weights in GPU_DEFAULTS if weights * bytes_per_weight + 5e9 <= free_bytes)
    return next(fitting, CPU_DEFAULT)


def known_draft(config: ModelConfig, specials: dict[str, int]) -> str | None:
    for known in KNOWN_DRAFTS:
        if (config.vocabulary, specials.get(known.token)) == (known.vocabulary, known.token_id):
            return known.draft if config.hidden_size >= known.least_hidden_size else None
    return None
