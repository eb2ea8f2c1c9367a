"""A GGUF file's tensors, by their Hugging Face names."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.formats.blocks import PACKINGS, UNQUANTIZED, is_readable, packed_from, values_of
from specgui.model.formats.checkpoint import Checkpoint
from specgui.model.formats.gguf import ROPE_LISTS, family_of
from specgui.model.formats.gguf_file import GgufFile, StoredTensor
from specgui.model.weights import Blocks, Packed, Weight, weights_of

if TYPE_CHECKING:
    import torch

# Tensors that cannot change the text: the parts that see, heads that only guess further tokens, and scales for
# kernels that round their inputs to 4 bits.
HARMLESS = re.compile(r"^(v|mm|mtp)\.|\.nextn\.|\.input_scale$")
# The converter may stack some matrices by rows. For each: the stack, and its place there. From the end, they are alike.
FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
    "hc_attn_down": ("hc_attn_down_inject", 0),
    "hc_attn_inject": ("hc_attn_down_inject", -1),
    "hc_ffn_down": ("hc_ffn_down_inject", 0),
    "hc_ffn_inject": ("hc_ffn_down_inject", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
}
# A multi-token head is stored as one more layer, which has these too.
MTP_STEMS = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
PART = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+?)(?:\.(\d+)(\.\w+))?(\.weight|\.bias)?")
CHUNK_VALUES = 1 << 22


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, config: ModelConfig, more: Sequence[Weight] = ()) -> None:
        self.config, self._file, self._pairs_rows = config, file, family_of(file).gguf_pairs_rows
        self._stems = {ours: theirs for names in config.names.values() for ours, theirs in names.items()} | MTP_STEMS
        self._bytes_read = Counter[str]()  # of each of the file's tensors
        weights = [*weights_of(config), *more]
        wanted = {name: shape for weight in weights for name, shape in weight.parts.items()}
        self._tensors = {name: tensor for name, shape in wanted.items() if (tensor := self._find(name, shape))}
        # Biases are optional one by one.
        self._zeros = {name: wanted[name] for name in wanted.keys() - self._tensors.keys() if name.endswith(".bias")}
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        super().__init__(file.paths, config, shapes | self._zeros, weights)
        unread = (name for name, tensor in file.tensors.items() if self._bytes_read[name] != tensor.size)
        self._refuse_unread(file.paths[0], [name for name in unread if not self._is_spare(name)])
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
        return map(packed_from, self.read_blocks(part))

    def has_blocks(self, part: str) -> bool:
        return self._tensors[part].kind in PACKINGS

    def read_blocks(self, part: str, count: int = 0) -> Iterator[Blocks]:
        tensor, shape = self._tensors[part], self._tensors[part].shape
        whole = math.lcm(32, self.config.head_size) if self._pairs_rows else 32
        count = count or whole * max(1, CHUNK_VALUES // whole // math.prod(shape[1:]))
        for first in range(0, shape[0], count):
            raw = _stretch(tensor, first, min(count, shape[0] - first)).raw()
            yield Blocks(tensor.kind, raw[self._row_order(part, len(raw))] if self._pairs_rows else raw, tensor.scale)

    def read_rows(self, weight: Weight, count: int) -> Iterator[torch.Tensor]:
        import torch

        if weight.kind not in ("embedding", "head"):
            return super().read_rows(weight, count)
        (part,) = weight.parts
        return (torch.from_numpy(values_of(blocks)) for blocks in self.read_blocks(part, count))

    def _tensor(self, name: str) -> torch.Tensor:
        import torch

        if name in self._zeros:
            return torch.zeros(self._zeros[name])
        tensor, first = self._tensors[name], 0
        whole = torch.empty(tensor.shape, dtype=torch.float16 if tensor.kind == "F16" else torch.float32)
        for values in map(values_of, self.read_blocks(name)):
            whole.view(-1)[first : first + values.size] = torch.from_numpy(values.ravel())
            first += values.size
        return (-whole).log() if name.endswith(".A_log") else whole  # the converter stores minus the rate itself

    def _is_spare(self, name: str) -> bool:
        if match := re.match(r"blk\.(\d+)\.(attn_[kv](_norm)?\.)?", name):
            index, mixer = int(match[1]), self.config.attentions.get(int(match[1]))
            guessing = self._file.own_metadata.get("nextn_predict_layers", 0)
            if 0 <= index - self.config.layer_count < guessing or (match[2] and mixer and mixer.lender is not None):
                return True
        return name.removesuffix(".weight") in ROPE_LISTS or bool(HARMLESS.search(name))

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor | None:
        name = re.sub(r"^mtp\.(layers\.0\.)?", f"model.layers.{self.config.layer_count}.", name)
        layer, kind, expert, within, suffix = PART.fullmatch(name).groups("")  # type: ignore[union-attr]
        stem, prefix = self._stems[f"{kind}.{{expert}}{within}" if expert else kind], f"blk.{layer}." * bool(layer)
        if expert and f"{prefix}{stem}.{expert}{suffix}" in self._file.tensors:  # as early Mixtral files have them
            stem, expert = f"{stem}.{expert}", ""
        stem, place = f"{stem}_exps" if expert else stem, None
        if f"{prefix}{stem}{suffix}" not in self._file.tensors and stem in FUSED:
            stem, place = FUSED[stem]
        if not (tensor := self._file.tensors.get(stored := f"{prefix}{stem}{suffix}")):
            return None
        if expert and tensor.shape[0] == self.config.experts:
            tensor = _stretch(tensor, int(expert), 1)
            tensor = replace(tensor, shape=tensor.shape[1:])
        if place is not None and shape[0] * max(1, -place) <= tensor.shape[0]:
            tensor = _stretch(tensor, shape[0] * place % tensor.shape[0], shape[0])
        self._bytes_read[stored] += tensor.size
        if [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]:  # the format drops axes of length 1
            tensor = replace(tensor, shape=shape)
        is_scalable = suffix == ".weight" and len(shape) == 2
        return replace(tensor, scale=self._outer_scale(prefix + stem, expert)) if is_scalable else tensor

    def _outer_scale(self, stem: str, expert: str) -> float:
        """Of a whole matrix, as NVFP4 and Gemma 4's experts have. Any other is left unread, and so refused."""
        scales = self._file.tensors.get(f"{stem}.scale")
        if not scales or (scales.kind, scales.shape) != ("F32", (self.config.experts if expert else 1,)):
            return 1
        self._bytes_read[f"{stem}.scale"] = scales.size
        return float(scales.raw().view(np.float32)[int(expert or 0), 0])


def _stretch(tensor: StoredTensor, first: int, count: int) -> StoredTensor:
    """Along its first axis."""
    size = tensor.size // tensor.shape[0]
    return replace(tensor, shape=(count, *tensor.shape[1:]), start=tensor.start + first * size, size=count * size)
