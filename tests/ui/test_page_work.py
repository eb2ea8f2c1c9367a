"""The page loses no work: not on leaving a chat, reloading or restarting. In Chromium."""

import re
import signal

import pytest
from browsing import (
    ENTRIES,
    LIVE,
    MESSAGE,
    QUESTIONS,
    REPLIES,
    SYSTEM_PROMPT,
    change,
    control,
    press,
    raw,
    recipes,
    reload,
    say,
    send,
    settled,
    stored,
    upload,
    wait_for_quiet,
)
from narrator import narrated
from playwright.sync_api import expect
from support import eventually, pdf_with

pytestmark = pytest.mark.slow

EDITOR = ".editor textarea"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with narrated(tmp_path_factory.mktemp("server"), "--top-p", 0.9) as running:
        yield running


@pytest.fixture
def narrator(server):
    yield server.narrator
    server.narrator.reset()


@pytest.fixture
def page(visit, server, narrator):
    return visit(server)


def run_on(page, narrator, text):
    narrator.ending.clear()
    send(page, text)
    expect(page.locator(LIVE)).to_contain_text("w6")


def test_a_reply_goes_on_in_its_own_chat_when_the_user_leaves_or_reloads(page, server, narrator):
    say(page, "Of apples")
    page.click("#new-chat")
    narrator.reading.clear()
    narrator.ending.clear()
    send(page, "Of pears")
    expect(page.locator(LIVE)).to_contain_text("Reading the prompt")
    apples, pears = (page.locator(ENTRIES, has_text=name).get_by_role("link") for name in ("apples", "pears"))
    apples.click()
    expect(page.locator(QUESTIONS)).to_have_text("Of apples")
    expect(pears.get_by_role("img", name="Being written")).to_be_visible()
    narrator.reading.set()
    eventually(lambda: "About pears" in stored(server, "SELECT content FROM messages")[-1])
    send(page, "And cider")
    expect(page.locator(LIVE)).to_contain_text("About cider")
    page.click("#stop")
    settled(page, 2)
    assert "pears" not in page.inner_text("#chat")
    page.go_back()
    expect(page).to_have_title("Of pears · specgui")
    reload(page)
    expect(page.locator(LIVE)).to_contain_text("About pears")
    page.goto("about:blank")
    narrator.ending.set()
    eventually(lambda: [recipe["outcome"] for recipe in recipes(server)[-2:]] == ["stop", "cancelled"])
    page.go_back()
    expect(page.locator(QUESTIONS)).to_have_text("Of pears")
    expect(page.locator(".writing")).to_have_count(0)


def test_each_chat_keeps_its_own_unsent_text(page):
    say(page, "Of plums")
    page.fill(MESSAGE, "For plums")
    page.click("#new-chat")
    page.keyboard.type("For a new one")
    page.locator(ENTRIES, has_text="plums").get_by_role("link").click()
    expect(page.locator(MESSAGE)).to_have_value("For plums")
    page.click("#new-chat")
    expect(page.locator(MESSAGE)).to_have_value("For a new one")


def test_a_new_chats_settings_outlast_a_reload_a_bad_value_and_a_second_tab(page, server, narrator):
    other = page.context.new_page()
    other.goto(server.url)
    change(page, seed="abc", top_k=500, top_p=0.5, min_p=0.3)
    page.fill(SYSTEM_PROMPT, "Be brief.")
    page.locator("#setting-temperature [type=range]").fill("1.25")
    change(other, max_tokens=77)
    wait_for_quiet(page)
    press(page, "Reset Top P")
    change(page, min_p="")
    reload(page)  # with no wait for the last of those to be saved
    for tab in (page, other):
        expect(tab.locator(SYSTEM_PROMPT)).to_have_value("Be brief.")
        for name, text in {"seed": "abc", "top_k": 500, "top_p": 0.9, "min_p": 0, "temperature": 1.25}.items():
            expect(control(tab, name)).to_have_value(str(text))
    expect(page.locator("#setting-seed")).to_contain_text("seed cannot be 'abc'")
    change(page, seed=4)
    say(page, "Hello")
    wanted = {"seed": 4, "top_k": 500, "top_p": 0.9, "temperature": 1.25, "max_tokens": 77}
    assert wanted.items() <= narrator.asked[-1].items() and narrator.asked[-1]["messages"][0]["content"] == "Be brief."


def test_send_waits_for_files_that_are_still_being_read(page, narrator, tmp_path):
    held = []
    page.route("**/page/upload?*", lambda route: held.append(route))
    (tmp_path / "b.txt").write_text("Bees")
    upload(page, "#attach", pdf_with(tmp_path / "a.pdf", "Tide tables"))
    upload(page, "#attach", tmp_path / "b.txt")
    expect(page.locator(".chip")).to_have_text(["Reading a.pdf", "Reading b.txt"])
    send(page, "Read these")
    expect(page.locator(".queued")).to_contain_text("Read these")
    assert len(held) == 2 and not narrator.asked
    for route in reversed(held):
        route.continue_()
    settled(page, 1)
    assert re.search("Tide tables.*Bees.*Read these", narrator.asked[0]["messages"][-1]["content"], re.DOTALL)
    expect(page.locator(".chip")).to_have_count(0)

    (tmp_path / "c.png").write_bytes(b"\x89PNG\0\0")
    upload(page, "#attach", tmp_path / "c.png")
    send(page, "And this")
    eventually(lambda: page.wait_for_timeout(20) or len(held) == 3)
    held[2].continue_()
    expect(page.locator("#alert")).to_have_text(re.compile(r"^c.png is damaged[^{]*$"))
    expect(page.locator(MESSAGE)).to_have_value("And this")
    assert len(narrator.asked) == 1


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_files_can_be_dropped_or_pasted(page, event):
    page.locator(MESSAGE).evaluate(
        """(box, name) => {
            const data = new DataTransfer(), common = {bubbles: true, cancelable: true};
            data.items.add(new File(["Wax"], "<b>.txt"));
            const drop = new DragEvent(name, {...common, dataTransfer: data});
            box.dispatchEvent(name === "drop" ? drop : new ClipboardEvent(name, {...common, clipboardData: data}));
        }""",
        event,
    )
    expect(page.locator(".chip")).to_have_text("<b>.txt · 3 characters")


def test_an_edit_outlasts_a_reply_a_reload_and_an_input_methods_escape(page, narrator):
    run_on(page, narrator, "Of figs")
    page.press(MESSAGE, "ArrowUp")
    expect(page.locator(EDITOR)).to_be_focused()
    page.keyboard.type(" and dates")
    page.dispatch_event(EDITOR, "keydown", {"key": "Escape", "isComposing": True})
    narrator.ending.set()
    settled(page, 1)
    page.keyboard.type(" too")
    reload(page)
    expect(page.locator(EDITOR)).to_have_value("Of figs and dates too")
    page.press(EDITOR, "Escape")
    expect(page.locator(QUESTIONS)).to_have_text("Of figs")
    press(page.locator("#alert"), "Undo")
    expect(page.locator(EDITOR)).to_have_value("Of figs and dates too")
    run_on(page, narrator, "Meanwhile")
    page.press(EDITOR, "Enter")  # which stops that reply
    expect(page.locator(LIVE)).to_contain_text("About too")
    expect(page.locator(QUESTIONS)).to_have_text("Of figs and dates too")


def test_typing_after_enter_is_kept_and_enter_during_a_reply_queues(page, narrator):
    narrator.ending.clear()
    page.click(MESSAGE)
    page.keyboard.type("first\nsecond\nthird\nand what is typed after it", delay=15)
    expect(page.locator(".queued .text")).to_have_text(["second", "third"])
    expect(page.locator("#send")).to_be_hidden()
    reload(page)
    narrator.ending.set()
    assert raw(settled(page, 3)).startswith("About third")
    expect(page.locator(QUESTIONS)).to_have_text(["first", "second", "third"])
    expect(page.locator(MESSAGE)).to_have_value("and what is typed after it")
    run_on(page, narrator, "fourth")
    send(page, "fifth")
    page.click("#stop")
    expect(page.locator(".queued")).to_contain_text("Not sent")
    press(page, "Back to the box")
    expect(page.locator(MESSAGE)).to_have_value("fifth")


def test_the_notebook_takes_typing_while_it_reads_and_writes(page, narrator):
    page.get_by_role("tab", name="Notebook").click()
    notebook = page.locator("#notebook textarea")
    notebook.fill("Once")
    narrator.reading.clear()
    narrator.ending.clear()
    page.click("#notebook-go")
    expect(page.locator("#notebook-stats")).to_contain_text("Reading")
    notebook.press("Home")
    page.keyboard.type("Read: ")
    narrator.reading.set()
    expect(notebook).to_have_value(re.compile("w3"))
    page.keyboard.type("typed as it writes. ", delay=100)
    page.click("#notebook-stop")
    expect(page.locator("#notebook-go")).to_be_visible()
    wait_for_quiet(page)
    text = notebook.input_value()
    assert text.startswith("Read: typed as it writes. OnceAbout Once: so it is. w1")
    assert (numbers := list(map(int, re.findall(r"w(\d+)", text)))) == list(range(1, len(numbers) + 1))
    reload(page)
    page.get_by_role("tab", name="Notebook").click()
    expect(notebook).to_have_value(text)


def test_finished_blocks_are_never_redrawn_so_a_selection_lasts(page, narrator):
    narrator.script = ["# Title\n\n```python\nx = 1\n", "y = 2\n```\n\n- one\n", "- two\n\nSo $x^2$.\n\n"]
    run_on(page, narrator, "Go")
    expect(page.locator(f"{LIVE} .katex")).to_be_visible()
    page.evaluate(
        """() => {
            const blocks = [...document.querySelectorAll(".live .text > *")].slice(0, 4);
            getSelection().setBaseAndExtent(blocks[0].firstChild, 1, blocks[2].querySelector("p").firstChild, 2);
            window.changes = [];
            const observer = new MutationObserver((found) => changes.push(...found));
            for (const block of window.blocks = blocks)
                observer.observe(block, {subtree: true, childList: true, characterData: true, attributes: true});
        }"""
    )
    selected = page.evaluate("getSelection().toString()")
    expect(page.locator(LIVE)).to_contain_text("w40")
    narrator.ending.set()
    settled(page, 1)
    assert page.evaluate("changes.length === 0 && blocks.every((block) => block.isConnected)")
    assert page.evaluate("getSelection().toString()") == selected and "y = 2" in selected


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_the_page_says_that_the_server_has_gone_and_recovers(visit, tmp_path, how):
    with narrated(tmp_path, "--public") as server:
        token = eventually(lambda: re.search(r"#owner=(\S+)", server.log.read_text()))[1]
        page = visit(server, strict=False, suffix=f"/#owner={token}")
        run_on(page, server.narrator, "Of limes")
        (tmp_path / "b.txt").write_text("Bees")
        upload(page, "#attach", tmp_path / "b.txt")
        expect(page.locator(".chip")).to_contain_text("4 characters")
        server.process.send_signal(how)
        server.process.wait(30)
        expect(page.locator("#offline")).to_contain_text("cannot be reached")
        send(page, "Typed in the dark")
        expect(page.locator("#alert")).to_contain_text("cannot be reached")
        server.narrator.ending.set()
        server.start()
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.locator("#role")).to_contain_text("You are the owner")
        expect(page.locator(REPLIES)).to_contain_text("About limes")
        expect(page.locator(MESSAGE)).to_have_value("Typed in the dark")
        page.click("#send")
        settled(page, 2)
        assert re.search("Bees.*Typed in the dark", server.narrator.asked[-1]["messages"][-1]["content"], re.DOTALL)
        assert set(stored(server, "SELECT visitor FROM conversations")) == {""}


def test_a_tab_reloads_when_the_server_has_other_scripts(page):
    page.fill(MESSAGE, "Kept")
    page.evaluate("document.querySelector('meta[name=specgui-build]').content = 'older'")
    with page.expect_event("load"):
        page.wait_for_timeout(100)
    expect(page.locator(MESSAGE)).to_have_value("Kept")
