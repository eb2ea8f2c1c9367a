"""Markdown and code as blocks of HTML. Raw HTML stays text, and nothing is fetched.

This runs in a worker process. `markup.py` is the way to it.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from html import escape
from typing import Any, NamedTuple

import pygments
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from specgui.system.workers import Unfinished, within
from specgui.ui.dialect import new_parser
from specgui.ui.formulas import UNDECIDED

LONGEST_HIGHLIGHT = 40_000
FENCED = re.compile(r"^```([\w+#-]*)\n(.*?)(?:^```$\n?|\Z)", re.DOTALL | re.MULTILINE)
LINE_END = re.compile(r"\r\n?|\n")
# Ordinary text grows 20 times at most. Sparse tables can grow without bound.
MOST_GROWTH, SMALL_HTML = 50, 20_000
# A lexer that starts in the middle of code may go wrong. So growing code is coloured whole up to the first of these
# lengths, then from a line where that changes nothing, and beyond the second from any line.
SHORT_CODE, LONG_CODE = 3000, 8000
LINES_AFTER_SEAM = 10


class Block(NamedTuple):
    """One element. Code, lists and tables have an empty element marked `data-pieces`, whose children are `pieces`."""

    shell: str
    pieces: tuple[str, ...] = ()


class Seam(NamedTuple):
    """A place in a text such that nothing added to the text can change what is drawn before it."""

    position: int = 0
    blocks: int = 0  # how many are finished
    pieces: int = 0  # how many of the next block's are finished
    reopening: str = ""  # the Markdown that leads back into that block: a fence, or a table's head


class Drawing(NamedTuple):
    blocks: list[Block]
    seam: Seam  # the last one


def seconds_for_step(characters: int) -> float:
    """To parse a text or colour a block. A lexer may first have to load others."""
    return 0.5 + 25e-6 * characters  # ordinary text takes a tenth of this rate, and dense tables half


def seconds_for_message(characters: int) -> float:
    """After this, the remaining code is left uncoloured."""
    return 2 + 50e-6 * characters


class Drawer:
    def __init__(self) -> None:
        # The same code is drawn again when its reply ends, and whenever its conversation is shown.
        self._coloured: dict[tuple[str, str], str | None] = {}
        self._deadline = 0.0

    def __call__(self, method: Callable[["Drawer", str], Any], text: str) -> Any:
        """A worker runs one callable, so it is told which of the methods is meant."""
        return method(self, text)

    def typed(self, text: str) -> str:
        self._deadline = time.process_time() + seconds_for_message(len(text))
        first, *rest = FENCED.split(text)
        html = escape(first) + "".join(
            _code_frame(language, f"<code>{self._code(code, language)}</code>") + escape(after)
            for language, code, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        )
        _check_growth(len(html), text)
        return html

    def markdown(self, text: str) -> Drawing:
        parser = self._parser
        self._deadline = time.process_time() + seconds_for_message(len(text))
        notes: dict[str, int] = {}
        if (tokens := within(seconds_for_step(len(text)), lambda: parser.parse(text, notes))) is None:
            raise Unfinished("it takes too long")
        elements = list(_siblings(tokens))
        blocks = [self._block(element) for element in elements]
        _check_growth(sum(len(html) for block in blocks for html in (block.shell, *block.pieces)), text)
        return Drawing(blocks, self._last_seam(text, elements, blocks, notes.get(UNDECIDED)))

    def _block(self, element: Sequence[Token]) -> Block:
        first = element[0]
        if first.tag == "code":
            return Block(code_shell(first.info.strip()), self._code_lines(_code_of(first), first))
        if (inside := _pieces_of(element)) is None:
            return Block(self._html(element))
        opening = self._html(element[: inside.start]).removesuffix(">")
        pieces = tuple(self._html(piece) for piece in _siblings(element[inside]))
        return Block(f"{opening} data-pieces>{self._html(element[inside.stop :])}", pieces)

    def _last_seam(self, text: str, elements: list[list[Token]], blocks: list[Block], undecided: int | None) -> Seam:
        starts = [0, *(found.end() for found in LINE_END.finditer(text))]
        # What a line begins is known once it is whole and the next is too, which could make it a table's head.
        latest = len(starts) - 3 if undecided is None else min(len(starts) - 3, undecided)
        begun = [element for element in elements if _first_line(element) <= latest]
        if not begun:
            return Seam()
        index, element = len(begun) - 1, begun[-1]
        first = _first_line(element)
        if element[0].tag == "code":
            head = 1 if element[0].type == "fence" else 0
            pieces = self._finished_lines(element[0], blocks[index])
            line = first + head + pieces
        elif inside := _pieces_of(element):
            head = 2 if element[0].tag == "table" else 0
            lines = [line for line in map(_first_line, _siblings(element[inside])) if line <= latest] or [first]
            pieces, line = len(lines) - 1, lines[-1]
        else:
            head, pieces, line = 0, 0, first
        if not pieces:
            return Seam(starts[first], index)
        return Seam(starts[line], index, pieces, text[starts[first] : starts[first + head]])

    def _finished_lines(self, token: Token, block: Block) -> int:
        if len(token.content) <= SHORT_CODE:
            return 0
        lines = _code_of(token).split("\n")
        count = max(0, len(block.pieces) - LINES_AFTER_SEAM)
        while token.type == "code_block" and count and not lines[count].strip():  # a blank line cannot begin one
            count -= 1
        if count == 0 or len(token.content) > LONG_CODE:
            return count
        return count if self._code_lines("\n".join(lines[count:]), token) == block.pieces[count:] else 0

    def _html(self, tokens: Sequence[Token]) -> str:
        return self._parser.renderer.render(tokens, self._parser.options, {}).strip()

    def _nested_code(self, token: Token) -> str:
        return _code_frame(token.info.strip(), f"<code>{self._code(_code_of(token), _language_of(token))}</code>")

    def _code_lines(self, code: str, token: Token) -> tuple[str, ...]:
        # Pygments closes its elements at the end of each line.
        return tuple(f"<span>{line}\n</span>" for line in self._code(code, _language_of(token)).split("\n")[:-1])

    def _code(self, code: str, language: str) -> str:
        key = (code, language)
        is_wanted = code and len(code) <= LONGEST_HIGHLIGHT and language.lower() in self._languages
        if is_wanted and key not in self._coloured and time.process_time() < self._deadline:
            try:
                self._coloured[key] = _coloured(code, language)
            except Exception:  # the lexers' errors share no base
                self._coloured[key] = None
        return self._coloured.get(key) or escape(code)

    @cached_property
    def _languages(self) -> frozenset[str]:
        """Asked for any other name, Pygments would search every installed package for a plugin."""
        return frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)

    @cached_property
    def _parser(self) -> MarkdownIt:
        return new_parser(self._nested_code)


def code_shell(label: str) -> str:
    return _code_frame(label, "<code data-pieces></code>")


def _code_frame(label: str, code_element: str) -> str:
    return (
        f'<div class="code"><div class="code-bar"><span>{escape(label)}</span>'
        '<button data-local="copy-code" aria-label="Copy code">Copy</button></div>'
        f'<pre tabindex="0">{code_element}</pre></div>'
    )


def _check_growth(size: int, text: str) -> None:
    if size > SMALL_HTML + MOST_GROWTH * len(text):
        raise Unfinished("it grows too large")


def _coloured(code: str, language: str) -> str | None:
    lexer = get_lexer_by_name(language, stripnl=False)

    def colour() -> str | None:
        tokens = list(lexer.get_tokens(code))
        if "".join(text for _, text in tokens) not in (code, code + "\n"):  # a few lexers drop or rewrite text
            return None
        return pygments.format(tokens, HtmlFormatter(nowrap=True))

    return within(seconds_for_step(len(code)), colour)


def _siblings(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """The tokens of each outermost element."""
    start = depth = 0
    for index, token in enumerate(tokens):
        depth += token.nesting
        if depth == 0:
            yield list(tokens[start : index + 1])
            start = index + 1


def _pieces_of(element: Sequence[Token]) -> slice | None:
    """Where a list's items or a table's rows are among its tokens."""
    if element[0].tag in ("ul", "ol"):
        return slice(1, -1)
    if element[0].tag == "table":
        return slice([token.type for token in element].index("tbody_open") + 1, -2)
    return None


def _first_line(element: Sequence[Token]) -> int:
    assert element[0].map is not None
    return element[0].map[0]


def _code_of(token: Token) -> str:
    """With its last line ended, as it will be once it is whole."""
    return token.content.removesuffix("\n") + "\n" if token.content else ""


def _language_of(token: Token) -> str:
    return (token.info.split() or [""])[0]
