"""A model in a GGUF file: its config, and its tensors by their Hugging Face names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.checkpoint import Checkpoint
from specgui.model.config import ModelConfig
from specgui.model.families import Raw, blaming, read_family
from specgui.model.gguf_file import GgufFile, StoredTensor
from specgui.model.weights import HALVED, SHIFTED, Packed, bits_of, weights_of

if TYPE_CHECKING:
    import torch

ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi3")
KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "w1": "ffn_gate",
    "w2": "ffn_down",
    "w3": "ffn_up",
}
UNQUANTIZED = ("F32", "F16", "BF16")
PACKINGS = {
    "Q8_0": 8,
    "Q4_0": 4,
    "Q5_0": 6,
    "Q4_1": 4 | SHIFTED,
    "Q4_K": 4 | SHIFTED,
    "Q5_1": 6 | SHIFTED,
    "Q5_K": 6 | SHIFTED,
    "Q6_K": 6 | HALVED,
}
CHUNK_VALUES = 1 << 20


def read_config(file: GgufFile) -> ModelConfig:
    architecture = str(file.metadata.get("general.architecture"))
    if file.metadata.get("general.type", "model") != "model":
        raise SpecguiError(f"{file.paths[0].name} is an adapter or a projector, not a model. Name the model's file.")
    if architecture not in ARCHITECTURES:
        raise SpecguiError(
            f"The architecture {architecture[:60]!r} is not built in. "
            "Use the model's Hugging Face original with --backend transformers."
        )
    own = {key.removeprefix(f"{architecture}."): value for key, value in file.metadata.items()}
    with blaming(file.paths[0]):
        raw = {ours: own[theirs] for ours, theirs in KEYS.items() if theirs in own}
        raw |= {
            "model_type": "mixtral" if own.get("expert_count") else architecture.replace("gemma3", "gemma3_text"),
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "attention_bias": "blk.0.attn_output.bias" in file.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
            "rope_scaling": _rope_scaling(own, file),
        }
        usual_size = raw["hidden_size"] // raw["num_attention_heads"]
        size = raw.setdefault("head_dim", usual_size)
        raw["partial_rotary_factor"] = min(1, (own.get("rope.dimension_count", size) + 0.5) / size)
        # The file does not say how scores are scaled. Only the 27B Gemmas, known by their depth, differ.
        is_27b = (architecture, raw["num_hidden_layers"]) in (("gemma2", 46), ("gemma3", 62))
        raw["query_pre_attn_scalar"] = usual_size if is_27b else size
    return replace(read_family(raw, file.paths[0]), norm_offset=0)  # the converter has added it


def _rope_scaling(own: Raw, file: GgufFile) -> Raw:
    lists = {
        name: _values(tensor, tensor.raw()).tolist()
        for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")
        if (tensor := file.tensors.get(f"{name}.weight")) and tensor.size < 1 << 16
    }
    if "rope_freqs" in lists:  # Llama 3.1's scaling, worked out
        return {"short_factor": lists["rope_freqs"], "long_factor": lists["rope_freqs"], "attention_factor": 1}
    if lists:
        short, long = lists["rope_factors_short"], lists["rope_factors_long"]
        return {"short_factor": short, "long_factor": long, "attention_factor": own.get("rope.scaling.attn_factor")}
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    return {"rope_type": kind, "factor": factor} if factor and kind != "none" else {}


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, config: ModelConfig) -> None:
        self.config, self._pairs_rows = config, file.metadata["general.architecture"] == "llama"
        found = {name: self._find(file, name) for weight in weights_of(config) for name in weight.parts}
        self._tensors = {name: tensor for name, tensor in found.items() if tensor}
        super().__init__(file.paths, config, {name: tensor.shape for name, tensor in self._tensors.items()})
        kinds = {tensor.kind: tensor for tensor in self._tensors.values()}
        for tensor in kinds.values():
            _require_readable(tensor)
        if others := sorted(kinds.keys() - {*PACKINGS, *UNQUANTIZED}):
            self.notices.append(
                f"{file.paths[0].name} has {', '.join(others)} tensors, which are widened to 8 bits, "
                "so it takes more memory than its file. Q4_K_M, Q4_0 and Q8_0 are used as they are."
            )

    def packing(self, part: str) -> int | None:
        kind = self._tensors[part].kind
        return None if kind in UNQUANTIZED else PACKINGS.get(kind, 8)

    def read_packed(self, part: str) -> Iterator[Packed]:
        tensor = self._tensors[part]
        for raw in self._chunks(part):
            yield _packed(tensor.kind, raw, _values(tensor, raw))

    def _tensor(self, name: str) -> torch.Tensor:
        import torch

        tensor = self._tensors[name]
        whole = torch.empty(tensor.shape, dtype=torch.float16 if tensor.kind == "F16" else torch.float32)
        first = 0
        for raw in self._chunks(name):
            whole[first : first + len(raw)] = torch.from_numpy(_values(tensor, raw))
            first += len(raw)
        return whole

    def _chunks(self, name: str) -> list[NDArray[np.uint8]]:
        raw, shape = self._tensors[name].raw(), self._tensors[name].shape
        raw = raw[self._row_order(name, len(raw))] if self._pairs_rows else raw
        step = 32 * max(1, CHUNK_VALUES // 32 // shape[1]) if len(shape) == 2 else len(raw)
        return [raw[first : first + step] for first in range(0, len(raw), step)]

    def _find(self, file: GgufFile, name: str) -> StoredTensor | None:
        match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(?:block_sparse_moe\.experts\.(\d+)\.)?(.+)\.(\w+)", name)
        assert match
        layer, expert, kind, suffix = match.groups()
        after = "post_attention_norm" if self.config.sandwich_norms else "ffn_norm"
        stem = f"blk.{layer}." * bool(layer) + (after if kind == "post_attention_layernorm" else NAMES[kind])
        if not expert:
            return file.tensors.get(f"{stem}.{suffix}")
        stack = file.tensors.get(f"{stem}_exps.weight")
        if not stack or stack.shape[0] != self.config.experts:
            return file.tensors.get(f"{stem}.{expert}.weight")  # as early Mixtral files have them
        size = stack.size // stack.shape[0]
        return replace(stack, shape=stack.shape[1:], start=stack.start + int(expert) * size, size=size)


def _require_readable(tensor: StoredTensor) -> None:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

    kind = GGMLQuantizationType[tensor.kind]
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError as error:
        raise SpecguiError(f"{tensor.path.name} has {tensor.kind} tensors. Use its Q4_K_M or Q8_0 version.") from error


def _values(tensor: StoredTensor, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    from gguf import GGMLQuantizationType, dequantize

    with np.errstate(all="ignore"):
        values = dequantize(raw, GGMLQuantizationType[tensor.kind])
    return values.ravel() if len(tensor.shape) == 1 else values


@np.errstate(all="ignore")
def _packed(kind: str, raw: NDArray[np.uint8], values: NDArray[np.float32]) -> Packed:
    """The gguf package gives only the values. With each group's scale, they give the levels back exactly."""
    packing, groups = PACKINGS.get(kind, 8), values.reshape(len(values), -1, 32)
    if kind in PACKINGS:
        scales = _scales(kind, raw).reshape(*groups.shape[:2], -1)
    else:
        scales = (np.abs(groups).max(2, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    zero = 2 ** (bits_of(packing) - 1)
    if packing & SHIFTED:  # centre the levels, and move the shift to match
        scales[..., 1] += min(zero, 16) * scales[..., 0]
        steps = (groups - scales[..., 1:]) / scales[..., :1]
    else:
        steps = groups.reshape(*scales.shape, -1) / scales[..., None]
    levels = np.rint(np.nan_to_num(steps, posinf=0, neginf=0)).clip(-zero, zero - 1).astype(np.int8)
    return Packed(levels.reshape(values.shape), scales)


def _scales(kind: str, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Block by block: each group's scale, and then its lowest weight or its second scale."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
    from gguf.quants import Q4_K

    blocks = raw.reshape(-1, GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1])

    def halves(start: int, stop: int | None) -> NDArray[np.float32]:
        return np.ascontiguousarray(blocks[:, start:stop]).view(np.float16).astype(np.float32)

    if kind == "Q6_K":
        return halves(-2, None) * blocks[:, -18:-2].view(np.int8)
    if kind in ("Q4_K", "Q5_K"):
        return (
            np.stack(Q4_K.get_scale_min(blocks[:, 4:16]), 2) * (halves(0, 4) * np.array([1, -1], np.float32))[:, None]
        )
    return halves(0, 4 if PACKINGS[kind] & SHIFTED else 2)
