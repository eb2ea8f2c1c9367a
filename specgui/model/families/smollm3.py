"""SmolLM3: Llama with no RoPE in every fourth layer."""

from specgui.model.config_values import count, flag
from specgui.model.families.llama import Llama
from specgui.model.layers import Attention


class SmolLM3(Llama):
    model_type = gguf_architecture = "smollm3"
    defaults = {"rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4}

    def mixer(self, index: int) -> Attention:
        listed = self.raw.get("no_rope_layers")  # despite its name, 1 means that the layer has RoPE
        has_rope = listed[index] if listed else (index + 1) % count(self.raw, "no_rope_layer_interval", 4)
        window = self.window(index, flag(self.raw, "use_sliding_window") and not has_rope)
        return Attention(rope=0 if has_rope else None, window=window)
