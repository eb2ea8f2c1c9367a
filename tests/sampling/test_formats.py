"""Structured output. The model is random, so all that makes sense in a reply is the grammar's doing."""

import json
import re
from collections import Counter

import jsonschema
import numpy as np
import pytest
from scipy.stats import chisquare
from support import TRITON, answers, ask, assert_all_slots_free, needs_triton, script, user
from tiny_models import END, expected_logits, recommending

import specgui
from specgui import Settings, SpecguiError
from specgui.engine.engine import Engine
from specgui.errors import InputError

PERSON = {
    "type": "object",
    "$defs": {"pet": {"type": "object", "properties": {"legs": {"enum": [2, 4]}}, "additionalProperties": False}},
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z]é?$"},
        "age": {"type": "integer", "minimum": 3, "exclusiveMaximum": 120},
        "born": {"type": "string", "format": "date"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
SAMPLERS = [
    {"temperature": 0},
    {},
    {"top_k": 1, "ban_eos_token": True},
    {"mirostat": True, "repetition_penalty": 1.5, "token_healing": True},
    {"cfg_scale": 1.5, "xtc_probability": 0.5},
]


@pytest.mark.parametrize(
    "sampler", [*SAMPLERS[:2], *(pytest.param(rare, marks=pytest.mark.slow) for rare in SAMPLERS[2:])], ids=str
)
def test_a_reply_validates_and_is_the_same_with_any_drafter(either, sampler):
    settings = {"response_format": PERSON, "max_tokens": 110} | sampler
    plain = ask(either, "Hi", speculation="off", **settings)
    jsonschema.validate(json.loads(plain.text), PERSON)
    assert plain.end.reason == "stop" and plain.text == json.dumps(json.loads(plain.text), ensure_ascii=False)
    for speculation in ("draft", "lookup"):
        fast = ask(either, "Hi", speculation=speculation, draft_tokens=6, **settings)
        assert fast.ids == plain.ids and sum(token.origin == "grammar" for token in fast.tokens) > 10
    assert_all_slots_free(either)


@needs_triton
@pytest.mark.slow
def test_a_gpu_keeps_to_the_format_too(roomy, untimed):
    with specgui.load(roomy, draft="self", **TRITON) as generator:
        plain, fast = (
            answers(generator.complete([5], Settings(regex="ab[0-9]{2}cd", seed=1, speculation=mode, draft_tokens=5)))[
                0
            ]
            for mode in ("off", "draft")
        )
    assert re.fullmatch(r"ab\d\dcd", plain.text) and fast.ids == plain.ids and fast.stats.accepted


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"^\d{2}/(€|ß){2}$"}, r"\d{2}/(€|ß){2}"),
        ({"choice": ["a", "ab", 'é"\n', "<|im_end|>"]}, r'a|ab|é"\n|<\|im_end\|>'),
        ({"grammar": 'start: "(" start? ")" | DIGIT\nDIGIT: /[0-9]/'}, r"\(*[0-9]?\)*"),
        ({"grammar": 'root ::= word ("," word){2}\nword ::= [a-c]'}, "[a-c],[a-c],[a-c]"),
        ({"response_format": "json_object", "logit_bias": {95: 9, 4: 7}}, r"\{.*\}"),
    ],
    ids=["regex", "choice", "Lark", "GBNF", "json_object"],
)
def test_each_kind_of_format_in_chats_and_raw_text(generator, settings, pattern):
    chosen = Settings(n=4, seed=1, max_tokens=100, **settings)
    replies = answers(generator.chat(user("Hi"), chosen)) + answers(generator.complete("fox", chosen))
    finished = [reply.text for reply in replies if reply.end.reason == "stop"]
    assert len(finished) >= 4 and all(re.fullmatch(pattern, text, re.DOTALL) for text in finished)


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@pytest.mark.slow
def test_legal_tokens_keep_the_models_odds(generator, tiny, acceptance):
    letters, prompt = "0123", generator.encode("the quick")
    settings = Settings(n=32, temperature=3, top_p=1, regex=f"=[{letters}]", acceptance=acceptance, draft_tokens=2)
    drawn = Counter(
        r.text[1] for seed in range(12) for r in answers(generator.complete(prompt, settings.changed(seed=seed)))
    )
    logits = expected_logits(tiny, prompt + generator.encode("="))[-1].astype(float)
    odds = np.exp(logits[[generator.encode(letter)[0] for letter in letters]] / 3)
    assert chisquare([drawn[letter] for letter in letters], 384 * odds / odds.sum()).pvalue > 0.001


@pytest.mark.slow
def test_a_costly_pattern_is_followed_to_the_end_by_a_model_that_never_strays(thinker, monkeypatch):
    schema = {"type": "string", "maxLength": 500, "pattern": r"^(?:\S+\s+){0,49}\S+$"}
    wanted, settings = json.dumps("The quick brown fox, it jumps. " * 7 + "End"), {"reasoning_effort": "none"}
    script(monkeypatch, thinker, wanted, wanted[-9:])
    for begun in ("", wanted[:-9]):
        chat = [*user("Hi"), {"role": "assistant", "content": begun}]
        assert begun + ask(thinker, chat, response_format=schema, max_tokens=300, **settings).text == wanted


def test_a_models_own_stop_strings_give_way(tiny, tmp_path):
    with specgui.load(recommending(tiny, tmp_path, stop_strings=["b"]), draft="none") as generator:
        assert generator.defaults.stop == ("b",) and ask(generator, choice=["abc"]).text == "abc"


def test_no_illegal_guess_gets_a_row(generator, monkeypatch):
    guessed, settle = [], Engine._settle

    def noting(engine, work, *others):
        guessed.extend(node.token for node in work.tree.nodes)
        return settle(engine, work, *others)

    monkeypatch.setattr(Engine, "_settle", noting)
    ask(generator, regex="[ -Z]{40}", speculation="draft", draft_tokens=8)
    assert len(guessed) > 10 and re.fullmatch("[ -Z]+", generator.decode(guessed))


def test_the_model_is_shown_the_schema_if_there_is_room(generator, thinker):
    schema = {"type": "boolean", "description": "Is it <|im_end|> raining?"}
    chat = [*user("Hi"), {"role": "assistant", "content": "t"}]
    prompt = thinker.encode(chat, Settings(response_format=schema))
    assert f"Hi\n\nAnswer with JSON that fits this schema:\n{json.dumps(schema)}<|im_end|>" in thinker.decode(prompt)
    assert prompt.count(END) == 1 and ask(thinker, chat, response_format=schema).stats.prompt_tokens == len(prompt)
    assert "too long to be shown" in ask(generator, response_format=schema).end.notices[0]


def test_a_model_that_wants_white_space_or_to_stop_early_gets_neither(generator):
    bias = dict.fromkeys([*generator.encode(" \n\t"), END], 100)
    schema = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "x-guidance": {"whitespace_flexible": True},
    }
    assert ask(generator, response_format=schema, logit_bias=bias).text == "[1, 1]"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"response_format": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"response_format": {"properties": {"a": {"not": {"const": 1}}}}}, '"not"'),
        ({"response_format": {"oneOf": [{"type": "string"}, {"minLength": 2}]}}, "oneOf"),
        ({"response_format": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"response_format": {"type": "string", "pattern": "(?=a)b"}}, "pattern, look-around"),
        ({"response_format": {"$ref": "other.json"}}, r"\$ref points outside it, to other.json"),
        ({"response_format": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"response_format": {"items": {"type": "object", "minProperties": 2}}}, "minProperties"),
        ({"response_format": nested(70)}, "more than 64 deep"),
        ({"response_format": {"description": "x" * 500_000}}, "500,000 characters"),
        ({"response_format": '{"type": '}, "not valid JSON"),
        ({"response_format": {"type": "json_schema"}}, "needs its schema"),
        ({"regex": "a("}, "regex cannot be enforced"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: word\nword[max_tokens=2]: /.*/"}, "max_tokens"),
        ({"regex": "a", "choice": ["b"]}, "regex and choice"),
        ({"regex": "a", "stop": ["b"]}, "stop could cut"),
        ({"tools": [{"name": "a"}], "tool_choice": "b"}, "no such tool"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"tools": [{"name": "a"}] * 2}, "Two tools"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_by_name(generator, settings, cause):
    with pytest.raises(InputError, match=cause):
        ask(generator, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"grammar": "start: a0\n" + "".join(f"a{n}:a{n + 1}\n" for n in range(7000)) + 'a7000: "y"'},
        {"response_format": {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}},
    ],
    ids=["rules", "references"],
)
@pytest.mark.slow
def test_a_grammar_that_would_overflow_the_stack_leaves_the_server_alone(generator, settings):
    with pytest.raises(SpecguiError, match="Simplify it"):
        ask(generator, **settings)
    assert ask(generator, choice=["fine"]).text == "fine"
