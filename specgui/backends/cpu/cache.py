"""The memory of a model's slots and cells. A page takes memory only once it is written."""

import math
from itertools import accumulate

import numpy as np

from specgui.backends.base import Capacity
from specgui.backends.cpu.native import allocate
from specgui.backends.cpu.structs import GROUP, SLOT_BLOCK, round_up
from specgui.model.config import ModelConfig
from specgui.model.layers import Heads


def slot_bytes(config: ModelConfig, bits: int) -> int:
    return sum(_entry_bytes(heads, bits) for heads in config.cached_heads.values())


def _entry_bytes(heads: Heads, bits: int) -> int:
    """Of one layer's keys and values, as kernels/cache.h lays them out."""
    return heads.kv * (2 * round_up(heads.size, GROUP) * bits // 8 + (4 if bits == 16 else 8))


def _layer_bytes(config: ModelConfig, slots: int, bits: int) -> dict[int, int]:
    sizes = {
        index: round_up(config.slots_of(index, slots), SLOT_BLOCK) * _entry_bytes(heads, bits)
        for index, heads in config.cached_heads.items()
    }
    return sizes | {index: 4 * values for index, values in config.recurrent_values(slots).items()}


def cache_bytes(config: ModelConfig, capacity: Capacity, bits: int) -> int:
    return sum(_layer_bytes(config, capacity.slots, bits).values()) + 2 * config.state_values(capacity.slots)


class Cache:
    def __init__(self, config: ModelConfig, capacity: Capacity, bits: int) -> None:
        self.bits, self.cells, sizes = bits, config.cells(capacity.slots), _layer_bytes(config, capacity.slots, bits)
        self._layers = allocate(sum(sizes.values()))
        self._starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        self.window_slots = np.arange(capacity.slots, dtype=np.int32) % (config.window_slots or 1)  # for each slot
        shape = len(config.kept_states), capacity.slots, config.hidden_size
        self.states = allocate(2 * math.prod(shape)).view(np.uint16).reshape(shape)  # bfloat16
        self.index_keys = {layer: allocate(2 * capacity.slots * each.size) for layer, each in config.indexers.items()}

    def address(self, layer: int) -> int:
        return self._layers.ctypes.data + self._starts[layer]
