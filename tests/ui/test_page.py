"""The page in Chromium, over a real model."""

import re

import pytest
from browsing import (
    ENTRIES,
    LIVE,
    MESSAGE,
    QUESTIONS,
    REPLIES,
    answer_dialog,
    bring_in,
    change,
    choose,
    control,
    enter,
    press,
    press_in_list,
    raw,
    recipes,
    reload,
    say,
    send,
    settled,
    start_endless_reply,
    stored,
    upload,
)
from playwright.sync_api import expect
from servers import Server, status_of
from support import eventually, pdf_with
from tiny_models import SMOLLM

from specgui import Settings

pytestmark = pytest.mark.slow

RICH = """<think>Weigh it up.</think>
It costs $19.95, or $0.75 a day, so $x^2$ grows. <script>window.ran = 1</script> <img src=x onerror="window.ran = 1">

| Tide | Hour |
|---|---|
| High | 6 |

![chart](http://other.example/chart.png)

```python
def f():
    return "<b>"
```"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--model", SMOLLM, "--draft", "self", "--max-tokens", 24, "--draft-tokens", 3, "--threads", 1]
    with Server(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture
def page(visit, server):
    return visit(server)


def test_a_two_turn_chat_then_stop_and_a_new_chat(page):
    change(page, temperature=0)
    page.fill("#system-prompt textarea", "Answer briefly.")
    assert "Paris" in say(page, "What is the capital of France?")
    assert "Rome" in say(page, "And of Italy?")
    expect(page.locator(".figures")).to_have_count(2)  # one for each reply, and no other
    page.click("#stats summary")
    assert re.match(
        r"[\d.]+ tokens/s · ([\d.]+×|no) sooner than plain \(estimate\)\s+"
        r"First token [\d.]+ s.* \d+% of drafts accepted",
        page.locator(REPLIES).last.locator("#stats").inner_text(),
    )
    expect(page.locator("#context")).to_contain_text(re.compile(r"Context \d+ of 8,192"))
    start_endless_reply(page)
    page.click("#stop")
    expect(settled(page, 3)).to_contain_text("Stopped")
    change(page, max_tokens=4)
    assert say(page, "Go on.")
    page.click("#new-chat")
    expect(page.locator(".welcome")).to_be_visible()
    page.locator(".examples button").first.click()
    assert raw(settled(page, 1))


def test_keys_and_the_speculation_switch(page, server):
    page.uncheck("#speculate input")
    page.fill(MESSAGE, "<test>")
    page.press(MESSAGE, "Shift+Enter")
    page.keyboard.type("  <b>x</b> ${1+1} {{y}}")
    start_endless_reply(page, page.input_value(MESSAGE))
    page.keyboard.press("Escape")
    expect(settled(page, 1)).to_contain_text("Stopped")
    assert page.locator(QUESTIONS).text_content() == "<test>\n  <b>x</b> ${1+1} {{y}}"
    assert recipes(server)[-1]["settings"]["speculation"] == "off" and recipes(server)[-1]["figures"]["drafted"] == 0


def test_bad_input_keeps_the_chat_and_the_typed_text(page):
    say(page, "Hello")
    for text, cause in {" ": "message is empty", "word " * 9000: "maximum context length is 8192"}.items():
        send(page, text)
        expect(page.locator("#alert")).to_contain_text(cause)
        expect(page.locator(MESSAGE)).to_have_value(text)
    change(page, seed="<b>x</b>")
    send(page, "Again")
    expect(page.locator("#alert")).to_contain_text("seed cannot be '<b>x</b>'")
    settled(page, 1)


def test_branches(page):
    change(page, temperature=1.5, ban_eos_token=True)
    first, reply = say(page, "Name a colour."), page.locator(REPLIES)

    def after(name, place):
        press(page.locator(".editor") if name == "Save" else reply, name)
        expect(reply.locator(".branches")).to_contain_text(place)
        return raw(settled(page, 1))

    assert after("Regenerate", "2 / 2") != first
    assert after("Previous version", "1 / 2") == first
    change(page, temperature=0.3)
    assert after("Replay", "3 / 3") == first
    longer = after("Continue", "4 / 4")
    assert longer.startswith(first) and len(longer) > len(first)
    press(reply, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == longer
    press(reply, "Edit")
    page.fill(".editor textarea", "Teal.")
    assert after("Save", "5 / 5") == "Teal."
    question = page.locator("#history article.user")
    press(question, "Edit")
    page.fill(".editor textarea", "Name a fruit.")
    press(page.locator(".editor"), "Save")
    expect(question).to_contain_text(re.compile("Name a fruit.*2 / 2"))
    fruit = raw(settled(page, 1))
    press(question, "Undo")
    expect(page.locator(MESSAGE)).to_have_value("Name a fruit.")
    expect(reply).to_have_count(0)
    press(page.locator("#history"), "Redo")
    assert raw(settled(page, 1)) == fruit
    press(question, "Previous version")
    expect(reply).to_have_attribute("data-raw", "Teal.")


def test_several_replies_stand_side_by_side_until_one_is_picked(page):
    change(page, n=3, temperature=1.5)
    send(page, "Name a colour.")
    settled(page, 3)
    cards = page.locator(REPLIES)
    assert len({card.bounding_box()["y"] for card in cards.all()}) == 1
    second = cards.nth(1).locator(".text").inner_text()
    press(cards.nth(1), "Go on with this one")
    chosen = settled(page, 1)
    assert chosen.locator(".text").inner_text() == second
    text = raw(chosen)
    press(chosen, "Replay")
    expect(chosen).to_contain_text("4 / 4")
    assert raw(settled(page, 1)) == text


def test_the_list_and_each_conversations_own_settings(page, server):
    page.fill("#system-prompt textarea", "Be a pirate.")
    change(page, top_k=7)
    say(page, "Tell me about Zanzibar")
    change(page, min_p=0.25)
    eventually(lambda: '"min_p": 0.25' in str(stored(server, "SELECT settings FROM conversations")))
    reload(page)
    expect(page.locator(QUESTIONS)).to_have_text("Tell me about Zanzibar")
    expect(page.locator("#system-prompt textarea")).to_have_value("Be a pirate.")
    page.click("#new-chat")
    page.wait_for_selector(".welcome")
    change(page, top_k=9)
    say(page, "Something else")
    page.fill("#search input", "zanzibar")
    row = page.locator(ENTRIES)
    expect(row).to_have_count(1)
    row.get_by_role("link", name="Tell me about").click()
    expect(control(page, "top_k")).to_have_value("7")
    press_in_list(row, "Rename")
    answer_dialog(page, "<i>Spice</i>")
    expect(row).to_contain_text("<i>Spice</i>")
    expect(page).to_have_title("<i>Spice</i> · specgui")
    press_in_list(row, "Delete")
    expect(page.locator("#conversations")).to_have_text("No chat matches.")
    expect(page.locator(".welcome")).to_be_visible()


def test_export_and_import(page, tmp_path):
    say(page, "#include <iostream>")
    press(page.locator(REPLIES), "Regenerate")
    expect(page.locator(".branches")).to_contain_text("2 / 2")
    text = raw(settled(page, 1))
    for kind in ("Markdown", "JSON"):
        page.click(".menu summary")
        with page.expect_download() as download:
            press(page, f"This chat, as {kind}")
        download.value.save_as(tmp_path / kind)
    assert "## User\n\n#include <iostream>\n" in (tmp_path / "Markdown").read_text()
    page.click("#new-chat")
    page.wait_for_selector(".welcome")
    upload(page, "#import", tmp_path / "JSON")
    assert raw(settled(page, 1)) == text
    expect(page.locator(".branches")).to_contain_text("2 / 2")
    upload(page, "#import", tmp_path / "Markdown")
    expect(page.get_by_text("Nothing was imported")).to_be_visible()


def test_markdown_is_drawn_and_markup_never_runs(page, tmp_path):
    bring_in(page, tmp_path, [("user", "Show me."), ("assistant", RICH)])
    reply = page.locator(REPLIES)
    expect(reply).to_contain_text("It costs $19.95, or $0.75 a day")
    expect(reply).to_contain_text("<script>window.ran = 1</script>")
    expect(reply.locator(".katex")).to_be_visible()
    assert [reply.locator(part).count() for part in ("math msup", "td", "img", "script")] == [1, 2, 0, 0]
    assert page.evaluate("window.ran") is None
    colours = reply.locator("pre span").evaluate_all("spans => spans.map((span) => getComputedStyle(span).color)")
    assert len(set(colours)) >= 3
    press(reply, "Copy code")
    assert page.evaluate("navigator.clipboard.readText()") == 'def f():\n    return "<b>"\n'
    expect(reply.get_by_text("Weigh it up.")).to_be_hidden()
    reply.locator(".thought summary").click()
    expect(reply.get_by_text("Weigh it up.")).to_be_visible()


def test_attachments_and_the_exact_prompt(page, tmp_path):
    (tmp_path / "notes.txt").write_text("The gate code is 4417.\n" + "Nothing else matters here.\n" * 400)
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0\0")
    upload(
        page, "#attach", tmp_path / "notes.txt", tmp_path / "photo.png", pdf_with(tmp_path / "tides.pdf", "Tide tables")
    )
    expect(page.locator("#alert")).to_contain_text("photo.png is damaged")
    expect(page.locator(".chip")).to_have_text(
        [re.compile(r"notes.txt · 2,\d+ tokens"), re.compile(r"tides.pdf · \d tokens")]
    )
    press(page.locator(".chip").last, "Remove tides.pdf")
    expect(page.locator(".chip")).to_have_count(1)
    send(page, "What is the code?")
    expect(page.locator(LIVE)).to_contain_text(re.compile(r"Reading the prompt +\d+%"))
    press(settled(page, 1), "Show the exact prompt")
    expect(page.locator(".prompt")).to_contain_text("The gate code is 4417.")
    expect(page.locator(".prompt")).not_to_contain_text("Tide tables")
    page.locator(".prompt .tokens span").first.hover()
    expect(page.locator(".prompt .tokens span").first).to_have_text("<|im_start|>")
    expect(page.locator("#tip")).to_have_text("Token 1")


def test_the_lens(page):
    change(page, temperature=1, seed=3, max_tokens=80, ban_eos_token=True, draft_tokens=1)
    text = say(page, "Write a poem about the sea.")
    press(page, "Lens")
    tokens = page.locator(f"{REPLIES} .tokens")
    expect(tokens).to_be_visible()
    assert tokens.text_content() == text
    for origin in ("draft", "lookup", "target"):
        expect(page.locator(f".legend .{origin}")).to_contain_text(f": {tokens.locator(f'.{origin}').count()}")
    assert (
        len(
            {key.evaluate("key => getComputedStyle(key).backgroundColor") for key in page.locator(".legend span").all()}
        )
        == 3
    )
    tokens.locator("[data-tip*='Rejected guess']", has_text=re.compile("[a-z]")).first.hover()
    expect(page.locator("#tip")).to_contain_text(
        re.compile(r"Written by the model, probability [\d.]+%.*%.*Rejected guess", re.DOTALL)
    )
    expect(page.locator(".charts")).to_contain_text(
        re.compile("Guesses accepted in a pass.*Where the time went.*Guessing")
    )


def test_the_race(page):
    press(page, "Watch a race")
    expect(page.locator(".verdict")).to_contain_text("The texts are identical.")
    text = say(page, "Name three rivers.")
    press(page, "Race")
    press(page, "Race the draft alone too")
    expect(page.locator(".lane")).to_have_count(3)
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"ran at [\d.]+× the speed. The texts are identical."))
    lanes = page.locator(".lane .tokens").all_text_contents()
    assert len(lanes) == 3 and lanes[0] == lanes[1] == text
    hidden_at_first = page.evaluate("""() => {
        document.querySelector('[data-local=replay-race]').click();
        return document.querySelectorAll('.lane .ahead').length;
    }""")
    assert hidden_at_first > 3
    press(page.locator(".race"), "Close")
    expect(page.locator(".race")).to_have_count(0)


def test_the_lens_after_continue_and_the_race_of_a_later_sample(page):
    def origins():
        press(page.locator(REPLIES), "Lens")
        expect(page.locator(".legend")).to_be_visible()
        return page.locator(f"{REPLIES} .tokens > :not(.given)").evaluate_all(
            "all => all.map((t) => [t.className, t.textContent])"
        )

    change(page, n=3, temperature=1.2, seed=5, ban_eos_token=True)
    send(page, "Name a colour.")
    settled(page, 3)
    texts = list(map(raw, page.locator(REPLIES).all()))
    press(page.locator(REPLIES).last, "Go on with this one")
    press(settled(page, 1), "Race")
    expect(page.locator(".verdict")).to_contain_text("The texts are identical.")
    assert len(set(texts)) == 3 and page.locator(".lane .tokens").all_text_contents() == [texts[2]] * 2
    change(page, n=1)
    before = origins()
    press(page.locator(REPLIES), "Continue")
    expect(page.locator(".branches")).to_contain_text("4 / 4")
    longer, after = raw(settled(page, 1)), origins()
    assert after[: len(before)] == before
    assert {"draft", "target"} <= {origin for origin, _ in before}
    assert page.locator(f"{REPLIES} .tokens").text_content() == longer


def test_the_notebook_continues_plain_text(page):
    change(page, temperature=0)
    page.get_by_role("tab", name="Notebook").click()
    page.fill("#notebook textarea", "0,1,1,2,3,5,8,")
    page.click("#notebook-go")
    expect(page.locator("#notebook textarea")).to_have_value(re.compile(r"^0,1,1,2,3,5,8,\d+,\d+,"))


def test_two_browsers_have_their_own_chat_settings_and_stop(page, visit, server):
    other = visit(server)
    start_endless_reply(page)
    expect(control(other, "max_tokens")).to_have_value("24")
    start_endless_reply(other, "Tell another.")
    other.click("#stop")
    settled(other, 1)
    expect(other.locator(QUESTIONS)).to_have_text("Tell another.")
    written = len(page.inner_text(f"{LIVE} .text"))
    eventually(lambda: len(page.inner_text(f"{LIVE} .text")) > written + 40)
    page.click("#stop")
    eventually(lambda: [recipe["outcome"] for recipe in recipes(server)[-2:]] == ["cancelled"] * 2, 60)


def test_a_tab_catches_up_with_another_and_keeps_unsent_text_over_a_reload(page, server):
    say(page, "One")
    other = page.context.new_page()
    other.goto(page.url)
    settled(other, 1)
    say(other, "Two")
    expect(page.locator(QUESTIONS)).to_have_text(["One", "Two"])
    page.fill(MESSAGE, "Three")
    reload(page)
    expect(page.locator(MESSAGE)).to_have_value("Three")
    page.click("#send")
    expect(page.locator(QUESTIONS)).to_have_text(["One", "Two", "Three"])


def test_a_reply_grows_on_the_page(page):
    start_endless_reply(page, "Tell a long story, with many emoji 🐝.")
    written = len(page.inner_text(f"{LIVE} .text"))
    eventually(lambda: len(page.inner_text(f"{LIVE} .text")) > written + 40)
    shown = page.inner_text(f"{LIVE} .text").split()[:-1]
    assert "🐝" in shown
    page.click("#stop")
    assert settled(page, 1).locator(".text").inner_text().split()[: len(shown)] == shown


def test_a_long_chat_does_not_jump_under_a_reader(page, tmp_path):
    bring_in(page, tmp_path, [(role, f"{role} {turn}") for turn in range(200) for role in ("user", "assistant")])
    start_endless_reply(page)
    page.locator("#chat").hover()
    page.mouse.wheel(0, -500)
    page.wait_for_timeout(700)
    landmark = page.locator(QUESTIONS, has_text="user 196")
    place, written = landmark.bounding_box()["y"], len(page.inner_text(f"{LIVE} .text"))
    eventually(lambda: len(page.inner_text(f"{LIVE} .text")) > written + 200)
    page.keyboard.press("Escape")
    expect(page.locator(REPLIES).last).to_contain_text("Stopped")
    assert landmark.bounding_box()["y"] == pytest.approx(place, abs=2)
    page.get_by_role("button", name="earlier messages").click()
    expect(page.locator(QUESTIONS, has_text="user 150")).to_have_count(1)


def test_the_chat_keeps_room_and_holds_its_meter_as_the_window_shrinks(page):
    def fits():
        meter, column = (page.locator(selector).bounding_box() for selector in ("#context .bar", "#centre"))
        return column["width"] > 400 and meter["x"] + meter["width"] <= column["x"] + column["width"]

    say(page, "Tell a long story.")
    for width in range(1400, 400, -100):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_timeout(400)  # the sidebars slide
        eventually(fits)


def test_a_phone_in_the_dark(visit, server):
    page = visit(server, viewport={"width": 390, "height": 800}, color_scheme="dark")
    say(page, "Hello")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for selector in (MESSAGE, "#send", "#attach"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    page.click("#library .toggle-button")
    press(page, "Light or dark")
    expect(page.locator("body")).not_to_have_class(re.compile("dark"))


def test_every_setting_has_a_labelled_control(page):
    for name in Settings.describe():
        expect(control(page, name).first).to_be_visible()
    unnamed = re.findall(
        r"^ *- (?:button|textbox|checkbox|radio|slider|spinbutton|combobox|listbox)(?! \").*",
        page.locator("body").aria_snapshot(),
        re.MULTILINE,
    )
    assert not unnamed


def test_loading_switching_models_and_surviving_a_kill(visit, tiny, tiny_draft, tmp_path):
    (tmp_path / "data/presets").mkdir(parents=True)
    (tmp_path / "data/presets/empty.yaml").touch()
    with Server(tmp_path, "--model", "./nowhere", "--max-tokens", 8, "--threads", 1, ready=False) as server:
        page = visit(server, ready=False, strict=False)
        expect(page.locator("#status")).to_contain_text("not a model folder")
        expect(page.locator("#warnings")).to_contain_text("empty.yaml is empty")
        assert status_of(f"{server.url}/health") == 503
        assert status_of(f"{server.url}/gradio_api/file={tmp_path}/data/conversations.db") == 403
        choose(page, "#model", SMOLLM)
        expect(page.locator("#status .loading")).to_be_visible()
        expect(page.locator("#status .ready")).to_contain_text("SmolLM2-135M-Instruct draft: none")
        say(page, "Hello")
        enter(page, "#draft", "./nowhere")
        expect(page.locator("#status")).to_contain_text("not a model folder")
        press(page.locator("#status"), "Dismiss")
        expect(page.locator("#status .alert")).to_have_count(0)
        start_endless_reply(page)
        page.wait_for_timeout(2500)
        begun = page.inner_text(f"{LIVE} .text").split()[:4]
        server.kill()
        server.flags[1] = str(tiny)
        server.start()
        expect(page.locator("#status .ready b")).to_have_text(tiny.name)
        expect(settled(page, 2)).to_contain_text("Unfinished")
        assert page.locator(REPLIES).last.inner_text().split()[:4] == begun
        enter(page, "#draft", tiny_draft)
        expect(page.locator("#status .ready")).to_contain_text(f"draft: {tiny_draft.name}")
        press(page.locator(REPLIES).first, "Replay")
        expect(page.locator("#alert")).to_contain_text(f"written by {SMOLLM}")
