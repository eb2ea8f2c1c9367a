"""Messages' text as HTML. Raw HTML stays text, and nothing is fetched."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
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
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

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


def _mathml(element: Element) -> str:
    """Written out by us, because the converter passes a formula's markup and links through."""
    tag = element.tag if element.tag in MATH_TAGS else "mrow"
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if name in MATH_ATTRIBUTES)
    return f"<{tag}{attributes}>{escape(unescape(element.text or ''))}{''.join(map(_mathml, element))}</{tag}>"


@lru_cache(256)
def _formula(latex: str, display: str) -> str:
    if len(latex) <= LONGEST_FORMULA:
        try:
            return _mathml(convert_to_element(latex, display=display))
        except Exception:  # the converter's errors share no base; the source is shown instead
            pass
    return f"<code>{escape(latex)}</code>"


@lru_cache(64)
def _code_block(code: str, language: str) -> str:
    body = escape(code)
    if language and len(code) <= LONGEST_HIGHLIGHT:
        with suppress(ClassNotFound):
            body = highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True))
    return (
        f'<div class="code"><div class="code-bar"><span>{escape(language)}</span>'
        f'<button data-local="copy-code" aria-label="Copy code">Copy</button></div><pre><code>{body}</code></pre></div>'
    )


def _render_code(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return _code_block(tokens[index].content, (tokens[index].info.split() or [""])[0])


def _render_formula(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    token = tokens[index]
    if token.markup == "$" and re.match(r"\d[^\\]* [A-Za-z]{2,} ", token.content):  # prose between two prices
        return escape(f"${token.content}$")
    return _formula(token.content.strip(), "inline" if token.type == "math_inline" else "block")


def _bracketed_formula(state: StateInline, silent: bool) -> bool:
    """Models often put \\[ ... \\] inside a paragraph, where the plugin does not look."""
    if not (found := BRACKETED.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("math_inline_double", "math", 0).content = found[1]
    state.pos = found.end()
    return True


def _render_image(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    source, label = escape(str(tokens[index].attrs["src"])), escape(tokens[index].content or "image")
    return f'<a href="{source}" target="_blank" rel="noopener noreferrer">[{label}]</a>'


def _render_link(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return f'<a href="{escape(str(tokens[index].attrs["href"]))}" target="_blank" rel="noopener noreferrer">'


@lru_cache(1)
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    # Any other link would run something, or point into this server.
    parser.validateLink = lambda url: url.lower().startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]
    # No space inside the dollars and no digit after them, so that prices stay prices.
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, allow_labels=False, double_inline=True)
    parser.use(texmath_plugin, delimiters="brackets")
    parser.inline.ruler.before("escape", "bracketed_formula", _bracketed_formula)
    for rule in ("math_inline", "math_inline_double", "math_block", "math_block_eqno"):
        parser.add_render_rule(rule, _render_formula)
    for rule, render in {
        "fence": _render_code,
        "code_block": _render_code,
        "image": _render_image,
        "link_open": _render_link,
    }.items():
        parser.add_render_rule(rule, render)
    return parser


def render_markdown(text: str) -> str:
    thought = re.match(r"\s*<think>(.*?)(</think>|\Z)", text, re.DOTALL)
    if not thought:
        return _parser().render(text)
    summary = "Reasoning" if thought[2] else "Reasoning…"
    folded = f'<details class="thought"><summary>{summary}</summary>{_parser().render(thought[1])}</details>'
    return folded + _parser().render(text[thought.end() :])


def render_typed(text: str) -> str:
    """A user's message is not Markdown, but for the code that they fenced."""
    first, *rest = FENCED.split(text)
    blocks = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    return escape(first) + "".join(_code_block(code, language) + escape(after) for language, code, after in blocks)
