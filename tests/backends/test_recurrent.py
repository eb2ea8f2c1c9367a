"""Recurrent states in each back end: a row's logits are those of its own path, however that was reached."""

import random
from dataclasses import replace

import numpy as np
import pytest
from random_backends import HYBRID, IDS, SPARSE, backend_on
from support import FLOAT32, TRITON, backend_for, logits_of, needs_triton, rows_of
from tiny_models import FAMILIES, SHORT_BUDGET, save_llama

from specgui.backends.base import Segment


def check_trees_and_advancing(backend, chance, is_same, known=12, guesses=9):
    """Two lanes go on from snapshots inside one prompt. Each checks a tree, keeps one path of it, and takes a step."""
    ids, lengths, spare = IDS[:known], (chance.randrange(1, known), known), iter(range(known, 100))
    prompt = Segment.chain([], ids, range(known), 0)
    backend.forward([replace(prompt, saves={lengths[0] - 1: 1, known - 1: 2})])
    trees, paths = [], []
    for length, start, own in zip(lengths, (1, 2), (3, 2), strict=True):  # one leaves its snapshot, one overwrites it
        parents = [-1, *(chance.randrange(row) for row in range(1, guesses + 1))]
        tokens, slots = [chance.randrange(64) for _ in parents], [next(spare) for _ in parents]
        trees.append(Segment(range(length), tokens, slots, parents, len(tokens), start=start, saves={0: own}))
        paths.append([guesses])
        while paths[-1][0]:
            paths[-1].insert(0, parents[paths[-1][0]])
    checked = np.split(rows_of(backend, trees), 2)
    kept = [[lane * (guesses + 1) + row for row in path[1:]] for lane, path in enumerate(paths)]
    backend.advance([Segment.replay(tree.saves[0], rows) for tree, rows in zip(trees, kept, strict=True)])
    steps = [
        Segment([*tree.context, *(tree.slots[row] for row in path)], [5], [next(spare)], [-1], 1, start=tree.saves[0])
        for tree, path in zip(trees, paths, strict=True)
    ]
    for tree, path, logits, last in zip(trees, paths, checked, rows_of(backend, steps), strict=True):
        whole = [*ids[: len(tree.context)], *(tree.tokens[row] for row in path), 5]
        assert is_same([*logits[path], last], logits_of(backend, whole)[len(tree.context) :])


@pytest.mark.parametrize("seed", range(4))
def test_on_the_cpu_kernels_bit_for_bit(path, seed):
    for config in (HYBRID, SPARSE):
        check_trees_and_advancing(backend_on(path, config, threads=1 + seed), random.Random(seed), np.array_equal)


@pytest.mark.parametrize("family", ["Qwen 3.5", "LFM2", "Qwen 4"])
def test_on_torch(tmp_path, family):
    shape = FAMILIES[family] | (SHORT_BUDGET if family == "Qwen 4" else {})
    backend = backend_for(save_llama(tmp_path, **shape), **FLOAT32)
    for seed in range(4):
        check_trees_and_advancing(backend, random.Random(seed), lambda a, b: np.allclose(a, b, atol=1e-4))


@needs_triton
@pytest.mark.slow
def test_on_triton_bit_for_bit(tmp_path):
    """Qwen 4 has Qwen 3.5's recurrent layers, and an indexer that must follow each row's path too."""
    backend = backend_for(save_llama(tmp_path, **FAMILIES["Qwen 4"] | SHORT_BUDGET), **TRITON | {"dtype": "bfloat16"})
    check_trees_and_advancing(backend, random.Random(3), np.array_equal, known=3, guesses=3)


def test_a_cell_out_of_range_is_refused(path):
    backend, row = backend_on(path, HYBRID), Segment.chain([], [1], [0], 1)
    for wrong in (replace(row, start=backend.cells), replace(row, saves={0: backend.cells})):
        with pytest.raises(ValueError, match="out of range"):
            backend.forward([wrong])
