"""Prints a reply as it streams: the thinking on standard error, and the answer and any calls on standard output."""

import json
import sys
import time
from typing import Any

from specgui.events import CallDelta, Text

# A reply is text: it must not be able to move the cursor or retitle the window.
CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
COLOURS = {"draft": "\x1b[38;5;39m", "lookup": "\x1b[38;5;214m", "grammar": "\x1b[38;5;36m", "target": ""}
DRAWING_SHARE = 0.05  # of the time, at most: the model may be using the same cores


def as_lines(whole: Text) -> str:
    """The answer, and a line of JSON for each call."""
    return "\n".join(filter(None, (whole.text, *map(_call_line, whole.calls))))


def _call_line(call: CallDelta) -> str:
    return f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'


class Printer:
    """Writes the text as it is."""

    def __init__(self, is_safe: bool = True) -> None:
        self._controls = CONTROLS if is_safe else {}
        self._events: list[Text] = []
        self._is_thinking = False

    def add(self, event: Text) -> None:
        self._events.append(event)
        if event.reasoning:
            dim, usual = ("\x1b[2m", "\x1b[0m") if sys.stderr.isatty() else ("", "")
            print(dim + event.reasoning.translate(CONTROLS) + usual, end="", file=sys.stderr, flush=True)
            self._is_thinking = True
        if event.text:
            self._end_thinking()
            self._write(event.text.translate(self._controls))

    def close(self) -> None:
        self._end_thinking()
        whole = Text.joined(self._events)
        self._finish(as_lines(whole).removeprefix(whole.text).translate(self._controls))

    def _write(self, text: str) -> None:
        print(text, end="", flush=True)

    def _finish(self, calls: str) -> None:
        print(calls, flush=True)

    def _end_thinking(self) -> None:
        if self._is_thinking:
            print("\n", file=sys.stderr, flush=True)
        self._is_thinking = False


class OriginPrinter(Printer):
    """Colours each token by where it came from."""

    def add(self, event: Text) -> None:
        for token in event.tokens:
            text = token.spelling.decode(errors="backslashreplace").translate(CONTROLS)
            self._write(f"{COLOURS[token.origin]}{text}\x1b[0m")


class MarkdownPrinter(Printer):
    """Only the last block is redrawn. Those before it are printed for good, since a terminal cannot rewrite what has
    scrolled away."""

    def __init__(self) -> None:
        from markdown_it import MarkdownIt
        from rich.live import Live

        super().__init__()
        # With HTML on, rich would leave out whatever looks like a tag.
        self._parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
        self._live, self._open = Live(auto_refresh=False, transient=True, redirect_stderr=False), ""
        self._next_drawing = 0.0

    def _write(self, text: str) -> None:
        self._open += text
        if (started := time.monotonic()) < self._next_drawing:
            return
        self._live.start()
        # A line that is not whole may yet turn out to belong to the block before it.
        lines = self._open.split("\n")
        blocks = self._parser.parse("\n".join(lines[:-1]))
        starts = [token.map[0] for token in blocks if token.level == 0 and token.map]
        if len(starts) > 1:
            finished, self._open = "\n".join(lines[: starts[-1]]), "\n".join(lines[starts[-1] :])
            self._live.update("")
            self._live.console.print(self._drawn(finished), "")
        self._live.update(self._drawn(self._open), refresh=True)
        self._next_drawing = started + (time.monotonic() - started) / DRAWING_SHARE

    def _finish(self, calls: str) -> None:
        self._live.update("")
        self._live.stop()
        self._live.console.print(self._drawn(self._open))
        if calls:
            print(calls.lstrip("\n"), flush=True)

    def _drawn(self, text: str) -> Any:
        from rich.markdown import Markdown

        drawn = Markdown("", hyperlinks=False)  # so that a link shows where it goes
        drawn.parsed = self._parser.parse(text)
        for child in (child for token in drawn.parsed for child in token.children or ()):
            child.content = child.content.translate(CONTROLS)  # an entity can spell a control character
            child.type = "hardbreak" if child.type == "softbreak" else child.type
        return drawn
