"""The page's locks, what it leaves behind, and the defaults that it starts from, in Chromium."""

import json
import sqlite3
from contextlib import closing

import gradio_client
import pytest
from browsing import (
    ENTRIES,
    MESSAGE,
    REPLIES,
    bring_in,
    change,
    choose,
    control,
    log_in,
    press,
    press_in_list,
    recipes,
    reload,
    say,
    settled,
    stored,
    upload,
    wait_for_quiet,
)
from playwright.sync_api import expect
from servers import Server, call, status_of
from support import ask
from tiny_models import recommending

pytestmark = pytest.mark.slow

TOKEN = "the-owners-token"
SHORT = ("--max-tokens", 8, "--ban-eos-token", "--threads", 1)


def test_a_key_with_no_login_locks_a_shared_page(browser, tiny, tmp_path):
    flags = ["--model", tiny, "--public", "--api-key", "sesame", "--owner-token", TOKEN, *SHORT]
    with Server(tmp_path, *flags) as server, browser.new_context() as theirs, browser.new_context() as mine:
        for path in ("queue/join", "call/chat", "run/chat", "api/chat", "cancel"):
            assert call(f"{server.url}/gradio_api/{path}", {"data": ["Hi"], "fn_index": 0})[0] == 401, path
        for path, body in (("feed", None), ("export", None), ("keep", {}), ("upload", {})):
            assert call(f"{server.url}/page/{path}", body, x_specgui_browser="one")[0] == 401, path
        assert [status_of(f"{server.url}/{path}") for path in ("", "config", "health")] == [401, 401, 200]
        assert status_of(f"{server.url}/config", headers={"Cookie": "specgui-pass="}) == 401
        script = gradio_client.Client(
            server.url, verbose=False, analytics_enabled=False, headers={"x-api-key": "sesame"}
        )
        assert script.predict("Hi", settings={"max_tokens": 4, "ban_eos_token": True, "seed": 1}, api_name="/chat")

        visitor, owner = theirs.new_page(), mine.new_page()
        visitor.goto(server.url)
        visitor.fill("#key", "sesam")
        press(visitor, "Open")
        expect(visitor.get_by_role("alert")).to_contain_text("not this server's key")
        visitor.fill("#key", "sesame")
        press(visitor, "Open")
        expect(visitor.locator("#role")).to_contain_text("You are a visitor")
        say(visitor, "Hello")
        owner.goto(f"{server.url}/#owner={TOKEN}")
        expect(owner.locator("#role")).to_contain_text("You are the owner")
        for page in (visitor, owner):
            press(page, "Sign out")
            expect(page.locator("#key")).to_be_visible()


def test_signing_out_leaves_nothing_for_the_next_login(browser, tiny, tmp_path):
    flags = ["--model", tiny, "--public", "--auth", "me:first", "--auth", "you:second", "--owner-token", TOKEN, *SHORT]
    with Server(tmp_path, *flags) as server, browser.new_context() as context:
        page, other_tab = context.new_page(), context.new_page()
        page.goto(f"{server.url}/#owner={TOKEN}")
        log_in(page, "me", "first")
        expect(page.locator("#status .ready")).to_be_visible()
        say(page, "The owner's")
        other_tab.goto(server.url)
        for tab in (page, other_tab):
            expect(tab.locator("#status .ready")).to_be_visible()
            tab.fill(MESSAGE, "Not sent yet")
        page.goto(f"{server.url}/logout")
        for tab in (page, other_tab):
            expect(tab.locator("input[type=password]")).to_be_visible()
            kept = tab.evaluate("JSON.stringify([localStorage, sessionStorage])")
            assert TOKEN not in kept and "Not sent" not in kept
        page.evaluate("token => localStorage.setItem('specgui-owner', token)", TOKEN)  # however it came there
        log_in(page, "you", "second")
        expect(page.locator("#status .ready")).to_be_visible()
        other_tab.reload()
        for tab in (page, other_tab):
            expect(tab.locator("#role")).to_contain_text("You are a visitor")
            expect(tab.locator("#conversations")).to_contain_text("will be listed here")
            expect(tab.locator(MESSAGE)).to_have_value("")


def test_a_deleted_chat_is_gone_from_the_disk_with_its_files(visit, tiny, tmp_path):
    def holding(word):
        files = (path for folder in ("data", "uploads") for path in (tmp_path / folder).rglob("*") if path.is_file())
        return [path.name for path in files if word in path.read_bytes()]

    (tmp_path / "uploads").mkdir()
    (tmp_path / "notes.txt").write_text("The safe opens with quetzal. " * 20)
    with Server(tmp_path, "--model", tiny, *SHORT, env={"TMPDIR": str(tmp_path / "uploads")}) as server:
        page = visit(server)
        bring_in(page, tmp_path, [("user", "An imported axolotl"), ("assistant", "Yes")])
        upload(page, "#attach", tmp_path / "notes.txt")
        expect(page.locator("#files")).to_contain_text("notes.txt")
        say(page, "A typed pangolin")
        page.fill(MESSAGE, "An unsent okapi")
        wait_for_quiet(page)
        words = (b"quetzal", b"axolotl", b"pangolin", b"okapi")
        assert all(map(holding, words))
        press_in_list(page.locator(ENTRIES), "Delete")
        expect(page.locator(".welcome")).to_be_visible()
        assert not any(map(holding, words))


def test_the_controls_follow_each_models_own_defaults(visit, tiny, tmp_path):
    first = recommending(tiny, tmp_path / "first", temperature=1.5, top_k=5, top_p=0.5, min_p=0.2)
    second = recommending(tiny, tmp_path / "models/second", temperature=0.3, top_p=0.6, min_p=0.3)

    def showing(**values):
        for name, value in values.items():
            expect(control(page, name)).to_have_value(str(value))

    with Server(tmp_path, "--model", first, "--min-p", 0, "--models-dir", second.parent, *SHORT) as server:
        page = visit(server)
        showing(temperature=1.5, top_k=5, top_p=0.5, min_p=0)
        change(page, top_p=0.95)  # specgui's own default, but now a choice
        say(page, "Hello")
        assert (recipes(server)[0]["settings"]["top_k"], recipes(server)[0]["settings"]["top_p"]) == (5, 0.95)
        reload(page)
        expect(page.locator(REPLIES)).to_have_count(1)
        showing(temperature=1.5, top_k=5, top_p=0.95, min_p=0)
        choose(page, "#model", str(second))
        showing(temperature=0.3, top_k=0, top_p=0.95, min_p=0)
        page.select_option("#preset select", "Precise")
        showing(temperature=0.25, top_p=0.6, min_p=0.1)


def test_a_long_chat_is_cut_aloud_and_a_stored_reply_replays_as_it_was(visit, tiny, generator, tmp_path):
    """The reply is given the record that the first release made: no truncation, and penalties on the prompt too."""
    chat = [("user", "the fox " * 150), ("assistant", "One"), ("user", "the dog"), ("assistant", "Two")]
    with Server(tmp_path, "--model", tiny, "--context", 256, "--threads", 1) as server:
        page = visit(server)
        bring_in(page, tmp_path, chat)
        change(page, max_tokens=32, seed=1, frequency_penalty=2)
        today = say(page, "Hello there")
        expect(page.locator(REPLIES).last).to_contain_text("The oldest turn was left out")
        (recipe,) = filter(None, recipes(server))
        del recipe["settings"]["truncation"]
        recipe["settings"]["penalty_range"], recipe["figures"]["dropped_turns"] = 0, 2
        with closing(sqlite3.connect(tmp_path / "data/conversations.db")) as db, db:
            db.execute("UPDATE messages SET recipe = ? WHERE recipe != 'null'", [json.dumps(recipe)])
        expected = ask(generator, frequency_penalty=2, penalty_range=0).text
        for count in (2, 3):  # a replay can be replayed
            press(page.locator(REPLIES).last, "Replay")
            expect(page.locator(REPLIES).last).to_contain_text(f"{count} / {count}")
            expect(settled(page, 3)).to_contain_text("The 2 oldest turns were left out")
            assert recipes(server)[-1]["outcome"] != "unfinished"
            assert stored(server, "SELECT content FROM messages ORDER BY number")[-1] == expected != today
