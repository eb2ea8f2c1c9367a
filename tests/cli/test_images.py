"""`--image` and `/attach`."""

import io
import sys

import pytest
from picture_files import KINDS, flag, saved
from seeing_models import showing
from support import ask

from specgui.cli.printing import CONTROLS
from specgui.text.messages import Message
from specgui.text.pictures import Picture

pytestmark = pytest.mark.slow


def test_pictures_reach_the_model_and_a_saved_chat(run, seer, tmp_path, monkeypatch):
    (path := tmp_path / "a picture").write_bytes(KINDS["GIF"]())
    picture, flags = Picture(saved(flag(), "PNG")), ["--model", seer.model, "--draft", "none", "--temperature", 0]
    flags += ["--max-tokens", 12, "--image", path]
    first = ask(seer, chat := [showing(picture, "What?")], temperature=0, max_tokens=12).text
    assert run("generate", *flags, "--prompt", "What?").out == first + "\n"
    chat += [Message.of("assistant", first), showing(picture, "And?")]
    second = ask(seer, chat, temperature=0, max_tokens=12).text
    lines = ["What?", f"/save {tmp_path}/a.json", "/clear", f"/load {tmp_path}/a.json", f"/attach {path}", "And?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    shown = run("chat", *flags)
    assert shown.out == f"{first}\n{second}\n".translate(CONTROLS)
    assert f"a picture, {seer.picture_tokens(picture)} tokens" in shown.err and "Looking at the pictures" in shown.err


def test_what_cannot_be_shown_is_refused(run, tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(KINDS["PNG"]())
    (tmp_path / "a.txt").write_text("Hello")
    for name, more, cause in [("a.png", [], "cannot see"), ("a.png", ["--raw"], "--raw"), ("a.txt", [], "not a PNG")]:
        with pytest.raises(SystemExit, match=cause):
            run("generate", "--model", tiny, "--draft", "none", "--prompt", "Hi", "--image", tmp_path / name, *more)
