"""Texts set one after another in Markdown, so that nothing which one leaves open takes in the next."""

import re
import time
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

# The HTML blocks that a blank line does not end, by how they start.
HTML_BLOCK = re.compile(r"\s*<(?:(script|pre|style|textarea)|(!--|\?|!\[CDATA\[|!))", re.IGNORECASE)
ENDINGS = {"!--": "-->", "?": "?>", "![CDATA[": "]]>", "!": ">"}
# What a browser goes on with even after Markdown's block has ended.
TAG = re.compile(r"<!--|-->|<(/?)(script|style|textarea|title|iframe|pre|details)(?=[\s>])", re.IGNORECASE)
NESTING = ("pre", "details")  # in the others, tags are only text
LEAST_SECONDS, SECONDS_FOR_A_CHARACTER = 2, 2e-5


def fenced(text: str) -> str:
    fence = "`" * max((len(run) + 1 for run in re.findall("```+", text)), default=3)
    return f"{fence}\n{text.rstrip()}\n{fence}"


def closed(texts: Sequence[str]) -> Iterator[str]:
    """Each text as it is, and then the ends that it lacks. One that cannot be parsed in good time is fenced."""
    deadline = time.thread_time() + LEAST_SECONDS + SECONDS_FOR_A_CHARACTER * sum(map(len, texts))

    def keep_time(*_: object) -> bool:
        if time.thread_time() > deadline:  # some runs of quotations cost the square of their length
            raise TimeoutError
        return False

    parser = MarkdownIt("commonmark").disable("inline")
    parser.block.ruler.before("code", "keep_time", keep_time, {"alt": ["paragraph", "reference", "blockquote"]})
    for text in texts:
        try:
            yield _closed(parser, text) if re.search("<|```|~~~", text) else text
        except TimeoutError:
            yield fenced(text)


def _closed(parser: MarkdownIt, text: str) -> str:
    tokens = parser.parse(text + "\n\n# next")
    last = tokens[-1]
    if last.type == "fence":
        ending = last.markup
    elif last.type == "html_block" and (start := HTML_BLOCK.match(last.content)):
        ending = f"</{start[1]}>" if start[1] else ENDINGS[start[2].upper()]
        last.content += ending
    elif last.type == "heading_close":
        ending = ""
    else:  # nested deeper than the parser goes
        return fenced(text)
    if ending:
        text += ending if text.endswith("\n") else "\n" + ending
    return "\n\n".join([text, *_end_tags(tokens)])


def _end_tags(tokens: Sequence[Token]) -> list[str]:
    opened: list[str] = []
    for token in tokens:
        if token.type == "inline":  # in a paragraph, code and a comment with no end are shown as text
            html = re.sub("`[^`]*`|<!--", "", token.content)
        else:
            html = token.content if token.type == "html_block" else ""
        for tag in TAG.finditer(html):
            name, is_end = (tag[2] or "--").lower(), tag[0] == "-->" or bool(tag[1])
            if is_end and opened[-1:] == [name]:
                opened.pop()
            elif not is_end and (not opened or opened[-1] in NESTING):
                opened.append(name)
    return ["<!-- -->" if name == "--" else f"</{name}>" for name in reversed(opened)]
