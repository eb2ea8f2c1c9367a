"""Whatever a model writes becomes harmless HTML."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from specgui.ui import drawing
from specgui.ui.drawing import MATH_ATTRIBUTES, MATH_TAGS, Drawer
from specgui.ui.feeds import Feed
from specgui.ui.markup import LONGEST_DRAWN, Markup

MARKUP = Markup()
TAGS = MATH_TAGS | set(
    "p br em strong s code pre div span button a ul ol li blockquote hr h1 h2 h3 h4 h5 h6 "
    "table thead tbody tr th td details summary".split()
)
ATTRIBUTES = MATH_ATTRIBUTES | {"class", "href", "target", "rel", "start", "data-local", "aria-label"}
FRAGMENTS = [
    *(
        "<script>x</script>",
        "<img src=x onerror=y>",
        '"onx="',
        "&lt;b&gt;",
        "![a](http://other.example/a.png)",
        "[a](javascript:x)",
        '[a](javascript":x)',
        "![a](/v1/models)",
    ),
    *(
        "```",
        "```<b>",
        "`",
        "$",
        "$$",
        r"\(",
        r"\)",
        r"\[",
        r"\]",
        r"\text{",
        r"\href{javascript:x}{",
        r"\style{",
        r"\frac{",
        "}",
        "{",
    ),
    *("<think>", "</think>", "\n", "\n\n", " ", "|a|b|\n|-|-|\n", "# ", "* ", "> ", "[", "](", ")", "(1)", "x"),
]


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_no_mix_of_fragments_gets_past_the_allowed_elements():
    chance, draw = random.Random(0), Drawer()  # in this process, so that a failure is not hidden as plain text
    for _ in range(4000):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 9)))
        for html in (draw(text, True), draw(f"$${text}$$", True), draw(f"{text}\n```\n{text}", False)):
            for tag, attributes in Elements(html).found:
                assert tag in TAGS and attributes.keys() <= ATTRIBUTES, text
                assert attributes.get("href", "http://").startswith("http://"), text


def test_only_fenced_code_is_drawn_in_a_users_message():
    drawn = Elements(MARKUP.typed("# a *b*\n```python\nif x < 1: pass\n```\n`c`"))
    assert drawn.text == "# a *b*\npythonCopyif x < 1: pass\n`c`" and ("span", {"class": "k"}) in drawn.found


@pytest.mark.parametrize(
    "text",
    ["<test>", "<b>x</b>", "<script>", "It costs $19.95, or $0.75 a day.", "From $5 to 10$ or $6-$7", "a[0] (b)"],
)
def test_shown_as_written(text):
    assert Elements(MARKUP.markdown(text)).text.strip() == text


@pytest.mark.parametrize(
    "text",
    [
        r"$\frac{a}{b}$",
        r"$$\frac{a}{b}$$",
        r"so \(\frac{a}{b}\)",
        "\\[\n\\frac{a}{b}\n\\]",
        "So:\n\\[ \\frac{a}{b} \\]",
        "So:\n$$\n\\frac{a}{b}\n$$",
    ],
)
def test_maths(text):
    assert "<mfrac>" in MARKUP.markdown(text)


def test_code_keeps_its_indentation_while_still_open():
    assert Elements(MARKUP.markdown("```python\n    if a < b:\n        pass")).text.endswith(
        "    if a < b:\n        pass\n"
    )


# Pygments' C lexer would take minutes over this.
COSTLY_CODE = "int\n" + " " * 39_000 + "\n"
MACROS = [rf"\def\{name}{{" + rf"\{inner}" * 9 + "}" for name, inner in pairwise("abcdefghi")]
COSTLY_FORMULA = "".join(MACROS) + r"\a"


@pytest.mark.parametrize("render", [MARKUP.markdown, MARKUP.typed])
def test_code_that_is_costly_to_colour_is_left_plain_and_the_rest_is_coloured(render):
    html = render(f"```c\n{COSTLY_CODE}```\n```c\nreturn 0;\n```\n")
    assert f"<code>{COSTLY_CODE}</code>" in html and '<span class="k">return</span>' in html


def test_a_formula_whose_macros_multiply_is_shown_as_its_source():
    html = MARKUP.markdown(f"$${COSTLY_FORMULA}$$\n\n$\\frac{{a}}{{b}}$")
    assert f"<code>{COSTLY_FORMULA}</code>" in html and "<mfrac>" in html


def test_a_message_has_one_allowance_for_all_its_blocks(monkeypatch):
    clock = iter(range(1000))  # a second for each block
    monkeypatch.setattr(drawing, "time", SimpleNamespace(process_time=lambda: next(clock)))
    monkeypatch.setattr(drawing, "within", lambda seconds, step: step())
    drawn = Elements(Drawer()("".join(f"```c\nreturn {number};\n```\n" for number in range(100)), True))
    assert drawn.found.count(("span", {"class": "k"})) == 2 and "return 99;" in drawn.text


def test_a_growing_reply_converts_each_formula_once(monkeypatch):
    convert, drawer = Mock(wraps=drawing.convert_to_element), Drawer()
    monkeypatch.setattr(drawing, "convert_to_element", convert)
    monkeypatch.setattr(drawing, "within", lambda seconds, step: step())
    for count in range(20):
        drawer("".join(f"$x_{{{number}}}$ " for number in range(count + 1)), True)
    assert convert.call_count == 20


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("$$a\n\n" * 30_000, id="open formulas", marks=pytest.mark.slow),
        pytest.param(("|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250 + "\n") * 5, id="sparse tables"),
        pytest.param("[a]: http://" + "x" * 20_000 + "\n\n" + "[a] <b> " * 5000, id="link references"),
    ],
)
def test_markdown_that_costs_more_than_its_length_is_shown_as_text(text):
    drawn = Elements(MARKUP.markdown(text))
    assert drawn.text.startswith("Not formatted: it") and drawn.text.endswith(text)
    assert MARKUP.markdown("*a*") == "<p><em>a</em></p>\n"


@pytest.mark.parametrize("render", [MARKUP.markdown, MARKUP.typed])
def test_only_the_start_of_a_huge_message_is_formatted_and_none_is_lost(render):
    section = "```c\nreturn 0;\n```\n" + "word " * 196 + "\n"  # 1,000 characters
    html = render(section * 2000 + "<the end>")
    assert html.count('class="k"') == LONGEST_DRAWN // len(section)
    assert html.count("word") == 196 * 2000 and "&lt;the end&gt;" in html


@pytest.mark.slow
def test_ordinary_code_is_within_the_allowance_in_every_language():
    """Some lexers first load others, and that counts against a block's time."""
    code = '<?php if (a < 1) { return "b"; } ?>\n<style>a {}</style><script>let c = 2;</script>\n'
    for _, aliases, _, _ in get_all_lexers(plugins=False):
        for name in aliases[:1]:
            expected = highlight(code, get_lexer_by_name(name), HtmlFormatter(nowrap=True))
            assert expected in MARKUP.markdown(f"```{name}\n{code}```"), name


def test_a_feed_rebuilds_each_drawing_in_javascripts_units():
    async def follow(drawings):
        feed, shown = Feed(), b""
        changes = feed.changes()
        for html in drawings:
            feed.publish(html)
            kept, rest = json.loads((await anext(changes)).removeprefix("data: "))
            shown = shown[: 2 * kept] + rest.encode("utf-16-le")
            assert shown.decode("utf-16-le") == html and feed.is_followed
        feed.publish(None)
        assert [change async for change in changes] == [] and not feed.is_followed

    drawings = ["<p>🐝 a</p>", "<p>🐝 a\n\nb 🐝</p>", "<p>🐝 a\n\nb 🐞é</p>", "<h1>", "<h"]
    with ThreadPoolExecutor(1) as thread:  # Playwright may have a loop running on this one
        thread.submit(asyncio.run, follow(drawings)).result()
