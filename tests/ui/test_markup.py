"""Whatever a model writes becomes harmless HTML, and none of it is lost."""

import random
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name
from ui.replies import Elements, joined, random_reply

from specgui.ui import drawing
from specgui.ui.drawing import Drawer
from specgui.ui.formulas import LONGEST_FORMULA
from specgui.ui.markup import LONGEST_DRAWN, Markup

MARKUP = Markup()
DRAWER = Drawer()  # in this process, so that a failure is not hidden as plain text
TAGS = set(
    "p br em strong s code pre div span button a ul ol li blockquote hr h1 h2 h3 h4 h5 h6 "
    "table thead tbody tr th td".split()
)
ATTRIBUTES = set("class href target rel start value data-local data-pieces aria-label role tabindex".split())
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
    *("<br>", "|", "- [x] ", "2. ", "    ", "http://a.example/", "ftp://a.example", r"\begin{cases}", r"\end{cases}"),
]


def markdown(text):
    return joined(MARKUP.blocks(text))


def formulas_in(text):
    """The displayed ones are in brackets."""
    found = re.findall(r'<span class="math( display)?">(.*?)</span>', markdown(text), re.DOTALL)
    return [[Elements(latex).text] if is_displayed else Elements(latex).text for is_displayed, latex in found]


def cells_in(text):
    rows = re.findall(r"<tr>(.*?)</tr>", markdown(text), re.DOTALL)
    return [[Elements(cell).text for cell in re.findall(r"<t[hd].*?</t[hd]>", row, re.DOTALL)] for row in rows]


def links_in(text):
    return [attributes["href"] for tag, attributes in Elements(markdown(text)).found if tag == "a"]


def test_no_mix_of_fragments_gets_past_the_allowed_elements():
    chance = random.Random(0)
    for _ in range(4000):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 9)))
        replies = [joined(DRAWER.markdown(reply).blocks) for reply in (text, f"$${text}$$")]
        for html in (*replies, DRAWER.typed(f"{text}\n```\n{text}")):
            for tag, attributes in Elements(html).found:
                assert tag in TAGS and attributes.keys() <= ATTRIBUTES, text
                assert attributes.get("href", "http://").startswith("http://"), text


def test_every_word_of_a_reply_is_drawn():
    chance = random.Random(0)
    for _ in range(600):
        text = random_reply(chance, chance.randint(1, 8))
        drawn = Elements(joined(DRAWER.markdown(text).blocks))
        shown = " ".join([drawn.text, *(attributes.get("href", "") for _, attributes in drawn.found)])
        assert set(re.findall(r"w\d+w", text)) == set(re.findall(r"w\d+w", shown)), text


def test_each_shell_and_piece_is_one_element():
    chance = random.Random(1)
    for _ in range(200):
        for shell, pieces in DRAWER.markdown(text := random_reply(chance, 6)).blocks:
            assert all(len(Elements(html).roots) == 1 for html in (shell, *pieces)), text
            holders = re.findall(r"<(\w+)[^<>]* data-pieces></\1>", shell)
            assert len(holders) == (Elements(shell).roots[0] in ("div", "ul", "ol", "table")), text
            for piece in pieces:
                assert Elements(piece).roots == [{"code": "span", "tbody": "tr"}.get(holders[0], "li")], text


def test_only_fenced_code_is_drawn_in_a_users_message():
    drawn = Elements(MARKUP.typed("# a *b*\n```python\nif x < 1: pass\n```\n`c`"))
    assert drawn.text == "# a *b*\npythonCopyif x < 1: pass\n`c`" and ("span", {"class": "k"}) in drawn.found


@pytest.mark.parametrize(
    "text",
    [
        *("<test>", "<b>x</b>", "<script>", "a<br>b", "a[0] (b)", "[x] is no task", "main.py", "ftp://a.example"),
        *("It costs $19.95, or $0.75 a day.", "From $5 to 10$ or $6-$7", "5 $ or 6 $ each", "$$$ or $$$"),
        *("$HOME/bin:$PATH", "$USER$HOST", "${a}:${b}", "$(pwd)/$(date)", 'echo "$a" "$b"', "$a=$b", "$ ls\n$ cd"),
        *("[1]: source", "[^1]: note", "a ** b ** c", "$$ never closed"),
    ],
)
def test_shown_as_written(text):
    assert Elements(markdown(text)).text.strip() == text


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        (r"$\frac{a}{b}$ and \(a<b\)", [r"\frac{a}{b}", "a<b"]),
        (r"the $n$th, 3 $\mu$m, $ x + 1 $, $a$$b$ and $\$5$", ["n", r"\mu", "x + 1", "a", "b", r"\$5"]),
        (r"$$a*b*c$$ and \[ d \\[2pt] e \]", [["a*b*c"], [r"d \\[2pt] e"]]),
        ("So:\n\\[ a \\]", [["a"]]),
        ("So $$\na\n- b\n$$ and \\[c\n+ d\\]", [["a\n- b"], ["c\n+ d"]]),
        ("$$\n\na\n\n$$", [["a"]]),
        ("$$ never closed\n\nprose\n\n$$\na\n$$", [["a"]]),
        ("- cheap: $$\n- dear: $$", []),
        ("`$a$`, $5 and `$b`", []),
    ],
)
def test_maths(text, formulas):
    assert formulas_in(text) == formulas


def test_text_after_a_formula_is_kept():
    assert markdown(r"\[ x = 3 \] is the root.") == '<p><span class="math display">x = 3</span> is the root.</p>'


@pytest.mark.parametrize("line", ["=", "-", "- z", "+ z", "> z", "# z", "1. z"])
@pytest.mark.parametrize(("opener", "closer"), [("$$", "$$"), (r"\[", r"\]")])
@pytest.mark.parametrize(("mark", "margin"), [("", ""), ("- ", "  "), ("1. ", ""), ("> ", "> ")])
def test_a_formulas_lines_are_not_markdown(line, opener, closer, mark, margin):
    text = f"\n{margin}".join([f"{mark}So:", opener, "x", line, "y", closer, "Done."])
    assert f'<p>So:<span class="math display">x\n{line}\ny</span>Done.</p>' in markdown(text).replace("&gt;", ">")


@pytest.mark.parametrize("opener", ["$$", "$$ a", r"\[", r"\begin{cases}"])
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_an_open_formula_does_not_swallow_code(opener, gap):
    _, code = MARKUP.blocks(f"{opener}{gap}```\necho\n$$\n\\] \\end{{cases}}\n```")
    assert Elements("".join(code.pieces)).text == "echo\n$$\n\\] \\end{cases}\n"


@pytest.mark.parametrize("name", ["aligned", "align", "align*", "equation*", "cases", "pmatrix", "matrix", "gather"])
@pytest.mark.parametrize("body", [r" a &= b \\ c &= 2 ", "\na\n- b\n", "\n\\begin{NAME}\na\n\\end{NAME}\n- b\n"])
def test_a_bare_environment_is_displayed(name, body):
    latex = rf"\begin{{NAME}}{body}\end{{NAME}}".replace("NAME", name)
    assert formulas_in(latex) == formulas_in(f"So:\n{latex} holds.") == formulas_in(f"$${latex}$$") == [[latex]]


def test_a_very_long_formula_is_shown_as_its_source():
    latex = "x" * LONGEST_FORMULA
    assert formulas_in(f"$${latex}$$") == [[latex]] and markdown(f"$${latex}y$$") == f"<p><code>{latex}y</code></p>"


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        (r"| $|x|$ | $\|x\|$ |", ["|x|", r"\|x\|"]),
        (r"| \(P(a|b)\) | `a || b` |", ["P(a|b)", "a || b"]),
        (r"| a \| b | `c \| d` |", ["a | b", "c | d"]),
        ("|$a|b$|", ["$a", "b$"]),
        ("| $5 | $6 |", ["$5", "$6"]),
        ("| a<br>b<BR />c | `<br>` &lt;br&gt; |", ["a\nb\nc", "<br> <br>"]),
    ],
)
def test_table_cells(row, cells):
    assert cells_in(f"{row}\n|-|-|\n{row}") == [cells, cells]


def test_rows_are_fitted_to_the_header():
    assert cells_in("Text\na | b\n--|--\n1 | 2 | 3\n| 4 |\n# End") == [["a", "b"], ["1", "2 | 3"], ["4", ""]]


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**注意：**请", "<strong>注意：</strong>请"),
        ("これは*「例」*です", "これは<em>「例」</em>です"),
        ("**값(x)**은 ~~旧。~~新", "<strong>값(x)</strong>은 <s>旧。</s>新"),
        ("甲 * 乙 * 丙_丁_戊", "甲 * 乙 * 丙_丁_戊"),
        ("def f():\n    return 1", 'def f():<br>\n<span class="indent">    </span>return 1'),
        ("- [x] a", '<span class="task" role="img" aria-label="Done">☑</span> a'),
        ("1. [ ] *a*", '<span class="task" role="img" aria-label="To do">☐</span> <em>a</em>'),
    ],
)
def test_inline_marks(text, html):
    assert f"<p>{html}</p>" in markdown(text)


@pytest.mark.parametrize(
    ("text", "links"),
    [
        ("(see https://a.example/b_(c)_d).", ["https://a.example/b_(c)_d"]),
        ("见http://a.example/b，或**http://c.example**。", ["http://a.example/b", "http://c.example"]),
        ("Go to [the page http://a.example/b](http://c.example)", ["http://c.example"]),
        ("[![a](http://image.example)](http://page.example)", ["http://page.example", "http://image.example"]),
        ("[1]: http://a.example\n\n`http://b.example` main.py", ["http://a.example"]),
    ],
)
def test_links(text, links):
    assert links_in(text) == links and not re.search(r"<a (?:(?!</a>).)*<a ", markdown(text))


def test_items_keep_their_numbers_unless_all_are_one():
    assert re.findall(r"<li.*?>", markdown("1. a\n1. b\n7. c")) == ["<li>", "<li>", '<li value="7">']


def test_what_scrolls_can_take_the_focus():
    html = markdown("```\na\n```\n> ```\n> a\n> ```\n\n|a|\n|-|") + MARKUP.typed("```\na\n```")
    assert html.count('<pre tabindex="0">') == 3 and '<table tabindex="0">' in html


def test_code_keeps_its_indentation_while_still_open():
    assert Elements(markdown("```python\n    if a < b:\n        pass")).text.endswith("    if a < b:\n        pass\n")


# Pygments' C lexer would take minutes over this.
COSTLY_CODE = "int\n" + " " * 39_000 + "\n"


@pytest.mark.parametrize("render", [markdown, MARKUP.typed])
def test_code_that_is_costly_to_colour_is_left_plain_and_the_rest_is_coloured(render):
    html = render(f"```c\n{COSTLY_CODE}```\n```c\nreturn 0;\n```\n")
    assert f">{COSTLY_CODE}</code>" in html.replace("<span>", "").replace("</span>", "")
    assert '<span class="k">return</span>' in html


def test_a_message_has_one_allowance_for_all_its_blocks(monkeypatch):
    clock = iter(range(1000))  # a second for each block
    monkeypatch.setattr(drawing, "time", SimpleNamespace(process_time=lambda: next(clock)))
    monkeypatch.setattr(drawing, "within", lambda seconds, step: step())
    text = "".join(f"```c\nreturn {number};\n```\n" for number in range(100))
    drawn = Elements(joined(Drawer().markdown(text).blocks))
    assert drawn.found.count(("span", {"class": "k"})) == 2 and "return 99;" in drawn.text


def test_the_same_code_is_coloured_once(monkeypatch):
    get_lexer, drawer = Mock(wraps=get_lexer_by_name), Drawer()
    monkeypatch.setattr(drawing, "get_lexer_by_name", get_lexer)
    for count in range(20):
        drawer.markdown("".join(f"```c\nreturn {number};\n```\n" for number in range(count + 1)))
    assert get_lexer.call_count == 20


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("$$\n\n" + r"\[a" * 30_000, id="open formulas", marks=pytest.mark.slow),
        pytest.param(("|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250 + "\n") * 5, id="sparse tables"),
        pytest.param("|a" * 100 + "|\n" + "|-" * 100 + "|\n" + "a\n" * 100, id="a small sparse table"),
    ],
)
def test_markdown_that_costs_more_than_its_length_is_shown_as_text(text):
    drawn = Elements(markdown(text))
    assert drawn.text.startswith("Not formatted: it") and drawn.text.endswith(text)
    assert markdown("*a*") == "<p><em>a</em></p>"


def test_a_references_address_is_not_repeated_for_each_use():
    text = "[a]: http://" + "x" * 20_000 + "\n\n" + "[a] <b> " * 5000
    html = markdown(text)
    assert len(html) < 3 * len(text) and html.count("[a] &lt;b&gt;") == 5000


@pytest.mark.parametrize("render", [markdown, MARKUP.typed])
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
            (block,) = MARKUP.blocks(f"```{name}\n{code}```")
            html = "".join(piece.removeprefix("<span>").removesuffix("</span>") for piece in block.pieces)
            assert Elements(html).text == code, name
            assert html == expected or Elements(expected).text != code, name  # a lexer that loses text is not used
