"""Recurrent layers in torch, a row at a time. They follow the batch's links on the host, so they cannot be compiled."""

import torch
from torch import Tensor
from torch.nn import functional

from specgui.model.config import REMEMBERED_ROWS
from specgui.model.layers import Convolution, DeltaNet

Links = list[list[int]]  # as `links_of` gives them


def split_memory(memory: Tensor, mixer: Convolution) -> tuple[Tensor, Tensor]:
    """A layer's cells, and its remembered rows."""
    cells, rows = memory.tensor_split([len(memory) - REMEMBERED_ROWS * mixer.inputs])
    return cells.view(-1, mixer.state_size), rows.view(-1, mixer.inputs)


def convolve(inputs: Tensor, weights: Tensor, cells: Tensor, links: Links, mixer: Convolution) -> Tensor:
    x, kept = inputs[:, : mixer.channels].float(), mixer.taps - 1
    histories = cells[:, : mixer.history].unflatten(1, (kept, -1))
    starts = sorted({start for _, start, _ in links})
    known = torch.cat([*(histories[start] if start >= 0 else torch.zeros_like(histories[0]) for start in starts), x])
    taps: list[list[int]] = []  # each row's, as rows of `known`
    for row, (parent, start, _) in enumerate(links, kept * len(starts)):
        first = kept * starts.index(start)
        taps.append([*(taps[parent][1:] if parent >= 0 else range(first, first + kept)), row])
    seen = known[torch.tensor(taps, device=x.device)]
    for row, (_, _, save) in enumerate(links):
        if save >= 0:
            histories[save] = seen[row, 1:]
    convolved = (seen * weights.view(mixer.taps, -1)).sum(1)
    return (functional.silu(convolved) if isinstance(mixer, DeltaNet) else convolved).to(inputs.dtype)


def delta_rule(qkv: Tensor, inputs: Tensor, decay: Tensor, cells: Tensor, links: Links, mixer: DeltaNet) -> Tensor:
    heads, size, key_heads = mixer.value_heads, mixer.key_size, mixer.key_heads
    *pair, values = qkv.float().tensor_split([key_heads * size, 2 * key_heads * size], 1)
    order = torch.arange(heads, device=qkv.device)
    order = order % key_heads if mixer.is_tiled else order // (heads // key_heads)
    queries, keys = (_unit_length(part.unflatten(1, (key_heads, 1, size)))[:, order] for part in pair)
    values, (log_rates, biases) = values.unflatten(1, (heads, 1, -1)), decay.view(2, heads, 1, 1)
    strengths, steps = inputs[:, mixer.channels :, None, None].float().chunk(2, 1)
    strengths, decays = strengths.sigmoid(), (-log_rates.exp() * functional.softplus(steps + biases)).exp()
    matrices = cells[:, mixer.history :].unflatten(1, (heads, size, -1))
    last_child, states, outputs = {parent: row for row, (parent, _, _) in enumerate(links)}, dict[int, Tensor](), []
    for row, (parent, start, save) in enumerate(links):
        if parent >= 0:
            state = states.pop(parent) if last_child[parent] == row else states[parent]
        else:
            state = matrices[start] if start >= 0 else torch.zeros_like(matrices[0])
        state = state * decays[row]
        state = state.baddbmm_(keys[row].mT, (values[row] - keys[row] @ state) * strengths[row])
        outputs.append(queries[row] @ state)
        if row in last_child:
            states[row] = state
        if save >= 0:
            matrices[save] = state
    return (torch.stack(outputs).flatten(1) * size**-0.5).to(qkv.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
