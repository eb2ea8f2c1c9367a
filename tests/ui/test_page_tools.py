"""Thinking, JSON, tools and other origins, in Chromium. The page stands in front of a model that follows a script."""

import json
import re
import sys
import threading

import pytest
from browsing import REPLIES, change, control, press, raw, recipes, reload, say, send, settled, stored
from dialects import DIALECTS, HERMES
from playwright.sync_api import expect
from servers import Server, call, mock_server, serving, status_of
from support import ROOT, eventually, script

from specgui.runtime.output import OutputProcessor
from specgui.ui.calls import DENIED, MOST_ROUNDS

pytestmark = pytest.mark.slow

TOKEN = "the-owners-token"
THOUGHT, CALLING = DIALECTS["Hermes"].thinking, DIALECTS["Hermes"].reply


@pytest.fixture(scope="module")
def server(thinker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    command = f'"{sys.executable}" "{ROOT / "tests/mcp_server.py"}" "{folder / "calls"}"'
    with (
        serving(thinker) as url,
        Server(folder, "--remote", url, "--mcp", command, "--public", "--owner-token", TOKEN) as server,
    ):
        eventually(lambda: "has these tools" in server.log.read_text(), 120)
        yield server


@pytest.fixture
def page(server, visit):
    (server.folder / "calls").write_text("")
    return visit(server, suffix=f"/#owner={TOKEN}")


def cities(server):
    return (server.folder / "calls").read_text("utf-8").split()


def test_thinking_streams_in_a_fold_and_can_be_switched_off(server, page, thinker, monkeypatch):
    script(monkeypatch, thinker, "<think>\n<i>Weigh</i> it up at length.\n</think>\n\nDone.", "Quick.")
    go_on, on_token = threading.Event(), OutputProcessor.on_token
    monkeypatch.setattr(
        OutputProcessor, "on_token", lambda self, d: (self._count < 22 or go_on.wait(60)) and on_token(self, d)
    )
    send(page, "Hi")
    expect(page.locator(".live .thought[open]")).to_contain_text(re.compile("Thinking….*<i>Weigh", re.DOTALL))
    go_on.set()
    reply = settled(page, 1)
    expect(reply.locator(".thought:not([open]) summary")).to_have_text(re.compile(r"Thought for \d+ s"))
    assert (
        raw(reply) == "Done."
        and stored(server, "SELECT reasoning FROM messages")[-1] == "<i>Weigh</i> it up at length."
    )
    page.uncheck("#think input")
    expect(control(page, "reasoning_effort")).to_have_value("none")
    assert say(page, "Again") == "Quick." and recipes(server)[-1]["settings"]["reasoning_effort"] == "none"
    reload(page)
    expect(page.locator(REPLIES)).to_have_count(2)
    expect(page.locator("#think input")).not_to_be_checked()


def test_each_call_waits_for_allow_and_shows_its_result(server, page, thinker, monkeypatch):
    script(monkeypatch, thinker, THOUGHT + CALLING, "Take a coat.")
    say(page, "Weather?")
    expect(page.locator(".call")).to_contain_text([re.compile(r'weather.*"Zü\\"rich"', re.DOTALL), "Rome"])
    reload(page)  # nothing is lost, and nothing runs
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".approval")).to_have_count(2)
    assert not cities(server)
    other.evaluate("window.stale = document.querySelectorAll('[data-action=allow]')[1]")
    press(page.locator(".call").last, "Allow")
    expect(page.locator(".result pre")).to_have_text("<b>Rain</b> in Rome for 1")
    expect(other.locator(".approval")).to_have_count(1)
    other.evaluate("document.body.appendChild(stale).click()")  # as if it had been pressed in the same instant
    expect(other.locator("#alert")).to_contain_text("answered already")
    press(page.locator(".call").first, "Deny")
    assert raw(settled(page, 2)) == "Take a coat." and cities(server) == ["Rome"]
    press(page.locator(REPLIES).last, "Show the exact prompt")
    expect(page.locator(".prompt")).to_contain_text(re.compile(f"forecast.*{DENIED}.*Rain</b> in Rome", re.DOTALL))


def test_rounds_are_bounded_and_a_slow_call_can_be_stopped(server, page, thinker, monkeypatch):
    script(monkeypatch, thinker, *(HERMES % ("weather", json.dumps({"city": city})) for city in ("Slow", "Oslo")))
    say(page, "First")
    press(page, "Allow")
    expect(page.locator("#chat")).to_contain_text("Running weather")
    page.click("#stop")
    expect(page.locator(".result")).to_contain_text("stopped this call")
    say(page, "Second")
    for round_ in range(MOST_ROUNDS):
        press(page, "Allow")
        expect(page.locator(".result")).to_have_count(2 + round_)
        settled(page, 3 + round_)
    expect(page.locator(REPLIES).last).to_contain_text("given no tools this time")
    expect(page.locator(".approval")).to_have_count(0)
    assert cities(server).count("Oslo") == MOST_ROUNDS


def test_a_required_call_does_not_hold_up_what_has_no_tools(page):
    change(page, tool_choice="required", max_tokens=4, ban_eos_token=True)
    press(page, "Watch a race")
    expect(page.locator(".verdict")).to_contain_text("The texts are identical.")
    page.get_by_role("tab", name="Notebook").click()
    page.fill("#notebook textarea", "Once")
    page.click("#notebook-go")
    expect(page.locator("#notebook-stats")).to_contain_text("tokens/s")


def test_a_visitor_gets_no_tools_even_by_naming_one(server, visit, thinker, monkeypatch):
    (server.folder / "calls").write_text("")
    script(monkeypatch, thinker, CALLING)
    page = visit(server)
    say(page, "Weather?")
    assert not recipes(server)[-1]["settings"]["tools"]
    expect(page.locator("#tools")).to_be_hidden()
    change(page, tools='{"name": "weather", "parameters": {"type": "object"}}')
    say(page, "And now?")
    expect(page.locator(".approval").first).to_contain_text("Nothing here runs this tool")
    page.evaluate("Object.assign(document.querySelector('[data-action=deny]').dataset, {action: 'allow'})")
    press(page, "Deny")
    expect(page.locator("#alert")).to_contain_text("Only the owner can run tools")
    assert not cities(server)


def test_a_schema_is_checked_as_it_is_typed_and_the_reply_is_json(visit, tiny, tmp_path):
    with Server(tmp_path, "--model", tiny, "--threads", 1) as server:
        page = visit(server)
        for typed, verdict in (
            ('{"type": ', "not valid JSON"),
            ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
            ('{"const": {"tag": "<i>*a*"}}', "can be enforced"),
        ):
            control(page, "response_format").fill(typed)
            expect(page.locator("#setting-response_format")).to_contain_text(verdict)
        assert say(page, "Hi") == '{"tag": "<i>*a*"}'
        assert page.text_content(f"{REPLIES} pre") == '{\n  "tag": "<i>*a*"\n}\n'
        expect(page.locator("#think")).to_be_hidden()
        press(page, "Lens")
        expect(page.locator(f"{REPLIES} .tokens .grammar").first).to_be_visible()


def test_only_an_allowed_origin_gets_the_api_and_the_preflight_agrees(browser, tiny, tmp_path):
    ask = """async (url) => {
        const options = {method: "POST", headers: {"Content-Type": "application/json", "Authorization": "Bearer x"}};
        const body = JSON.stringify({prompt: "Hi", max_tokens: 1, flavour: 1});
        const outcome = (response) => [response.status, response.headers.has("x-specgui-notice")];
        return fetch(url, {...options, body}).then(outcome, () => "refused");
    }"""
    blank = lambda request: request.answer(200, b"", Content_Type="text/html")  # noqa: E731
    with mock_server(blank) as friend, mock_server(blank) as stranger, browser.new_context() as context:
        flags = "--model", tiny, "--threads", 1, "--allow-origin", friend, "--allow-host", "Box.internal"
        with Server(tmp_path, *flags) as server:
            page, api = context.new_page(), f"{server.url}/v1/completions"
            for origin, outcome in ((stranger, "refused"), (friend, [200, True])):
                page.goto(origin)
                assert page.evaluate(ask, api) == outcome
                preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                assert (
                    status_of(api, method="OPTIONS", headers=preflight)
                    == call(api, {"prompt": "Hi", "max_tokens": 1}, Origin=origin)[0]
                )
            assert page.evaluate(ask, f"{server.url}/gradio_api/queue/join") == "refused"
            assert call(f"{server.url}/config", Origin=friend)[0] == 403
            assert [call(f"{server.url}/health", Host=host)[0] for host in ("box.internal:1", "other.internal")] == [
                200,
                403,
            ]
