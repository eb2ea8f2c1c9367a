"""The ways in which models write their thinking and their tool calls. Each is described once, here: `parser.py` reads
by these descriptions, and `grammar.py` enforces them. In a marker, a special token's spelling stands for the token."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

CALL_ID = "{id}"  # in a marker: nine letters or digits, which the model makes up
BLANK = " \n"  # may come before a marker


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    padding: str = ""  # inside the markers
    gap: str = ""  # after them
    answer_head: str = ""  # that an answer must start with, whether or not there was thinking


THINK_TAGS = Thinking("<think>", "</think>", "\n", "\n\n")
THINKINGS = (
    Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", answer_head="<|channel|>final<|message|>"),
    Thinking("<|channel>thought", "<channel|>", "\n"),
    Thinking("[THINK]", "[/THINK]"),
    THINK_TAGS,
)


@dataclass(frozen=True)
class Tagged:
    """Arguments that each stand between tags: a string as it is, and any other value as JSON."""

    before_key: str = "<parameter="
    after_key: str = ">\n"
    after_value: str = "</parameter>"  # on a line of its own


@dataclass(frozen=True)
class Bare:
    """Arguments as JSON, but with bare keys in sorted order, and with strings unescaped between two markers."""

    quote: str = '<|"|>'


@dataclass(frozen=True)
class CallForm:
    """A call is `trigger`, `head`, the name, `middle`, the arguments and `tail`."""

    trigger: str  # once this is written, the rest is enforced
    head: str
    middle: str
    tail: str = ""
    notation: Tagged | Bare | None = None  # None is JSON
    is_single: bool = False  # a turn is then one call, with no text before it
    list_marks: tuple[str, str] | None = None  # for calls in one list: what leads to the next name, and what ends it
    end_token: str = ""  # that ends a turn of calls, if the usual one does not

    @property
    def between(self) -> str:
        return self.list_marks[0] if self.list_marks else self.trigger + self.head

    @property
    def ending(self) -> str:
        return self.list_marks[1] if self.list_marks else ""


HERMES = CallForm("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>")
_LLAMA = CallForm('{"name": "', "", '", "parameters": ', "}", is_single=True)
_MISTRAL = CallForm("[TOOL_CALLS]", '[{"name": "', '", "arguments": ', "}", list_marks=(', {"name": "', "]"))
_HARMONY = CallForm("to=functions.", "", "<|channel|>commentary json<|message|>", is_single=True, end_token="<|call|>")
# The first of each is what the template writes. The others are what its models write too.
DIALECTS: dict[str, tuple[CallForm, ...]] = {
    "Hermes": (HERMES,),
    "Qwen's XML": (CallForm("<tool_call>", "\n<function=", ">\n", "</function>\n</tool_call>", Tagged()),),
    "Mistral's list": (_MISTRAL, replace(_MISTRAL, head=' [{"name": "')),
    "Mistral's, with ids": (CallForm("[TOOL_CALLS]", "", f"[CALL_ID]{CALL_ID}[ARGS]"),),
    "Mistral": (CallForm("[TOOL_CALLS]", "", "[ARGS]"),),
    "Gemma 4": (CallForm("<|tool_call>", "call:", "", "<tool_call|>", Bare(), end_token="<|tool_response>"),),
    "harmony": (
        _HARMONY,
        replace(_HARMONY, trigger="<|channel|>commentary to=functions.", middle=" <|constrain|>json<|message|>"),
    ),
    "Llama 3": (
        _LLAMA,
        replace(_LLAMA, trigger='{"type": "function", "name": "'),
        replace(_LLAMA, trigger="<|python_tag|>", head='{"name": "'),
        replace(_LLAMA, trigger="<|python_tag|>", head='{"type": "function", "name": "'),
    ),
}


@dataclass(frozen=True)
class Syntax:
    """What one reply may be made of: thinking, then an answer, then calls."""

    thinking: Thinking | None = None
    forms: tuple[CallForm, ...] = ()
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    is_exact: bool = False  # whether the answer has a format, or must give way to a call

    @property
    def calls_come_first(self) -> bool:
        """Rather than after any text."""
        return self.is_exact or any(form.is_single for form in self.forms)

    def markers(self) -> Iterator[str]:
        for described in (self.thinking, *self.forms, *(form.notation for form in self.forms)):
            yield from (value for value in vars(described).values() if isinstance(value, str)) if described else ()


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a plain reference points to, in one step. Anything that is no schema allows everything."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def branches_of(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The alternatives at a schema's top, each with one `type` or none."""
    schema = resolved(schema, root)
    listed = schema.get("anyOf", schema.get("oneOf"))
    branches: list[Mapping[str, Any]] = []
    for branch in [resolved(each, root) for each in listed] if isinstance(listed, list) and listed else [schema]:
        kinds = branch.get("type")
        branches += [{**branch, "type": kind} for kind in kinds] if isinstance(kinds, list) else [branch]
    return branches


def values_of(branch: Mapping[str, Any]) -> list[Any] | None:
    """All that it allows, if it lists them."""
    return [branch["const"]] if "const" in branch else branch["enum"] if isinstance(branch.get("enum"), list) else None
