"""The package as it is installed, and on systems that lack POSIX's modules."""

import ast
import os
import re
import subprocess
import sys
import zipfile

import pytest
from servers import Server, call
from support import ROOT, ask, needs_zig, user

from specgui.backends.cpu import compiler
from specgui.backends.cpu.build import runnable_paths


@pytest.mark.slow
@needs_zig
def test_a_wheel_made_and_run_with_no_compiler_serves_a_chat_on_the_best_kernels(
    tiny, generator, tmp_path, monkeypatch
):
    """zig builds it. Unrolling is left out, for the time's sake."""
    path = runnable_paths()[0]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, env=os.environ | {"SPECGUI_CFLAGS": "-O1 -DQUICK_BUILD"})
    zipfile.ZipFile(next(tmp_path.glob("*-py3-none-*linux*.whl"))).extractall(tmp_path)
    built = {file.stem for file in tmp_path.glob("specgui/backends/cpu/built/*/*")}
    assert built == {"probe", *compiler.paths_for(compiler.architecture())}
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("SPECGUI_CACHE_DIR", str(tmp_path / "cache"))
    check = f"import specgui; assert specgui.__file__.startswith({str(tmp_path)!r})\n"
    (tmp_path / "app.py").write_text(check + (ROOT / "app.py").read_text())
    with Server(tmp_path, "--model", tiny, "--preset", "Precise", "--kernels", path, cwd=tmp_path) as server:
        answer = call(
            f"{server.url}/v1/chat/completions", {"messages": user("Hello there"), "seed": 1, "max_tokens": 32}
        )
        assert answer[1]["choices"][0]["message"]["content"] == ask(generator).text
        build = re.search(r"specgui-build\W+content\W+([0-9a-f]{16})", call(server.url)[1])[1]
        assert "function start" in call(f"{server.url}/page/scripts/{build}/main.js")[1]


def test_our_modules_import_without_those_that_windows_lacks():
    """Only POSIX has these, so each must be imported where it is used, behind a check."""
    posix_only = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
    for path in (ROOT / "specgui").rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = {getattr(node, "module", None), *(alias.name for alias in node.names)}
                assert not names & posix_only, path


def test_gradio_still_has_the_private_settings_that_the_page_changes():
    import gradio

    queue = gradio.Blocks(analytics_enabled=False).queue()._queue
    assert queue.sleep_when_free and queue.progress_update_sleep_when_free and queue.ANALYTICS_MAX_EVENTS


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "specgui", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "specgui.settings" in imported and not imported & {"torch", "gradio", "numpy", "huggingface_hub"}
