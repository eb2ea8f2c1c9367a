"""Markdown, code and maths as HTML. Raw HTML stays text, and nothing is fetched.

This runs in a worker process. `markup.py` is the way to it.
"""

import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from html import escape, unescape
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from specgui.system.workers import Unfinished, within

LONGEST_FORMULA, LONGEST_HIGHLIGHT = 4000, 40_000
BRACKETED = re.compile(rf"\\\[(.{{1,{LONGEST_FORMULA}}}?)\\\]", re.DOTALL)
FENCED = re.compile(r"^```([\w+#-]*)\n(.*?)(?:^```$\n?|\Z)", re.DOTALL | re.MULTILINE)
MATH_TAGS = frozenset(
    "math mrow mi mn mo ms mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover "
    "mtable mtr mtd mstyle mpadded mphantom menclose".split()
)
MATH_ATTRIBUTES = frozenset(
    "display displaystyle mathvariant stretchy fence form accent linethickness columnalign notation "
    "minsize maxsize lspace rspace scriptlevel width".split()
)
# Ordinary text grows 20 times at most. Macros, link references and sparse tables can grow without bound.
MOST_GROWTH, SMALL_HTML = 50, 20_000


def seconds_for_step(characters: int) -> float:
    """To parse a text, colour a block or convert a formula. A lexer may first have to load others."""
    return 0.5 + 25e-6 * characters  # ordinary text takes a tenth of this rate, and dense tables half


def seconds_for_message(characters: int) -> float:
    """After this, the remaining code and formulas are left as they were written."""
    return 2 + 50e-6 * characters


class Drawer:
    def __init__(self) -> None:
        # A growing reply is drawn several times a second, and its finished blocks and formulas do not change.
        self._drawn: dict[tuple[Any, ...], str] = {}
        self._deadline = 0.0

    def __call__(self, text: str, is_markdown: bool) -> str:
        self._deadline = time.process_time() + seconds_for_message(len(text))
        html = self._markdown(text) if is_markdown else self._typed(text)
        _check_growth(len(html), text)
        return html

    def _typed(self, text: str) -> str:
        first, *rest = FENCED.split(text)
        blocks = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        return escape(first) + "".join(self._code(code, language) + escape(after) for language, code, after in blocks)

    def _markdown(self, text: str) -> str:
        parser = self._parser
        if (tokens := within(seconds_for_step(len(text)), lambda: parser.parse(text))) is None:
            raise Unfinished("it takes too long")
        # Each use of a link's reference repeats its address, so those are counted before they fill the memory.
        values = (value for token in tokens for child in token.children or () for value in child.attrs.values())
        _check_growth(sum(len(str(value)) for value in values), text)
        return parser.renderer.render(tokens, parser.options, {})

    def _code(self, code: str, language: str) -> str:
        body = ""
        if len(code) <= LONGEST_HIGHLIGHT and language.lower() in self._languages:
            body = self._once(_coloured, code, language)
        return code_block(body or escape(code), language)

    def _formula(self, latex: str, display: str) -> str:
        mathml = self._once(_converted, latex, display) if len(latex) <= LONGEST_FORMULA else ""
        return mathml or f"<code>{escape(latex)}</code>"

    def _once(self, draw: Callable[[str, str], str | None], source: str, kind: str) -> str:
        """Empty if it cannot be drawn, or not in time."""
        key = (draw, source, kind)
        if key not in self._drawn and time.process_time() < self._deadline:
            try:
                self._drawn[key] = draw(source, kind) or ""
            except Exception:  # the libraries' errors share no base; the source is shown instead
                self._drawn[key] = ""
        return self._drawn.get(key, "")

    def _render_code(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return self._code(tokens[index].content, (tokens[index].info.split() or [""])[0])

    def _render_formula(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        token = tokens[index]
        if token.markup == "$" and re.match(r"\d[^\\]* [A-Za-z]{2,} ", token.content):  # prose between two prices
            return escape(f"${token.content}$")
        return self._formula(token.content.strip(), "inline" if token.type == "math_inline" else "block")

    @cached_property
    def _languages(self) -> frozenset[str]:
        """Asked for any other name, Pygments would search every installed package for a plugin."""
        return frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)

    @cached_property
    def _parser(self) -> MarkdownIt:
        parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
        # Any other link would run something, or point into this server.
        parser.validateLink = lambda url: url.lower().startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]
        # No space inside the dollars and no digit after them, so that prices stay prices.
        parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, allow_labels=False, double_inline=True)
        parser.use(texmath_plugin, delimiters="brackets")
        parser.inline.ruler.before("escape", "bracketed_formula", _bracketed_formula)
        rules = parser.renderer.rules  # type: ignore[attr-defined]
        for rule in ("math_inline", "math_inline_double", "math_block", "math_block_eqno"):
            rules[rule] = self._render_formula
        rules.update(fence=self._render_code, code_block=self._render_code, image=_render_image, link_open=_render_link)
        return parser


def code_block(body: str, label: str) -> str:
    """`body` is HTML already."""
    return (
        f'<div class="code"><div class="code-bar"><span>{escape(label)}</span>'
        f'<button data-local="copy-code" aria-label="Copy code">Copy</button></div><pre><code>{body}</code></pre></div>'
    )


def _check_growth(size: int, text: str) -> None:
    if size > SMALL_HTML + MOST_GROWTH * len(text):
        raise Unfinished("it grows too large")


def _coloured(code: str, language: str) -> str | None:
    lexer = get_lexer_by_name(language, stripnl=False)
    return within(seconds_for_step(len(code)), lambda: highlight(code, lexer, HtmlFormatter(nowrap=True)))


def _converted(latex: str, display: str) -> str | None:
    return within(seconds_for_step(len(latex)), lambda: _mathml(convert_to_element(latex, display=display)))


def _mathml(element: Element) -> str:
    """Written out by us, because the converter passes a formula's markup and links through."""
    tag = element.tag if element.tag in MATH_TAGS else "mrow"
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if name in MATH_ATTRIBUTES)
    return f"<{tag}{attributes}>{escape(unescape(element.text or ''))}{''.join(map(_mathml, element))}</{tag}>"


def _bracketed_formula(state: StateInline, silent: bool) -> bool:
    """Models often put \\[ ... \\] inside a paragraph, where the plugin does not look."""
    if not (found := BRACKETED.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("math_inline_double", "math", 0).content = found[1]
    state.pos = found.end()
    return True


def _render_image(tokens: Sequence[Token], index: int, *_: Any) -> str:
    source, label = escape(str(tokens[index].attrs["src"])), escape(tokens[index].content or "image")
    return f'<a href="{source}" target="_blank" rel="noopener noreferrer">[{label}]</a>'


def _render_link(tokens: Sequence[Token], index: int, *_: Any) -> str:
    return f'<a href="{escape(str(tokens[index].attrs["href"]))}" target="_blank" rel="noopener noreferrer">'
