"""What each family of models that see must say about itself. transformers is imported only when it is needed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, count
from specgui.model.formats.gguf_file import GgufFile
from specgui.text.picture_format import Layout

if TYPE_CHECKING:
    from torch import Tensor, nn

MOST_LAYERS = 128
Inputs = Mapping[str, Any]  # what an image processor makes of one picture

# The towers of the SigLIP kind. In each pattern's match, transformers' name gives way to GGUF's.
SIGLIP_NAMES = {
    r"^\w+\.embeddings\.patch_embedding": "v.patch_embd",
    r"^\w+\.embeddings\.position_embedding": "v.position_embd",
    r"^\w+\.post_layernorm": "v.post_ln",
    r"^\w+\.encoder\.layers": "v.blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"layer_norm(\d)": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
}


class VisionFamily(ABC):
    """`raw` is the whole model's config, and `preprocessing` is its image processor's, in Hugging Face's vocabulary."""

    model_types: tuple[str, ...]
    projector_type: str  # as an mmproj file names it
    architectures: tuple[str, ...]  # of the GGUF files that such a projector goes with
    marker: str  # the token that a template writes for a picture
    framed = "{}"  # with whatever the template writes around it
    row_name = ""  # of the token that transformers gives each row, if the rows follow the marker and do not replace it
    gguf_names: Mapping[str, str]
    layer_key = "num_hidden_layers"

    def __init__(self, raw: Raw, preprocessing: Raw, text: ModelConfig) -> None:
        self.raw, self.preprocessing, self.text = raw, preprocessing, text
        self.vision: Raw = raw["vision_config"]
        count(self.vision, self.layer_key, 1, most=MOST_LAYERS)

    @classmethod
    @abstractmethod
    def from_gguf(cls, file: GgufFile, text: ModelConfig) -> VisionFamily: ...

    @property
    def whole_rows(self) -> int:
        """The most rows of a picture that see each other."""
        return 0

    def seeing(self, config: ModelConfig) -> ModelConfig:
        """The text half, as it must be run."""
        return replace(config, takes_pictures=True)

    @abstractmethod
    def processor(self) -> Any: ...

    @abstractmethod
    def layout(self, inputs: Inputs) -> Layout: ...

    @abstractmethod
    def modules(self) -> dict[str, nn.Module]:
        """By their names in a checkpoint."""

    @abstractmethod
    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Iterator[Tensor]:
        """The embeddings of each of the layout's stretches."""

    def from_converted(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Undoes what llama.cpp's converter did to a tensor, but for its shape."""
        return tensors[name]


def vision_config(kind: Any, given: Raw) -> Any:
    """Only the tower's own numbers. Other keys could make transformers fetch code, such as a kernel for attention."""
    known = {each.name for each in fields(kind)} - {each.name for each in fields(kind.__base__)}
    return kind(**{key: value for key, value in given.items() if key in known}, attn_implementation="sdpa")


def chosen(values: Raw, *keys: str) -> Raw:
    """Of an image processor's settings: these, and those that they all have."""
    return {key: values[key] for key in (*keys, "image_mean", "image_std", "resample") if values.get(key) is not None}


def clip_values(file: GgufFile) -> tuple[Raw, Raw]:
    """The vision config and the preprocessing, as far as every projector gives them."""
    own = {key.removeprefix("clip.vision."): value for key, value in file.metadata.items()}
    keys = {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_hidden_layers": "block_count",
        "num_attention_heads": "attention.head_count",
        "layer_norm_eps": "attention.layer_norm_epsilon",
        "image_size": "image_size",
        "patch_size": "patch_size",
    }
    return {ours: own[theirs] for ours, theirs in keys.items()}, chosen(own)
