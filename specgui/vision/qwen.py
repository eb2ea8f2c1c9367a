"""Qwen 3.5. A picture keeps its proportions, as a grid of rows along which two of RoPE's axes run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError, count
from specgui.model.formats.gguf_file import GgufFile
from specgui.text.picture_format import Layout
from specgui.vision.base import Inputs, VisionFamily, chosen, clip_values, vision_config

if TYPE_CHECKING:
    from torch import Tensor, nn

# The model's own limit is 16,384 rows, for which the tower would take a CPU many minutes, and the chat its context.
FEWEST_ROWS, MOST_ROWS = 64, 1280


class Qwen35Vision(VisionFamily):
    model_types, projector_type, architectures = ("qwen3_5", "qwen3_5_moe"), "qwen3vl_merger", ("qwen35", "qwen35moe")
    marker, framed, layer_key = "<|image_pad|>", "<|vision_start|>{}<|vision_end|>", "depth"
    gguf_names = {
        r"^visual\.patch_embed\.proj": "v.patch_embd",
        r"^visual\.pos_embed": "v.position_embd",
        r"^visual\.merger\.norm": "v.post_ln",
        r"^visual\.merger\.linear_fc1": "mm.0",
        r"^visual\.merger\.linear_fc2": "mm.2",
        r"^visual\.blocks": "v.blk",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"norm(\d)": r"ln\1",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
    }

    @classmethod
    def from_gguf(cls, file: GgufFile, text: ModelConfig) -> Qwen35Vision:
        if any(file.metadata.get("clip.vision.is_deepstack_layers", ())):
            raise NotBuiltInError("A projector with DeepStack layers")
        vision, preprocessing = clip_values(file)
        vision |= {
            "depth": vision["num_hidden_layers"],
            "num_heads": vision["num_attention_heads"],
            "spatial_merge_size": file.metadata["clip.vision.spatial_merge_size"],
            "num_position_embeddings": file.tensors["v.position_embd.weight"].shape[0],
        }
        return cls({"vision_config": vision}, preprocessing, text)

    def processor(self) -> Any:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        vision, given = self._vision(), self.preprocessing.get("size") or {}
        pixels = (vision.patch_size * vision.spatial_merge_size) ** 2  # of a row
        most = min(MOST_ROWS * pixels, count(given, "longest_edge", MOST_ROWS * pixels, most=2**40))
        return Qwen2VLImageProcessorPil(
            **{"image_mean": 0.5, "image_std": 0.5} | chosen(self.preprocessing),
            size={
                "shortest_edge": count(given, "shortest_edge", FEWEST_ROWS * pixels, most=most),
                "longest_edge": most,
            },
            patch_size=vision.patch_size,
            temporal_patch_size=vision.temporal_patch_size,
            merge_size=vision.spatial_merge_size,
        )

    def layout(self, inputs: Inputs) -> Layout:
        height, width = (int(side) // self._vision().spatial_merge_size for side in inputs["image_grid_thw"][0][1:])
        return Layout(self.marker, (height * width,), width)

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

        return {"visual": Qwen3_5VisionModel(self._vision())}

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Iterator[Tensor]:
        yield modules["visual"](inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).pooler_output

    def from_converted(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """The patches' weights are split by frame."""
        import torch

        return torch.stack([tensors[name], tensors[f"{name}.1"]], 2) if name == "v.patch_embd.weight" else tensors[name]

    def _vision(self) -> Any:
        from transformers import Qwen3_5VisionConfig

        return vision_config(Qwen3_5VisionConfig, self.vision | {"out_hidden_size": self.text.hidden_size})
