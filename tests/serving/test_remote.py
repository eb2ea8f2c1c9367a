"""--remote: in front of specgui, of llama.cpp's server, and of servers that fail."""

import json
import re
import threading
import time
from contextlib import suppress

import pytest
from browsing import REPLIES, change, choose, control, press, raw, say, send, settled
from playwright.sync_api import expect
from rewriting import quantized, save_gguf
from servers import Server, api_server, call, hosting, llama_server, mock_server
from support import answers, ask, assert_all_slots_free, user
from tiny_models import smollm_folder

from specgui import Settings, SpecguiError, Text
from specgui.serving.remote import Remote

KEY = "the-remote-key"


def failing(how, asked=None):
    def respond(request):
        if request.path == "/v1/models":
            return request.answer(200, {"data": [{"id": name, "owned_by": "vllm"} for name in ("one", "two")]})
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if asked is not None:
            asked.append(body)
        if isinstance(how, int):
            return request.answer(how, {"error": {"message": f"No, {request.headers['Authorization']}"}})
        request.send_response(200)
        request.send_header("Content-Type", "text/event-stream")
        request.end_headers()
        request.wfile.write(b'data: {"choices": [{"index": 0, "delta": {"content": "So far"}}]}\n\n')
        request.wfile.write(b"data: {not json\n\n" * (how == "garbled"))
        return time.sleep(3 * (how == "silent"))

    return mock_server(respond)


def test_specgui_behind_gives_the_same_tokens_and_figures(generator):
    with api_server(hosting(generator), api_key=KEY) as port:
        remote = Remote(f"http://127.0.0.1:{port}", KEY, 30).open(None)
        settings = {"draft_tokens": 3, "top_logprobs": 2, "dry_multiplier": 1, "logit_bias": {5: 2}}
        near, far = ask(generator, **settings), ask(remote, **settings)
        assert (far.text, far.end.reason, remote.draft) == (near.text, near.end.reason, generator.draft)
        assert [(t.id, t.alternatives) for t in far.tokens] == [(t.id, t.alternatives) for t in near.tokens]
        assert far.stats.accepted == sum(token.origin != "target" for token in far.tokens) > 0
        assert remote.encode(user("Hi")) == generator.encode(user("Hi"))
        several = Settings(n=3, seed=2, max_tokens=9)
        assert len({tuple(a.text for a in answers(g.complete("fox", several))) for g in (remote, generator)}) == 1
        cancel = threading.Event()
        events = remote.chat(
            user("Hi"), Settings(max_tokens=10**6, ban_eos_token=True, truncation="auto"), cancel=cancel
        )
        next(events)
        cancel.set()
        assert list(events)[-1].reason == "cancelled"
        assert_all_slots_free(generator)
        with pytest.raises(SpecguiError, match="refused the key"):
            Remote(f"http://127.0.0.1:{port}/v1/", "wrong", 30).open(None)


@pytest.mark.parametrize(
    ("how", "kept", "cause"),
    [
        (429, "", r"busy \(429\)"),
        (400, "", "said: No, Bearer …"),
        (502, "", "said: No"),
        ("silent", "So far", "sent nothing for 0.5 s"),
        ("cut", "So far", "cut short"),
        ("garbled", "So far", "unreadable"),
    ],
)
def test_a_failure_is_explained_and_keeps_what_arrived(how, kept, cause):
    text = ""
    with failing(how) as url, pytest.raises(SpecguiError, match=cause) as raised:
        for event in Remote(url, KEY, 0.5).open("two").chat(user("Hi"), Settings()):
            text += event.text * isinstance(event, Text)
    assert text == kept and KEY not in str(raised.value) and url not in str(raised.value)


def test_only_settings_that_the_server_knows_are_sent():
    asked = []
    with failing(400, asked) as url, suppress(SpecguiError):
        ask(Remote(url, None, 5).open(None), ban_eos_token=True, mirostat=True)
    assert (asked[0]["ignore_eos"], asked[0]["top_k"], asked[0]["model"]) == (True, -1, "one")
    assert not {"mirostat", "speculation", "ban_eos_token"} & asked[0].keys()


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_another_servers_thinking_and_calls_arrive_and_count(key):
    calls = [
        {"id": "a", "function": {"name": "f", "arguments": '{"x"'}},
        {"function": {"name": "f", "arguments": ": 1}"}},
    ]
    deltas = [{key: "H"}, {key: "m"}, *({"tool_calls": [call]} for call in calls)]

    def respond(request):
        if request.path == "/v1/models":
            return request.answer(200, {"data": [{"id": "one"}]})
        choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
        stream = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        return request.answer(200, stream.encode(), Content_Type="text/event-stream")

    with mock_server(respond) as url:
        reply = ask(remote := Remote(url, None, 5).open(None), tools=[{"name": "f"}])
    assert (reply.reasoning, reply.calls, reply.end.reason) == ("Hm", [("f", {"x": 1})], "tool_calls")
    assert reply.stats.completion_tokens == 4
    with pytest.raises(SpecguiError, match="cannot enforce regex"):
        ask(remote, regex="a")


def test_vllm_is_asked_in_its_own_words():
    asked, begun = [], [*user("Hi"), {"role": "assistant", "content": "So", "reasoning": "Hm"}]
    settings = {"choice": ["So far"], "reasoning_effort": "none", "reasoning_budget": 5}
    with failing(400, asked) as url:
        for messages, chosen in ((begun, settings), (user("Hi"), {"response_format": {"type": "null"}})):
            with suppress(SpecguiError):
                ask(Remote(url, None, 5).open(None), messages, **chosen)
    expected = {
        "continue_final_message": True,
        "add_generation_prompt": False,
        "structured_outputs": {"choice": ["So far"]},
        "chat_template_kwargs": {"enable_thinking": False},
        "thinking_token_budget": 5,
    }
    assert expected.items() <= asked[0].items() and asked[0]["messages"][-1]["reasoning_content"] == "Hm"
    assert asked[1]["response_format"]["json_schema"]["schema"] == {"type": "null"}
    assert not asked[1].keys() & {*expected, "tool_choice", "reasoning_effort"}


@pytest.mark.slow
def test_the_page_in_front_of_specgui_has_the_lens_and_the_race(visit, generator, tmp_path):
    with (
        api_server(hosting(generator), api_key=KEY) as port,
        Server(tmp_path, "--remote", f"http://127.0.0.1:{port}", "--remote-key", KEY) as server,
    ):
        page = visit(server)
        change(page, seed=1, max_tokens=32, draft_tokens=3, top_k=5)
        say(page, "Hello there")
        press(page, "Lens")
        expect(page.locator(f"{REPLIES} .tokens .draft").first).to_be_attached()
        press(page, "Race")
        expect(page.locator(".verdict")).to_contain_text("The texts are identical.")
        relayed = call(f"{server.url}/v1/chat/completions", {"messages": user("Hi"), "seed": 1, "max_tokens": 32})[1]
        assert relayed["choices"][0]["message"]["content"] == ask(generator, "Hi").text
        seen = page.content() + json.dumps(call(f"{server.url}/config")[1]) + server.log.read_text()
        assert KEY not in seen and f":{port}" not in seen


@pytest.mark.slow
def test_the_page_in_front_of_llama_server(visit, tmp_path):
    file = quantized(save_gguf(smollm_folder(), tmp_path / "smollm.gguf"), "Q8_0")
    with llama_server(file) as url, Server(tmp_path, "--remote", url, "--temperature", 0, "--max-tokens", 12) as server:
        page = visit(server)
        assert "Paris" in say(page, "What is the capital of France?")
        expect(page.locator("#status")).to_contain_text(file.name)
        expect(page.locator("#stats")).to_contain_text(re.compile(r"[1-9][\d.]* tokens/s"))
        expect(page.get_by_role("button", name=re.compile("Race|Lens"))).to_have_count(0)
        for disabled in (page.locator("#speculate input"), control(page, "draft_tokens")):
            expect(disabled).to_be_disabled()
        expect(page.locator("#setting-draft_tokens")).to_contain_text("is not specgui")
        expect(control(page, "min_p")).to_be_enabled()


@pytest.mark.slow
def test_the_page_lists_the_servers_models_and_keeps_a_reply_cut_short(visit, tmp_path):
    asked = []
    with failing("cut", asked) as url, Server(tmp_path, "--remote", url) as server:
        page = visit(server)
        choose(page, "#model", "two")
        expect(page.locator("#status .ready b")).to_have_text("two")
        send(page, "Hello")
        expect(page.locator("#chat .alert")).to_contain_text("cut short")
        assert raw(settled(page, 1)) == "So far" and asked[0]["model"] == "two"
