"""Messages' text as HTML, at a cost in step with its length. What cannot be drawn at that cost is shown as text."""

from html import escape

from specgui.system.workers import Unfinished, Workers
from specgui.ui.drawing import LONGEST_HIGHLIGHT, Drawer, code_block, seconds_for_message, seconds_for_step

LONGEST_DRAWN = 200_000  # characters; more than a reply of 32,768 tokens has
# A drawing takes milliseconds, so the spare workers are only there for when a costly one is in the way.
MOST_WORKERS, PATIENCE_SECONDS = 4, 3
# A worker is killed only if it overruns its own limits: by its last step, after starting and loading a lexer.
SPARE_SECONDS = seconds_for_step(LONGEST_HIGHLIGHT) + 2


class Markup:
    """One for each server. It holds processes, and no text."""

    def __init__(self) -> None:
        self._workers = Workers(Drawer(), MOST_WORKERS, PATIENCE_SECONDS)

    def markdown(self, text: str) -> str:
        drawn, rest = _cut(text)
        try:
            html = self._draw(drawn, is_markdown=True)
        except Unfinished as reason:
            return _plain(text, str(reason))
        return html + _plain(rest, "the message is too long") if rest else html

    def typed(self, text: str) -> str:
        """A user's message is not Markdown, but for the code that they fenced."""
        drawn, rest = _cut(text)
        try:
            return self._draw(drawn, is_markdown=False) + escape(rest) if "```" in text else escape(text)
        except Unfinished:
            return escape(text)

    def _draw(self, text: str, is_markdown: bool) -> str:
        return self._workers.run(text, is_markdown, seconds=seconds_for_message(len(text)) + SPARE_SECONDS)


def _cut(text: str) -> tuple[str, str]:
    end = len(text) if len(text) <= LONGEST_DRAWN else text.rfind("\n", 0, LONGEST_DRAWN) + 1
    return text[:end], text[end:]


def _plain(text: str, reason: str) -> str:
    return code_block(escape(text), f"Not formatted: {reason}")
