"""Downloading models by name."""

import os
import subprocess
import sys

import pytest
from mock_hub import TOKEN, files_of, mock_hub, padded
from rewriting import save_gguf
from seeing_models import save_ggufs, save_seeing
from support import ROOT, specgui_command
from tiny_models import copy_with

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tiny, tiny_draft, tmp_path):
    gguf = save_gguf(tiny, tmp_path / "tiny.gguf").read_bytes()
    repos = {
        "us/tiny@main": files_of(tiny),
        "us/tiny@v2": files_of(tiny_draft),
        "us/untied@main": files_of(copy_with(tiny, tmp_path / "untied", tie_word_embeddings=True)),
        "us/gated@main": files_of(tiny),
        "us/large@main": padded(files_of(tiny), 30),
        "us/tiny-GGUF@main": {"tiny-Q4_K_M.gguf": b"not wanted", "tiny-Q8_0.gguf": gguf},
    }
    with mock_hub(repos, tmp_path / "home") as running:
        yield running


def generate(hub, model, **env):
    done = specgui_command(
        "generate", "--model", model, "--prompt", "Hi", "--seed", 1, "--max-tokens", 30, env=hub.env | env
    )
    assert "Traceback" not in done.stderr
    return done


def test_revisions_quants_and_offline_use(hub):
    first = generate(hub, "us/tiny")
    assert first.returncode == 0 and "Downloading us/tiny" in first.stderr
    assert generate(hub, "us/tiny@v2").stdout not in ("", first.stdout)
    assert generate(hub, "us/tiny-GGUF:q8_0").stdout == first.stdout and "tiny-Q4_K_M.gguf" not in hub.fetched
    hub.fetched.clear()
    for name in ("us/tiny", "us/tiny-GGUF:Q8_0"):
        assert generate(hub, name, HF_HUB_OFFLINE="1").stdout == first.stdout
    assert "Cannot reach Hugging Face" in generate(hub, "us/other", HF_HUB_OFFLINE="1").stderr and not hub.fetched


def test_one_projector_comes_with_its_model_and_goes_with_it(tmp_path):
    model = save_ggufs(save_seeing(tmp_path, "SmolVLM"), tmp_path / "gguf", "SmolVLM")
    projector = model.with_name("mmproj-model-F32.gguf").read_bytes()
    files = {"m-Q8_0.gguf": model.read_bytes(), "mmproj-F16.gguf": projector, "mmproj-F32.gguf": b"not wanted"}
    with mock_hub({"us/m-GGUF@main": files}, tmp_path / "home") as hub:
        assert "without pictures" not in (done := generate(hub, "us/m-GGUF")).stderr and done.stdout
        assert set(hub.fetched) == {"m-Q8_0.gguf", "mmproj-F16.gguf"}
        assert specgui_command("models", "remove", "us/m-GGUF:Q8_0", "--yes", env=hub.env).returncode == 0
    assert not list((tmp_path / "home").rglob("*.gguf"))


def test_a_head_that_differs_despite_the_tied_flag_is_used_from_the_first_load(hub):
    assert generate(hub, "us/untied").stdout == generate(hub, "us/tiny").stdout != ""


def test_a_mirror_whose_word_on_a_branch_is_out_of_date(hub):
    hub.is_stale = True
    assert generate(hub, "us/tiny").stdout == generate(hub, "us/tiny", HF_HUB_OFFLINE="1").stdout != ""


def test_refusals_say_what_to_do(hub):
    for name, cause in {
        "us/gated": "us/gated is gated. Accept its terms",
        "us/unknown": "No model named us/unknown",
        "us/tiny@v9": "no such revision",
        "us/tiny-GGUF:Q2_K": "There are: Q4_K_M, Q8_0",
    }.items():
        assert cause in generate(hub, name).stderr
    assert generate(hub, "us/gated", HF_TOKEN=TOKEN).returncode == 0


def test_a_kill_during_a_download_leaves_the_next_start_working(hub):
    hub.flowing.clear()
    command = [sys.executable, "-m", "specgui", "generate", "--model", "us/large", "--prompt", "Hi"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | hub.env, stderr=subprocess.DEVNULL) as process:
        assert hub.trickling.wait(60)
        process.kill()
    hub.flowing.set()
    assert generate(hub, "us/large").stdout == generate(hub, "us/tiny").stdout != ""
