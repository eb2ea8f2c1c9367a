"""Meta's `consolidated.NN.pth` shards, and gpt-fast's `model.pth`, which uses Meta's names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, blaming, unreadable
from specgui.model.families.registry import read_family
from specgui.model.formats.checkpoint import FLOATS, Checkpoint, TensorFile
from specgui.model.formats.int4pack import NUMBERS, Int4Pack
from specgui.model.weights import SHIFTED, Packed, Shapes, weights_of
from specgui.system.files import read_json_object

if TYPE_CHECKING:
    import torch

NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.norm": "norm",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
# Keys of params.json that change the model in ways that have no translation here.
UNSUPPORTED = ("moe", "moe_args", "yarn", "llama_4_scaling", "use_qk_norm", "lora_args", "quantization_args")
# What a running model works out for itself, and some scripts save.
WORKED_OUT = re.compile(r"(rope\.freqs|freqs_cis|causal_mask|kv_cache\.[kv]_cache)$")


def read_config(paths: Sequence[Path]) -> ModelConfig:
    folder = paths[0].parent
    if raw := read_json_object(folder / "config.json"):
        config = read_family(raw, folder / "config.json")
        if config.tied_head and "output.weight" in TensorFile(paths[0]).shapes:
            return replace(config, tied_head=False)  # Meta's code and gpt-fast's use it, whatever the config says
        return config
    if not (params := read_json_object(folder / "params.json")):
        raise SpecguiError(f"{paths[0].name} holds no config. Put the model's config.json or params.json beside it.")
    if key := next((key for key in UNSUPPORTED if params.get(key)), None):
        raise SpecguiError(f"{folder / 'params.json'} sets {key}, which is not built in. Use a Hugging Face copy.")
    shapes = [TensorFile(path).shapes for path in paths]
    with blaming(paths[0]):
        # params.json gives these two only by way of a formula and the tokenizer.
        mlp, words = (sum(_outputs(s, stem) for s in shapes) for stem in ("layers.0.feed_forward.w1", "output"))
    with blaming(folder / "params.json"):
        config = read_family(_translated(params, mlp, words), folder / "params.json")
    MetaCheckpoint(paths, config)  # or a missing last shard would pass for a smaller vocabulary
    return config


def _outputs(shapes: Shapes, stem: str) -> int:
    return shapes[f"{stem}.{NUMBERS}"][1] if f"{stem}.{NUMBERS}" in shapes else shapes[f"{stem}.weight"][0]


def _translated(params: Raw, intermediate_size: int, vocabulary: int) -> Raw:
    theta, is_scaled = float(params.get("rope_theta") or 10000), str(params.get("use_scaled_rope")).lower() == "true"
    # Llama 3.1, Llama 3, Code Llama, Llama 2.
    context = 131072 if is_scaled else {5e5: 8192, 1e6: 16384}.get(theta, 4096)
    scaling = {
        "rope_type": "llama3",
        "factor": params.get("rope_scaling_factor") or 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    return {
        "model_type": "mistral" if params.get("sliding_window") else "llama",
        "sliding_window": params.get("sliding_window"),
        "vocab_size": vocabulary,
        "hidden_size": params["dim"],
        "intermediate_size": intermediate_size,
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads"),
        "head_dim": params.get("head_dim"),
        "rms_norm_eps": params.get("norm_eps", 1e-5),
        "max_position_embeddings": params.get("max_seq_len") or context,
        "rope_theta": theta,
        "rope_scaling": scaling if is_scaled else None,
    }


class MetaCheckpoint(Checkpoint):
    def __init__(self, paths: Sequence[Path], config: ModelConfig) -> None:
        self.config, self._shards = config, [TensorFile(path) for path in paths]
        first, shapes = self._shards[0], Shapes()
        self._int4 = Int4Pack(first, paths[0])
        self._wanted = {name: shape for weight in weights_of(config) for name, shape in weight.parts.items()}
        for name, wanted in self._wanted.items():
            stored, rows = self._locate(name)
            if self._is_int4(name):
                outputs, inputs = self._int4.shape(stored, wanted[1])
                shapes[name] = len(range(outputs)[rows]), inputs
                # A layout's arrangement depends on the processor and on torch's version, and its shape does not.
                self.unproven_format, self.may_be_narrowed = "gpt-fast int4", False
                continue
            if any(len(shard.shapes.get(f"{stored}.weight", ())) != len(wanted) for shard in self._shards):
                continue
            shape, axis = list(first.shapes[f"{stored}.weight"]), self._axis(name)
            if axis is not None:
                shape[axis] = sum(shard.shapes[f"{stored}.weight"][axis] for shard in self._shards)
                if shape[axis] < wanted[axis] and paths[0].name.startswith("consolidated"):
                    missing = paths[0].with_name(f"consolidated.{len(paths):02}.pth")
                    raise SpecguiError(f"{missing} is missing, or the config is another model's. Download it again.")
            if not self.packing(name) and first.types[f"{stored}.weight"] not in FLOATS:
                raise unreadable(first.types[f"{stored}.weight"])
            shapes[name] = (len(range(shape[0])[rows]), *shape[1:])
        super().__init__(paths, config, shapes)
        read = {f"{self._locate(name)[0]}.weight" for name in self._wanted}
        numbers = {8: "scales", 4 | SHIFTED: NUMBERS}
        read |= {f"{self._locate(name)[0]}.{numbers[kind]}" for name in self._wanted if (kind := self.packing(name))}
        unread = {name for shard in self._shards for name in shard.shapes} - read
        self._refuse_unread(paths[0], [name for name in unread if not WORKED_OUT.search(name)])

    def packing(self, part: str) -> int | None:
        if self._is_int4(part):
            return 4 | SHIFTED
        stored, first = self._locate(part)[0], self._shards[0]
        has_scales = first.shapes.get(f"{stored}.scales") == first.shapes[f"{stored}.weight"][:1]
        return 8 if has_scales and first.types[f"{stored}.weight"] == "I8" else None

    def read_packed(self, part: str) -> Iterator[Packed]:
        if self._is_int4(part):
            (stored, rows), (outputs, inputs) = self._locate(part), self._wanted[part]
            order = self._row_order(part, outputs)
            whole = self._int4.read(stored, inputs)
            yield self._sound(part, Packed(whole.levels[rows][order], whole.scales[rows][order]))
            return
        levels, scales = self._stored(part, "weight").numpy(), self._stored(part, "scales").float().numpy()
        levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % 32)])
        yield Packed(levels, scales[:, None, None].repeat(levels.shape[1] // 32, 1))

    def _tensor(self, name: str) -> torch.Tensor:
        import torch

        if self._is_int4(name):
            ((levels, numbers),) = self.read_packed(name)
            values = levels.reshape(len(levels), -1, 32) * numbers[..., :1] + numbers[..., 1:]
            return torch.from_numpy(values).flatten(1)[:, : self._wanted[name][1]]
        tensor = self._stored(name, "weight")
        return tensor * self._stored(name, "scales").float()[:, None] if self.packing(name) else tensor

    def _is_int4(self, name: str) -> bool:
        is_matrix = len(self._wanted[name]) == 2 and len(self._shards) == 1
        return is_matrix and f"{self._locate(name)[0]}.{NUMBERS}" in self._shards[0].shapes

    def _stored(self, name: str, suffix: str) -> torch.Tensor:
        import torch

        (stored, rows), axis = self._locate(name), self._axis(name)
        if axis is None:
            tensor = self._shards[0].read(f"{stored}.{suffix}")[rows]
        else:
            tensor = torch.cat([shard.read(f"{stored}.{suffix}") for shard in self._shards], axis)
        return tensor[self._row_order(name, len(tensor))]

    def _locate(self, name: str) -> tuple[str, slice]:
        """The stored tensor's name without its suffix, and our rows of it."""
        layer, kind = re.fullmatch(r"(?:model\.(layers\.\d+\.))?(.+)", name.removesuffix(".weight")).groups("")  # type: ignore[union-attr]
        stored = layer + NAMES.get(kind, kind)
        if stored[-3:] not in (".wq", ".wk", ".wv") or f"{layer}attention.wqkv.weight" not in self._shards[0].shapes:
            return stored, slice(None)
        queries, keys = (count * self.config.head_size for count in (self.config.heads, self.config.kv_heads))
        ends = {"q": (0, queries), "k": (queries, queries + keys), "v": (queries + keys, None)}
        return f"{layer}attention.wqkv", slice(*ends[stored[-1]])

    def _axis(self, name: str) -> int | None:
        """Along which the shards are joined: the one in which the first is too short. Norms are repeated."""
        stored, rows = self._locate(name)
        if rows != slice(None) or len(self._wanted[name]) == 1:
            return None
        found = self._shards[0].shapes[f"{stored}.weight"]
        return next((axis for axis in (0, 1) if found[axis] < self._wanted[name][axis]), None)
