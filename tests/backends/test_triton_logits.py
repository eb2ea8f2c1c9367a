"""The Triton kernels' logits, under the interpreter: against transformers, and against themselves in other passes."""

import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from rewriting import quantized, save_gguf
from support import IDS, TRITON, backend_for, logits_of, needs_triton, relative_error, rows_of
from tiny_models import FAMILIES, SHORT_BUDGET, expected_logits, oracle, save_adapter, save_llama

from specgui.backends.base import Segment
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

pytestmark = needs_triton
slow = pytest.mark.slow
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = FAMILIES | {
    **{name: FAMILIES[name] | SHORT_BUDGET for name in ("Qwen 4", "Qwen 4 MoE")},
    "a split sum, and groups of 3": {
        "hidden_size": 72,
        "intermediate_size": 1100,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "mlp_bias": True,
    },
    "heads that only partly turn": {"family": "phi3", "pad_token_id": 0, "partial_rotary_factor": 0.75},
    "normed heads of 24": {"family": "qwen3", "head_dim": 24},
}


@pytest.mark.parametrize("name", [name if name == "Llama 3.2" else pytest.param(name, marks=slow) for name in SHAPES])
def test_each_family_matches_transformers(tmp_path, name):
    model, ids = (
        save_llama(tmp_path, **SHAPES[name]),
        IDS[: 28 if "sliding_window" in SHAPES[name] else 7],
    )
    assert np.abs(logits_of(backend_for(model, **TRITON), ids, len(ids) - 2) - expected_logits(model, ids)).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"dtype": "bfloat16"}, 1e-3, 0.02),
        ({"dtype": "float16"}, 1e-4, 0.003),
        ({"cache_dtype": "8bit"}, 0.005, 0.06),
        ({"quantize": "int8"}, 0.002, 0.03),
        ({"quantize": "int6"}, 0.02, 0.1),
        ({"quantize": "int4", "dtype": "bfloat16"}, 0.08, 0.3),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_format_loses_what_it_should(tiny, options, least, most):
    actual = logits_of(backend_for(tiny, **TRITON | options), IDS[:6])
    assert least < relative_error(actual, expected_logits(tiny, IDS[:6])) < most


def test_the_fp8_cache_holds_torchs_fp8(tiny):
    exact, small = (backend_for(tiny, **TRITON, cache_dtype=kind) for kind in ("auto", "8bit"))
    for backend in (exact, small):
        backend.network.weights.vectors["attention_norm_0"] *= torch.logspace(-4, 3, 64)  # to reach both its limits
        logits_of(backend, IDS[:8])
    expected = exact.network.cache[0].clamp(-448, 448).to(torch.float8_e4m3fn).float()
    actual = small.network.cache[0].view(torch.float8_e4m3fn).float()
    assert actual.abs().max() == 448 and (actual != expected).sum() <= 4 and actual.allclose(expected, 0.13)


@slow
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_K_M", "Q6_K", "Q4_K_M", "Q3_K_M"])
def test_a_gguf_keeps_its_levels_and_its_size(tmp_path, kind):
    file = quantized(save_gguf(save_llama(tmp_path, **WIDE), tmp_path / "wide.gguf"), kind)
    backend, expected = backend_for(file, **TRITON), expected_logits(oracle(tmp_path, gguf_file=file.name), IDS[:3])
    is_widened = kind == "Q3_K_M"
    assert relative_error(logits_of(backend, IDS[:3]), expected) < (0.02 if is_widened else 0.003)
    assert is_widened or backend.network.weights.nbytes < (1.25 if "5" in kind else 1.1) * file.stat().st_size


@slow
@pytest.mark.parametrize("family", ["Qwen 2", "Qwen 3", "Mixtral"])
def test_lora_matches_the_torch_back_end_and_can_be_taken_off(tmp_path, family):
    """That one is compared with peft. Mixtral's adapter is for one expert alone."""
    from safetensors.torch import load_file, save_file

    base = save_llama(tmp_path / "base", **FAMILIES[family])
    adapter = save_adapter(
        base, tmp_path / "lora", target_modules=["q_proj", "o_proj"] if family == "Mixtral" else "all-linear"
    )
    if family == "Mixtral":
        weights, expert = (
            load_file(adapter / "adapter_model.safetensors"),
            "base_model.model.model.layers.0.block_sparse_moe.experts.2",
        )
        for name, (outputs, inputs) in {"w1": (160, 64), "w2": (64, 160)}.items():
            weights |= {f"{expert}.{name}.lora_A.weight": torch.randn(4, inputs) / 8}
            weights |= {f"{expert}.{name}.lora_B.weight": torch.randn(outputs, 4) / 4}
        save_file(weights, adapter / "adapter_model.safetensors")
    ours, theirs = (
        backend_for(base, **TRITON | {"backend": name}, lora=[str(adapter)]) for name in ("triton", "torch")
    )
    assert np.abs(logits_of(ours, IDS[:8]) - logits_of(theirs, IDS[:8])).max() < 1e-4
    ours.adapt(None, report_nothing)
    assert np.abs(logits_of(ours, IDS[:3]) - expected_logits(base, IDS[:3])).max() < 1e-4


@slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"dtype": "bfloat16", "quantize": "int4"}),
        ({"family": "mixtral", "num_local_experts": 3, "sliding_window": 100}, {"cache_dtype": "8bit"}),
    ],
    ids=["dense", "experts and a window"],
)
def test_a_rows_logits_are_the_same_in_any_pass(tmp_path, shape, options):
    """Trees and lanes that share a prompt, around the place where one block of attention ends and the next begins."""
    model = save_llama(tmp_path, num_hidden_layers=1, num_key_value_heads=1, **shape)
    backend, chance, ids = (
        backend_for(model, **TRITON | options | {"chunk_size": 256}, cache_tokens=640),
        random.Random(0),
        2 * IDS,
    )
    slots = chance.sample(range(400), 264)
    expected = rows_of(backend, [Segment.chain([], ids[:264], slots, 12)])
    if "dtype" not in options:
        assert relative_error(expected, expected_logits(model, ids[:264])[252:]) < 0.05
    for known, rows in ((252, 12), (255, 1), (256, 2), (259, 5)):
        parents, tokens, path = [], [], []
        for token in ids[known : known + rows]:  # each comes after a wrong guess with the same parent, or none
            for guess in [5, token] if path and chance.random() < 0.6 else [token]:
                parents.append(path[-1] if path else -1)
                tokens.append(guess)
            path.append(len(tokens) - 1)
        tree = Segment(slots[:known], tokens, range(400, 400 + len(tokens)), parents, len(tokens))
        others = [
            Segment.chain(slots[: chance.choice([3, 256, 260])], [7], [500 + lane], 1) for lane in range(rows - 1)
        ]
        prompt = [Segment.chain([], ids[:66], range(520, 586), 0)] if rows == 5 else []
        found = rows_of(backend, [*others, *prompt, tree])[len(others) :]
        assert np.array_equal(found[path], expected[known - 252 :][:rows])


def test_lanes_that_share_a_prompt_read_each_of_its_blocks_once():
    from specgui.backends.triton.plan import BLOCK, Plan, Span, chains_of

    chance = random.Random(0)
    for _ in range(200):
        contexts, spans, heap, rows = [[]], [], [], 0
        for lane in range(chance.randint(1, 6)):
            start = chance.choice(contexts)[: chance.randrange(900)]
            contexts.append(start + [*range(1000 * lane, 1000 * lane + chance.randrange(600))])
            parents = [chance.randrange(-1, row) if row else -1 for row in range(chance.choice([1, 2, 2, 70]))]
            slots = range(-1 - rows, -1 - rows - len(parents), -1)
            chains, _ = chains_of(Segment([], [0] * len(parents), slots, parents, 0), rows, 0)
            spans.append(Span(array("i", contexts[-1]), chains, len(parents)))
            rows += len(parents)
        plan = Plan(spans, 16, 64, lambda slots, heap=heap: heap.extend(slots) or len(heap) - len(slots))
        seen, blocks = {row: {} for row in range(rows)}, []
        for first, count, start, end, context_at, length, path_at, part in np.reshape(plan.items, (-1, 8)):
            slots = [heap[context_at + key if key < length else path_at + key - length] for key in range(start, end)]
            blocks += [tuple(slots)] if end <= length and end - start == BLOCK else []
            for row in plan.members[first : first + count]:
                assert seen[row].setdefault(part, slots) is slots
        assert len(blocks) == len(set(blocks))
        for span in spans:
            for row, path in ((row, chain.path) for chain in span.chains for row in chain.rows):
                parts = range(plan.part_counts[row])
                assert [slot for part in parts for slot in seen[row][part]] == [*span.context, *path]


@pytest.mark.parametrize(
    "change",
    [{"tokens": [320]}, {"tokens": [-1]}, {"slots": [10**6]}, {"context": [-1]}, {"context": [0] * 320}],
    ids=lambda change: next(iter(change)),
)
def test_an_index_that_is_out_of_range_never_reaches_the_device(tiny, change):
    with pytest.raises(ValueError, match="out of range"):
        backend_for(tiny, **TRITON).forward([replace(Segment.chain([], [1], [0], 1), **change)])


def test_the_memory_estimate_is_what_a_load_takes_and_weights_come_in_pieces(tmp_path, monkeypatch):
    from specgui.backends.triton import weights

    model, largest, quantize = save_llama(tmp_path, **WIDE), [], weights._quantized
    monkeypatch.setattr(weights, "PIECE_VALUES", 10_000)
    monkeypatch.setattr(
        weights, "_quantized", lambda values, *rest: largest.append(values.numel()) or quantize(values, *rest)
    )
    loader = Loader(ModelOptions(model=str(model), draft="none", quantize="int4", **TRITON), report_nothing)
    backend, storages = loader.build_backends()[0], {}

    def gather(value):
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        for part in value if isinstance(value, tuple) else ():
            gather(part)

    gather(tuple(launch.arguments for launch in backend.program.launches[16]))
    assert loader.memory == sum(storages.values()) and 5000 < max(largest) <= 10_000
