"""A reply is whole, or the caller is told."""

import io
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import PUBLIC, Server, call, mock_server, serving
from support import ROOT, ask, assert_all_slots_free, engine_of, eventually, user

import specgui
from specgui import SpecguiError
from specgui.runtime import runner
from specgui.serving.remote import Remote
from specgui.text.formats import TemplateFormat

LONG_CHAT = [*user("x" * 200), {"role": "assistant", "content": "y" * 60}, *user("And so?")]
ENDLESS = {"messages": user("Hi"), "max_tokens": 10**6, "ban_eos_token": True, "truncation": "auto"}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_over_the_context_is_refused_as_openai_does(generator, stream):
    size = len(generator.encode(LONG_CHAT))
    with serving(generator) as behind, serving(Remote(behind, None, 60).open(None)) as in_front:
        for url in (behind, in_front):
            with pytest.raises(openai.BadRequestError) as refusal:
                client_of(url).chat.completions.create(model="", messages=LONG_CHAT, stream=stream)
            assert refusal.value.code == "context_length_exceeded" and size > 256
            assert refusal.value.body["message"].startswith(
                f"This model's maximum context length is 256 tokens. However, your messages resulted in {size} tokens."
            )
            assert call(f"{url}/v1/completions", {"prompt": [5] * 256})[1]["error"]["code"] == "context_length_exceeded"


def test_truncation_is_asked_for_and_announced(generator):
    with pytest.raises(SpecguiError, match="set truncation to auto"):
        ask(generator, LONG_CHAT)
    cut = ask(generator, LONG_CHAT, truncation="auto")
    assert cut.ids == ask(generator, "And so?").ids
    assert (cut.stats.dropped_turns, cut.end.notices[0]) == (1, "The oldest turn was left out to fit the context.")


@pytest.mark.parametrize("truncation", ["disabled", "auto"])
def test_a_chat_that_fits_is_never_cut(generator, truncation):
    for length in (100, 180, 255):
        chat = [*user("x"), {"role": "assistant", "content": "y"}, *user("z")]
        chat[0]["content"] *= length - len(generator.encode(chat)) + 1
        stats = ask(generator, chat, max_tokens=10**6, truncation=truncation, logit_bias={2: 100}).stats
        assert (stats.prompt_tokens, stats.dropped_turns) == (length, 0)


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 10**6}, {"max_tokens": None}, {"max_tokens": None, "cfg_scale": 2}]
)
def test_a_reply_ends_with_the_context(generator, settings):
    reply = ask(generator, ban_eos_token=True, draft_tokens=5, **settings)
    assert reply.stats.prompt_tokens + len(reply.ids) == (128 if "cfg_scale" in settings else 256)
    assert (reply.end.reason, reply.end.notices) == ("length", ("The reply ended because it had used up the context.",))


def test_with_truncation_and_no_max_tokens_a_reply_still_ends(generator):
    assert len(ask(generator, ban_eos_token=True, max_tokens=None, truncation="auto").ids) == 256


def test_only_a_visitor_is_limited_when_no_max_tokens_is_given(tiny):
    body = {"prompt": "fox", "ban_eos_token": True}
    with specgui.load(tiny, context=1200) as generator, serving(generator, **PUBLIC, visitor_max_tokens=50) as url:
        assert call(f"{url}/v1/completions", body, x_api_key=PUBLIC["owner_token"])[1]["usage"]["total_tokens"] == 1200
        assert call(f"{url}/v1/completions", body)[1]["usage"]["completion_tokens"] == 50


@pytest.mark.parametrize("truncation", ["disabled", "auto"])
def test_a_flood_of_messages_is_never_rendered(generator, monkeypatch, truncation):
    monkeypatch.setattr(TemplateFormat, "encode", None)
    flood = [*user("a"), *[{"role": "assistant", "content": "a"}] * 200_000]
    with serving(generator) as url:
        answer = call(f"{url}/v1/chat/completions", {"messages": flood, "truncation": truncation})[1]
        assert answer["error"]["code"] == "context_length_exceeded"
        for messages in (flood, user("🦙" * 600_000) * 2, [{"role": "user", "content": "a", "name": "n" * 10**6}]):
            assert call(f"{url}/v1/token/encode", {"text": messages})[0] == 413


def test_truncating_a_flood_tokenizes_only_its_end(generator, monkeypatch):
    calls, encode = [], generator._tokenizer.encode
    monkeypatch.setattr(generator._tokenizer, "encode", lambda text: calls.append(text) or encode(text))
    stats = ask(generator, user("a") * 20_000, truncation="auto", max_tokens=1).stats
    assert len(calls) <= 2 * 256 and 19_900 < stats.dropped_turns < 19_995


def test_text_of_wide_characters_is_refused_by_its_bytes_without_being_tokenized(generator, monkeypatch):
    monkeypatch.setattr(TemplateFormat, "encode", None)
    with pytest.raises(SpecguiError, match="at least"):
        ask(generator, "🦙" * (100 * generator._tokenizer.longest_piece))


@pytest.mark.parametrize(("kind", "sent"), [("vllm", None), ("llamacpp", None), ("someone", 1024)])
def test_a_remote_completion_is_not_left_to_openais_default_of_16_tokens(kind, sent):
    asked = []

    def respond(request):
        if request.command == "GET":
            return request.answer(200, {"data": [{"id": "m", "owned_by": kind}]})
        asked.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        return request.answer(400, {})

    with mock_server(respond) as url, pytest.raises(SpecguiError):
        list(Remote(url, None, 60).open(None).complete("fox", specgui.Settings()))
    assert asked[0]["max_tokens"] == sent


def assert_told(status, answer, stream):
    if not stream:
        assert status == 503 and "cut short" in answer["error"]["message"]
        return
    chunks = [json.loads(line[6:]) for line in answer.split("\n\n") if line.startswith("data: {")]
    assert "cut short" in chunks[-1]["error"]["message"]
    assert not any(choice["finish_reason"] for chunk in chunks[:-1] for choice in chunk["choices"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("interruption", ["close", "use_adapters"])
def test_unloading_or_changing_the_model_in_mid_reply_is_an_error(tiny, stream, interruption):
    with specgui.load(tiny) as generator, serving(generator) as url, ThreadPoolExecutor() as threads:
        outcome = threads.submit(call, f"{url}/v1/chat/completions", ENDLESS | {"stream": stream, "n": 2})
        eventually(lambda: any(reply.written for reply in engine_of(generator).replies))
        getattr(generator, interruption)()
        assert_told(*outcome.result(), stream)


@pytest.mark.slow
def test_so_is_sigterm(tiny, tmp_path):
    with Server(tmp_path, "--model", tiny, "--threads", 1) as server, ThreadPoolExecutor() as threads:
        chat = f"{server.url}/v1/chat/completions"
        outcomes = {stream: threads.submit(call, chat, ENDLESS | {"stream": stream}) for stream in (False, True)}
        eventually(lambda: "specgui_replies_in_progress 2" in call(f"{server.url}/metrics")[1])
        server.process.send_signal(signal.SIGTERM)
        for stream, outcome in outcomes.items():
            assert_told(*outcome.result(), stream)


def test_a_burst_of_streams_past_the_limit_gets_429(generator, monkeypatch):
    monkeypatch.setattr(runner, "MOST_REPLIES", 3)
    all_checked, submit = threading.Barrier(8), runner.Runner.submit
    monkeypatch.setattr(runner.Runner, "submit", lambda *given: (all_checked.wait(30), submit(*given)))

    def open_stream(_):
        try:
            return client.chat.completions.create(model="", messages=[], stream=True, extra_body=ENDLESS)
        except openai.RateLimitError:
            return None

    with serving(generator) as url, client_of(url) as client, ThreadPoolExecutor(8) as threads:
        streams = list(filter(None, threads.map(open_stream, range(8))))
        for stream in streams:
            stream.close()
        assert_all_slots_free(generator)
    assert len(streams) == 3


def generated(tiny, shell, **options):
    """The length of the prompt that `generate` made of "Sum up" and its standard input."""
    command = f'"{sys.executable}" -m specgui generate --model "{tiny}" --prompt "Sum up" --max-tokens 1 --json'
    with subprocess.Popen(shell.format(command), shell=True, cwd=ROOT, stdout=subprocess.PIPE, **options) as process:
        process.wait(120)
        return json.loads(process.stdout.read())["usage"]["prompt_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["{} < FILE", "cat FILE | {}", "(sleep 8; cat FILE) | {}"])
def test_generate_uses_both_the_prompt_and_standard_input(tiny, generator, tmp_path, shell):
    (tmp_path / "long.txt").write_text("The lazy dog.\n")
    expected = len(generator.encode(user("The lazy dog.\n\nSum up")))
    assert generated(tiny, shell.replace("FILE", str(tmp_path / "long.txt"))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("stdin", [subprocess.DEVNULL, subprocess.PIPE], ids=["none", "left open"])
def test_with_nothing_piped_generate_does_not_wait(tiny, generator, stdin):
    assert generated(tiny, "{}", stdin=stdin) == len(generator.encode(user("Sum up")))


def test_the_terminal_truncates_and_says_so(run, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'x' * 90}\n{'y' * 90}"))
    assert "oldest turn was left out" in run("chat", "--model", tiny, "--context", 128, "--max-tokens", 2).err
