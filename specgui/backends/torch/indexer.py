"""An indexer's choice of the blocks that each row attends to, as a mask over the visible slots."""

import torch
from torch import Tensor

from specgui.model.layers import Indexer


class Paths:
    """The slots that lead up to each row."""

    def __init__(self, visible: Tensor, positions: Tensor, mask: Tensor, slots: Tensor) -> None:
        """`positions` are those of the tokens in the `visible` slots, and `slots` are the rows' own."""
        self._visible, self._positions, self._mask, self._slots = visible, positions, mask, slots
        self._lengths = mask.sum(1, keepdim=True)
        self._columns = torch.where(mask, positions, len(visible)).argsort(1)  # of each row's keys, by position

    def pool(self, keys: Tensor, stored: Tensor, indexer: Indexer) -> Tensor:
        stored[self._slots] = keys.to(stored.dtype)
        last = (self._lengths + torch.arange(-indexer.block, 0, device=keys.device)).clamp_min(0)
        return stored[self._visible[self._columns.gather(1, last)]].float().mean(1).to(keys.dtype)

    def choose(self, queries: Tensor, keys: Tensor, stored: Tensor, indexer: Indexer) -> Tensor:
        block, whole = indexer.block, self._lengths // indexer.block
        stored[self._slots] = torch.where(self._lengths % block == 0, keys.to(stored.dtype), stored[self._slots])
        visible_keys = stored[self._visible].float()
        scores = sum((head.float() @ visible_keys.T).relu() for head in queries.split(indexer.size, 1))
        by_block = torch.as_tensor(scores).gather(1, self._columns[:, block - 1 :: block])
        blocks = torch.arange(by_block.shape[1] + 1, device=keys.device)
        ranked = by_block.masked_fill(blocks[:-1] >= whole, -1).argsort(dim=1, descending=True, stable=True)
        chosen = (blocks == whole).scatter(1, ranked[:, : indexer.budget], True)
        return self._mask & chosen[:, self._positions // block]
