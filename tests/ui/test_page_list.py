"""The list of chats, branches, presets, and signing in, in Chromium."""

import json
import re
import time

import pytest
from browsing import (
    ENTRIES,
    QUESTIONS,
    REPLIES,
    SYSTEM_PROMPT,
    answer_dialog,
    bring_in,
    change,
    control,
    holding_back,
    log_in,
    press,
    press_in_list,
    raw,
    recipes,
    say,
    settled,
    upload,
    wait_for_quiet,
)
from narrator import narrated
from playwright.sync_api import expect
from servers import Server

from specgui.store import exchange
from specgui.store.records import Attachment
from specgui.text.messages import Message

pytestmark = pytest.mark.slow

TOKEN = "the-owners-token"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = ["--model", tiny, "--public", "--owner-token", TOKEN, "--visitor-max-tokens", 50, "--threads", 1]
    flags += ["--visitor-requests", 1000, "--max-tokens", 8, "--ban-eos-token"]
    with Server(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture
def page(visit, server):
    """A visitor's, so that its list starts empty."""
    return visit(server)


def exported(title, days_old, *texts, file=None, **settings):
    turns = [Message.of(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    conversation, messages = exchange.as_whole(turns, title, settings)
    conversation.updated, messages[0].attachments = time.time() - days_old * 86400, [file] if file else []
    return exchange.to_json(conversation, messages)


def test_the_list_groups_pins_searches_exports_and_undoes(page, visit, server, tmp_path):
    lines = [
        exported("Old", 900, "Tides", "High at six", file=Attachment(name="a.txt", text="Der Größte Hafen")),
        exported("Recent", 1, "Bees", "They dance"),
        exported("Open question", 0.9, "Why?", max_tokens=5000),
    ]
    (tmp_path / "chats.jsonl").write_text("".join(lines), "utf-8")
    change(page, seed=7)
    page.uncheck("#speculate input")
    upload(page, "#import", tmp_path / "chats.jsonl")
    listed, old = page.locator("#conversations :is(h2, a)"), page.locator(ENTRIES, has_text="Old")
    expect(listed).to_have_text(["Today", "Open question", "Yesterday", "Recent", re.compile(r"\d+ \w+ 2\d+"), "Old"])
    press(page, "Answer this")
    settled(page, 1)
    assert {"seed": 7, "speculation": "off", "max_tokens": 50}.items() <= recipes(server)[-1]["settings"].items()
    press_in_list(old, "Pin")
    expect(listed.first).to_have_text("Pinned")
    for words, titles in {
        "six GRÖSSTE tides": ["Old"],
        "a.txt": ["Old"],
        "tides dance": [],
        "dance": ["Recent"],
    }.items():
        page.fill("#search input", words)
        expect(page.locator(f"{ENTRIES} a")).to_have_text(titles)
    page.fill("#search input", "")
    press_in_list(old, "Delete")
    expect(old).to_have_count(0)
    page.keyboard.press("Control+z")
    expect(listed).to_contain_text(["Pinned", "Old"])
    page.click(".menu summary")
    with page.expect_download() as download:
        press(page, "All chats")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    other = visit(server)
    upload(other, "#import", tmp_path / "chats.jsonl")
    expect(other.locator(ENTRIES)).to_have_count(3)
    expect(other.locator(REPLIES)).to_have_count(1)
    (tmp_path / "large.json").write_bytes(bytes(11 << 20))
    upload(other, "#import", tmp_path / "large.json")
    expect(other.locator("#alert")).to_contain_text("large.json is larger than the limit of 10 MB")


def test_each_fork_remembers_its_branch_and_a_message_can_be_deleted(page, tmp_path):
    bring_in(page, tmp_path, [("user", "One"), ("assistant", "Uno"), ("user", "Two"), ("assistant", "Dos")])
    reply, question = page.locator(REPLIES).last, page.locator("#chat article.user").last
    press(reply, "Regenerate")
    expect(reply).to_contain_text("2 / 2")
    second = raw(settled(page, 2))
    press(reply, "Previous version")
    expect(reply.get_by_role("button", name="Next version")).to_be_focused()
    press(question, "Undo")
    press(page, "Redo")
    expect(reply).to_contain_text(re.compile("Dos.*1 / 2"))
    press(reply, "Delete")
    expect(reply).to_have_attribute("data-raw", second)
    press(page.locator(REPLIES).first, "Delete")
    assert raw(settled(page, 1)) == second
    say(page, "Three")
    press(page.locator("#alert .toast").last, "Undo")
    expect(page.locator(REPLIES).first).to_contain_text("Uno")
    expect(page.locator(QUESTIONS)).to_have_text(["One", "Two", "Three"])


@pytest.mark.parametrize("kind", ["chat", "message"])
def test_ctrl_z_undoes_the_last_deletion_before_its_answer_has_come(page, tmp_path, kind):
    """The feed shows a deletion first. The key must go neither to an earlier one, nor to the box last typed in."""
    lines = [exported(title, 1, "Tides", "High at six", "And low?", "At noon") for title in ("Alpha", "Beta", "Gamma")]
    (tmp_path / "chats.jsonl").write_text("".join(lines), "utf-8")
    upload(page, "#import", tmp_path / "chats.jsonl")
    settled(page, 2)
    page.fill("#search input", "a")

    def delete_and_undo_at_once():
        items = page.locator(ENTRIES if kind == "chat" else REPLIES)
        wait_for_quiet(page)
        count = items.count()
        with holding_back(page, "**/queue/data?*"):
            press_in_list(items.last, "Delete")
            expect(items).to_have_count(count - 1)
            page.keyboard.press("Control+z")
        expect(items).to_have_count(count)
        expect(page.locator("#search input")).to_have_value("a")

    delete_and_undo_at_once()
    press_in_list(page.locator(ENTRIES, has_text="Alpha"), "Delete")
    expect(page.locator(ENTRIES)).to_have_count(2)
    delete_and_undo_at_once()
    expect(page.locator(ENTRIES, has_text="Alpha")).to_have_count(0)


def test_presets(visit, server, tmp_path):
    page = visit(server, suffix=f"/#owner={TOKEN}")
    preset, named = page.locator("#preset select"), page.locator("#preset option:checked")
    change(page, seed=7, max_tokens=9, top_a=0.5)
    page.uncheck("#speculate input")
    preset.press("c")
    expect(control(page, "temperature")).to_have_value("1.1")
    for name, text in {"seed": "7", "max_tokens": "9", "speculation": "off", "top_a": "0"}.items():
        expect(control(page, name)).to_have_value(text)
    change(page, top_k=33)
    expect(named).to_have_text("Creative (changed)")

    def save():
        press(page, "Save as a preset")
        answer_dialog(page, "Mine")

    page.fill(SYSTEM_PROMPT, "Be a pirate.")
    save()
    expect(named).to_have_text("Mine")
    page.fill(SYSTEM_PROMPT, "Be a judge.")
    save()
    expect(page.locator("dialog")).to_contain_text("Replace the preset “Mine”?")
    answer_dialog(page)
    press(page.locator("#alert"), "Undo")
    expect(named).to_have_text("Mine (changed)")
    press(page, "Delete this preset")
    answer_dialog(page)
    expect(named).to_have_text("None")
    press(page.locator("#alert"), "Undo")
    preset.select_option("Mine")
    expect(page.locator(SYSTEM_PROMPT)).to_have_value("Be a pirate.")
    (tmp_path / "theirs.yaml").write_text("temperature: 3\nsmoothing_factor: 0.3\nmax_new_tokens: 3\n")
    upload(page, "[data-local=preset-file]", tmp_path / "theirs.yaml")
    expect(page.get_by_text("left out: smoothing_factor")).to_be_visible()
    expect(control(page, "temperature")).to_have_value("3")
    expect(named).to_have_text("None")
    say(page, "Hello")  # past the slider's usual end
    change(page, acceptance="rejection")
    expect(page.locator("#settings")).to_contain_text("a seed no longer fixes the reply")
    page.click("#new-chat")
    expect(page.locator(".welcome")).to_contain_text("Be a pirate.")


def test_a_token_is_answered_and_a_visitor_keeps_their_chats_on_signing_in(page, server):
    say(page, "From before")
    press(page, "I am the owner")
    answer_dialog(page, "a guess")
    expect(page.locator("#alert")).to_contain_text("not the owner's token")
    page.goto(f"{page.url}#owner={TOKEN}")
    expect(page.locator("#role")).to_contain_text("You are the owner")
    expect(page.locator(ENTRIES, has_text="From before")).to_be_visible()
    page.goto(f"{page.url}#owner=wrong")
    wait_for_quiet(page)
    expect(page.locator("#role")).to_contain_text("You are the owner")
    assert TOKEN not in page.url and say(page, "And after")


def test_a_logins_chats_follow_it_and_a_refused_login_says_why(browser, tmp_path):
    flags = "--auth", "me:first", "--auth", "you:second", "--public", "--visitor-requests", 4
    with narrated(tmp_path, *flags) as server, browser.new_context() as one, browser.new_context() as two:
        first, second = one.new_page(), two.new_page()
        first.goto(server.url)
        log_in(first, "you", "second")
        expect(first.locator("#status .ready")).to_be_visible()
        say(first, "Of quinces")
        second.goto(first.url)
        log_in(second, "you", "wrong")
        expect(second.get_by_role("alert")).to_contain_text("name or password is wrong")
        log_in(second, "you", "second")
        expect(second.locator(QUESTIONS)).to_have_text("Of quinces")
        press(second, "Sign out")
        log_in(second, "you", "second")
        expect(second.get_by_role("alert")).to_contain_text("4 requests in a minute")
    assert "second" not in json.dumps([path.name for path in (tmp_path / "data/logins").iterdir()])
