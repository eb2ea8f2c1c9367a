"""A model in a GGUF file: its config, and its tensors by their Hugging Face names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.config_values import Raw, blaming
from specgui.model.families.base import Family
from specgui.model.families.registry import gguf_family, read_family
from specgui.model.formats.checkpoint import Checkpoint
from specgui.model.formats.gguf_file import GgufFile, StoredTensor
from specgui.model.rope import Rope
from specgui.model.weights import HALVED, SHIFTED, Packed, bits_of, weights_of

if TYPE_CHECKING:
    import torch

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
ROPE_LISTS = ("rope_freqs", "rope_factors_short", "rope_factors_long")
# Tensors that cannot change the text: the parts that see, heads that only guess further tokens, and scales for
# kernels that round their inputs to 4 bits.
HARMLESS = re.compile(r"^(v|mm|mtp)\.|\.nextn\.|\.input_scale$")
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
    family = _family_of(file)
    own = {key.removeprefix(f"{architecture}."): value for key, value in file.metadata.items()}
    with blaming(file.paths[0]):
        raw = {ours: own[theirs] for ours, theirs in KEYS.items() if theirs in own}
        raw |= {
            "model_type": family.model_type,
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "is_causal": own.get("attention.causal"),
            "rope_scaling": _rope_scaling(own, file),
        }
        size = raw.setdefault("head_dim", raw["hidden_size"] // raw["num_attention_heads"])
        rotated = own.get("rope.dimension_count", size)
        raw["partial_rotary_factor"] = min(1, (rotated + 0.5) / size)
        if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
            raw["layer_types"] = ["sliding_attention" if is_local else "full_attention" for is_local in pattern]
        elif pattern:
            raw["sliding_window_pattern"] = pattern
        config = read_family(raw | family.from_gguf(raw), file.paths[0])
        if rotated < config.rotated:
            raise ValueError(f"rope.dimension_count is {rotated}, but {architecture} rotates all {size} of a head")
        biased = _biased(file, config)
        return replace(
            config,
            layers=tuple(replace(layer, biased=biased) for layer in config.layers),
            ropes=(_with_file_factors(config, own), *config.ropes[1:]),
            norm_offset=0,  # the converter has added it
        )


def _family_of(file: GgufFile) -> type[Family]:
    architecture = str(file.metadata.get("general.architecture"))
    return gguf_family(architecture, bool(file.metadata.get(f"{architecture}.expert_count")))


def _biased(file: GgufFile, config: ModelConfig) -> frozenset[str]:
    """No key tells which matrices have biases: llama.cpp adds whichever it finds."""
    stems = {match[1] for name in file.tensors if (match := re.fullmatch(r"blk\.\d+\.(\w+)\.bias", name))}
    kinds = ("qkv", "attention_out") if config.experts else ("qkv", "attention_out", "gate_up", "down")
    return frozenset(kind for kind in kinds if stems.intersection(config.names[kind].values()))


def _rope_scaling(own: Raw, file: GgufFile) -> Raw:
    lists = {}
    for name in ROPE_LISTS:
        if tensor := file.tensors.get(f"{name}.weight"):
            if tensor.size >= 1 << 16:
                raise ValueError(f"{name} is longer than any head")
            lists[name] = _values(tensor, tensor.raw()).tolist()
    kind, factor = _scaling_of(own)
    if lists and kind == "yarn":
        raise ValueError(f"YaRN cannot go with {min(lists)}")
    if "rope_freqs" in lists:  # Llama 3.1's scaling, worked out
        return {"short_factor": lists["rope_freqs"], "long_factor": lists["rope_freqs"], "attention_factor": 1}
    if lists:
        short, long = lists["rope_factors_short"], lists["rope_factors_long"]
        return {"short_factor": short, "long_factor": long, "attention_factor": 1}
    return {
        "rope_type": kind,
        "factor": factor,
        "beta_fast": own.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": own.get("rope.scaling.yarn_beta_slow"),
        "attention_factor": own.get("rope.scaling.yarn_attn_factor"),
    }


def _scaling_of(own: Raw) -> tuple[str, float]:
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    return (kind, factor) if factor and kind != "none" else ("default", 1)


def _with_file_factors(config: ModelConfig, own: Raw) -> Rope:
    """llama.cpp applies these two on top of any other scaling."""
    rope, (kind, factor) = config.rope, _scaling_of(own)
    magnitude = rope.magnitude * own.get("rope.scaling.attn_factor", 1)
    if not (0 < magnitude < 1e6 and 0 < factor < 1e9):
        raise ValueError("rope.scaling's factors must be positive numbers")
    if kind == "linear" and rope.scaling:
        rope = replace(rope, scale=factor, reach=int(config.trained_context * factor))
    return replace(rope, magnitude=magnitude)


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, config: ModelConfig) -> None:
        self.config, self._pairs_rows = config, _family_of(file).gguf_pairs_rows
        self._stems = {ours: theirs for names in config.names.values() for ours, theirs in names.items()}
        self._read = {f"{name}.weight" for name in ROPE_LISTS}  # the file's names for the tensors that are used
        wanted = {name: shape for weight in weights_of(config) for name, shape in weight.parts.items()}
        self._tensors = {name: tensor for name in wanted if (tensor := self._find(file, name))}
        # Biases are optional one by one.
        self._zeros = {name: wanted[name] for name in wanted.keys() - self._tensors.keys() if name.endswith(".bias")}
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        super().__init__(file.paths, config, shapes | self._zeros)
        self._refuse_unread(file.paths[0], [n for n in file.tensors.keys() - self._read if not HARMLESS.search(n)])
        if any(tensor.scale != 1 for tensor in self._tensors.values()):
            self.identity += ", scaled"  # so that no cached copy that was made without the scales is taken
        kinds = {tensor.kind: tensor for tensor in self._tensors.values()}
        for tensor in kinds.values():
            if not is_readable(tensor.kind):
                raise SpecguiError(f"{tensor.path.name} has {tensor.kind} tensors. Use its Q4_K_M or Q8_0 version.")
        if others := sorted(kinds.keys() - {*PACKINGS, *UNQUANTIZED}):
            self.notices.append(
                f"{file.paths[0].name} has {', '.join(others)} tensors, which are widened to 8 bits, "
                "so it takes more memory than its file. Q4_K_M, Q4_0 and Q8_0 are used as they are."
            )

    def packing(self, part: str) -> int | None:
        kind = "F32" if part in self._zeros else self._tensors[part].kind
        return None if kind in UNQUANTIZED else PACKINGS.get(kind, 8)

    def read_packed(self, part: str) -> Iterator[Packed]:
        tensor = self._tensors[part]
        for raw in self._chunks(part):
            yield _packed(tensor.kind, raw, _values(tensor, raw))

    def _tensor(self, name: str) -> torch.Tensor:
        import torch

        if name in self._zeros:
            return torch.zeros(self._zeros[name])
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
        match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+?)(?:\.(\d+)(\..+))?\.(\w+)", name)
        assert match
        layer, kind, expert, within, suffix = match.groups()
        stem = self._stems[f"{kind}.{{expert}}{within}" if expert else kind]
        stem = f"blk.{layer}.{stem}" if layer else stem
        if not expert:
            return self._take(file, stem, suffix)
        stack = file.tensors.get(f"{stem}_exps.weight")
        if not stack or stack.shape[0] != self.config.experts:
            return self._take(file, f"{stem}.{expert}", "weight")  # as early Mixtral files have them
        self._read.add(f"{stem}_exps.weight")
        size = stack.size // stack.shape[0]
        scale = self._outer_scales(file, f"{stem}_exps", stack, self.config.experts)[int(expert)]
        return replace(stack, shape=stack.shape[1:], start=stack.start + int(expert) * size, size=size, scale=scale)

    def _take(self, file: GgufFile, stem: str, suffix: str) -> StoredTensor | None:
        if not (tensor := file.tensors.get(f"{stem}.{suffix}")):
            return None
        self._read.add(f"{stem}.{suffix}")
        return replace(tensor, scale=self._outer_scales(file, stem, tensor, 1)[0]) if len(tensor.shape) == 2 else tensor

    def _outer_scales(self, file: GgufFile, stem: str, weight: StoredTensor, count: int) -> list[float]:
        """NVFP4's second scale: one for each of `count` stacked matrices. Any other is left unread, and so refused."""
        scales = file.tensors.get(f"{stem}.scale")
        if not scales or (scales.kind, scales.shape) != ("F32", (count,)) or weight.kind in PACKINGS:
            return [1.0] * count
        self._read.add(f"{stem}.scale")
        return _values(scales, scales.raw()).tolist()


def is_readable(kind: str) -> bool:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

    code = GGMLQuantizationType[kind]
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[code][1]), np.uint8), code)
    except NotImplementedError:
        return False
    return True


def _values(tensor: StoredTensor, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    from gguf import GGMLQuantizationType, dequantize

    with np.errstate(all="ignore"):
        values = dequantize(raw, GGMLQuantizationType[tensor.kind])
        if tensor.scale != 1:
            values = values * np.float32(tensor.scale)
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
