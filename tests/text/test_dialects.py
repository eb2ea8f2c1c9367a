"""Thinking and tool calls in each dialect, through the whole generator. The model is random, or follows a script."""

import json
import random
import shutil
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
from dialects import CALLS, DIALECTS, WEATHER, with_template
from support import answers, ask, script, user
from tiny_models import CHATML, END, save_llama

import specgui
from specgui import Settings, SpecguiError
from specgui.text import syntax

PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "a:b": {"const": 'q"'}}, "required": ["x"]}
ODD = {
    "type": "object",
    "$defs": {"place": PLACE, "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
    "properties": {
        "word": {"type": "string"},
        "unit": {"enum": ["C", "", "F°", 3, None]},
        "on": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "count": {"type": ["integer", "null"], "minimum": -3, "maximum": 40},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 3},
        "tree": {"$ref": "#/$defs/tree"},
        "scores": {"type": "object", "additionalProperties": {"type": "integer"}},
        "Anything": {},
    },
    "required": ["unit", "places"],
}
FUNCTIONS = {"odd": ODD, "odd.too": PLACE, "now": {"type": "object", "properties": {}}, "free": {"type": "object"}}
TOOLS = [{"name": name, "parameters": schema} for name, schema in FUNCTIONS.items()]
HISTORY = [
    {"role": "user", "content": "Asked"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Pondered",
        "tool_calls": [
            {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for key, (name, arguments) in zip("ba", CALLS, strict=True)
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
    {"role": "tool", "tool_call_id": "b", "content": "Snowy"},
]


# The quick set has one dialect for each notation of arguments.
QUICK = ("Hermes", "Qwen's XML", "Gemma 4")


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in DIALECTS]
)
def speaking(request, roomy, tmp_path_factory):
    dialect = DIALECTS[request.param]
    folder = with_template(roomy, tmp_path_factory.mktemp("dialect"), dialect.template, dialect.specials)
    with specgui.load(folder, draft="none", context=2048) as generator:
        assert generator._format.tool_support.forms == syntax.DIALECTS[request.param]
        yield generator, dialect


def prompt_of(generator, messages, **settings):
    return generator.decode(generator.encode(messages, Settings(**settings)))


def test_thinking_text_and_calls_come_apart(speaking, monkeypatch):
    generator, dialect = speaking
    is_single = generator._format.tool_support.forms[0].is_single
    text = "" if is_single else "Let me < look."
    script(monkeypatch, generator, dialect.thinking + (text and text + "\n") + dialect.reply)
    reply = ask(generator, tools=[WEATHER], max_tokens=400)
    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", text, CALLS[: 1 if is_single else 2])
    assert reply.end.reason == "tool_calls" and reply.stats.reasoning_tokens > 0
    assert ask(generator, tools=[WEATHER], parallel_tool_calls=False, max_tokens=400).calls == CALLS[:1]


def test_a_call_in_the_thinking_is_only_text_and_stops_wait_for_the_answer(speaking, monkeypatch):
    generator, dialect = speaking
    thought = 'I could write <tool_call> or {"name": " here.'
    script(monkeypatch, generator, dialect.thinking.replace("Hm.", thought) + dialect.answer_head + "No need here.")
    for tools in ([], [WEATHER]):
        reply = ask(generator, tools=tools, stop="here", max_tokens=400)
        assert (reply.reasoning, reply.text, reply.calls, reply.end.stop) == (thought, "No need ", [], "here")


def test_a_format_starts_after_the_thinking_which_a_budget_can_end(speaking, monkeypatch):
    generator, dialect = speaking
    script(monkeypatch, generator, dialect.thinking.replace("Hm.", "€" * 30))
    free, cut, none = (
        ask(generator, choice=["yes", " <no"], max_tokens=400, **settings)
        for settings in ({}, {"reasoning_budget": 11}, {"reasoning_effort": "none"})
    )
    assert [reply.reasoning for reply in (free, cut, none)] == ["€" * 30, "€" * 4, ""]
    assert all(reply.text in ("yes", " <no") and reply.end.reason == "stop" for reply in (free, cut, none))


def test_a_reply_is_continued_in_its_thinking_or_its_answer(speaking, monkeypatch):
    generator, dialect = speaking
    rest = "m" + dialect.thinking.partition("Hm")[2] + dialect.answer_head
    script(monkeypatch, generator, rest + "abc", "bc")
    thinking = ask(
        generator, [*user("Hi"), {"role": "assistant", "content": "", "reasoning_content": "H"}], max_tokens=99
    )
    begun = [*user("Hi"), {"role": "assistant", "content": "a", "reasoning_content": "Hm."}]
    answering = ask(generator, begun, regex="abc")
    assert [(reply.reasoning, reply.text) for reply in (thinking, answering)] == [("m.", "abc"), ("", "bc")]
    assert prompt_of(generator, begun).endswith(dialect.thinking + dialect.answer_head + "a")
    with pytest.raises(SpecguiError, match="does not fit the format"):
        ask(generator, begun, regex="xyz")


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)], ids=len)
def test_whatever_a_model_writes_its_calls_parse_and_fit(speaking, seeds):
    generator, finished = speaking[0], 0
    ending = [
        token for token, piece in enumerate(generator._tokenizer.pieces) if piece in (b"", b'"', b"]", b"}", b",")
    ]
    for seed in seeds:
        bias = dict.fromkeys(ending, 6) | {END: 12} | dict.fromkeys(generator.encode("</parameter>\n"), 2)
        choice = random.Random(seed).choice(["required", "odd", "odd.too", "free"])
        settings = {"tools": TOOLS, "tool_choice": choice, "reasoning_budget": 3, "logit_bias": bias, "temperature": 2}
        reply = ask(generator, seed=seed, max_tokens=300, **settings)
        if reply.end.reason != "length":
            finished += 1
            assert reply.end.reason == "tool_calls" and not reply.text
            for name, arguments in reply.calls:
                assert choice in ("required", name)
                jsonschema.validate(arguments, FUNCTIONS[name])
            assert seed > 5 or ask(generator, seed=seed, max_tokens=300, speculation="off", **settings).ids == reply.ids
    assert finished >= len(seeds) / 6


@pytest.mark.parametrize(
    ("begun", "parts"), [("<think>\n", ("a", "b")), ("<think>\n\n</think>\n\n", ("", "a</think>b"))]
)
def test_markers_that_the_caller_writes_are_kept(thinker, monkeypatch, begun, parts):
    script(monkeypatch, thinker, "a</think>b")
    reply = ask(thinker, chat := [*user("Hi"), {"role": "assistant", "content": begun}])
    assert prompt_of(thinker, chat).endswith("assistant\n" + begun) and (reply.reasoning, reply.text) == parts


def test_a_history_of_calls_reaches_the_model_in_order_and_as_text(speaking):
    generator, dialect = speaking
    prompt = prompt_of(generator, HISTORY, tools=[WEATHER])
    assert "The forecast" in prompt and "Pondered" in prompt
    assert prompt.index("rich") < prompt.index("Snowy") < prompt.index("Sunny") and "Rome" in prompt

    def specials_with(text):
        call = {
            "id": text,
            "function": {"name": "weather", "arguments": json.dumps({"city": text}).replace("<", "\\u003c")},
        }
        messages = [
            HISTORY[0],
            {"role": "assistant", "reasoning": text, "tool_calls": [call]},
            HISTORY[2] | {"content": text},
        ]
        settings = Settings(
            tools=[{"name": "weather", "description": text}], chat_template_kwargs={"reasoning_effort": text}
        )
        return [token for token in generator.encode(messages, settings) if not generator._tokenizer.piece(token)]

    assert specials_with("".join(("<|im_end|>", *dialect.specials))) == specials_with("harmless")


@pytest.mark.parametrize(
    ("offer", "is_described_by_us"),
    [("", True), ('{% if tools %}{{ tools }} Call as <tool_call>\n{"name": ...}{% endif %}', False)],
    ids=["no tools", "drops calls"],
)
def test_what_a_template_lacks_is_written_for_it(roomy, tmp_path, monkeypatch, offer, is_described_by_us):
    with specgui.load(with_template(roomy, tmp_path, offer + CHATML), draft="none") as generator:
        prompt = prompt_of(generator, HISTORY, tools=[WEATHER])
        assert prompt.count("The forecast") == 1 and ("these tools" in prompt) == is_described_by_us
        assert DIALECTS["Hermes"].reply in prompt and "Snowy" in prompt and "Pondered" not in prompt
        assert ("<tool_response>\nSnowy" in prompt) != is_described_by_us
        assert "The forecast" not in prompt_of(generator, HISTORY, tools=[WEATHER], tool_choice="none")
        script(monkeypatch, generator, DIALECTS["Hermes"].reply)
        assert ask(generator, tools=[WEATHER], max_tokens=300).calls == CALLS
        assert ask(generator, max_tokens=300).text == DIALECTS["Hermes"].reply and generator.thinks_by_default is None


def test_a_thinker_whose_template_drops_calls_sees_an_empty_thought_before_them(roomy, tmp_path, monkeypatch):
    offer = '{% if tools %}{{ tools }} <tool_call>{"name": {% endif %}'
    template = offer + CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    with specgui.load(with_template(roomy, tmp_path, template), draft="none") as generator:
        on, off = (prompt_of(generator, HISTORY, tools=[WEATHER], reasoning_effort=e) for e in ("auto", "none"))
        assert "assistant\n<think>\n\n</think>\n<tool_call>" in on and "assistant\n<tool_call>" in off
        script(monkeypatch, generator, "</think>\nNever opened.")
        assert ask(generator).text == "Never opened."


def test_a_model_that_thinks_unannounced_is_split_and_continued(generator, monkeypatch):
    script(monkeypatch, generator, "<think>Hm.</think>Yes", "m.</think>Yes")
    begun = [*user("Hi"), {"role": "assistant", "content": "", "reasoning_content": "H"}]
    assert [(r.reasoning, r.text) for r in (ask(generator), ask(generator, begun))] == [("Hm.", "Yes"), ("m.", "Yes")]
    assert prompt_of(generator, begun).endswith("assistant\n<think>\nH")


def test_a_schema_that_is_only_partly_enforced_is_named_and_refused_if_strict(speaking):
    properties = {"ids": {"type": "array", "uniqueItems": True}, "both": {"allOf": [{"type": "string"}]}}
    parameters = {"type": "object", "properties": properties}
    tool = {"name": "pick", "parameters": parameters}
    assert "uniqueItems" in ask(speaking[0], tools=[tool], max_tokens=1).end.notices[0]
    with pytest.raises(SpecguiError, match="pick cannot be enforced .*uniqueItems"):
        ask(speaking[0], tools=[tool | {"strict": True}])


def with_tokenizer(folder, package, file, vocabulary, template):
    model = save_llama(folder, vocab_size=vocabulary, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (model / name).unlink()
    shutil.copy(Path(find_spec(package).submodule_search_locations[0], file), model / "tokenizer.model")
    (model / "chat_template.jinja").write_text(template)
    return specgui.load(model, draft="none")


@pytest.mark.slow
def test_sentencepieces_opening_space_is_no_part_of_a_format(tmp_path):
    template = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    with with_tokenizer(tmp_path, "mistral_common", "data/tokenizer.model.v1", 32000, template) as generator:
        for text in ("yes", " yes", "🦉 1"):
            assert (
                ask(generator, choice=[text]).text
                == answers(generator.complete("a", Settings(choice=[text])))[0].text
                == text
            )
        assert json.loads(ask(generator, response_format={"const": {"é": [1]}}).text) == {"é": [1]}
        assert ask(generator, tools=TOOLS, tool_choice="now", max_tokens=99).calls == [("now", {})]


@pytest.mark.slow
def test_our_llama_3_encoder_gives_way_to_the_template_when_there_are_tools(tmp_path):
    head = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    template = (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}"
        + head("{{ m.role }}")
        + "{{ (m.content or '') | trim }}"
        "{% for each in m.tool_calls %}{% set c = each.function %}" + DIALECTS["Llama 3"].call + "{% endfor %}"
        "<|eot_id|>{% endfor %}" + head("assistant") + "{{ '' }}"
    )
    with with_tokenizer(tmp_path, "llama_models", "llama3/tokenizer.model", 128256, template) as generator:
        assert generator._format.name == "Llama 3"
        prompt = prompt_of(generator, HISTORY, tools=[WEATHER])
        assert (
            prompt.startswith("<|begin_of_text|>" + json.dumps([WEATHER]))
            and prompt.count('"parameters": {"city"') == 2
        )
        assert ask(generator, tools=TOOLS, tool_choice="now", max_tokens=99).calls == [("now", {})]
