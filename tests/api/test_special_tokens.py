"""Special tokens, and parts of characters, keep their identity wherever tokens are named, matched or listed."""

import pytest
from chat_formats import folder_with
from servers import call, serving
from support import answers, ask, push, user
from tokenizers import Tokenizer

from specgui import Settings
from specgui.api.wire import Completion
from specgui.events import Alternative, Text, Token
from specgui.text import prompts
from specgui.text.stream import Stops, TextStream
from specgui.text.tokenizer import load_tokenizer

RAW, START, END = "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n", 1, 2


def test_raw_text_parses_special_tokens_and_a_message_does_not(generator, tiny):
    (raw,) = answers(generator.complete(RAW, Settings(seed=1, max_tokens=32)))
    assert raw.stats.prompt_tokens == len(Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(RAW).ids)
    assert raw.ids == ask(generator).ids
    assert generator.encode(user(RAW)).count(START) == 2


def test_raw_text_that_spells_bos_has_one(tmp_path_factory):
    tokenizer = load_tokenizer(folder_with(tmp_path_factory, "llama_models", "llama3/tokenizer.model"))
    assert prompts.raw_prompt("<|begin_of_text|>Hi", tokenizer, 99) == prompts.raw_prompt("Hi", tokenizer, 99)


def test_the_api_names_them(generator):
    first, second, *_ = parts = generator.encode("遐")
    with serving(generator) as url:
        pieces = call(f"{url}/v1/token/encode", {"text": "<|im_end|>遐"})[1]["pieces"]
        assert pieces == ["<|im_end|>", "bytes:\\xe9", "bytes:\\x81", "bytes:\\x90"] and len(parts) == 3
        for token, name in ((END, "<|im_end|>"), (first, pieces[1]), (second, pieces[2])):
            body = {"max_tokens": 1, "logit_bias": {token: 100}, "logprobs": True, "top_logprobs": 20}
            listed = call(f"{url}/v1/completions", body | {"prompt": "fox"})[1]["choices"][0]["logprobs"]
            assert listed["tokens"] == [name] and len(listed["top_logprobs"][0]) == 20
            chat = call(f"{url}/v1/chat/completions", body | {"messages": user("Hi")})[1]["choices"][0]
            assert chat["logprobs"]["content"][0]["token"] == name


def test_two_tokens_with_one_text_are_both_listed():
    twins = tuple(Alternative(id=n, piece=b"A", spelling=b"A", logprob=-n) for n in (1, 2))
    token = Token(id=1, piece=b"A", spelling=b"A", origin="target", logprob=-1, alternatives=twins)
    (chunk,) = Completion("", Settings(top_logprobs=2), is_chat=False).chunks(Text(sample=0, text="A", tokens=(token,)))
    assert chunk["choices"][0]["logprobs"]["top_logprobs"] == [{"A": -1, "token_id:2": -2}]


def test_a_stop_string_can_name_a_special_token(generator):
    forced = {"logit_bias": {START: 100}, "max_tokens": 3}
    stopped = ask(generator, stop="<|im_start|>", **forced)
    assert (stopped.ids, stopped.text, stopped.end.reason) == ([START], "", "stop")
    assert (stopped.tokens[0].piece, stopped.tokens[0].spelling) == (b"", b"<|im_start|>")
    assert ask(generator, stop=["im_start", "|"], **forced).ids == [START] * 3  # a part of its name is not it


@pytest.mark.parametrize(("last", "shown", "stopped"), [(b"user", "a", True), (b"other", "a\nother", False)])
def test_or_one_amid_text(last, shown, stopped):
    stream = TextStream(Stops(["\n<s>user"], {"<s>": 1}))
    assert push(stream, b"a\n", 7) + push(stream, b"", 1) + push(stream, last, 8) + stream.finish() == shown
    assert bool(stream.stopped_by) == stopped


def test_a_dry_breaker_can_name_one(generator):
    settings = {"logit_bias": {START: 100}, "max_tokens": 16, "dry_multiplier": 10}
    assert set(ask(generator, dry_sequence_breakers=["<|im_start|>"], **settings).ids) == {START}
    assert set(ask(generator, **settings).ids) != {START}
