"""Owners, visitors, keys and limits, through the API."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import OWNER, PUBLIC, api_server, basic, call, serving, status_of
from support import answers, ask, assert_all_slots_free, engine_of, eventually, user
from tiny_models import save_adapter

from specgui import Progress, Settings
from specgui.api.routes import routes
from specgui.runtime import runner
from specgui.serving.access import Access
from specgui.serving.host import ModelHost
from specgui.settings import ModelOptions, ServerOptions
from specgui.system.memory import return_memory

CHAT = {"messages": user("Hello there"), "max_tokens": 4}
ENDLESS = CHAT | {"stream": True, "max_tokens": 10**6, "ban_eos_token": True, "truncation": "auto"}
FOR_VISITORS = {
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/token/encode",
    "/v1/token/decode",
    "/v1/models",
    "/v1/models/{name:path}",
    "/v1/{rest:path}",
    "/health",
}


def begin_reply(url, body):
    connection, data = (
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60),
        json.dumps(body).encode(),
    )
    connection.sendall(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return connection


@pytest.mark.parametrize(
    ("options", "variables", "is_owner"),
    [
        ({}, {}, True),
        ({"host": "::1"}, {}, True),
        ({"share": True}, {}, False),
        ({"host": "0.0.0.0"}, {}, False),
        ({}, {"SPACE_ID": "us/chat"}, False),
    ],
)
def test_a_loopback_peer_is_the_owner_only_of_a_private_server(monkeypatch, options, variables, is_owner):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    access = Access(ServerOptions(**options))
    assert access.identify({}, "127.0.0.1", None).is_owner == is_owner
    assert access.identify({"x-specgui-owner": "a wrong one"}, "127.0.0.1", None).is_owner == is_owner
    assert access.identify({"x-specgui-owner": access.owner_token}, "127.0.0.1", None).is_owner


def test_every_other_route_is_refused_to_a_visitor(generator, tiny):
    theirs = [route for route in routes(None) if route.path not in FOR_VISITORS]
    with serving(generator, **PUBLIC) as url:
        for route in theirs:
            body = {"model": str(tiny), "lora": [str(tiny)]} if "POST" in route.methods else None
            status, answer = call(url + route.path, body, Authorization="Bearer a-guess")
            assert status == 403 and "Only the owner" in answer["error"]["message"], route.path
        assert len(theirs) == 5 and call(f"{url}/v1/chat/completions", CHAT)[0] == 200


@pytest.mark.parametrize(
    ("options", "right"),
    [({"api_key": "sesame"}, {"Authorization": "Bearer sesame"}), ({"auth": ["me:a:b", "you:c"]}, basic("you:c"))],
)
def test_a_key_or_login_covers_every_route_but_health(generator, options, right):
    with serving(generator, **options) as url:
        for route in routes(None):
            for wrong in ({}, {"Authorization": "Bearer sesam"}, basic("me:c"), {"Authorization": "Basic ?"}):
                status, _ = call(url + route.path, {} if "GET" not in route.methods else None, **wrong)
                assert status == (200 if route.path == "/health" else 401), route.path
        assert call(f"{url}/v1/chat/completions", CHAT, **right)[0] == call(f"{url}/metrics", **right)[0] == 200
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()


def test_only_the_first_login_is_the_owners():
    access = Access(ServerOptions(auth=["me:a:b", "you:c"]))
    callers = [
        access.identify({"authorization": basic(login)["Authorization"]}, "::1", None) for login in ("me:a:b", "you:c")
    ]
    assert [caller.is_owner for caller in callers] == [True, False]


def test_a_visitors_limits(generator):
    limits = {"visitor_max_tokens": 10**6, "visitor_replies": 2, "visitor_requests": 4}
    with serving(generator, **PUBLIC, **limits) as url:
        chat = f"{url}/v1/chat/completions"
        for excess in ({"max_tokens": 10**6 + 1}, {"n": 3}):
            assert call(chat, CHAT | excess)[0] == 422
        assert call(chat, CHAT | {"n": 3}, **OWNER)[0] == 200
        with begin_reply(url, ENDLESS | {"n": 2}):
            eventually(lambda: engine_of(generator).replies)
            status, answer = call(chat, CHAT)
            assert status == 429 and "2 replies at once" in answer["error"]["message"]
        assert_all_slots_free(generator)
        assert [call(chat, CHAT)[0] for _ in range(4)] == [200, 200, 200, 429]
        assert call(chat, CHAT, X_Forwarded_For="8.8.8.8")[0] == call(chat, CHAT, **OWNER)[0] == 200
        assert status_of(chat, data=iter([b" " * (1 << 20)] * 8 + [b"{}"])) == 413  # with no length declared


def test_the_queue_is_bounded_and_tells_ones_place(generator, monkeypatch):
    monkeypatch.setattr(runner, "MOST_REPLIES", 66)
    endless = Settings(max_tokens=10**6, ban_eos_token=True, truncation="auto", n=32, temperature=0, speculation="off")
    running = [generator.chat(user("Hi"), endless) for _ in range(2)]
    for events in running:
        next(events)
    waiting = [generator.chat(user(text), Settings(seed=1, max_tokens=32)) for text in ("Hello there", "Hello")]
    assert [next(e.place for e in events if isinstance(e, Progress)) for events in waiting] == [1, 2]
    with serving(generator) as url:
        assert call(f"{url}/v1/chat/completions", CHAT)[0] == 429
    for events in running:
        events.close()
    assert [answers(events)[0].ids for events in waiting] == [ask(generator, t).ids for t in ("Hello there", "Hello")]


@pytest.mark.slow
def test_fifty_clients_of_whom_a_third_hang_up(generator):
    """Together they need several times the cache, so replies are preempted."""

    def client(number):
        text = f"{number} " + "the quick brown fox " * (number % 7)
        if number % 3 == 0:
            with begin_reply(url, ENDLESS | {"messages": user(text)}) as connection, connection.makefile("rb") as lines:
                return (
                    sum(1 for _ in zip(range(8), (line for line in lines if b'"content"' in line), strict=False)) == 8
                )
        status, answer = call(f"{url}/v1/chat/completions", {"messages": user(text), "seed": number, "max_tokens": 24})
        return status == 200 and (text, number, answer["choices"][0]["message"]["content"])

    sizes = []
    with serving(generator) as url, ThreadPoolExecutor(50) as clients:
        for _ in range(4):
            outcomes = list(clients.map(client, range(50)))
            assert all(outcomes)
            assert_all_slots_free(generator)
            return_memory()
            sizes.append(psutil.Process().memory_info().rss)
    for text, seed, reply in (outcome for outcome in outcomes if outcome is not True):
        assert reply == ask(generator, text, seed=seed, max_tokens=24).text
    assert sizes[-1] - sizes[1] < 20e6


def test_tokens_in_and_out(generator):
    text, end = "fox<|im_end|>", 2
    with serving(generator) as url:
        ids = call(f"{url}/v1/token/encode", {"text": text})[1]["tokens"]
        plain = call(f"{url}/v1/token/encode", {"text": text, "encode_special_tokens": False})[1]["tokens"]
        assert ids == [*generator.encode("fox"), end] and end not in plain
        assert call(f"{url}/v1/token/encode", {"text": user("Hi")})[1]["tokens"] == generator.encode(user("Hi"))
        for special, expected in ((True, text), (False, "fox")):
            assert (
                call(f"{url}/v1/token/decode", {"tokens": ids, "decode_special_tokens": special})[1]["text"] == expected
            )
        for tokens in ([320], [-1], ["1"], [True], "1"):
            assert call(f"{url}/v1/token/decode", {"tokens": tokens})[0] == 400
            assert call(f"{url}/v1/completions", {"prompt": [0, *tokens]})[0] == 400
        assert call(f"{url}/v1/token/encode", {"text": "x" * (10**6 + 1)})[0] == 413


@pytest.mark.parametrize("log_chats", [False, True])
def test_metrics_count_and_logs_hold_no_chat_unless_asked(generator, caplog, log_chats):
    with serving(generator, log_chats=log_chats) as url, caplog.at_level(logging.DEBUG, "specgui"):
        usage = call(f"{url}/v1/chat/completions", CHAT | {"messages": user("a secret")})[1]["usage"]
        families = text_string_to_metric_families(call(f"{url}/metrics")[1])
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["specgui_completion_tokens_total"] == usage["completion_tokens"]
    assert (values["specgui_model_loaded"], values["specgui_cache_slots_used"]) == (1, 0)
    assert ("a secret" in caplog.text) == log_chats


def test_the_owner_loads_and_unloads_models_and_adapters(tiny, tmp_path):
    adapter, host = str(save_adapter(tiny, tmp_path)), ModelHost(ModelOptions())
    with api_server(host, **PUBLIC) as port:

        def post(path, **body):
            return call(f"http://127.0.0.1:{port}/v1/{path}", body, **OWNER)

        def reply():
            return post("chat/completions", **CHAT | {"seed": 1, "max_tokens": 20})[1]["choices"][0]["message"]

        lines = post("model/load", model=str(tiny), context=128, stream=True)[1].split("\n\n")
        steps = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert steps[0]["status"] == "working" and steps[-1]["model"]["max_model_len"] == 128
        plain, loaded = reply(), host.current
        assert post("lora/load", lora=[f"{adapter}:2"])[1]["model"]["lora"] == [f"{adapter}:2"] and reply() != plain
        assert post("lora/load", lora=["./nowhere"])[0] == post("model/load", model="./nowhere")[0] == 400
        assert post("lora/unload")[0] == 200 and reply() == plain and host.current is loaded
        assert post("model/unload")[1] == {"status": "done", "model": None}
        assert post("chat/completions", **CHAT)[0] == 503
