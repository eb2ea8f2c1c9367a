"""A server reads cached weights while its page starts, and imports no more than it needs."""

import ctypes
import importlib.util
import json
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from servers import free_port
from support import ROOT

import specgui
from specgui.backends import choice
from specgui.backends.cpu import build
from specgui.settings import ModelOptions

# The page's import is held open until the load can go no further. What the load does meanwhile is printed.
WATCHED_START = """
import json, os, sys, time, traceback
from specgui.cli.main import main
from specgui.serving.host import ModelHost

hosts, imported, start_first = [], [], ModelHost.start_first
ModelHost.start_first = lambda host: hosts.append(host) or start_first(host)

def load_is_moving():
    stacks = ([entry.name for entry in traceback.extract_stack(frame)] for frame in sys._current_frames().values())
    return hosts[0].status.loading and not any(stack[-3:] == ["report", "wait", "wait"] for stack in stacks)

def watch(event, arguments):
    if event == "import":
        imported.append(arguments[0])
        if arguments[0] == "specgui.ui.launch":
            imported.clear()
            while load_is_moving():
                time.sleep(0.01)
            print(json.dumps([hosts[0].status.activity, imported, "torch" in sys.modules]), flush=True)
            os._exit(0)

sys.addaudithook(watch)
main(["serve", *sys.argv[1:]])
"""


def reached_while_the_page_starts(*flags):
    command = [sys.executable, "-c", WATCHED_START, "--port", str(free_port()), *map(str, flags)]
    started = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=60, check=True)
    activity, imported, has_torch = json.loads(started.stdout)
    assert not imported and not has_torch
    return activity


def test_cached_weights_are_read_while_the_page_starts(tiny, tiny_draft):
    specgui.load(tiny, draft=tiny_draft).close()
    assert reached_while_the_page_starts("--model", tiny, "--draft", tiny_draft).startswith("Measuring")


@pytest.mark.parametrize("work", ["Quantizing", "torch", "compiler", "Looking up", "Connecting"])
@pytest.mark.slow
def test_other_slow_work_waits_for_the_page(tiny, tmp_path, monkeypatch, work):
    kernels = build.library_file(build.choose_library()[0]).parents[1]
    monkeypatch.setenv("SPECGUI_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if work != "compiler":
        (tmp_path / "kernels").symlink_to(kernels)
    flags = {
        "torch": ["--model", tiny, "--backend", "torch"],
        "Looking up": ["--model", "nobody/nothing"],
        "Connecting": ["--remote", f"http://127.0.0.1:{free_port()}"],
    }.get(work, ["--model", tiny])
    assert reached_while_the_page_starts(*flags).startswith("Preparing" if work in ("torch", "compiler") else work)


def test_the_page_starts_after_a_load_that_fails_at_once(tmp_path):
    build.choose_library()
    assert reached_while_the_page_starts("--model", tmp_path) == "Starting"


@pytest.mark.parametrize("made_for", ["cpu", "cuda", "hip"])
@pytest.mark.parametrize("sign", [None, "device", "library", "ZeroGPU", "Windows"])
def test_torch_is_asked_for_a_gpu_only_if_there_can_be_one(tmp_path, monkeypatch, made_for, sign):
    def load_library(name):
        if sign != "library":
            raise OSError(name)

    lines = (f"{kind}: Optional[str] = {'12.8' if kind == made_for else None!r}\n" for kind in ("cuda", "hip"))
    (tmp_path / "version.py").write_text("".join(lines))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    monkeypatch.setattr(platform, "system", lambda: "Windows" if sign == "Windows" else "Linux")
    monkeypatch.setattr(Path, "glob", lambda *arguments: ["nvidia0"] * (sign == "device"))
    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setenv("SPACES_ZERO_GPU", "true" * (sign == "ZeroGPU"))
    assert choice._may_have_gpu(ModelOptions()) == (made_for == "hip" or (made_for == "cuda" and bool(sign)))
