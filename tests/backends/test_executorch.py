"""`.pte` files. Without the executorch package, only a stand-in for its program is run."""

import importlib.util
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import FLOAT32, IDS, ask, backend_for, logits_of, rows_of
from tiny_models import expected_logits, oracle

import specgui
from specgui import SpecguiError
from specgui.backends.base import Segment
from specgui.backends.executorch import factory

pytestmark = pytest.mark.slow
LENGTH = 96
HAS_RUNTIME = bool(importlib.util.find_spec("executorch"))
needs_runtime = pytest.mark.skipif(not HAS_RUNTIME, reason="needs the executorch extra")


class Cached(torch.nn.Module):
    """transformers' model, with a cache that goes by position."""

    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        for layer in range(config.num_hidden_layers):
            for side in "kv":
                self.register_buffer(
                    f"{side}{layer}", torch.zeros(1, config.num_key_value_heads, LENGTH, config.head_dim)
                )

    def forward(self, tokens, position):
        from transformers import DynamicCache

        def update(keys, values, layer, *_, **__):
            for side, new in (("k", keys), ("v", values)):
                self.get_buffer(f"{side}{layer}")[:, :, position] = new
            return self.get_buffer(f"k{layer}"), self.get_buffer(f"v{layer}")

        cache, mask = DynamicCache(), torch.where(torch.arange(LENGTH) <= position, 0.0, -1e30)[None, None, None]
        cache.update = update
        return self.model(tokens, attention_mask=mask, position_ids=position[None], cache=cache).logits


def with_tokenizer(tiny, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny / name, folder)
    return folder / "model.pte"


def export(module, inputs, path, **constants):
    from executorch.exir import to_edge

    with torch.no_grad():
        path.write_bytes(
            to_edge(torch.export.export(module, inputs), constant_methods=constants).to_executorch().buffer
        )
    return path


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    path, inputs = with_tokenizer(tiny, tmp_path_factory.mktemp("pte")), (torch.tensor([[1]]), torch.tensor([0]))
    return export(Cached(oracle(tiny, attn_implementation="eager")), inputs, path, get_max_seq_len=LENGTH)


@pytest.fixture
def stand_in(tiny, tmp_path, monkeypatch):
    """It does not state its length, as torchchat's do not."""

    class Program:
        vocabulary, stated_context = 320, None
        model = oracle(tiny, attn_implementation="eager")

        def __init__(self, path):
            self.path, self._module = path, Cached(self.model)

        @torch.no_grad()
        def step(self, token, position):
            if position >= LENGTH:
                raise RuntimeError("out of range")
            return self._module(torch.tensor([[token]]), torch.tensor([position]))[0, 0].numpy()

    monkeypatch.setattr(factory, "Program", Program)
    monkeypatch.setattr(factory, "rehearse", lambda path: None)
    monkeypatch.setattr(factory, "require_runtime", lambda: None)
    with_tokenizer(tiny, tmp_path).write_bytes(b"program")
    return tmp_path


@pytest.fixture(params=["stand_in", pytest.param("exported", marks=needs_runtime)])
def program(request):
    return request.getfixturevalue(request.param)


def test_logits_of_chains_and_of_a_tree_in_scattered_slots(tiny, program):
    backend, slots = backend_for(program, context=LENGTH), [9, 2, 4, 30, 7]
    assert np.allclose(logits_of(backend, IDS[:5], 2, slots), expected_logits(tiny, IDS[:5]), atol=1e-3)
    tree = rows_of(backend, [Segment(slots[:3], [8, 9, 10], [0, 1, 3], [-1, 0, 0], 2)])
    expected = [expected_logits(tiny, [*IDS[:3], 8, leaf])[-1] for leaf in (9, 10)]
    assert np.allclose(tree, expected, atol=1e-3)


def test_chats_take_turns_and_get_the_models_replies(tiny, program):
    def replies(model, **options):
        with specgui.load(model, context=LENGTH, **options) as generator, ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda text: ask(generator, text, max_tokens=6).ids, ["Hello", "the dog", "Hello"]))

    assert replies(program) == replies(tiny, draft="none", **FLOAT32)


def test_what_a_program_cannot_do_is_refused(tiny, stand_in):
    for options, cause in [
        ({}, "shorter than 128 tokens. Give its length as --context"),
        ({"quantize": "int4"}, "--quantize does not apply"),
        ({"draft": tiny}, "a draft would not pay"),
    ]:
        with pytest.raises(SpecguiError, match=cause):
            specgui.load(stand_in, **options)
    with pytest.raises(SpecguiError, match="cannot draft"):
        specgui.load(tiny, draft=stand_in)
    with specgui.load(stand_in, context=LENGTH) as generator:
        with pytest.raises(SpecguiError, match="Guidance needs two sequences"):
            ask(generator, cfg_scale=2)
        with pytest.raises(SpecguiError, match="takes no adapter"):
            generator.use_adapters(tiny)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_program_whose_cache_does_not_go_by_position_is_refused(stand_in, monkeypatch, is_recurrent):
    seen = []

    def step(program, token, position):
        seen.append(token)
        return np.full(320, len(seen) if is_recurrent else token, np.float32)

    monkeypatch.setattr(factory.Program, "step", step)
    with pytest.raises(SpecguiError, match="no KV cache that goes by position"):
        specgui.load(stand_in)


@pytest.mark.skipif(HAS_RUNTIME, reason="the executorch extra is installed")
def test_the_extra_is_asked_for(tiny, tmp_path):
    with_tokenizer(tiny, tmp_path).touch()
    with pytest.raises(SpecguiError, match="needs the executorch extra. Run: .* install executorch"):
        specgui.load(tmp_path)


def test_a_file_that_crashes_the_runtime_is_refused(tiny, tmp_path, monkeypatch):
    (package := tmp_path / "packages/executorch").mkdir(parents=True)
    (package / "__init__.py").write_text("import os; os._exit(134)")
    monkeypatch.syspath_prepend(package.parent)
    with_tokenizer(tiny, tmp_path).write_bytes(b"program")
    with pytest.raises(SpecguiError, match="crashed ExecuTorch's runtime"):
        specgui.load(tmp_path)


@needs_runtime
def test_files_that_are_not_such_programs(tiny, exported, tmp_path):
    with pytest.raises(SpecguiError, match=f"has {LENGTH} positions"):
        specgui.load(exported, context=LENGTH + 1)
    path = export(torch.nn.Embedding(320, 320), (torch.tensor([[1]]),), with_tokenizer(tiny, tmp_path))
    with pytest.raises(SpecguiError, match="no forward method that takes tokens and a position"):
        specgui.load(path)
    whole = exported.read_bytes()
    for length in (0, *random.Random(0).sample(range(len(whole)), 20)):
        path.write_bytes(whole[:length])
        with pytest.raises(SpecguiError, match="cut off or damaged|cannot load"):
            specgui.load(path)
