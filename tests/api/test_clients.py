"""Thinking, tools and structured output in all three shapes of request, through their makers' own clients.

They are told to check each response against their types.
"""

import json
import threading
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from dialects import CALLS, DIALECTS, WEATHER
from servers import OWNER, PUBLIC, api_server, call, serving
from support import ask, eventually, script, user
from tiny_models import copy_with

from specgui import Settings
from specgui.runtime.local import LocalGenerator
from specgui.serving.host import ModelHost
from specgui.serving.remote import Remote
from specgui.settings import ModelOptions

THOUGHT = DIALECTS["Hermes"].thinking
CALLING, ANSWERING = THOUGHT + "Looking.\n" + DIALECTS["Hermes"].reply, THOUGHT + "Take a coat."
FUNCTION = WEATHER["function"]


class Verdict(pydantic.BaseModel):
    is_fine: bool
    size: Literal["small", "large"]


@pytest.fixture(scope="module")
def url(thinker):
    with serving(thinker, api_key="key") as url:
        yield url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(url):
    return anthropic.Anthropic(base_url=url, api_key="key", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def prompts(thinker, monkeypatch):
    """Of each request so far. The model calls two tools, and then answers."""
    seen, run = [], thinker._executor.run
    monkeypatch.setattr(
        thinker._executor, "run", lambda job, cancel: seen.append(thinker.decode(job.prompt.ids)) or run(job, cancel)
    )
    script(monkeypatch, thinker, CALLING, ANSWERING)
    return seen


def assert_round_trip(prompts):
    """Whatever the shape, the model is given the same."""
    assert prompts[0].startswith("<|im_start|>tools\n" + json.dumps([WEATHER])) and "system\nBe brief." in prompts[0]
    calls = DIALECTS["Hermes"].reply.replace(">\n<", "><")
    results = "".join(f"<|im_start|>tool\nRain {number}<|im_end|>" for number in range(2))
    assert prompts[1] == f"{prompts[0]}<think>Hm.</think>Looking.{calls}<|im_end|>{results}<|im_start|>assistant\n"


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_of_chat_completions(client, prompts, streams):
    messages = [{"role": "system", "content": "Be brief."}, *user("Weather?")]

    def choice():
        if not streams:
            return client.chat.completions.create(model="", messages=messages, tools=[WEATHER]).choices[0]
        with client.chat.completions.stream(model="", messages=messages, tools=[WEATHER]) as stream:
            return stream.get_final_completion().choices[0]

    first = choice()
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == (
        "tool_calls",
        "Looking.",
        "Hm.",
    )
    assert [(c.function.name, json.loads(c.function.arguments)) for c in first.message.tool_calls] == CALLS
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": f"Rain {n}"} for n, c in enumerate(first.message.tool_calls)
    ]
    messages += [first.message, *results]
    assert choice().message.content == "Take a coat."
    assert_round_trip(prompts)


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_of_responses(client, prompts, streams):
    items = user("Weather?")

    def response():
        request = {
            "model": "",
            "input": items,
            "instructions": "Be brief.",
            "tools": [{"type": "function", **FUNCTION}],
        }
        if not streams:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == [*range(len(events))]
        assert (
            "".join(e.delta for e in events if e.type == "response.output_text.delta")
            == events[-1].response.output_text
        )
        return events[-1].response

    first = response()
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hm.", "Looking.", "completed")
    assert [
        (c.name, json.loads(c.arguments)) for c in calls
    ] == CALLS and first.usage.output_tokens_details.reasoning_tokens
    items += [
        *first.output,
        *({"type": "function_call_output", "call_id": c.call_id, "output": f"Rain {n}"} for n, c in enumerate(calls)),
    ]
    assert response().output_text == "Take a coat."
    assert_round_trip(prompts)


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_of_anthropics_messages(claude, prompts, streams):
    tool = {"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
    request = {"model": "", "system": "Be brief.", "messages": user("Weather?"), "tools": [tool]}
    request["thinking"] = {"type": "enabled", "budget_tokens": 100}

    def message():
        if not streams:
            return claude.messages.create(**request, max_tokens=500)
        with claude.messages.stream(**request, max_tokens=500) as stream:
            return stream.get_final_message()

    first = message()
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert [(c.name, c.input) for c in calls] == CALLS
    assert (
        claude.messages.count_tokens(**request).input_tokens
        == first.usage.input_tokens + first.usage.cache_read_input_tokens
    )
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"Rain {n}"} for n, c in enumerate(calls)]
    request["messages"] += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert message().content[-1].text == "Take a coat."
    assert_round_trip(prompts)


def test_each_client_parses_structured_output(client, claude):
    chat = client.chat.completions.parse(
        model="", messages=user("Hi"), response_format=Verdict, reasoning_effort="none"
    )
    response = client.responses.parse(model="", input="Hi", text_format=Verdict, reasoning={"effort": "none"})
    message = claude.messages.parse(model="", messages=user("Hi"), output_format=Verdict, max_tokens=99)
    assert {type(each) for each in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output)} == {
        Verdict
    }


def test_each_shape_says_how_a_reply_ended_and_why_it_was_refused(client, claude, url, thinker, monkeypatch):
    script(monkeypatch, thinker, "One. Two.")
    request = {"model": "", "messages": user("Hi"), "max_tokens": 30}
    stopped, cut = (
        claude.messages.create(**request, stop_sequences=["Tw"]),
        claude.messages.create(**request | {"max_tokens": 2}),
    )
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One. ", "stop_sequence", "Tw")
    assert cut.stop_reason == "max_tokens"
    short = client.responses.create(model="", input="Hi", max_output_tokens=2)
    assert (short.status, short.incomplete_details.reason, short.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )
    with pytest.raises(openai.BadRequestError, match="no response is stored"):
        client.responses.create(model="", input="Hi", previous_response_id="resp_1")
    with pytest.raises(anthropic.BadRequestError, match="type document"):
        claude.messages.create(**request | {"messages": user([{"type": "document"}])})
    assert call(f"{url}/v1/messages", request)[1]["error"]["type"] == "authentication_error"


def test_a_stream_that_is_cut_short_raises_in_each_client(client, claude, thinker):
    endless = {"ignore_eos": True, "truncation": "auto", "max_tokens": 10**6}
    starts = {
        openai.APIError: lambda: client.responses.create(model="", input="Hi", stream=True, extra_body=endless),
        anthropic.APIError: lambda: claude.messages.create(
            model="", messages=user("Hi"), max_tokens=9, stream=True, extra_body=endless
        ),
    }
    for error, start in starts.items():
        with start() as stream, pytest.raises(error, match="cut short"):
            thinker.use_adapters()
            list(stream)


def test_a_remote_specgui_passes_it_all_through(url, prompts):
    remote = Remote(url, "key", 30).open(None)
    reply = ask(remote, tools=[WEATHER], max_tokens=400)
    assert (reply.reasoning, reply.text, reply.calls, reply.end.reason) == ("Hm.", "Looking.", CALLS, "tool_calls")
    assert remote.thinks_by_default and ask(remote, choice=["x"], reasoning_effort="none").text == "x"
    assert prompts[-1].endswith("</think>") and "forecast" in remote.decode(
        remote.encode(user("Hi"), Settings(tools=[WEATHER]))
    )


def test_other_servers_fields_are_understood_or_noted(client, thinker):
    theirs = {"top_k": -1, "max_tokens": -1, "stop": [""], "repeat_penalty": 1.5, "n_predict": 9, "ignore_eos": True}
    theirs |= {"verbosity": "low", "prompt_cache_options": {"mode": "implicit"}, "seed": 1}
    create = client.chat.completions.with_raw_response.create
    known, odd = (create(model="", messages=user("Hi"), extra_body=theirs | more) for more in ({}, {"é\r\nx": 1}))
    expected = ask(thinker, "Hi", repetition_penalty=1.5, max_tokens=9, ban_eos_token=True).text
    assert [each.parse().choices[0].message.content for each in (known, odd)] == [expected] * 2
    assert "x-specgui-notice" not in known.headers and r"'\xe9\r\nx'" in odd.headers["x-specgui-notice"]
    assert odd.parse().stats["notices"] == [odd.headers["x-specgui-notice"]]
    with pytest.raises(openai.BadRequestError, match="Did you mean repeat_penalty"):
        create(model="", messages=user("Hi"), extra_body={"repeat_penality": 1})


def test_lists_of_prompts_and_echo(url, thinker):
    client, prompts = openai.OpenAI(base_url=f"{url}/v1", api_key="key"), ["the quick", "lazy"]
    request = {"model": "", "max_tokens": 5, "n": 2, "seed": 3}
    alone = [client.completions.create(**request, prompt=prompt) for prompt in prompts]
    expected = [
        prompt + choice.text for prompt, answer in zip(prompts, alone, strict=True) for choice in answer.choices
    ]
    together = client.completions.create(**request, prompt=[*map(thinker.encode, prompts)], echo=True)
    assert [choice.text for choice in together.choices] == expected
    assert together.usage.total_tokens == sum(answer.usage.total_tokens for answer in alone)
    streamed = [""] * 4
    for chunk in client.completions.create(**request, prompt=prompts, echo=True, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    with pytest.raises(openai.BadRequestError, match="empty"):
        client.completions.create(**request, prompt=["fine", ""], stream=True)


@pytest.mark.slow
def test_the_owner_loads_a_model_on_disk_by_naming_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "none"))
    first, second, third = (str(copy_with(tiny, tmp_path / "models" / name)) for name in "abc")
    host = ModelHost(ModelOptions(model=first, draft="none"))
    host.start_first().join()
    with api_server(host, models_dir=str(tmp_path / "models"), visitor_models=[third], **PUBLIC) as port:
        url = f"http://127.0.0.1:{port}/v1"

        def answerer(name, max_tokens=1, **headers):
            body = {"model": name, "messages": user("Hi"), "max_tokens": max_tokens, "ignore_eos": True}
            return call(f"{url}/chat/completions", body, **headers)[1]["model"]

        def listed(**headers):
            return [
                model["id"]
                for model in call(f"{url}/models", **headers)[1]["data"]
                if model["id"].startswith(str(tmp_path))
            ]

        assert (listed(**OWNER), listed()) == ([first, second, third], [first, third])
        assert answerer(second) == answerer("gpt-4o", **OWNER) == answerer(str(tiny), **OWNER) == first
        finished = []
        (writing := threading.Thread(target=lambda: finished.append(answerer("", 2000)))).start()
        eventually(lambda: host.current.occupancy()[0])
        assert answerer(second, **OWNER) == listed()[0] == second
        writing.join()
        assert finished == [first] and isinstance(host.current, LocalGenerator)  # it was not cut short
        (tmp_path / "models" / "c" / "config.json").write_text("{")
        refusal = call(f"{url}/chat/completions", {"model": third, "messages": user("Hi")})[1]["error"]["message"]
        assert host.status.error and refusal == f"{third} could not be loaded. Name another model, or tell the owner."
    host.close()
