"""Mistral: Llama with a sliding window."""

from specgui.model.config import Attention
from specgui.model.config_values import Raw
from specgui.model.families.base import Family


class Mistral(Family):
    model_type = "mistral"
    defaults: Raw = {"sliding_window": 4096}

    def mixer(self, index: int) -> Attention:
        return Attention(window=self.window(index))
