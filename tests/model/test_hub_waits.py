"""Waiting on the hub from Python: cancelling, its refusals, and which files come."""

import json
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from mock_hub import files_of, mock_hub, padded
from rewriting import save_gguf
from safetensors.torch import load_file
from support import FLOAT32, IDS, backend_for, eventually, logits_of, user
from tiny_models import copy_with, expected_logits, save_adapter

import specgui
from specgui import SpecguiError
from specgui.model import hub as ours
from specgui.model.formats.stored import among
from specgui.system.progress import report_nothing


class CancelledError(Exception):
    pass


@pytest.fixture
def repos():
    return dict.fromkeys(["us/plain@main", "us/xet@main"])


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    """Each test puts its own files into `repos`."""
    with mock_hub(repos, tmp_path / "home") as running:
        for name, value in (running.env | {"HF_HUB_DISABLE_XET": "0"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", running.env["HF_ENDPOINT"])
        monkeypatch.setattr(constants, "HF_HUB_CACHE", running.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield running


def download(name, report=report_nothing):
    found = ours.find_model(name, report)
    ours.fetch_weights(name, found, report)
    return found


def cancelling_once(event):
    caller = threading.current_thread()

    def report(activity, fraction):
        assert threading.current_thread() is caller
        if event.is_set():
            raise CancelledError

    return report


@pytest.mark.parametrize(("name", "source"), [("us/plain", "model.safetensors"), ("us/xet", "by Xet")])
@pytest.mark.slow
def test_a_cancelled_download_stops_leaves_nothing_and_can_be_done_again(hub, repos, tiny, tmp_path, name, source):
    files = repos[f"{name}@main"] = padded(files_of(tiny), 30)
    hub.flowing.clear()
    with pytest.raises(CancelledError):
        download(name, cancelling_once(hub.trickling))
    eventually(hub.dropped.is_set)
    assert hub.fetched[-1] == source and not list(tmp_path.rglob("*.incomplete")) and not ours.find_local(name)
    hub.flowing.set()
    fractions = []
    found = download(name, lambda activity, fraction: fractions.append(fraction))
    assert found.paths[0].read_bytes() == files["model.safetensors"] and any(fractions)


def test_a_look_up_that_hangs_can_be_cancelled(hub):
    hub.answering.clear()
    with pytest.raises(CancelledError):
        download("us/plain", cancelling_once(hub.asked))
    eventually(hub.dropped.is_set)


@pytest.mark.parametrize(
    ("place", "status", "cause"),
    [
        ("/api/", 429, r"too many requests from here \(429\)"),
        ("/api/", 503, r"fault of its own \(503\)"),
        pytest.param("model.safetensors", 429, "too many requests", marks=pytest.mark.slow),
        pytest.param("/reconstructions/", 503, r"fault of its own \(503\)", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_busy_or_broken_hub_is_not_called_a_network_fault(hub, repos, tiny, monkeypatch, place, status, cause):
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "0")
    repos["us/xet@main"], hub.failing[place] = files_of(tiny), status
    with pytest.raises(SpecguiError, match=cause):
        download("us/xet")


def test_one_of_unsloths_mixes_is_found_by_its_name(hub, repos, tiny, tmp_path):
    gguf = save_gguf(tiny, tmp_path / "tiny.gguf").read_bytes()
    repos["us/plain@main"] = {"tiny-Q4_K_M.gguf": b"not wanted", "UD-Q4_K_XL/tiny-UD-Q4_K_XL.gguf": gguf}
    assert download("us/plain:UD-Q4_K_XL").paths[0].read_bytes() == gguf
    assert ours.find_local("us/plain:ud-q4_k_xl") == ours.find_local("us/plain:Q4_K_XL") is not None


def test_a_mix_and_the_plain_quant_of_its_name_are_told_apart(tmp_path):
    names = ["a-Q4_K_M.gguf", "a-UD-Q4_K_M.gguf", "a-UD-TQ1_0.gguf"]
    picked = [among(tmp_path, names, quant).names[0] for quant in ("Q4_K_M", "UD-Q4_K_M", "UD-TQ1_0", None)]
    assert picked == [*names, names[0]]


def test_an_adapter_with_only_a_pickle(hub, repos, tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter")
    expected = logits_of(backend_for(tiny, lora=[str(adapter)], **FLOAT32), IDS)
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    repos["us/plain@main"] = {n: data for n, data in files_of(adapter).items() if not n.endswith(".safetensors")}
    assert np.array_equal(logits_of(backend_for(tiny, lora=["us/plain"], **FLOAT32), IDS), expected)


def test_a_head_that_shows_only_after_the_download_is_never_skipped(hub, repos, tiny, tmp_path):
    repos["us/plain@main"] = files_of(copy_with(tiny, tmp_path / "tied", tie_word_embeddings=True))
    with suppress(SpecguiError):
        assert not backend_for("us/plain", **FLOAT32).config.tied_head
    assert np.abs(logits_of(backend_for("us/plain", **FLOAT32), IDS) - expected_logits(tiny, IDS)).max() < 1e-3


def test_a_template_in_chat_template_json(hub, repos, tiny):
    template = json.dumps({"chat_template": "Q: {{ messages[-1].content }} A:"}).encode()
    repos["us/plain@main"] = files_of(tiny) | {"tokenizer_config.json": b"{}", "chat_template.json": template}
    with specgui.load("us/plain", draft="none") as generator:
        assert generator.encode(user("Hi")) == generator.encode("Q: Hi A:")
