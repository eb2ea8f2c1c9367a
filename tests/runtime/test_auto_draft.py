"""What `--draft auto` chooses, and how it gets it."""

import threading
from dataclasses import replace

import pytest
from draft_heads import Eagle
from mock_hub import files_of, mock_hub, padded
from support import ask, config_of, eventually
from tiny_models import copy_with

import specgui
from specgui.backends.cpu import weights
from specgui.model import catalog
from specgui.model.layers import Attention, Layer, Mlp
from specgui.runtime import loading
from specgui.serving.host import ModelHost
from specgui.settings import ModelOptions

GUESSED = {"speculation": "draft", "draft_tokens": 3}


def shaped(tiny, vocabulary, hidden_size, layers):
    layer = Layer(Attention(), Mlp(4 * hidden_size))
    return replace(config_of(tiny), vocabulary=vocabulary, hidden_size=hidden_size, layers=(layer,) * layers)


def test_a_head_comes_first_then_a_sibling_then_a_general_model_for_a_large_target(tiny):
    qwen, marks = shaped(tiny, 151936, 4096, 36), {"<|im_end|>": 151645}
    rest = ["Qwen/Qwen3-0.6B", catalog.GENERAL_DRAFT]
    assert catalog.drafts_for("Qwen/Qwen3-8B", qwen, marks, False) == [catalog.HEADS["qwen3-8b"], *rest]
    assert catalog.drafts_for("us/Qwen3-8B-Poetry", qwen, marks, True) == rest
    middling, small = shaped(tiny, 128256, 2048, 36), shaped(tiny, 49152, 576, 30)
    assert catalog.drafts_for("us/3B", middling, {}, True) == [catalog.GENERAL_DRAFT]
    assert not catalog.drafts_for("us/3B", middling, {}, False)
    assert not catalog.drafts_for("us/135M", small, {"<|im_end|>": 2}, True)
    assert catalog.drafts_for("us/2B", shaped(tiny, 49152, 2048, 24), {"<|im_end|>": 2}, True) == [
        catalog.SMOLLM2_DRAFT
    ]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL", "qwen3-8b"),
        ("bartowski/Qwen_Qwen3-8B-GGUF", "qwen3-8b"),
        ("Qwen/Qwen3-1.7B@refs/pr/2", "qwen3-1.7b"),
        ("/models/Qwen3-4B/", "qwen3-4b"),
        ("Qwen3-14B.Q8_0.gguf", "qwen3-14b"),
        ("C:\\models\\Meta-Llama-3.1-8B-Instruct-Q4_K_M.gguf", "llama-3.1-8b-instruct"),
        ("Llama-3.3-70B-Instruct-IQ4_XS-00001-of-00002.gguf", "llama-3.3-70b-instruct"),
        ("Qwen/Qwen3-8B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
    ],
)
def test_a_copy_of_a_model_gets_its_head_and_a_relative_does_not(tiny, name, target):
    assert catalog.drafts_for(name, config_of(tiny), {}, True) == ([catalog.HEADS[target]] if target else [])


def offering(monkeypatch, *names):
    monkeypatch.setattr(catalog, "drafts_for", lambda *model: list(map(str, names)))


def test_a_draft_that_cannot_be_had_gives_way_to_the_next(tiny, tiny_draft, tmp_path, monkeypatch):
    broken = copy_with(
        Eagle(tiny, eagle_aux_hidden_state_layer_ids=[0, 1]).save(tmp_path / "a"), tmp_path / "b", fc_norm=True
    )
    offering(monkeypatch, broken, "./gone", tiny_draft)
    with specgui.load(tiny) as generator:
        assert generator.draft == str(tiny_draft) and "the next best" in generator.notices[0]
        assert "fc_norm" in generator.notices[0] and not generator._executor.target.config.kept_states
    offering(monkeypatch, "./gone")
    with specgui.load(tiny) as generator:
        assert not generator.draft and "without a draft" in generator.notices[0]


@pytest.fixture
def hub(tiny, tiny_draft, tmp_path, monkeypatch):
    from huggingface_hub import constants

    head = Eagle(tiny, eagle_aux_hidden_state_layer_ids=[0, 1]).save(tmp_path / "head")
    repos = {"us/draft@main": padded(files_of(tiny_draft), 30), "us/head@main": files_of(head)}
    with mock_hub(repos, tmp_path / "home") as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.env["HF_ENDPOINT"])
        offering(monkeypatch, "us/draft")
        yield hub


def served(tiny):
    host = ModelHost(ModelOptions(model=str(tiny)))
    host.start_first().join()
    return host.generator()


def test_the_model_answers_while_its_draft_downloads(tiny, hub):
    hub.flowing.clear()
    with served(tiny) as generator:
        assert hub.trickling.wait(30) and (generator.draft, generator.awaited_draft) == (None, "us/draft")
        before = ask(generator, **GUESSED)
        hub.flowing.set()
        eventually(lambda: not generator.awaited_draft)
        after = ask(generator, **GUESSED)
        assert generator.draft == "us/draft" and after.ids == before.ids
        assert after.stats.accepted > before.stats.accepted == 0


def test_replies_go_first_while_a_draft_is_built(tiny, hub, monkeypatch):
    offering(monkeypatch, "us/head")
    quantize, building, answered = weights._quantize, threading.Event(), threading.Event()

    def slowly(placed, source, *rest):
        if hasattr(source, "token_ids"):
            building.set()
            answered.wait(1)  # for each of its dozen weights
        quantize(placed, source, *rest)

    monkeypatch.setattr(weights, "_quantize", slowly)
    with served(tiny) as generator:
        assert building.wait(30)
        before = ask(generator, **GUESSED)
        assert generator.awaited_draft
        answered.set()
        eventually(lambda: generator.draft)
        after = ask(generator, **GUESSED)
        assert after.ids == before.ids and after.stats.drafted and after.stats.cached_tokens


def test_unloading_ends_the_download_and_a_failed_one_leaves_a_notice(tiny, hub):
    hub.flowing.clear()
    with served(tiny) as generator:
        assert hub.trickling.wait(30)
    assert hub.dropped.wait(30) and not generator.notices
    hub.failing["model.safetensors"] = 403
    with served(tiny) as generator:
        eventually(lambda: not generator.awaited_draft)
        assert not generator.draft and "without a draft" in generator.notices[0] and ask(generator).ids


def test_a_hub_that_never_answers_does_not_hold_up_a_model_that_is_here(tiny, tiny_draft, hub, monkeypatch):
    hub.answering.clear()
    offering(monkeypatch, "us/head", "us/draft", tiny_draft)
    monkeypatch.setattr(loading, "LOOKUP_SECONDS", 0.5)
    with served(tiny) as generator:
        assert generator.draft == str(tiny_draft) and "did not answer" in generator.notices[0]
