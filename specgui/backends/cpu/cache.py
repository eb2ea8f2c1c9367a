"""The memory of a model's slots. A page takes memory only once it is written."""

import numpy as np

from specgui.backends.base import Capacity
from specgui.backends.cpu.native import allocate
from specgui.backends.cpu.structs import GROUP, SLOT_BLOCK, round_up
from specgui.model.config import ModelConfig


def slot_bytes(config: ModelConfig, bits: int) -> int:
    """Of keys and values, as kernels/cache.h lays them out."""
    return (
        config.layer_count
        * config.kv_heads
        * (2 * round_up(config.head_size, GROUP) * bits // 8 + (4 if bits == 16 else 8))
    )


def cache_bytes(config: ModelConfig, capacity: Capacity, bits: int) -> int:
    return round_up(capacity.slots, SLOT_BLOCK) * slot_bytes(config, bits) + 2 * config.state_values(capacity.slots)


class Cache:
    def __init__(self, config: ModelConfig, capacity: Capacity, bits: int) -> None:
        self.bits, slots = bits, capacity.slots
        self._layers = allocate(round_up(slots, SLOT_BLOCK) * slot_bytes(config, bits)).reshape(config.layer_count, -1)
        shape = len(config.kept_states), slots, config.hidden_size
        self.states = allocate(2 * config.state_values(slots)).view(np.uint16).reshape(shape)  # bfloat16

    def address(self, layer: int) -> int:
        return self._layers[layer].ctypes.data
