"""Lays segments out as arrays, padded to a few sizes so that compiled passes can be replayed."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specgui.backends.base import Capacity, Segment, patches_of
from specgui.cache.patches import EMBEDDING, OFFSETS, REACH
from specgui.model.config import ModelConfig

ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64)  # each is a CUDA graph for each number of keys
DECODE_ROWS = ROW_BUCKETS[-1]


class Shape(NamedTuple):
    rows: int
    keys: int
    outputs: int


@dataclass(frozen=True)
class Buckets:
    rows: tuple[int, ...]
    keys: tuple[int, ...]

    @classmethod
    def covering(cls, capacity: Capacity, prefill: bool) -> "Buckets":
        most = -(-capacity.slots // 64) * 64  # attention kernels like aligned masks
        keys = (*(size for power in range(8, 25) if 1.5 * (size := 2**power) < most), most)
        sizes = {2 * DECODE_ROWS, capacity.chunk, capacity.rows} if prefill else set()
        long = sorted(size for size in sizes if DECODE_ROWS < size <= capacity.rows)
        return cls((*ROW_BUCKETS, *long), keys)

    def shapes(self) -> list[Shape]:
        return [Shape(rows, keys, min(rows, DECODE_ROWS)) for rows in self.rows for keys in self.keys]

    def around(self, shape: Shape) -> Shape | None:
        if shape.rows > self.rows[-1] or shape.outputs > DECODE_ROWS:
            return None
        rows = self.rows[bisect_left(self.rows, shape.rows)]
        return Shape(rows, self.keys[bisect_left(self.keys, shape.keys)], min(rows, DECODE_ROWS))


class HostBatch:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.tokens = np.concatenate([np.asarray(segment.tokens, np.int64) for segment in segments])
        self.slots = np.concatenate([np.asarray(segment.slots, np.int64) for segment in segments])
        contexts = [np.asarray(segment.context, np.int64) for segment in segments]
        # Lanes that share a prompt share its columns.
        known = np.unique(np.concatenate(contexts)) if len(segments) > 1 else contexts[0]
        self.visible = np.concatenate([known, self.slots])
        self.mask = np.zeros((len(self.slots), len(self.visible)), bool)
        self.positions: list[int] = []
        self.outputs: list[int] = []
        for segment, context in zip(segments, contexts, strict=True):
            first = len(self.positions)
            columns = np.searchsorted(known, context) if len(segments) > 1 else slice(len(context))
            for row, parent in enumerate(segment.parents, first):
                if parent < 0:
                    self.mask[row, columns] = True
                else:
                    self.mask[row] = self.mask[first + parent]
                self.mask[row, len(known) + row] = True
                self.positions.append(len(context) if parent < 0 else self.positions[first + parent] + 1)
            self.outputs += range(len(self.positions) - segment.outputs, len(self.positions))
        self._contexts, self.segments = contexts, segments
        self.patches = patches_of(segments)
        self.shape = Shape(len(self.slots), len(self.visible), len(self.outputs))

    def visible_positions(self) -> NDArray[np.int64]:
        by_slot = np.empty(self.visible.max() + 1, np.int64)
        for context in self._contexts:
            by_slot[context] = np.arange(len(context))
        by_slot[self.slots] = self.positions
        return by_slot[self.visible]

    @property
    def has_embeddings(self) -> bool:
        return bool(self.patches and self.patches.embeddings)

    def embedded(self) -> list[NDArray[Any]]:
        """The last two of `network.Inputs`."""
        assert self.patches
        return [np.flatnonzero(self.patches.table[:, EMBEDDING] >= 0), np.concatenate(self.patches.embeddings)]

    def padded(
        self, shape: Shape, config: ModelConfig, angles: NDArray[np.float32], spare_slot: int, window: int
    ) -> list[NDArray[Any]]:
        """The arrays of `network.Inputs`. Padding rows write to the spare slot, and see one key."""
        masks = np.zeros((1 + bool(window), *shape[:2]), bool)
        masks[:, : self.shape.rows, : self.shape.keys] = self.mask
        masks[:, self.shape.rows :, 0] = True
        own_angles = angles[_extended(self.positions, shape.rows, 0)]
        if self.patches and config.rope_sections:
            axes = np.resize(config.rope_axes(), angles.shape[1])
            positions = np.array(self.positions)[:, None] + self.patches.table[:, OFFSETS][:, axes]
            own_angles[: self.shape.rows] = np.take_along_axis(angles, positions, 0)
        if self.patches:
            later = np.arange(self.shape.rows) - np.arange(self.shape.rows)[:, None]
            is_reached = (later > 0) & (later <= self.patches.table[:, REACH, None])
            for is_window in {bool(each.window) for each in config.attentions.values() if each.sees_whole_pictures}:
                masks[int(is_window), : self.shape.rows, self.shape.keys - self.shape.rows : self.shape.keys] |= (
                    is_reached
                )
        if window:
            distances = np.array(self.positions)[:, None] - self.visible_positions()
            masks[1, : self.shape.rows, : self.shape.keys] &= distances < window
        return [
            _extended(self.tokens, shape.rows, 0),
            own_angles,
            _extended(self.slots, shape.rows, spare_slot),
            _extended(self.visible, shape.keys, spare_slot),
            masks[0],
            _extended(self.outputs, shape.outputs, 0),
            *masks[1:],
        ]


def _extended(values: Any, length: int, filler: int) -> NDArray[np.int64]:
    array = np.full(length, filler, np.int64)
    array[: len(values)] = values
    return array


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """On CUDA, a blocking copy would wait for all the work queued before it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
