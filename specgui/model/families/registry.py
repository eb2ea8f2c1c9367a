"""Finds a model's family."""

from pathlib import Path

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError, Raw, blaming, flag, refuse_quantized
from specgui.model.families.base import Family
from specgui.model.families.gemma import Gemma, Gemma2, Gemma3
from specgui.model.families.llama import Llama
from specgui.model.families.mistral import Mistral, Mixtral
from specgui.model.families.phi3 import Phi3
from specgui.model.families.qwen import Qwen2, Qwen3
from specgui.model.families.smollm3 import SmolLM3

FAMILIES: tuple[type[Family], ...] = (Llama, Mistral, Mixtral, Qwen2, Qwen3, Gemma, Gemma2, Gemma3, Phi3, SmolLM3)


def read_family(raw: Raw, origin: Path) -> ModelConfig:
    """`origin` is the file to blame."""
    with blaming(origin):
        refuse_quantized(raw)
        kind = str(raw.get("model_type")).lower()
        if not (family := next((f for f in FAMILIES if kind in (f.model_type, f.multimodal_type)), None)):
            raise NotBuiltInError(f"The architecture {kind[:60]!r}")
        raw = raw if kind == family.model_type else raw["text_config"]
        if flag(raw, "use_bidirectional_attention") or str(raw.get("is_causal")).lower() == "false":
            raise SpecguiError("This model makes embeddings, and cannot write text. Choose a chat model.")
        if raw.get("per_layer_config"):
            raise NotBuiltInError("per_layer_config")
        return family(raw).config()


def gguf_family(architecture: str, has_experts: bool) -> type[Family]:
    for family in FAMILIES:
        if (family.gguf_architecture, family.has_experts) == (architecture, has_experts):
            return family
    raise SpecguiError(
        f"The architecture {architecture[:60]!r} is not built in. "
        "Use the model's Hugging Face original with --backend transformers."
    )
