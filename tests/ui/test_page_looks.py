"""How replies are drawn, and whether everyone can use the page, in Chromium."""

import random
import re
from itertools import pairwise

import pytest
from axe_playwright_python.sync_playwright import Axe
from browsing import (
    MESSAGE,
    REPLIES,
    bring_in,
    change,
    holding_back,
    press,
    say,
    settled,
    unfold,
    upload,
    wait_for_quiet,
)
from playwright.sync_api import expect
from servers import Server
from ui.replies import random_reply

from specgui.ui.settings_panel import GROUPS

pytestmark = pytest.mark.slow

RICH = """<think>Weigh it up.</think>
## Tides
\\[ x = 3 \\] is the only root.
\\begin{aligned} a &= b \\\\ c &= 2 \\end{aligned}

| Size | Note |
|---|---|
| $\\|x\\|$ | one<br>two |

- [ ] see https://example.org/tides

```python
def f():  # so
    return "a", 1
```"""
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def server(tiny, tiny_draft, tmp_path_factory):
    flags = ["--model", tiny, "--draft", tiny_draft, "--max-tokens", 8, "--ban-eos-token", "--threads", 1]
    with Server(tmp_path_factory.mktemp("server"), *flags, "--draft-tokens", 3) as running:
        yield running


def test_real_latex_is_drawn_and_a_formula_can_do_no_harm(visit, server, tmp_path):
    macros = "".join(rf"\def\{name}{{" + rf"\{inner}" * 9 + "}" for name, inner in pairwise("abcdefghi")) + r"\a"
    harmful = [macros, r"\href{javascript:x}{a}", r"\includegraphics{http://other.example/a}", r"\rule{9999em}{9999em}"]
    page = visit(server)
    bring_in(
        page, tmp_path, [("assistant", RICH), ("user", "And?"), ("assistant", "\n\n".join(f"$${f}$$" for f in harmful))]
    )
    first, last = page.locator(REPLIES).all()
    expect(first.locator(".katex")).to_have_count(3)
    assert first.locator("mtr").count() == 2 and "&" not in first.locator(".katex-html").nth(1).inner_text()
    assert page.evaluate("document.fonts.ready.then((all) => all.check('1em KaTeX_Math') && all.size)")
    expect(last.locator(".math:not(.drawn)")).to_have_text(macros)
    assert last.locator(".text :is(a, img)").count() == 0 and last.bounding_box()["height"] < 1200


def test_every_word_of_a_reply_is_on_the_page(visit, server, tmp_path):
    page = visit(server)
    replies = [re.sub(r"w(\d+)w", rf"w{seed:02}\1w", random_reply(random.Random(seed), 12)) for seed in range(19)]
    bring_in(page, tmp_path, [turn for text in replies for turn in (("user", "Go"), ("assistant", text))])
    expect(page.locator(".katex").first).to_be_attached()
    # KaTeX's copy for screen readers holds the source, and must not stand in for what is seen.
    seen = page.evaluate("""() => {
        for (const copy of document.querySelectorAll(".katex-mathml")) copy.remove();
        const links = [...document.querySelectorAll("#chat a")].map((link) => link.href);
        return [...links, ...[...document.querySelectorAll("#chat .text")].map((text) => text.textContent)].join(" ");
    }""")
    assert not [word for text in replies for word in re.findall(r"w\d+w", text) if word not in seen]


@pytest.mark.parametrize("options", [{}, {"color_scheme": "dark", **PHONE}], ids=["a light desk", "a dark phone"])
def test_axe_finds_nothing_serious(visit, server, tmp_path, options):
    def check():
        wait_for_quiet(page)
        page.wait_for_timeout(400)  # sidebars slide, and colours fade
        violations = Axe().run(page).response["violations"]
        serious = [found for found in violations if found["impact"] in ("serious", "critical")]
        assert not [
            (found["id"], [(n["target"], n["failureSummary"]) for n in found["nodes"][:4]]) for found in serious
        ]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def toggle(sidebar):
        if options:
            page.click(f"#{sidebar} .toggle-button")

    page = visit(server, **options)
    check()
    toggle("library")
    bring_in(page, tmp_path, [("user", "Show me."), ("assistant", RICH)])
    say(page, "More")
    for name in ("Lens", "Race", "Show the exact prompt"):
        press(page.locator(REPLIES).last, name)
    expect(page.locator(".verdict")).to_be_visible()
    (tmp_path / "a.txt").write_text("Bees")
    upload(page, "#attach", tmp_path / "a.txt")
    page.press(MESSAGE, "ArrowUp")
    expect(page.locator(".editor")).to_be_visible()
    check()
    heights = [
        button.bounding_box()["height"]
        for button in page.locator("#centre button:visible:not([role=tab], .visually-hidden *)").all()
    ]
    assert min(heights) >= (40 if options else 24)
    toggle("library")
    check()
    toggle("library")
    toggle("settings")
    for group in GROUPS[1:]:
        unfold(page, group)
    change(page, seed="abc")
    page.click("#draft input")
    check()
    toggle("settings")
    for tab in ("Notebook", "Models"):
        page.get_by_role("tab", name=tab).click()
        check()
    load = page.locator("#recommended [data-action=load]").first
    assert load.bounding_box()["x"] + load.bounding_box()["width"] <= page.viewport_size["width"]


def test_by_keyboard_alone(visit, server):
    def tab_to(name, key="Tab"):
        for _ in range(120):
            page.keyboard.press(key)
            assert not page.evaluate("document.activeElement.closest('.sidebar:not(.open) .sidebar-content')")
            if re.match(name, page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText")):
                return
        raise AssertionError(f"{name} cannot be reached")

    page = visit(server, viewport={"width": 900, "height": 800})
    expect(page.locator(MESSAGE)).to_be_focused()
    page.keyboard.type("Hello\n")
    settled(page, 1)
    tab_to("Regenerate")  # round the whole page
    with holding_back(page, "**/queue/join*"):
        page.keyboard.press("Enter")
        expect(page.locator(MESSAGE)).to_be_focused()  # before the reply, so whatever its speed
    expect(page.locator(REPLIES)).to_contain_text("2 / 2")
    settled(page, 1)
    expect(page.locator(MESSAGE)).to_be_focused()
    tab_to("Lens", "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Lens", pressed=True)).to_be_focused()
