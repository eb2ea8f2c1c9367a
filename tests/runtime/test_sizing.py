"""The context and the cache follow the free memory, and take it only as they are used."""

import psutil
import pytest
from support import FLOAT32, ask, config_of, engine_of
from tiny_models import copy_with, save_llama

import specgui
from specgui.backends.factory import WORKING_MEMORY
from specgui.model.catalog import CPU_DEFAULT
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system import machine
from specgui.system.progress import report_nothing


def loader_for(model, **options):
    return Loader(ModelOptions(model=str(model), device="cpu", **options), report_nothing)


def sizes_of(loader):
    return loader.context, loader.models[0].capacity.cache_tokens


@pytest.mark.parametrize(
    ("trained", "options", "expected"),
    [
        (2048, {}, (2048, 8192)),
        (8192, {}, (8192, 32768)),
        (131072, {}, (32768, 131072)),
        (131072, {"context": 100}, (100, 400)),
        (131072, {"cache_tokens": 5000}, (5000, 5000)),
    ],
)
def test_with_room_it_is_the_trained_length_for_several_chats(tiny, tmp_path, trained, options, expected):
    folder = copy_with(tiny, tmp_path, max_position_embeddings=trained)
    loader = loader_for(folder, **options)
    assert sizes_of(loader) == expected and not loader.notices
    assert loader.models[0].config.rope == config_of(folder).rope


def test_a_default_does_not_switch_on_long_factors(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"original_max_position_embeddings": 4096, "max_position_embeddings": 131072}
    folder = save_llama(tmp_path, family="phi3", pad_token_id=0, rope_parameters=rope, **lengths)
    assert loader_for(folder).context == 4096


@pytest.mark.parametrize("backend", [{}, FLOAT32], ids=["cpu", "torch"])
def test_whatever_is_free_the_choice_fits_and_more_never_gives_less(tiny, tiny_draft, tmp_path, monkeypatch, backend):
    folder, found = copy_with(tiny, tmp_path, max_position_embeddings=32768), []
    for megabytes in (8, 12, 20, 40, 80, 160, 320, 640):
        monkeypatch.setattr(machine, "available_memory", lambda free=megabytes << 20: WORKING_MEMORY + free)
        loader = loader_for(folder, draft=str(tiny_draft), **backend)
        assert loader.memory <= megabytes << 20 and bool(loader.notices) == (loader.context < 32768)
        found.append(sizes_of(loader))
    assert found == sorted(found) and found[0][0] < 8192 and found[-1] == (32768, 131072)


@pytest.mark.parametrize("backend", [{}, FLOAT32], ids=["cpu", "torch"])
def test_a_cache_takes_memory_only_as_it_is_used(tmp_path, backend):
    folder = save_llama(tmp_path, num_attention_heads=32, num_key_value_heads=32, head_dim=64)
    before = psutil.Process().memory_info().rss
    with specgui.load(folder, context=512, cache_tokens=1 << 17, **backend) as generator:
        ask(generator)
        assert engine_of(generator).target.slot_bytes << 17 > 2e9
        assert psutil.Process().memory_info().rss - before < 0.2e9


@pytest.mark.slow
def test_the_default_pair_fits_where_4_gb_are_free(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 4 * 10**9)
    monkeypatch.setattr("specgui.model.hub.fetch_weights", lambda *given: None)
    monkeypatch.setattr("specgui.backends.factory.BackendFactory.check_weights", lambda *given: None)
    loader = loader_for(CPU_DEFAULT)
    assert loader.draft_name and loader.context > 4096 and loader.memory + WORKING_MEMORY < 4e9
