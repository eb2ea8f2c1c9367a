"""A reply that is being written is drawn as it would be whole, from only its last part."""

import random

import pytest
from ui.replies import Elements, joined, random_reply

from specgui.system.workers import Crowded
from specgui.ui import markup
from specgui.ui.drawing import LONG_CODE, Drawer
from specgui.ui.markup import Growing, Markup

FUNCTION = 'def f#(x):\n    """Adds.\n\n    if not, pass\n    """\n    return x + #\n\n'


def repeated(text, times):
    return "".join(text.replace("#", str(number + 1)) for number in range(times))


LONG_TEXTS = {
    "prose": repeated("Paragraph # has **bold** words and $x_#$ in it.\n\n", 600),
    "prose after an open formula": "$$\n\n" + repeated("Paragraph # is not part of any formula at all.\n\n", 600),
    "fence": "Code:\n```python\n" + repeated(FUNCTION, 400),
    "indented code": repeated("    line # of some code that has no fence\n\n", 700),
    "list": repeated("#. Item # has a few words\n   - and a part\n", 600),
    "loose list": repeated("- Item # | has a few words, and a pipe in it\n\n", 600),
    "table": "| a | b |\n|-|-:|\n" + repeated("| Row # has a few words | and $|x|$ in it |\n", 600),
}


class Counting(Markup):
    """Draws in this process, and keeps the length of each text that a worker would be sent."""

    def __init__(self):
        self.sent, self._drawer = [], Drawer()

    def draw(self, method, text):
        self.sent.append(len(text))
        return method(self._drawer, text)


def beginnings(text, chance, longest_step):
    end = 0
    while end < len(text):
        end += chance.randint(1, longest_step)
        yield text[:end]


def parts(blocks):
    return [html for shell, pieces in blocks for html in (shell, *pieces)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.slow
def test_each_drawing_equals_that_of_the_text_so_far(line_end):
    chance, drawn_by = random.Random(line_end), Counting()
    for _ in range(60):
        growing = Growing(drawn_by)
        for text in beginnings(random_reply(chance, 8).replace("\n", line_end), chance, chance.choice([4, 40, 150])):
            assert growing.blocks(text) == drawn_by.blocks(text), text


@pytest.mark.parametrize("name", LONG_TEXTS)
def test_a_long_reply_keeps_its_finished_parts_and_sends_only_its_tail(name):
    text, counting = LONG_TEXTS[name] + "\n```\n\nThe end.", Counting()
    final, growing = Counting().blocks(text), Growing(counting)
    for beginning in beginnings(text, random.Random(0), 300):
        blocks = growing.blocks(beginning)
        finished = parts(blocks)[:-10]
        assert finished == parts(final)[: len(finished)]
    assert blocks == final
    may_wait = name in ("fence", "indented code", "prose after an open formula")
    assert len(text) > 25_000 and max(counting.sent) < (5000 if may_wait else 600)


def test_code_that_cannot_be_coloured_from_its_middle_is_still_sent_in_parts():
    code, counting = '"""\n' + repeated("if line # is in a string\n", 1000), Counting()
    growing = Growing(counting)
    for text in beginnings(f"```python\n{code}", random.Random(0), 600):
        (block,) = growing.blocks(text)
    assert Elements("".join(block.pieces)).text == code and max(counting.sent) < LONG_CODE + 1000


def test_a_text_that_does_not_extend_the_last_starts_again():
    workers = Markup()
    growing = Growing(workers)
    for text in ("a\n\nb\n\n- c\n- d\n- e\n- f", "z\n\nb\n\n- c\n- d\n- e\n- f\n- g", "z\n", "", "y"):
        assert growing.blocks(text) == workers.blocks(text)


def test_a_tail_that_cannot_be_drawn_is_shown_as_text_until_it_can(monkeypatch):
    def refuse(*_):
        raise Crowded("the server is busy")

    counting, text = Counting(), "# Title\n" + repeated("- item #\n", 5)
    growing = Growing(counting)
    growing.blocks(text)
    with monkeypatch.context() as patch:
        patch.setattr(counting, "draw", refuse)
        title, items, tail = growing.blocks(text + "- more")
    assert title.shell == "<h1>Title</h1>" and len(items.pieces) == 3
    assert Elements(joined([tail])).text == "Not formatted: the server is busyCopy- item 4\n- item 5\n- more"
    assert growing.blocks(text + "- more") == counting.blocks(text + "- more")


def test_a_reply_that_outgrows_the_limit_goes_on_as_text(monkeypatch):
    monkeypatch.setattr(markup, "LONGEST_DRAWN", 100)
    counting = Counting()
    growing = Growing(counting)
    for text in beginnings(repeated("- item #\n", 20), random.Random(0), 5):
        assert (blocks := growing.blocks(text)) == counting.blocks(text)
    assert "too long" in blocks[-1].shell and Elements(joined(blocks)).text.count("item") == 20
