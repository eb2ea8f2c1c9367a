"""Which blocks an indexer chooses. Trees and company are checked beside the recurrent layers that go with it."""

import numpy as np
import pytest
import torch
from support import IDS, backend_for, logits_of, needs_triton
from tiny_models import FAMILIES, copy_with, expected_logits, save_llama

import specgui
from specgui import SpecguiError


def test_the_cpu_kernels_choose_as_transformers_does(tmp_path):
    """Their rounding is far less than what attending to every token would change."""
    sparse = save_llama(tmp_path / "sparse", **FAMILIES["Qwen 4"] | {"damping": 0.5})
    dense = copy_with(sparse, tmp_path / "dense", indexer_budget=2048)
    expected, actual = expected_logits(sparse, IDS), logits_of(backend_for(sparse, backend="cpu"), IDS, 37)
    error, gap = (np.linalg.norm(other - expected, axis=1)[16:] for other in (actual, expected_logits(dense, IDS)))
    assert np.quantile(error / gap, 0.75) < 0.25


@needs_triton
@pytest.mark.parametrize(("blocks", "budget", "distinct"), [(600, 290, 5), (300, 17, 10**6), (9, 8, 1), (8, 8, 3)])
def test_triton_takes_the_best_blocks_and_the_earliest_of_equals(blocks, budget, distinct):
    from specgui.backends.triton.kernels.common import Table
    from specgui.backends.triton.kernels.indexer import choose_blocks

    scores = torch.randint(distinct, (blocks + 1,), generator=torch.Generator().manual_seed(0)) / 7
    chosen, numbers = torch.zeros(blocks + 1, dtype=torch.int32), torch.tensor([1, 4 * blocks + 1], dtype=torch.int32)
    tables = (Table(data, blocks + 1, blocks + 1, 1, 1) for data in (scores.view(torch.int32), chosen))
    choose_blocks[(1,)](numbers[:1], numbers[1:], 4, budget, *tables)
    best = scores[:blocks].argsort(descending=True, stable=True)[:budget]
    assert chosen.nonzero()[:, 0].tolist() == [*sorted(best.tolist()), blocks]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ple_layer_ids": [1]}, "table of n-grams"),
        ({"indexer_budget": 13}, "whole blocks"),
        ({"indexer_n_heads": 8}, "indexer.q_proj.weight has the shape"),
        ({"output_gate_type": "tanh"}, "output gate"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, change, cause):
    changed = copy_with(save_llama(tmp_path / "model", **FAMILIES["Qwen 4"]), tmp_path / "changed", **change)
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(changed, draft="none")
