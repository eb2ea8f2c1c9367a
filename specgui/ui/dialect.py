"""The Markdown that models write: CommonMark, changed wherever it would lose or garble their text.

No block depends on a later one, so a finished block never has to be drawn again.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from itertools import pairwise
from typing import Any
from unicodedata import east_asian_width

from linkify_it import LinkifyIt  # type: ignore[import-untyped]
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis, newline, strikethrough
from markdown_it.token import Token

from specgui.ui import formulas
from specgui.ui.tables import table_rule

LINE_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)
TASK = re.compile(r"\[([ xX])\](?=\s|$)")
SPACING = ("softbreak", "hardbreak", "indent")
ADDRESS_END = re.compile(r"[\s，。、；：！？（）「」『』【】《》“”]")


class _Addresses(LinkifyIt):
    def match_at_start(self, text: str) -> Any:
        """Chinese and Japanese put no space after an address, so their punctuation has to end it."""
        return super().match_at_start(ADDRESS_END.split(text, maxsplit=1)[0])


def new_parser(draw_code: Callable[[Token], str]) -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True, "linkify": True, "xhtmlOut": False})
    parser.enable("strikethrough")
    parser.linkify = _Addresses()
    parser.inline.ruler.enable("linkify")  # this rule wants a scheme; the core one would make a link of main.py
    parser.disable("reference")  # it would hide "[1]: source", and change the blocks that cite it
    # Any other link would run something, or point into this server.
    parser.validateLink = lambda url: url.lower().startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]

    blocks, inlines, core = parser.block.ruler, parser.inline.ruler, parser.core.ruler
    blocks.before("code", "deepest", _deepest)
    blocks.before("heading", "lenient_table", table_rule, {"alt": ["paragraph"]})
    blocks.before("lheading", "paragraph_with_formula", formulas.paragraph_rule)
    inlines.before("escape", "formula", formulas.inline_rule)
    inlines.at("newline", _newline_with_indent)
    inlines.at("emphasis", partial(_beside_cjk, emphasis.tokenize))
    inlines.at("strikethrough", partial(_beside_cjk, strikethrough.tokenize))
    core.after("inline", "breaks_in_cells", _break_lines_in_cells)
    for rule in (_draw_items_alike, _mark_tasks, _close_up_formulas, _spell_out_links):
        core.push(rule.__name__, rule)

    drawn_by: dict[str, Callable[[Token], str]] = {
        "fence": draw_code,
        "code_block": draw_code,
        "inline_math": partial(_formula, "math"),
        "display_math": partial(_formula, "math display"),
        "indent": lambda token: f'<span class="indent">{token.content}</span>',
        "task": _task,
        "link_open": lambda token: _link_start(token.attrs["href"]),
        "image": lambda token: f"{_link_start(token.attrs['src'])}{escape(_image_label(token))}</a>",
    }
    parser.renderer.rules.update({kind: partial(_render, draw) for kind, draw in drawn_by.items()})  # type: ignore[attr-defined]
    return parser


def _deepest(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The parser drops whatever is nested beyond its limit. A list takes two levels."""
    return state.level + 2 >= state.md.options["maxNesting"] and paragraph(state, start, end, silent)


def _newline_with_indent(state: StateInline, silent: bool) -> bool:
    """Code without a fence is a paragraph, and its indentation has meaning."""
    start = state.pos
    if not newline(state, silent):
        return False
    if not silent and (indent := state.src[start + 1 : state.pos]) not in ("", " "):
        state.push("indent", "span", 0).content = indent
    return True


def _beside_cjk(rule: Callable[[StateInline, bool], bool], state: StateInline, silent: bool) -> bool:
    """CommonMark wants a space outside a mark that has punctuation inside it, and these scripts use no spaces."""
    start, known = state.pos, len(state.delimiters)
    if not rule(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    if state.src[start] != "_" and {east_asian_width(before), east_asian_width(after)} & {"W", "F", "H"}:
        for delimiter in state.delimiters[known:]:
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
    return True


def _break_lines_in_cells(state: StateCore) -> None:
    """A cell has no other way to hold two lines."""
    for opening, inline in pairwise(state.tokens):
        if opening.type in ("th_open", "td_open") and "<" in inline.content:
            inline.children = [part for child in inline.children or () for part in _broken(child)]


def _broken(token: Token) -> list[Token]:
    if token.type != "text" or not LINE_BREAK_TAG.search(token.content):
        return [token]
    lines = LINE_BREAK_TAG.split(token.content)
    return [part for line in lines for part in (Token("hardbreak", "br", 0), _text(line))][1:]


def _draw_items_alike(state: StateCore) -> None:
    """An item looks the same whatever the other items are."""
    for token in state.tokens:
        token.hidden = False  # as a tight list's paragraphs are
        # Items keep the numbers that they were given, but "1. 1. 1." counts up.
        if token.type == "list_item_open" and token.info and int(token.info) != 1:
            token.attrs["value"] = int(token.info)


def _mark_tasks(state: StateCore) -> None:
    for item, opening, inline in zip(state.tokens, state.tokens[1:], state.tokens[2:], strict=False):
        if (item.type, opening.type) != ("list_item_open", "paragraph_open") or not inline.children:
            continue
        if box := TASK.match(inline.content):
            inline.children[0].content = inline.children[0].content.removeprefix(box[0])
            inline.children.insert(0, Token("task", "span", 0, content=box[1]))


def _close_up_formulas(state: StateCore) -> None:
    """A displayed formula has a line to itself, so a break beside it would leave an empty one."""
    for inline in _holding(state, "display_math"):
        kept: list[Token] = []
        for child in inline.children or ():
            while child.type == "display_math" and kept and kept[-1].type in SPACING:
                kept.pop()
            if not (child.type in ("softbreak", "hardbreak") and kept and kept[-1].type == "display_math"):
                kept.append(child)
        inline.children = kept


def _spell_out_links(state: StateCore) -> None:
    """Shows what would be out of sight or reach: titles, links with no text, and images inside links."""
    for inline in _holding(state, "link_open", "image"):
        shown: list[Token] = []
        links: list[tuple[Token, list[Token]]] = []  # the open ones, each with what is to follow it
        for child in inline.children or ():
            if child.type == "link_open":
                links.append((child, _title(child)))
                shown.append(child)
            elif child.type == "link_close":
                link, following = links.pop()
                address = [_text(str(link.attrs["href"]))] if shown[-1] is link else []
                shown += [*address, child, *following]
            elif child.type == "image" and links:
                links[-1][1].extend([_text(" "), child.copy(content=""), *_title(child)])
                shown.append(_text(_image_label(child)))
            else:
                shown += [child, *_title(child)]
        inline.children = shown


def _holding(state: StateCore, *kinds: str) -> list[Token]:
    return [token for token in state.tokens if token.children and any(child.type in kinds for child in token.children)]


def _title(token: Token) -> list[Token]:
    return [_text(f" ({title})")] if (title := token.attrs.get("title")) else []


def _text(content: str) -> Token:
    return Token("text", "", 0, content=content)


def _render(draw: Callable[[Token], str], tokens: Sequence[Token], index: int, *_: Any) -> str:
    return draw(tokens[index])


def _formula(classes: str, token: Token) -> str:
    latex = escape(token.content)
    if len(token.content) > formulas.LONGEST_FORMULA:
        return f"<code>{latex}</code>"
    return f'<span class="{classes}">{latex}</span>'


def _task(token: Token) -> str:
    label, box = ("To do", "☐") if token.content == " " else ("Done", "☑")
    return f'<span class="task" role="img" aria-label="{label}">{box}</span>'


def _link_start(address: object) -> str:
    return f'<a href="{escape(str(address))}" target="_blank" rel="noopener noreferrer">'


def _image_label(token: Token) -> str:
    return f"[{token.content or 'image'}]"
