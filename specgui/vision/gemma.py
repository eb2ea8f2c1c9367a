"""Gemma 3 and 4. A picture's rows see each other: in all of Gemma 3's layers, and in the larger Gemma 4s' windows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from specgui.model.config import ModelConfig
from specgui.model.config_values import count
from specgui.model.formats.gguf_file import GgufFile
from specgui.text.picture_format import Layout
from specgui.vision.base import SIGLIP_NAMES, Inputs, VisionFamily, chosen, clip_values, vision_config

if TYPE_CHECKING:
    from torch import Tensor, nn

MOST_ROWS = 280  # Gemma 4's usual number. The CPU kernels' largest pass has room for so many


class Gemma3Vision(VisionFamily):
    model_types, projector_type, architectures = ("gemma3",), "gemma3", ("gemma3",)
    marker, row_name = "<start_of_image>", "<image_soft_token>"
    gguf_names = SIGLIP_NAMES | {
        r"^multi_modal_projector\.mm_input_projection_weight": "mm.input_projection.weight",
        r"^multi_modal_projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
    }

    @classmethod
    def from_gguf(cls, file: GgufFile, text: ModelConfig) -> Gemma3Vision:
        vision, preprocessing = clip_values(file)
        side = (
            vision["image_size"] // vision["patch_size"] // file.metadata.get("clip.vision.projector.scale_factor", 4)
        )
        return cls({"vision_config": vision, "mm_tokens_per_image": side**2}, preprocessing, text)

    @property
    def whole_rows(self) -> int:
        return count(self.raw, "mm_tokens_per_image", 256, most=MOST_ROWS)

    def seeing(self, config: ModelConfig) -> ModelConfig:
        return super().seeing(config).with_attentions(lambda mixer: replace(mixer, sees_whole_pictures=True))

    def processor(self) -> Any:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        size = dict.fromkeys(("height", "width"), self._vision().image_size)
        return Gemma3ImageProcessorPil(**chosen(self.preprocessing), size=size)

    def layout(self, inputs: Inputs) -> Layout:
        return Layout(f"\n\n{self.marker}<end_of_image>\n\n", (self.whole_rows,))

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
        from transformers.models.siglip.modeling_siglip import SiglipVisionModel

        whole = SimpleNamespace(
            vision_config=self._vision(), text_config=self.text, mm_tokens_per_image=self.whole_rows
        )
        return {
            "vision_tower": SiglipVisionModel(whole.vision_config),
            "multi_modal_projector": Gemma3MultiModalProjector(whole),
        }

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Iterator[Tensor]:
        yield modules["multi_modal_projector"](modules["vision_tower"](inputs["pixel_values"]).last_hidden_state)[0]

    def from_converted(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[name] - 1 if "soft_emb_norm" in name else tensors[name]

    def _vision(self) -> Any:
        from transformers import SiglipVisionConfig

        return vision_config(SiglipVisionConfig, self.vision | {"vision_use_head": False})


class Gemma4Vision(VisionFamily):
    model_types, projector_type, architectures = ("gemma4",), "gemma4v", ("gemma4",)
    marker = "<|image|>"
    gguf_names = {
        r"\.linear\.weight": ".weight",
        r"^vision_tower\.patch_embedder\.input_proj": "v.patch_embd",
        r"^vision_tower\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
        r"^vision_tower\.encoder\.layers": "v.blk",
        r"^vision_tower\.std": "v.std",
        r"^embed_vision\.embedding_projection": "mm.input_projection",
        r"self_attn\.o_proj": "attn_out",
        r"self_attn\.(\w)_proj": r"attn_\1",
        r"self_attn\.(\w)_norm": r"attn_\1_norm",
        r"mlp\.(\w+)_proj": r"ffn_\1",
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
    }

    @classmethod
    def from_gguf(cls, file: GgufFile, text: ModelConfig) -> Gemma4Vision:
        vision, tensors = clip_values(file)[0], file.tensors
        size = tensors["v.blk.0.attn_q_norm.weight"].shape[0]
        vision |= {
            "head_dim": size,
            "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // size,
            "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
            "standardize": "v.std_bias" in tensors,
        }
        # No key says so. The published models that have an embedding for each layer are the causal ones.
        text_config = {"use_bidirectional_attention": None if text.layer_input_size else "vision"}
        return cls({"vision_config": vision, "text_config": text_config}, {}, text)

    @property
    def whole_rows(self) -> int:
        return self._most_rows if self.raw["text_config"].get("use_bidirectional_attention") == "vision" else 0

    def seeing(self, config: ModelConfig) -> ModelConfig:
        return (
            super()
            .seeing(config)
            .with_attentions(lambda mixer: replace(mixer, sees_whole_pictures=bool(self.whole_rows and mixer.window)))
        )

    def processor(self) -> Any:
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        vision = self._vision()
        sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}
        return Gemma4ImageProcessorPil(
            **chosen(self.preprocessing, "do_normalize"), **sizes, max_soft_tokens=self._most_rows
        )

    def layout(self, inputs: Inputs) -> Layout:
        return Layout(f"<|image>{self.marker}<image|>", (int(inputs["num_soft_tokens_per_image"][0]),))

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        vision = self._vision()
        return {"vision_tower": Gemma4VisionModel(vision), "embed_vision": Gemma4MultimodalEmbedder(vision, self.text)}

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Iterator[Tensor]:
        seen = modules["vision_tower"](inputs["pixel_values"], inputs["image_position_ids"])
        yield modules["embed_vision"](seen.last_hidden_state)

    def from_converted(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[name].permute(0, 2, 3, 1) if name == "v.patch_embd.weight" else tensors[name]

    @property
    def _most_rows(self) -> int:
        return min(MOST_ROWS, count(self.preprocessing, "max_soft_tokens", MOST_ROWS))

    def _vision(self) -> Any:
        from transformers import Gemma4VisionConfig

        return vision_config(Gemma4VisionConfig, self.vision)
