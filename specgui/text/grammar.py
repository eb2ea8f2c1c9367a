"""Writes the llguidance grammar of a whole reply: free thinking, then the answer's format or tool calls.

A hostile grammar can overflow llguidance's stack or keep it busy, so `build` runs in a worker, and tries it there.
"""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from specgui.errors import InputError
from specgui.shapes import Json, schema_in
from specgui.text.arguments import COMBINING, Arguments
from specgui.text.lark import Lark
from specgui.text.syntax import CallForm, Syntax

MOST_CALLS = 32  # in one reply, so that a model that repeats itself comes to an end
TRIAL_STACK = 1 << 19  # a quarter of the least that a thread has, so what fits here fits in the server
# Ten times the usual work for a token, or about 0.15 s: a pattern that counts words, with a maxLength, needs that.
LIMITS = LLParserLimits(step_lexer_fuel=2_000_000, verbose_errors=False)
# One way to write white space: it cannot run on, and more of the text is forced.
ANSWER_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}  # as each was trained
UNENFORCED_OPTION = re.compile(r"^[\w?!-]+\s*\[[^]:]*\b(max_tokens|temperature|stop)\s*=", re.MULTILINE)


@dataclass(frozen=True)
class Demand:
    syntax: Syntax
    specials: Mapping[str, int]  # those that its markers name
    format: tuple[str, Any] | None = None  # the setting that constrains the answer, and its value
    requires_call: bool = False
    allows_several: bool = True
    lead: str = ""  # that the tokenizer puts before an answer


def build(demand: Demand) -> tuple[str, list[str]]:
    """The grammar, and notices. Only for a worker, whose threads it changes."""
    threading.stack_size(TRIAL_STACK)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_build, demand).result()


def _build(demand: Demand) -> tuple[str, list[str]]:
    lark, syntax, notices = Lark(demand.specials), demand.syntax, list[str]()
    thinking, answer, others = syntax.thinking, "TEXT", list[Json]()
    if demand.format:
        answer, others = _answer(lark, *demand.format)
    calls = [_calls(lark, demand, form, notices) for form in syntax.forms]
    head = thinking.answer_head if thinking else ""

    def body(lead: str) -> str:
        opening = lark.at_start(head, syntax.is_exact) if head else lark.spelled(lead * syntax.is_exact)
        return " | ".join(calls if demand.requires_call else [*calls, f"{opening} {answer}"])

    start = body(demand.lead)
    if thinking:
        thought = f"{lark.at_start(thinking.opening, syntax.is_exact)} {lark.until(thinking.closing)}"
        start += f" | {thought} {lark.spelled(thinking.gap * syntax.is_exact)} ({body('')})"
    grammar = json.dumps({"grammars": [{"lark_grammar": lark.text(start)}, *others]})
    _require_sound(grammar, "The tools or the answer's format")
    return grammar, list(dict.fromkeys(notices))


def _answer(lark: Lark, setting: str, value: Any) -> tuple[str, list[Json]]:
    """Its rule, and any grammar of its own."""
    if setting == "choice":
        return lark.terminal(" | ".join(lark.literal(text) or '""' for text in value)), []
    if setting == "response_format":
        schema = {**(schema_in(value) or {}), "x-guidance": ANSWER_LAYOUT}
        if fault := _fault_in_schema(schema):
            raise InputError(f"The schema cannot be enforced: {fault}. Change that, or leave it out.")
        return lark.json(schema), []
    if setting == "regex":
        (own,) = json.loads(LLMatcher.grammar_from_regex(value))["grammars"]
    else:
        try:
            own = {"lark_grammar": any_to_lark(value)}
        except Exception as error:  # the converter raises plain Exceptions
            raise InputError(f"The grammar is neither Lark nor GBNF: {_brief(str(error))}") from error
        if option := UNENFORCED_OPTION.search(own["lark_grammar"]):
            raise InputError(f"The grammar cannot be enforced: it has the option {option[1]}. Leave that out.")
    _require_sound(json.dumps({"grammars": [own]}), f"The {setting}")
    return "@answer", [own | {"name": "answer"}]


def _calls(lark: Lark, demand: Demand, form: CallForm, notices: list[str]) -> str:
    syntax, choices = demand.syntax, []
    for name, function in syntax.functions.items():
        schema, fault = _enforceable(function["parameters"])
        arguments = Arguments(lark, schema)
        choices.append(f"{lark.spelled(name + form.middle)} {arguments.rule(form.notation)}")
        if fault := fault or ", ".join(sorted(arguments.unenforced)):
            if function.get("strict"):
                raise InputError(f"The schema of {name} cannot be enforced ({fault}). Change it, or leave out strict.")
            notices.append(f"Part of the schema of {name} is not enforced ({fault}).")
    call = lark.rule(f"{lark.rule(' | '.join(choices))} {lark.spelled(form.tail)}")
    first = lark.at_start(form.trigger, syntax.is_exact) if syntax.calls_come_first else lark.until(form.trigger)
    space = "" if form.list_marks else "SPACE?"
    is_single = form.is_single or not demand.allows_several
    more = "" if is_single else f"({space} {lark.spelled(form.between)} {call}){{0,{MOST_CALLS - 1}}}"
    return lark.rule(f"{first} {lark.spelled(form.head)} {call} {more} {lark.spelled(form.ending)} {space}")


def _enforceable(parameters: Json) -> tuple[Json, str]:
    """As much of a tool's schema as can be enforced, and why that is not all of it."""
    schema = {**parameters, "type": "object", "x-guidance": CALL_LAYOUT}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(listed, dict) and not schema.keys() & {*COMBINING, "minProperties"}
    if is_plain and isinstance(required, list) and all(str(name) in schema["properties"] for name in required):
        schema.setdefault("additionalProperties", False)  # a function has no use for arguments that it does not list
    if not (fault := _fault_in_schema(schema)):
        return schema, ""
    lenient = schema | {"x-guidance": CALL_LAYOUT | {"lenient": True}}
    if _fault_in_schema(lenient):
        return {"type": "object", "x-guidance": CALL_LAYOUT}, fault
    return lenient, fault


def _require_sound(grammar: str, subject: str) -> None:
    if fault := _fault_in(grammar):
        raise InputError(f"{subject} cannot be enforced: {fault}. Change that, or leave it out.")


def _fault_in_schema(schema: Json) -> str:
    if _counts_free_keys(schema):
        return "minProperties asks for two keys or more that required does not name, and those could be the same"
    try:
        return _fault_in(LLMatcher.grammar_from_json_schema(schema))
    except ValueError:
        return "a whole number in it needs more than 64 bits"


def _counts_free_keys(value: Any) -> bool:
    if isinstance(value, dict):
        least, named = value.get("minProperties"), value.get("required")
        is_counted = isinstance(least, int | float) and least > 1 + (len(named) if isinstance(named, list) else 0)
        return is_counted or _counts_free_keys(list(value.values()))
    return isinstance(value, list) and any(map(_counts_free_keys, value))


def _fault_in(grammar: str) -> str:
    is_faulty, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return _brief(messages[0]) if is_faulty else ""


def _brief(message: str) -> str:
    """llguidance's message, with the keyword named, and without advice about its own options."""
    lines: Sequence[str] = [line.strip() for line in message.splitlines() if line.strip(" ^")]
    if "regex parse error" in message or "invalid regex" in message:
        cause = next((line for line in lines if line.startswith("error: ")), lines[0]).removeprefix("error: ")
        return f"in a pattern, {cause[:200]}"
    first = re.sub(r"\. Enable .*", "", lines[0]).replace("Unimplemented keys:", "it uses")
    return re.sub(r"^Resource '(json-schema:///)?(.*?)' is not present.*", r"$ref points outside it, to \2", first)[
        :300
    ]
