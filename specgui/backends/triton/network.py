"""What a model or a draft head keeps on the device: its weights, its cache and its batch."""

from collections.abc import Sequence

import torch

from specgui.backends.base import Capacity
from specgui.backends.torch.network import empty_cache
from specgui.backends.triton import tiles
from specgui.backends.triton.batch import Batch
from specgui.backends.triton.kernels.attention import Parts
from specgui.backends.triton.plan import most_parts
from specgui.backends.triton.weights import Precision, Weights
from specgui.model.config import ModelConfig
from specgui.model.weights import Weight, WeightSource
from specgui.system.progress import Report


class Network:
    """Constructing it takes the memory. On the `meta` device, it tells how much that would be."""

    def __init__(
        self,
        config: ModelConfig,
        listed: Sequence[Weight],
        source: WeightSource | None,
        capacity: Capacity,
        precision: Precision,
        cache_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.config, self.capacity, self.dtype, self.device = config, capacity, precision.dtype, device
        self.weights = Weights(listed, config, precision, source, device)
        self.adapters: Weights | None = None
        self.cache = empty_cache(config, capacity.slots, cache_dtype, [device] * config.layer_count)
        self.angles = [torch.zeros((capacity.context, table.shape[1]), device=device) for table in config.angles(1)]
        has_axes = config.takes_pictures and config.rope_sections
        self.rope_axes = torch.tensor(config.rope_axes(), device=device) if has_axes else None
        self.attention_tile, self.tiles = tiles.attention_tile(config.largest_head, config.largest_group), tiles.TILES
        self.batch = Batch(config, capacity, self.attention_tile.queries // config.largest_group, device)
        mapped = capacity.slots if config.window_slots else 0
        self.window_slots = torch.arange(mapped, dtype=torch.int32, device=device) % (config.window_slots or 1)
        matrices = max((mixer.state_size - mixer.history for mixer in config.recurrences.values()), default=0)
        self.forks = torch.zeros((capacity.decode_rows, matrices), device=device)  # which all layers use in turn
        sizes = (1, 1, config.largest_head)
        tables = [torch.zeros((most_parts(capacity), config.heads, size), device=device) for size in sizes]
        self.parts = Parts._make((*tables, config.heads))
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        self.nbytes = (
            self.weights.nbytes
            + sum(
                t.nbytes for t in (*self.cache, *tables, *self.angles, self.forks, self.window_slots, self.batch.buffer)
            )
            + self.batch.embeddings.nbytes
        )

    def read(self, source: WeightSource, report: Report) -> None:
        self.weights.read(source, report)
        for angles, table in zip(self.angles, self.config.angles(self.capacity.context), strict=True):
            angles.copy_(torch.from_numpy(table))

    def buckets(self, most_rows: int) -> list[int]:
        return [*(rows for rows in tiles.BUCKETS if rows < most_rows and rows <= self.capacity.decode_rows), most_rows]
