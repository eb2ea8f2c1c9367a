"""Whatever a model writes becomes harmless HTML."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest

from specgui.ui.feeds import Feed
from specgui.ui.markup import MATH_ATTRIBUTES, MATH_TAGS, render_markdown, render_typed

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
    chance = random.Random(0)
    for _ in range(4000):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 9)))
        for html in (render_markdown(text), render_markdown(f"$${text}$$"), render_typed(f"{text}\n```\n{text}")):
            for tag, attributes in Elements(html).found:
                assert tag in TAGS and attributes.keys() <= ATTRIBUTES, text
                assert attributes.get("href", "http://").startswith("http://"), text


def test_only_fenced_code_is_drawn_in_a_users_message():
    drawn = Elements(render_typed("# a *b*\n```python\nif x < 1: pass\n```\n`c`"))
    assert drawn.text == "# a *b*\npythonCopyif x < 1: pass\n`c`" and ("span", {"class": "k"}) in drawn.found


@pytest.mark.parametrize(
    "text",
    ["<test>", "<b>x</b>", "<script>", "It costs $19.95, or $0.75 a day.", "From $5 to 10$ or $6-$7", "a[0] (b)"],
)
def test_shown_as_written(text):
    assert Elements(render_markdown(text)).text.strip() == text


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
    assert "<mfrac>" in render_markdown(text)


def test_code_keeps_its_indentation_while_still_open():
    assert Elements(render_markdown("```python\n    if a < b:\n        pass")).text.endswith(
        "    if a < b:\n        pass\n"
    )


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
