"""`specgui chat`."""

import io
import json
import os
import re
import select
import sys

import pytest
from dialects import CALLS, DIALECTS, WEATHER
from servers import serving
from support import ROOT, answers, ask, eventually, script, user

from specgui import Settings, Text
from specgui.cli.chat import COMMANDS
from specgui.cli.printing import CONTROLS, MarkdownPrinter


@pytest.fixture
def chat(run, tiny, tiny_draft, monkeypatch):
    def chat(*lines):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return run("chat", "--model", tiny, "--draft", tiny_draft, "--seed", 1, "--max-tokens", 12, "--context", 256)

    return chat


def test_a_presets_system_prompt_is_used_unless_a_flag_gives_one(run, tiny, generator, tmp_path):
    (tmp_path / "a.yaml").write_text("version: 2\nsystem_prompt: Be brief.\nseed: 1\nmax_tokens: 12")
    for flags, system in (([], "Be brief."), (["--system-prompt", "Sing."], "Sing.")):
        shown = run("generate", "--model", tiny, "--preset", tmp_path / "a.yaml", "--prompt", "Hi", *flags)
        wanted = ask(generator, [{"role": "system", "content": system}, *user("Hi")], max_tokens=12)
        assert shown.out == wanted.text + "\n"


def test_turns_the_system_prompt_and_clearing(chat, generator):
    system = [{"role": "system", "content": "Be brief."}]
    first = ask(generator, system + user("Hi"), max_tokens=12).text
    second = ask(
        generator, [*system, *user("Hi"), {"role": "assistant", "content": first}, *user("/etc")], max_tokens=5
    ).text
    shown = chat(
        "/system Be brief.", "Hi", "/length 5", "//etc", "/clear", "/set max-tokens 12", "Hi", "/bye", "Unread"
    )
    assert shown.out == f"{first}\n{second}\n{first}\n".translate(CONTROLS)


def test_settings_and_mistakes(chat):
    lines = ["/help", "/preset precise", "/gamma 3", "/speculative off", "/cache", '/set stop "a", "b"', "/set"]
    said = chat(*lines, "/set top_p 7", "/set top_q 1", "/preset nope", "/debug maybe", "/nope", "/quit").err
    assert all(f"/{usage}" in said for usage in COMMANDS)
    assert re.search(
        r"temperature = 0.25.*speculation = off, draft_tokens = 3.*stop = \['a', 'b'\].*cache_prompt = False", said
    )
    for cause in ("from 0 to 1", "Did you mean top_", "no preset named", "Say on or off", "no command /nope"):
        assert cause in said


def test_raw_text_colours_and_comparing(chat, generator):
    raw = answers(generator.complete("the quick", Settings(seed=1, max_tokens=12)))[0].text
    assert chat("/chat off", "the quick").out == raw.translate(CONTROLS) + "\n"
    assert "\x1b[38;5;39m" in chat("/gamma 3", "/length 40", "/debug", "Hi").out
    assert re.search("--- speculative.*--- target.*--- draft.*the texts match", chat("/compare", "Hi").err, re.DOTALL)


@pytest.mark.slow
def test_attaching_a_long_file_and_going_on_with_it_after_a_save(chat, tmp_path):
    filler, saved = "Boats leave early.\n" * 100, tmp_path / "chat.json"
    (file := tmp_path / "my notes.txt").write_text(f"{filler}Keeper: Ingrid\n{filler}Toll: nine\n")
    said = chat("/attach nowhere", f"/attach '{file}'", "Keeper?", f"/save {saved}").err
    assert re.search("Cannot read nowhere.*my notes.txt, [\\d,]+ tokens.*did not read the rest", said, re.DOTALL)
    assert re.search(r"Given: from line (99|100|101)\b", said)
    assert json.loads(saved.read_text())["messages"][0]["attachments"][0]["text"] == file.read_text()
    assert re.search(r"Given: from line 20[012]\b", chat(f"/load {saved}", "Toll?").err)
    assert "Given" not in chat(f"/attach {file}", "/attach", "Keeper?").err


def test_a_remote_chat_thinks_retries_saves_and_loads(run, thinker, monkeypatch, tmp_path):
    hermes, file = DIALECTS["Hermes"], tmp_path / "my chat.json"
    script(monkeypatch, thinker, hermes.thinking + "First.", hermes.thinking + "Second.", hermes.reply)
    (taken := tmp_path / "taken.json").write_text("Mine")
    lines = [
        "/retry",
        "/system Be brief.",
        "Hi",
        "/retry",
        "/think",
        f"/save {taken}",
        f"/save {file}",
        "/clear",
        "/system",
    ]
    lines += [f'/load "{file}"', f"/set tools {json.dumps(WEATHER)}", "Weather?", f"/save {file}"]
    lines += ["/clear", f"/save {file}"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    with serving(thinker, api_key="key") as url:
        shown = run("chat", "--remote", url, "--remote-key", "key")
    first, second, *calls = shown.out.splitlines()
    assert (first, second, [tuple(json.loads(call).values()) for call in calls]) == ("First.", "Second.", CALLS)
    assert shown.err.count("Hm.") == 2 and "nothing to retry" in shown.err and taken.read_text() == "Mine"
    assert shown.err.count("exists already") == 2  # after /clear, the file holds another conversation
    saved = json.loads(file.read_text("utf-8"))
    assert (saved["system_prompt"], saved["settings"]["reasoning_effort"]) == ("Be brief.", "none")
    turns = [(m["reasoning"], m["content"], len(m["tool_calls"])) for m in saved["messages"]]
    assert turns == [("", "Hi", 0), ("Hm.", "Second.", 0), ("", "Weather?", 0), ("", "", 2)]


@pytest.mark.parametrize("size", [1, 7, 999])
def test_markdown_is_drawn_once_however_it_arrives(capsys, monkeypatch, size):
    monkeypatch.setattr("specgui.cli.printing.DRAWING_SHARE", 1)
    text = "# Title\n\n**Bold** <div> &#27;[2J \x1b[H\n\n1. one\n\n2. two\n\n```py\na = 1\n\nb = 2\n```\n[link](http://a.example)"
    printer = MarkdownPrinter()
    for start in range(0, len(text), size):
        printer.add(Text(sample=0, text=text[start : start + size], tokens=()))
    printer.close()
    drawn = " ".join(capsys.readouterr().out.split())
    assert drawn == "Title Bold <div> \ufffd[2J \ufffd[H 1 one 2 two a = 1 b = 2 link (http://a.example)"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_line_editing_and_ctrl_c_in_a_real_terminal(tiny):
    import pty
    import subprocess

    ours, theirs = pty.openpty()
    take_terminal = (
        "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); from specgui.cli.main import main; main()"
    )
    command = [
        sys.executable,
        "-c",
        take_terminal,
        "chat",
        "--model",
        tiny,
        "--ban-eos-token",
        "--max-tokens",
        "1000000",
    ]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def type_until(keys, expected):
        os.write(ours, keys)
        seen = bytearray()

        def has_appeared():
            seen.extend(os.read(ours, 1 << 16) if select.select([ours], [], [], 0)[0] else b"")
            return re.search(expected, seen, re.DOTALL)

        eventually(has_appeared, 120)

    with subprocess.Popen(
        command, cwd=ROOT, start_new_session=True, env=os.environ | {"TERM": "xterm"}, **streams
    ) as chat:
        try:
            type_until(b"", rb"Ctrl-C stops a reply.*>")
            type_until(b'/set logit_bias "70": 100\r', rb"logit_bias = .*>")
            type_until(b"Hi\r", rb"d{50}")
            type_until(b"\x03", rb"Stopped.*>")
            type_until(b"ength 3\x01/l\r", rb"max_tokens = 3.*>")  # Ctrl-A goes to the line's start
            type_until(b"/clear\r", rb"new conversation.*>")
            type_until(b"Again\r", rb"3 tokens at.*>")
            os.write(ours, b"\x04")
            assert chat.wait(30) == 0
        finally:
            chat.kill()
