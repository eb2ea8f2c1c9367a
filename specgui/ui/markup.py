"""Messages' text as HTML, at a cost in step with its length. What cannot be drawn at that cost is shown as text."""

from functools import cache
from html import escape

from specgui.system.workers import Unfinished, Workers
from specgui.ui.drawing import LONGEST_HIGHLIGHT, Drawer, code_block, seconds_for_message, seconds_for_step

LONGEST_DRAWN = 200_000  # characters; more than a reply of 32,768 tokens has
# A drawing takes milliseconds, so the spare workers are only there for when a costly one is in the way.
MOST_WORKERS, PATIENCE_SECONDS = 4, 3
# A worker is killed only if it overruns its own limits: by its last step, after starting and loading a lexer.
SPARE_SECONDS = seconds_for_step(LONGEST_HIGHLIGHT) + 2


def render_markdown(text: str) -> str:
    drawn, rest = _cut(text)
    try:
        html = _draw(drawn, is_markdown=True)
    except Unfinished as reason:
        return _plain(text, str(reason))
    return html + _plain(rest, "the message is too long") if rest else html


def render_typed(text: str) -> str:
    """A user's message is not Markdown, but for the code that they fenced."""
    if "```" not in text:
        return escape(text)
    drawn, rest = _cut(text)
    try:
        return _draw(drawn, is_markdown=False) + escape(rest)
    except Unfinished:
        return escape(text)


def _cut(text: str) -> tuple[str, str]:
    if len(text) <= LONGEST_DRAWN:
        return text, ""
    end = text.rfind("\n", 0, LONGEST_DRAWN) + 1
    return text[:end], text[end:]


def _draw(text: str, is_markdown: bool) -> str:
    return _workers().run(text, is_markdown, seconds=seconds_for_message(len(text)) + SPARE_SECONDS)


def _plain(text: str, reason: str) -> str:
    return code_block(escape(text), f"Not formatted: {reason}")


@cache
def _workers() -> Workers:
    """One set for the whole server. It holds processes, and no text."""
    return Workers(Drawer(), MOST_WORKERS, PATIENCE_SECONDS)
