"""Using the page as a person would."""

import json
import re
import sqlite3
from contextlib import closing, contextmanager

from playwright.sync_api import expect
from support import eventually

from specgui import Settings

expect.set_options(timeout=30_000)

MESSAGE, SYSTEM_PROMPT = "#message textarea", "#system-prompt textarea"
REPLIES, LIVE = "#chat article.assistant:not(.live)", "#chat article.live"
QUESTIONS, ENTRIES = "#chat article.user .text", "#conversations .entry"


def send(page, text):
    page.fill(MESSAGE, text)
    page.press(MESSAGE, "Enter")


def settled(page, replies):
    expect(page.locator(REPLIES)).to_have_count(replies)
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(REPLIES).last


def say(page, text):
    before = page.locator(REPLIES).count()
    send(page, text)
    return raw(settled(page, before + 1))


def wait_for_quiet(page):
    """Until all is saved, and Gradio has closed its stream of events. It logs an error if a reload breaks that off."""
    page.wait_for_selector("body[data-settled]")
    eventually(lambda: page.wait_for_timeout(20) or not page.streams)


@contextmanager
def holding_back(page, pattern):
    """The next such request waits until the block ends."""
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)
    yield
    eventually(lambda: page.wait_for_timeout(20) or held)[0].continue_()


def reload(page):
    eventually(lambda: page.wait_for_timeout(20) or not page.streams)
    page.reload()
    page.wait_for_selector("body[data-settled]")


def raw(article):
    return article.get_attribute("data-raw")


def press(article, name):
    article.get_by_role("button", name=re.compile(f"^{re.escape(name)}")).first.click()


def press_in_list(entry, name):
    entry.hover()
    press(entry, name)


def answer_dialog(page, text=None):
    if text is not None:
        page.fill("dialog input", text)
    page.click("dialog button[value]")


def unfold(page, group):
    button = page.locator(".sidebar button.label-wrap", has_text=group)
    if "open" not in button.get_attribute("class").split():
        button.click()


def control(page, name):
    unfold(page, Settings.describe()[name].group.replace("Common", "Sampling"))
    return page.locator(f"#setting-{name} :is(input:not([type=range]), textarea, select)")


def change(page, **settings):
    for name, value in settings.items():
        if isinstance(value, bool):
            control(page, name).set_checked(value)
        elif Settings.describe()[name].choices:
            control(page, name).select_option(value)
        else:
            control(page, name).fill(str(value))
            control(page, name).blur()


def choose(page, selector, name):
    page.click(f"{selector} input")
    page.locator(f"{selector} [role=option]").get_by_text(name, exact=True).click()


def enter(page, selector, text):
    expect(page.locator(f"{selector} input")).to_be_editable()
    page.fill(f"{selector} input", str(text))
    page.press(f"{selector} input", "Enter")


def upload(page, selector, *paths):
    with page.expect_file_chooser() as chooser:
        page.click(selector)
    chooser.value.set_files(paths)


def bring_in(page, tmp_path, messages):
    (tmp_path / "chat.json").write_text(json.dumps([{"role": role, "content": text} for role, text in messages]))
    upload(page, "#import", tmp_path / "chat.json")
    expect(page.locator(REPLIES).last).to_have_attribute("data-raw", messages[-1][1])


def start_endless_reply(page, text="Tell a long story."):
    # With some seeds, so small a model writes one emoji for ever.
    change(page, max_tokens=8000, ban_eos_token=True, seed=2)
    send(page, text)
    expect(page.locator(f"{LIVE} .text")).to_contain_text(re.compile(r"(\S+\s+){8}"))


def log_in(page, name, password):
    page.fill("input[name=username]", name)
    page.fill("input[name=password]", password)
    press(page, "Login")


def stored(server, query):
    with closing(sqlite3.connect(server.folder / "data/conversations.db")) as db:
        return [row[0] for row in db.execute(query)]


def recipes(server):
    return [
        json.loads(row)
        for row in stored(server, "SELECT recipe FROM messages WHERE role = 'assistant' ORDER BY number")
    ]
