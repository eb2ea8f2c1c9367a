"""A model's Jinja chat template, in a sandbox."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from types import MappingProxyType
from typing import Any, NoReturn

from specgui.errors import InputError, SpecguiError
from specgui.text.messages import Message, between_users, fold_all_systems, fold_later_systems, merge_runs
from specgui.text.picture_format import STAND_IN

# From the least change to the most.
ARRANGEMENTS: tuple[Callable[[Sequence[Message]], list[Message]], ...] = (
    list,
    merge_runs,
    fold_later_systems,
    fold_all_systems,
    lambda messages: between_users(fold_later_systems(messages)),
    lambda messages: between_users(fold_all_systems(messages)),
)
MARK = re.compile(r"probe(\d+)mark")

Variables = Mapping[str, Any]
NO_VARIABLES: Variables = MappingProxyType({})


class Template:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        # transformers' marks for training masks render as nothing.
        source = re.sub(r"({%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        try:
            functions = {"raise_exception": _refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)}
            self._template = environment.from_string(source, variables | functions)
        except (TemplateError, RecursionError) as error:
            raise SpecguiError(f"The chat template is broken ({error}). Mend it, or name a --chat-format.") from error
        # Some read only a list of parts, and render plain text as nothing.
        self._takes_parts = False
        if "probe" not in self.attempt([Message.of("user", "probe")]):
            self._takes_parts = True
            self._takes_parts = "probe" in self.attempt([Message.of("user", "probe")])

    def render(self, messages: Sequence[Message], variables: Variables = NO_VARIABLES, picture: str = "") -> str:
        """In the first arrangement of which the template shows every message.

        That is tried on marks in place of the texts, since a template may trim a text, or leave out its reasoning.
        If the messages have stand-ins for pictures, `picture` is what the template should write for each.
        """
        marked = [replace(m, parts=(m.text and f"probe{index}mark",)) for index, m in enumerate(messages)]
        wanted = {str(index) for index, message in enumerate(messages) if message.text and not message.tool_calls}
        faults = []
        for arrange in ARRANGEMENTS:
            try:
                lost = wanted.difference(MARK.findall(self._render(arrange(marked), variables)))
            except InputError as error:
                faults.append(error)
                continue
            if not lost:
                return self._render(arrange(messages), variables, picture=picture)
            first = messages[min(map(int, lost))]
            fault = f"The model's chat template would leave out the {first.role} message {first.text[:40]!r}."
            faults.append(InputError(f"{fault} Send fewer messages, or name another --chat-format."))
        raise faults[0]

    def attempt(self, messages: Sequence[Message], open_reply: bool = True, variables: Variables = NO_VARIABLES) -> str:
        """The messages just as they are; nothing if the template refuses them."""
        try:
            return self._render(messages, variables, open_reply)
        except InputError:
            return ""

    def _render(
        self, messages: Sequence[Message], variables: Variables, open_reply: bool = True, picture: str = ""
    ) -> str:
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        given = [_as_templates_take_it(message, names) for message in messages]
        for fields in given:
            if (
                picture
                and STAND_IN in fields["content"]
                and fields["role"] == "user"
                and picture in self._picture_probe
            ):
                fields["content"] = _parts_of(fields["content"])
                continue
            text = fields["content"].replace(STAND_IN, picture) if picture else fields["content"]
            fields["content"] = [{"type": "text", "text": text}] if self._takes_parts else text
        return self._filled(given, variables, open_reply)

    @cached_property
    def _picture_probe(self) -> str:
        """Shows whether the template writes a picture's marker itself. If not, it is given that as text."""
        try:
            return self._filled([{"role": "user", "content": _parts_of(f"{STAND_IN}probe")}], NO_VARIABLES, True)
        except InputError:
            return ""

    def _filled(self, given: list[dict[str, Any]], variables: Variables, open_reply: bool) -> str:
        try:
            text = self._template.render(variables, messages=given, add_generation_prompt=open_reply)
            return text.encode(errors="replace").decode()  # JSON can give a template half a surrogate pair
        except Exception as error:  # a template can raise anything
            raise InputError(f"The model's chat template refused these messages: {error}. Change them.") from error


def _parts_of(text: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({STAND_IN})", text))
    return [{"type": "image"} if piece == STAND_IN else {"type": "text", "text": piece} for piece in pieces]


def _as_templates_take_it(message: Message, tool_names: Mapping[str, str]) -> dict[str, Any]:
    fields = message.to_openai()
    for entry, call in zip(fields.get("tool_calls", ()), message.tool_calls, strict=True):
        entry["function"]["arguments"] = call.parsed()
    if message.reasoning:
        fields |= {"reasoning": message.reasoning, "thinking": message.reasoning}
    return fields | ({"name": tool_names[message.tool_call_id]} if message.tool_call_id in tool_names else {})


def _to_json(value: Any, indent: int | None = None, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
