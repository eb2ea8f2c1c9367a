"""Spreading a model's layers over devices."""

import numpy as np
import pytest
import torch
from support import FLOAT32, IDS, ask, backend_for, logits_of
from tiny_models import FAMILIES, save_adapter, save_llama

import specgui
from specgui import SpecguiError
from specgui.backends.factory import WORKING_MEMORY
from specgui.backends.torch import devices, split
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

GB = 10**9


def planned(option, free, host=100):
    """Forty layers of 1 GB, with 2 GB of embedding before them and 2 GB of head after."""

    def size(part):
        return GB * (len(part.layers) + 2 * (part.layers.start == 0) + 2 * part.has_head)

    return split.plan(40, size, split.rooms_for(option, [n * GB for n in free], GB), host * GB, option == "auto")


@pytest.mark.parametrize(
    ("option", "free", "layers"),
    [
        ("auto", [41, 41], [20, 20, 0]),
        ("auto", [61, 21], [31, 9, 0]),
        ("auto", [17, 17], [14, 16, 10]),
        ("20,24", [80, 80], [18, 22, 0]),
        ("20,24", [80, 11], [18, 10, 12]),
        ("0,50", [80, 80], [0, 40, 0]),
        ("10", [80, 80], [8, 32]),
    ],
)
def test_the_planner_on_described_devices(option, free, layers):
    assert planned(option, free) == layers


@pytest.mark.parametrize(
    ("option", "free", "cause"),
    [
        ("auto", [], "no GPU here"),
        ("1,2,3", [9, 9], "names 3 GPUs, and there are 2"),
        ("auto", [5], "Too little memory"),
    ],
)
def test_splits_that_cannot_be(option, free, cause):
    with pytest.raises(SpecguiError, match=cause):
        planned(option, free, host=10)


@pytest.fixture
def as_gpus(monkeypatch):
    """CPU stages stand in for GPUs with this many bytes to spare."""
    return lambda *rooms: monkeypatch.setattr(
        devices, "gpu_rooms", lambda: [(torch.device("cpu"), WORKING_MEMORY + room) for room in rooms]
    )


@pytest.mark.parametrize("family", ["Llama 3.2", "Mixtral", "Gemma 3"])
def test_two_stages_give_the_unsplit_logits(tmp_path, as_gpus, family):
    folder, options = save_llama(tmp_path / "model", **FAMILIES[family]), FLOAT32 | {"context": 256}
    if family != "Mixtral":
        options["lora"] = [str(save_adapter(folder, tmp_path / "adapter"))]
    as_gpus(GB, GB)
    backend = backend_for(folder, gpu_split="auto", **options)
    first, second = backend._network.stages
    assert len(first.part.layers) == len(second.part.layers) and "qkv_0" not in second.weights
    assert np.array_equal(logits_of(backend, IDS), logits_of(backend_for(folder, **options), IDS))


def test_the_cache_and_the_draft_count_and_the_rest_goes_to_the_cpu(tiny, tiny_draft, torch_generator, as_gpus):
    def spills(**options):
        given = {"model": str(tiny), "gpu_split": "auto", "context": 256} | FLOAT32 | options
        return Loader(ModelOptions(**given), report_nothing).notices

    as_gpus(1_100_000)
    assert not spills() and spills(context=2048) and spills(draft=str(tiny_draft))
    as_gpus(450_000)
    with specgui.load(tiny, gpu_split="auto", context=256, **FLOAT32) as generator:
        assert "1 of 2 layers did not fit the GPUs" in generator.notices[0]
        assert ask(generator).ids == ask(torch_generator).ids
