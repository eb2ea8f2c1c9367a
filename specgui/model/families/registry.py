"""Finds a model's family."""

from pathlib import Path

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError, Raw, blaming, flag, refuse_quantized
from specgui.model.families.base import Family
from specgui.model.families.gemma import Gemma, Gemma2, Gemma3
from specgui.model.families.gemma4 import Gemma4
from specgui.model.families.gpt_oss import GptOss
from specgui.model.families.granite import DenseGranite4, Granite
from specgui.model.families.lfm import Lfm2, Lfm3
from specgui.model.families.llama import Llama
from specgui.model.families.mistral import Ministral3, Mistral, Mixtral
from specgui.model.families.phi3 import Phi3
from specgui.model.families.qwen import Qwen2, Qwen3, Qwen3Moe
from specgui.model.families.qwen3_5 import Qwen35, Qwen35Moe
from specgui.model.families.qwen4 import Qwen4, Qwen4Moe
from specgui.model.families.smollm3 import SmolLM3

FAMILIES: tuple[type[Family], ...] = (
    *(Llama, SmolLM3, Granite, DenseGranite4, Mistral, Mixtral, Ministral3, Phi3, GptOss, Lfm2, Lfm3),
    *(Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe, Qwen4, Qwen4Moe, Gemma, Gemma2, Gemma3, Gemma4),
)
AROUND_A_LLAMA = ("idefics3", "smolvlm")  # models that see. The largest SmolVLM leaves its heads to Llama's default


def read_family(raw: Raw, origin: Path) -> ModelConfig:
    """`origin` is the file to blame."""
    with blaming(origin):
        return family_of(raw).config()


def family_of(raw: Raw) -> Family:
    kind = str(raw.get("model_type")).lower()
    if kind in AROUND_A_LLAMA:
        refuse_quantized(raw)
        tied = {"tie_word_embeddings": flag(raw, "tie_word_embeddings")}
        return family_of({"model_type": "llama", "num_attention_heads": 32} | raw["text_config"] | tied)
    family = next((f for f in FAMILIES if kind in (f.model_type, f.multimodal_type)), None)
    if not (family and family.reads_quantization == (raw.get("quantization_config") or {}).get("quant_method", "")):
        refuse_quantized(raw)
    if not family:
        raise NotBuiltInError(f"The architecture {kind[:60]!r}")
    if kind != family.model_type:
        tied = {"tie_word_embeddings": True} if flag(raw, "tie_word_embeddings") else {}
        return family_of({"model_type": family.model_type} | raw["text_config"] | tied)
    is_bidirectional = flag(raw, "use_bidirectional_attention") or raw.get("use_bidirectional_attention") == "all"
    if is_bidirectional or str(raw.get("is_causal")).lower() == "false":
        raise SpecguiError("This model makes embeddings, and cannot write text. Choose a chat model.")
    if raw.get("per_layer_config") and not family.reads_per_layer_config:
        raise NotBuiltInError("per_layer_config")
    return family(raw)


def gguf_family(architecture: str, has_experts: bool) -> type[Family]:
    if claimed := [family for family in FAMILIES if family.gguf_architecture == architecture]:
        return next((family for family in claimed if family.has_experts == has_experts), claimed[0])
    raise SpecguiError(
        f"The architecture {architecture[:60]!r} is not built in. "
        "Use the model's Hugging Face original with --backend transformers."
    )
