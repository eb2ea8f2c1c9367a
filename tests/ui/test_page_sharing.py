"""The page with an owner and visitors, in Chromium."""

import re
import signal
import urllib.request
import uuid
from fnmatch import fnmatchcase

import gradio
import gradio_client
import openai
import pytest
from browsing import (
    ENTRIES,
    LIVE,
    QUESTIONS,
    answer_dialog,
    change,
    choose,
    log_in,
    press,
    recipes,
    reload,
    say,
    send,
    stored,
    wait_for_quiet,
)
from playwright.sync_api import expect
from servers import Server, call, mock_server, status_of
from support import ROOT, ask, user
from tiny_models import copy_with

from specgui.ui import gradio_internals
from specgui.ui.actions import FOR_THE_OWNER
from specgui.ui.launch import OPEN_ROUTES

pytestmark = pytest.mark.slow

TOKEN = "the-owners-token"


@pytest.fixture(scope="module")
def server(tiny, tiny_draft, tmp_path_factory):
    flags = ["--model", tiny, "--public", "--visitor-models", tiny_draft, "--threads", 1]
    flags += ["--visitor-max-tokens", 100, "--visitor-requests", 1000, "--max-tokens", 8, "--ban-eos-token"]
    with Server(tmp_path_factory.mktemp("server"), *flags, env={"SPECGUI_OWNER_TOKEN": TOKEN}) as running:
        yield running


def run_handler(server, name, values, event=None):
    """Through Gradio's queue, as a page would but with no page. Returns all that is sent back."""
    (handler,) = (found for found in call(f"{server.url}/config")[1]["dependencies"] if found["api_name"] == name)
    session = uuid.uuid4().hex
    request = {"fn_index": handler["id"], "data": values, "event_data": event, "session_hash": session}
    assert call(f"{server.url}/gradio_api/queue/join", request)[0] == 200
    with urllib.request.urlopen(f"{server.url}/gradio_api/queue/data?session_hash={session}", timeout=60) as stream:
        return stream.read().decode()


def test_an_owner_and_visitors_are_kept_apart(visit, server, tiny, tiny_draft):
    owner, visitor, other = visit(server, suffix=f"/#owner={TOKEN}"), visit(server), visit(server)
    assert TOKEN not in owner.url + server.log.read_text()
    for page, text in ((owner, "The owner's"), (visitor, "A visitor's")):
        say(page, text)
        reload(page)
        expect(page.locator(ENTRIES)).to_have_text([re.compile(text)])
    expect(owner.get_by_role("tab", name="Models")).to_be_visible()
    expect(visitor.locator("#role")).to_contain_text("You are a visitor")
    expect(visitor.get_by_role("tab", name="Models")).to_be_hidden()
    expect(visitor.locator("#draft input")).not_to_be_editable()
    for key in stored(server, "SELECT id FROM conversations"):  # knowing a chat's id does not open it
        other.goto(f"{server.url}/?chat={key}")
        expect(other.locator("#alert")).to_contain_text("not yours")
        expect(other.locator(".welcome")).to_be_visible()
    press(visitor, "Lens")
    press(visitor, "Race")
    expect(visitor.locator(".verdict")).to_contain_text("The texts are identical.")
    change(visitor, max_tokens=101)
    send(visitor, "More")
    expect(visitor.locator("#alert")).to_contain_text("the limit here is 100")
    choose(visitor, "#model", str(tiny_draft))
    expect(visitor.locator("#status .ready b")).to_have_text(tiny_draft.name)
    say(owner, "Who is it now?")
    expect(owner.locator("#status .ready b")).to_have_text(tiny_draft.name)
    choose(visitor, "#model", str(tiny))  # the first, which no flag names for visitors
    expect(owner.locator("#status .ready b")).to_have_text(tiny.name)


def test_every_owners_action_refuses_a_visitor_who_calls_it_directly(server, tiny, tmp_path):
    before, other = call(f"{server.url}/v1/models")[1], str(copy_with(tiny, tmp_path))
    changing = "load load-typed download unload cancel-load remove search draft save-preset delete-preset"
    for action in {*changing.split(), *FOR_THE_OWNER, "model"}:
        asked = {"action": action, "id": other, "text": other, "confirmed": True}
        assert "Only the owner can" in run_handler(server, "act", [], asked), action
    assert call(f"{server.url}/v1/models")[1] == before and not (server.folder / "data/presets").exists()


def test_only_listed_routes_of_gradios_are_open(server):
    from gradio.routes import App

    with gradio.Blocks() as blocks:
        gradio.Textbox()
    listed = App.create_app(blocks).openapi()["paths"]
    paths = {re.sub(r"{.*?}", "x", path).rstrip("/") or "/" for path in [*listed, "/added", "/gradio_api/added"]}
    closed = {path for path in paths if not any(fnmatchcase(path, route) for route in OPEN_ROUTES)}
    assert closed > {"/added", "/gradio_api/added", "/gradio_api/file=x", "/gradio_api/proxy=x", "/monitoring"}
    assert {status_of(server.url + path) for path in closed} == {403}
    assert "/gradio_api/upload" in closed
    assert all(any(fnmatchcase(path, route) for path in paths) for route in gradio_internals.OPEN_ROUTES)


def test_no_file_is_served_read_or_fetched_for_a_visitor(server, tmp_path):
    (tmp_path / "private.yaml").write_text("a private thing")
    for path in (server.folder / "data/conversations.db", tmp_path / "private.yaml", "app.py"):
        assert status_of(f"{server.url}/gradio_api/file={path}") == 403
    asked = []
    with mock_server(lambda request: asked.append(request.path)) as elsewhere:
        for path in (f"{elsewhere}/a.yaml", str(tmp_path / "private.yaml")):
            file = {"path": path, "meta": {"_type": "gradio.FileData"}}
            assert "No file can be named" in run_handler(server, "chat", ["Hi", [file], {}])
    assert not asked and status_of(f"{server.url}/page/upload", data=bytes(11 << 20)) == 413
    assert status_of(f"{server.url}/page/export?kind=all") == 403  # as a link or an image on another site would ask


def test_the_openai_and_gradio_clients(server, generator):
    expected = ask(generator, max_tokens=12, ban_eos_token=True).text
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chunks = client.chat.completions.create(
        model="", messages=user("Hello there"), seed=1, max_tokens=12, stream=True, extra_body={"ban_eos_token": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    gradio = gradio_client.Client(server.url, verbose=False, analytics_enabled=False)
    settings = {"seed": 1, "max_tokens": 12, "ban_eos_token": True}
    assert gradio.predict("Hello there", settings=settings, api_name="/chat") == expected
    with pytest.raises(gradio_client.exceptions.AppError, match="limit here is 100"):
        gradio.predict("Hello there", settings={"max_tokens": 101}, api_name="/chat")


def test_logins_a_restart_and_sigterm(browser, tiny, tmp_path):
    with Server(
        tmp_path, "--model", tiny, "--auth", "me:first", "--auth", "you:second", "--public", "--threads", 1
    ) as server:
        assert [status_of(f"{server.url}/{path}") for path in ("config", "v1/models", "health")] == [401, 401, 200]
        assert status_of(f"{server.url}/gradio_api/queue/join", data=b"{}") == 401
        with browser.new_context() as theirs, browser.new_context() as mine:
            pages = [theirs.new_page(), mine.new_page()]
            for page, (name, password) in zip(pages, (("you", "second"), ("me", "first")), strict=True):
                page.goto(server.url)
                log_in(page, name, password)
                expect(page.locator("#status .ready")).to_be_visible()
                expect(page.get_by_role("tab", name="Models")).to_be_visible(visible=name == "me")
            cookie = {"Cookie": "; ".join(f"{c['name']}={c['value']}" for c in mine.cookies()), "Origin": server.url}
            for site, status in (("same-origin", 200), ("cross-site", 401)):
                assert call(f"{server.url}/v1/lora/unload", {}, Sec_Fetch_Site=site, **cookie)[0] == status
            change(page, max_tokens=8000, ban_eos_token=True, logit_bias='"70": 100')
            send(page, "Go")
            expect(page.locator(f"{LIVE} .text")).to_contain_text("ddd")
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(30) == 0
            expect(page.locator("#offline")).to_be_visible()
            server.start()
            expect(page.locator("#chat .alert")).to_contain_text("cut short")
            expect(page.locator("#offline")).to_be_hidden()
            expect(page.locator("#role")).to_contain_text("You are the owner")
            script = gradio_client.Client(server.url, auth=("you", "second"), verbose=False, analytics_enabled=False)
            assert script.predict("Hi", settings={"max_tokens": 4, "ban_eos_token": True, "seed": 1}, api_name="/chat")
            page.goto(f"{server.url}/logout")
            assert call(f"{server.url}/config", **cookie)[0] == 401  # a copy of the cookie is of no more use
    (recipe,), (text,) = recipes(server), stored(server, "SELECT content FROM messages WHERE role = 'assistant'")
    assert recipe["outcome"] == "cancelled" and len(text) == recipe["figures"]["completion_tokens"]


def test_a_tab_left_open_goes_on_after_a_restart(visit, tiny, tmp_path):
    with Server(tmp_path, "--model", tiny, "--max-tokens", 4, "--ban-eos-token") as server:
        page = visit(server, strict=False)
        say(page, "One")
        wait_for_quiet(page)
        server.kill()
        server.start()
        say(page, "Two")
        expect(page.locator(QUESTIONS)).to_have_text(["One", "Two"])


@pytest.mark.parametrize("works", [True, False])
def test_a_share_link_or_its_failure(visit, tiny, tmp_path, works):
    """The tunnel is replaced, so that no link is opened."""
    outcome = "'https://link.example'" if works else "1 / 0"
    script = f"import gradio.networking\ngradio.networking.setup_tunnel = lambda **_: {outcome}\n"
    (tmp_path / "app.py").write_text(script + (ROOT / "app.py").read_text())
    with Server(tmp_path, "--model", tiny, "--share", "--max-tokens", 4, "--ban-eos-token", cwd=tmp_path) as server:
        log, page = server.log.read_text(), visit(server)
        assert ("Share this link" in log, "could not be opened" in log) == (works, not works)
        expect(page.locator("#role")).to_contain_text("You are a visitor")
        expect(page.locator("#role svg")).to_have_count(int(works))
        press(page, "I am the owner")
        answer_dialog(page, re.search(r"#owner=(\S+)", log)[1])
        expect(page.locator("#role")).to_contain_text("You are the owner")
        say(page, "Hello")
