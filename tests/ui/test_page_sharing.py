"""The page with an owner and visitors, and the Models tab, in Chromium."""

import re
import signal
import urllib.request
import uuid
from fnmatch import fnmatchcase

import gradio
import gradio_client
import openai
import pytest
from browsing import QUESTIONS, change, choose, press, recipes, say, send, stored, wait_for_quiet
from draft_heads import Eagle
from mock_hub import files_of, mock_hub, padded
from playwright.sync_api import expect
from rewriting import save_gguf
from servers import Server, call, mock_server, status_of
from support import ROOT, ask, user
from tiny_models import copy_with, save_adapter, save_llama, save_tokenizer

from specgui.ui.gradio_internals import OPEN_ROUTES

pytestmark = pytest.mark.slow

TOKEN = "the-owners-token"


@pytest.fixture(scope="module")
def server(tiny, tiny_draft, tmp_path_factory):
    flags = ["--model", tiny, "--public", "--visitor-models", tiny, "--visitor-models", tiny_draft, "--threads", 1]
    flags += ["--visitor-max-tokens", 100, "--visitor-requests", 1000, "--max-tokens", 8, "--ban-eos-token"]
    with Server(tmp_path_factory.mktemp("server"), *flags, env={"SPECGUI_OWNER_TOKEN": TOKEN}) as running:
        yield running


def run_handler(server, handler, values, event=None):
    """Through Gradio's queue, as a page would but with no page. Returns all that is sent back."""
    session = uuid.uuid4().hex
    request = {"fn_index": handler["id"], "data": values, "event_data": event, "session_hash": session}
    assert call(f"{server.url}/gradio_api/queue/join", request)[0] == 200
    with urllib.request.urlopen(f"{server.url}/gradio_api/queue/data?session_hash={session}", timeout=60) as stream:
        return stream.read().decode()


def handlers_of(server):
    """Each, with the usual values of its inputs and the names of the elements that trigger it."""
    config = call(f"{server.url}/config")[1]
    props = {component["id"]: component["props"] for component in config["components"]}
    for handler in config["dependencies"]:
        triggers = {props.get(target, {}).get("elem_id") for target, _ in handler["targets"]}
        yield handler, [props[key].get("value") for key in handler["inputs"]], triggers


def test_an_owner_and_visitors_are_kept_apart(visit, server, tiny, tiny_draft):
    owner, visitor, other = visit(server, suffix=f"/#owner={TOKEN}"), visit(server), visit(server)
    assert TOKEN not in owner.url + server.log.read_text()
    for page, text in ((owner, "The owner's"), (visitor, "A visitor's")):
        say(page, text)
        wait_for_quiet(page)
        page.reload()
        expect(page.locator("#conversations li")).to_have_text([re.compile(text)])
    expect(owner.get_by_role("tab", name="Models")).to_be_visible()
    expect(visitor.locator("#role")).to_contain_text("You are a visitor")
    expect(visitor.get_by_role("tab", name="Models")).to_be_hidden()
    expect(visitor.locator("#draft input")).to_be_disabled()
    for key in stored(server, "SELECT id FROM conversations"):  # knowing a chat's id does not open it
        other.evaluate("key => sessionStorage.setItem('specgui-conversation', key)", key)
        wait_for_quiet(other)
        other.reload()
        expect(other.locator(".welcome")).to_be_visible()
    visitor.check("#lens input")
    visitor.click("#race")
    expect(visitor.locator(".verdict")).to_contain_text("The texts are identical.")
    change(visitor, max_tokens=101)
    send(visitor, "More")
    expect(visitor.locator("#alert")).to_contain_text("the limit here is 100")
    choose(visitor, "#model", str(tiny_draft))
    expect(visitor.locator("#status .ready b")).to_have_text(tiny_draft.name)
    say(owner, "Who is it now?")
    expect(owner.locator("#status .ready b")).to_have_text(tiny_draft.name)
    choose(owner, "#model", str(tiny))
    expect(owner.locator("#status .ready b")).to_have_text(tiny.name)


def test_every_owners_handler_refuses_a_visitor_who_calls_it_directly(server, tiny, tmp_path):
    before, refused, other = call(f"{server.url}/v1/models")[1], set(), str(copy_with(tiny, tmp_path))
    for handler, values, triggers in handlers_of(server):
        if handler["api_name"].startswith("owner_") or "model" in triggers:
            given = [other] if triggers & {"model", "draft"} else values
            assert "Only the owner can" in run_handler(server, handler, given, {"action": "load", "id": other})
            refused.add(handler["api_name"].removeprefix("owner_"))
    assert refused > {"load", "download", "unload", "cancel", "model_row", "draft", "save_preset", "delete_preset"}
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
    assert all(any(fnmatchcase(path, route) for path in paths) for route in OPEN_ROUTES)


def test_no_file_is_served_read_or_fetched_for_a_visitor(server, tmp_path):
    (tmp_path / "private.yaml").write_text("a private thing")
    for path in (server.folder / "data/conversations.db", tmp_path / "private.yaml", "app.py"):
        assert status_of(f"{server.url}/gradio_api/file={path}") == 403
    asked = []
    with mock_server(lambda request: asked.append(request.path)) as elsewhere:
        handler, _, _ = next(found for found in handlers_of(server) if "preset-file" in found[2])
        file = {"path": f"{elsewhere}/a.yaml", "meta": {"_type": "gradio.FileData"}}
        assert "Upload it." in run_handler(server, handler, [file])
        for meta in (file, {}):
            answer = run_handler(server, handler, [meta | {"path": str(tmp_path / "private.yaml")}])
            assert "Upload it." in answer
    assert not asked and status_of(f"{server.url}/gradio_api/upload", data=bytes(11 << 20)) == 413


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
                page.fill("input[type=text]", name)
                page.fill("input[type=password]", password)
                press(page, "Login")
                expect(page.locator("#status .ready")).to_be_visible()
                expect(page.get_by_role("tab", name="Models")).to_be_visible(visible=name == "me")
            cookie = {"Cookie": "; ".join(f"{c['name']}={c['value']}" for c in mine.cookies()), "Origin": server.url}
            for site, status in (("same-origin", 200), ("cross-site", 401)):
                assert call(f"{server.url}/v1/lora/unload", {}, Sec_Fetch_Site=site, **cookie)[0] == status
            change(page, max_tokens=8000, ban_eos_token=True, logit_bias='"70": 100')
            send(page, "Go")
            expect(page.locator("#live .text")).to_contain_text("ddd")
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(30) == 0
    (recipe,), (text,) = recipes(server), stored(server, "SELECT content FROM messages WHERE role = 'assistant'")
    assert recipe["outcome"] == "cancelled" and len(text) == recipe["figures"]["completion_tokens"]


def test_a_tab_left_open_goes_on_after_a_restart(visit, tiny, tmp_path):
    with Server(tmp_path, "--model", tiny, "--max-tokens", 4, "--ban-eos-token") as server:
        page = visit(server, strict=False)
        say(page, "One")
        # Gradio reloads a page whose stream is broken off, which would be an easier case.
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
        page.on("dialog", lambda dialog: dialog.accept(re.search(r"#owner=(\S+)", log)[1]))
        wait_for_quiet(page)
        press(page, "I am the owner")
        expect(page.locator("#role")).to_contain_text("You are the owner")
        say(page, "Hello")


def test_the_models_tab(visit, tiny, tmp_path):
    folder = tmp_path / "models"
    save_llama(folder / "us/small", num_hidden_layers=1)
    save_tokenizer(save_llama(folder / "foreign", num_hidden_layers=1), corpus="quite other words were seen here " * 3)
    copy_with(tiny, folder / "broken", intermediate_size=96)
    save_gguf(tiny, folder / "tiny-F32.gguf")
    head = Eagle(tiny, eagle_aux_hidden_state_layer_ids=[0, 1]).save(folder / "eagle")
    copy_with(head, folder / "other", target_hidden_size=4096)
    adapter = save_adapter(tiny, tmp_path / "adapter")
    with (
        mock_hub({"us/large@main": padded(files_of(tiny), 60)}, tmp_path / "home") as hub,
        Server(tmp_path, "--model", tiny, "--models-dir", folder, "--threads", 1, env=hub.env) as server,
    ):
        page = visit(server)
        page.click("#draft input")
        usable = ("small (same tokenizer)", "foreign (another tokenizer)", "eagle (EAGLE-3 head)")
        for label in (*usable, "(cannot be read)", "(no smaller than the model)", "(a head for another model)"):
            expect(page.get_by_role("option").filter(has_text=label)).to_have_count(1)
        first = page.get_by_role("option").all_inner_texts()[3:6]  # after auto, none and self
        assert all(label in "".join(first) for label in usable)
        page.keyboard.press("Escape")
        page.get_by_role("tab", name="Models").click()
        rows, status = page.locator("#model-table tr"), page.locator("#status")
        expect(rows.filter(has_text="eagle")).to_have_count(0)
        expect(rows.filter(has_text="broken")).to_contain_text("do not fit their config")
        expect(rows.filter(has_text="tiny-F32")).to_contain_text(re.compile("GGUF F32.*GB, fits"))

        hub.flowing.clear()
        page.fill("#model-name input", "us/large")
        page.click("#model-download")
        expect(status).to_contain_text("Downloading us/large")
        page.click("#model-cancel")
        expect(status).to_contain_text("Cancelled")
        hub.flowing.set()
        page.click("#model-download")
        press(rows.filter(has_text="large"), "Options")
        expect(page.locator("#model-name input")).to_have_value("us/large")
        page.fill("#option-context input", "300")
        page.fill("#option-lora textarea", f"{adapter}:0.5")
        choose(page, "#option-chat_format", "chatml")
        page.click("#model-load")
        expect(status).to_contain_text("large draft: none · LoRA: adapter:0.5")
        press(rows.filter(has_text="tiny-F32"), "Load")
        expect(status.locator(".ready")).to_have_text("tiny-F32.gguf draft: none")
        page.click("#model-unload")
        expect(status).to_contain_text("No model is loaded")
        press(rows.filter(has_text="large"), "Load")
        expect(status).to_contain_text("LoRA: adapter:0.5")
        assert call(f"{server.url}/v1/models")[1]["data"][0]["max_model_len"] == 300
