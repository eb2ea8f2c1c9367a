"""The HTTP API, through the official client."""

import json
import socket

import openai
import pytest
from servers import api_server, hosting, status_of
from support import ask, assert_all_slots_free, engine_of, eventually, user

from specgui.serving.host import Status
from specgui.serving.service import Service

REQUEST = {"model": "any", "messages": user("Hello there"), "seed": 1, "max_tokens": 32}


@pytest.fixture(scope="module")
def host(generator):
    return hosting(generator)


@pytest.fixture(scope="module")
def port(host):
    with api_server(host) as port:
        yield port


@pytest.fixture
def client(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def test_a_whole_reply_with_usage_and_stats(client, generator):
    client.chat.completions.create(**REQUEST)
    expected, answer = ask(generator), client.chat.completions.create(**REQUEST)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected.text, expected.end.reason)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.stats.prompt_tokens, len(expected.ids))
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert {"time_to_first_token", "tokens_per_second", "target_passes", "drafted", "accepted"} <= answer.stats.keys()
    assert client.models.list().data[0].id == generator.model == answer.model


def test_streamed_samples_equal_whole_ones(client):
    request = REQUEST | {"n": 3, "logprobs": True, "top_logprobs": 2, "extra_body": {"draft_tokens": 4, "min_p": 0.02}}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant" and parts[-1].finish_reason == choice.finish_reason
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
        assert len(choice.logprobs.content[0].top_logprobs) == 2
    assert chunks[-1].choices == [] and chunks[-1].stats["drafted"]
    assert (
        chunks[-1].usage.completion_tokens
        == whole.usage.completion_tokens
        == sum(len(c.logprobs.content) for c in whole.choices)
    )


def test_openais_other_spellings(client, generator):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    answer = client.chat.completions.create(
        model="", messages=messages, seed=1, max_completion_tokens=5, stop=None, user="me"
    )
    assert (
        answer.choices[0].message.content
        == ask(generator, [{"role": "system", "content": "Be brief."}, *user("Hi")], max_tokens=5).text
    )


def test_raw_completion(client, generator):
    answer = client.completions.create(
        model="", prompt="fox", max_tokens=3, logprobs=1, logit_bias={str(generator.encode("!")[0]): 100}
    )
    assert (answer.choices[0].text, answer.choices[0].logprobs.text_offset) == ("!!!", [0, 1, 2])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 9}, "temperature cannot be 9: it must be a number from 0 to 5"),
        ({"n": 33}, "whole number from 1 to 32"),
        ({"speculation": "fast"}, "one of auto, off, draft, lookup"),
        ({"top_q": 1}, "Did you mean top_"),
        ({"stop": [7]}, "stop cannot be"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"tools": [{"type": "web_search"}]}, "not web_search"),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": user(" ")}, "empty"),
        ({"messages": user("x" * 999)}, "maximum context length"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_name_their_cause(client, fields, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**REQUEST, stream=stream, extra_body=fields)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 10**5, 400),
        (b'{"temperature": NaN}', 400),
        (b" " * (8 << 20) + b"{}", 413),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_bodies(port, body, status):
    assert status_of(f"http://127.0.0.1:{port}/v1/chat/completions", data=body) == status


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_ends_the_reply(port, generator, client, stream, monkeypatch):
    held, generate = [], Service.generate  # held, so that the garbage collector cannot be what closes them
    monkeypatch.setattr(Service, "generate", lambda *given: held.append(generate(*given)) or held[-1])
    body = json.dumps(
        REQUEST | {"stream": stream, "max_tokens": 10**6, "ban_eos_token": True, "truncation": "auto"}
    ).encode()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        eventually(lambda: any(reply.written > 5 for reply in engine_of(generator).replies))
    assert_all_slots_free(generator)
    eventually(lambda: held[0].gi_frame is None)
    assert client.chat.completions.create(**REQUEST).choices


def test_health_is_503_until_a_model_is_ready(port, host, client, monkeypatch):
    url = f"http://127.0.0.1:{port}/health"
    assert status_of(url) == 200
    monkeypatch.setattr(host, "current", None)
    monkeypatch.setattr(host, "status", Status(True, "Quantizing", 0.5))
    assert status_of(url) == 503
    with pytest.raises(openai.InternalServerError, match="still loading"):
        client.chat.completions.create(**REQUEST)


def test_another_site_cannot_drive_the_server(port):
    url = f"http://127.0.0.1:{port}/v1/models"
    assert status_of(url, headers={"Origin": f"http://127.0.0.1:{port}"}) == 200
    for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Host": f"other.example:{port}"}):
        assert status_of(url, headers=headers) == 403
