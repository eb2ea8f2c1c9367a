"""Messages' text as HTML, at a cost in step with its length. What cannot be drawn at that cost is shown as text."""

import re
from collections.abc import Callable
from html import escape
from typing import TypeVar

from specgui.system.workers import Unfinished, Workers
from specgui.ui.drawing import (
    LONGEST_HIGHLIGHT,
    Block,
    Drawer,
    Drawing,
    code_shell,
    seconds_for_message,
    seconds_for_step,
)

__all__ = ["Block", "Growing", "Markup"]

Drawn = TypeVar("Drawn")

LONGEST_DRAWN = 200_000  # characters; more than a reply of 32,768 tokens has
# A drawing takes milliseconds, so the spare workers are only there for when a costly one is in the way.
MOST_WORKERS, PATIENCE_SECONDS = 4, 3
# A worker is killed only if it overruns its own limits: by its last step, after starting and loading a lexer.
SPARE_SECONDS = seconds_for_step(LONGEST_HIGHLIGHT) + 2
PLAIN_PIECE = re.compile(r".{1,2000}", re.DOTALL)


class Markup:
    """One for each server. It holds processes, and no text."""

    def __init__(self) -> None:
        self._workers = Workers(Drawer(), MOST_WORKERS, PATIENCE_SECONDS)

    def blocks(self, text: str) -> list[Block]:
        return Growing(self).blocks(text)

    def typed(self, text: str) -> str:
        """A user's message is not Markdown, but for the code that they fenced."""
        drawn, rest = _cut(text)
        try:
            return self.draw(Drawer.typed, drawn) + escape(rest) if "```" in text else escape(text)
        except Unfinished:
            return escape(text)

    def draw(self, method: Callable[[Drawer, str], Drawn], text: str) -> Drawn:
        """Runs one of Drawer's methods in a worker. Raises Unfinished."""
        return self._workers.run(method, text, seconds=seconds_for_message(len(text)) + SPARE_SECONDS)


class Growing:
    """One text that is being written. Only what follows its last seam is drawn again."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._start_again()

    def _start_again(self) -> None:
        self._last_text, self._position, self._reopening = "", 0, ""
        self._finished: list[Block] = []
        self._begun: Block | None = None  # the block that the seam is in, with the pieces before the seam

    def blocks(self, text: str) -> list[Block]:
        drawn, rest = _cut(text)
        if not drawn.startswith(self._last_text):
            self._start_again()
        tail = drawn[self._position :]
        try:
            drawing = self._markup.draw(Drawer.markdown, self._reopening + tail) if tail else None
        except Unfinished as reason:
            return [*self._finished, *filter(None, [self._begun]), _plain(tail + rest, str(reason))]
        self._last_text = drawn
        blocks = self._continue_with(drawing) if drawing else []
        return [*blocks, _plain(rest, "the message is too long")] if rest else blocks

    def _continue_with(self, drawing: Drawing) -> list[Block]:
        """All of the text's blocks. Moves on to the drawing's seam."""
        new, seam = drawing
        kept_pieces = seam.pieces
        if self._begun:
            new[0] = Block(self._begun.shell, self._begun.pieces + new[0].pieces)
            kept_pieces += 0 if seam.blocks else len(self._begun.pieces)
        blocks = self._finished + new
        if seam.position:
            self._position += seam.position - len(self._reopening)
            self._reopening = seam.reopening
            self._finished += new[: seam.blocks]
            shell, pieces = new[seam.blocks]
            self._begun = Block(shell, pieces[:kept_pieces]) if kept_pieces else None
        return blocks


def _cut(text: str) -> tuple[str, str]:
    end = len(text) if len(text) <= LONGEST_DRAWN else text.rfind("\n", 0, LONGEST_DRAWN) + 1
    return text[:end], text[end:]


def _plain(text: str, reason: str) -> Block:
    pieces = tuple(f"<span>{escape(piece)}</span>" for piece in PLAIN_PIECE.findall(text))
    return Block(code_shell(f"Not formatted: {reason}"), pieces)
