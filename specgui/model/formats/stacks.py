"""Where a tensor lies in a Hugging Face folder. Some families store all of a layer's experts in one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from specgui.model.formats.checkpoint import TensorFile
from specgui.model.layers import Indexer
from specgui.model.weights import Blocks

if TYPE_CHECKING:
    import torch

STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias|_blocks)?")


@dataclass(frozen=True)
class Home:
    file: TensorFile
    name: str
    expert: int | None = None
    rows: slice = field(default_factory=lambda: slice(None))  # of the tensor's, or of that expert's
    is_transposed: bool = False
    exponents: Home | None = None  # for MXFP4: one for each group of 32, which is 16 bytes here
    factor: Home | None = None  # of all its values
    has_taps_first: bool = False  # for a convolution: before its axis of length 1, and not after it

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.file.shapes[self.name]
        if self.has_taps_first:
            return shape[0], shape[2], shape[1]
        if self.expert is None:
            return (len(range(shape[0])[self.rows]), *shape[1:]) if shape else shape
        height, *rest = shape[:0:-1] if self.is_transposed else shape[1:]
        if self.exponents and (shape[-1], self.exponents.file.shapes[self.exponents.name]) == (16, shape[:-1]):
            rest = [32 * groups for groups in rest[:-1]]
        return len(range(height)[self.rows]), *rest

    @property
    def type(self) -> str:
        types = {home.file.types[home.name] for home in (self, self.exponents) if home}
        return "MXFP4" if self.exponents and types == {"U8"} else min(types)

    def read(self) -> torch.Tensor:
        """As it is stored. The file is mapped, so only what is used of it is read."""
        tensor = self.file.read(self.name)
        if self.has_taps_first:
            return tensor.mT
        if (tensor := tensor if self.expert is None else tensor[self.expert]).ndim:
            tensor = (tensor.T if self.is_transposed else tensor)[self.rows]
        return tensor.float() * self.factor.read() if self.factor else tensor

    def array(self) -> NDArray[Any]:
        """For a quantized matrix's tensors. FP8 comes as its bytes."""
        array = self.file.array(self.name)
        array = array if self.expert is None else array[self.expert]
        array = (array.astype(np.uint32) << 16).view(np.float32) if self.type == "BF16" else array
        return array.astype(np.float32) * self.factor.array() if self.factor else array

    def read_blocks(self) -> Blocks:
        """Here a byte holds two neighbouring levels. In a GGUF it holds one from each half of the group."""
        assert self.exponents
        halves, low = np.ascontiguousarray(self.read().numpy()).view("<u8"), np.uint64(0x0F0F0F0F0F0F0F0F)
        first, second = halves[..., :1], halves[..., 1:]
        blocks = np.empty((*halves.shape[:2], 17), np.uint8)
        blocks[..., 0] = self.exponents.read().numpy()
        blocks[..., 1::2] = (first & low | (second & low) << 4).view(np.uint8)
        blocks[..., 2::2] = (first >> 4 & low | second & ~low).view(np.uint8)
        return Blocks("MXFP4", blocks.reshape(len(blocks), -1))


def with_indexers_split(homes: Mapping[str, Home], indexers: Mapping[int, Indexer]) -> dict[str, Home]:
    """One matrix makes an indexer's queries, and then its key."""
    split = dict(homes)
    for index, indexer in indexers.items():
        stem = f"model.layers.{index}.self_attn.indexer"
        if home := split.pop(f"{stem}.index_qk_proj.weight", None):
            split[f"{stem}.q_proj.weight"] = replace(home, rows=slice(-indexer.size))
            split[f"{stem}.k_proj.weight"] = replace(home, rows=slice(-indexer.size, None))
    return split


def unstacked(homes: Mapping[str, Home], experts: int, as_gpt_oss: bool) -> dict[str, Home]:
    """Each expert's tensors under names of their own. gpt-oss alternates gate and up, and has floats by columns."""
    found, used = {}, set()
    for name, home in homes.items():
        if not (match := STACK.fullmatch(name)) or len(home.shape) < 2 or home.shape[0] != experts:
            continue
        stem, kind, suffix = match.groups("")
        scales_name = name.replace("_blocks", "_scales") if suffix == "_blocks" else ""
        factors_name = f"{stem.removesuffix('experts')}router.per_expert_scale" if kind == "down" else ""
        exponents, factors = homes.get(scales_name), homes.get(factors_name)
        if factors and factors.shape != (experts,):
            factors, factors_name = None, ""
        used |= {name, scales_name, factors_name}
        half = home.shape[1] // 2
        halves = (slice(0, None, 2), slice(1, None, 2)) if as_gpt_oss else (slice(half), slice(half, None))
        for matrix, rows in zip(("gate", "up"), halves, strict=True) if kind == "gate_up" else [("down", slice(None))]:
            for expert in range(experts):
                own_exponents, factor = (
                    part and replace(part, expert=expert, rows=rows) for part in (exponents, factors)
                )
                own = Home(home.file, home.name, expert, rows, as_gpt_oss and not suffix, own_exponents, factor)
                found[f"{stem}.{expert}.{matrix}_proj.{'bias' if suffix == '_bias' else 'weight'}"] = own
    return {name: home for name, home in homes.items() if name not in used} | found
