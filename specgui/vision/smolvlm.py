"""SmolVLM and Idefics3. A picture is cut into tiles, each with its row and column, and then shown whole in one more."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from specgui.model.config import ModelConfig
from specgui.model.config_values import count
from specgui.model.formats.gguf_file import GgufFile
from specgui.text.picture_format import Layout
from specgui.vision.base import SIGLIP_NAMES, Inputs, VisionFamily, chosen, clip_values, vision_config

if TYPE_CHECKING:
    from torch import Tensor, nn

EDGE = "<fake_token_around_image>"
TILES_ACROSS, MOST_TILES_ACROSS = 4, 6  # the vocabulary names six rows and columns


class SmolVlm(VisionFamily):
    """transformers has a copy of Idefics3's classes under each name."""

    model_types, projector_type, architectures = ("idefics3", "smolvlm"), "idefics3", ("llama",)
    marker = "<image>"
    gguf_names = SIGLIP_NAMES | {r"^connector\.modality_projection\.proj": "mm.model.fc"}

    @classmethod
    def from_gguf(cls, file: GgufFile, text: ModelConfig) -> SmolVlm:
        vision, preprocessing = clip_values(file)
        if longest := file.metadata.get("clip.vision.preproc_image_size"):
            preprocessing["size"] = {"longest_edge": longest}
        raw = {"vision_config": vision, "scale_factor": file.metadata["clip.vision.projector.scale_factor"]}
        return cls(raw, preprocessing, text)

    def processor(self) -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        given, tile = chosen(self.preprocessing, "do_image_splitting"), self._vision().image_size
        longest = count(
            self.preprocessing.get("size") or {}, "longest_edge", TILES_ACROSS * tile, most=MOST_TILES_ACROSS * tile
        )
        sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}
        return Idefics3ImageProcessorPil(**given, **sizes, return_row_col_info=True)

    def layout(self, inputs: Inputs) -> Layout:
        vision, rows, columns = self._vision(), int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        lines = (
            "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{self.marker}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        text = "".join(lines) + "\n" * bool(rows) + f"{EDGE}<global-img>{self.marker}{EDGE}"
        return Layout(text, ((vision.image_size // vision.patch_size // self._shuffle) ** 2,) * (rows * columns + 1))

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        whole = SimpleNamespace(vision_config=self._vision(), text_config=self.text, scale_factor=self._shuffle)
        return {"vision_model": Idefics3VisionTransformer(whole.vision_config), "connector": Idefics3Connector(whole)}

    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Iterator[Tensor]:
        for tile in inputs["pixel_values"][0]:
            yield modules["connector"](modules["vision_model"](tile[None]).last_hidden_state)[0]

    @property
    def _shuffle(self) -> int:
        return count(self.raw, "scale_factor", 2)

    def _vision(self) -> Any:
        from transformers import Idefics3VisionConfig

        return vision_config(Idefics3VisionConfig, self.vision)
