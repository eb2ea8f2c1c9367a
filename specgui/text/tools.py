"""Tools in a prompt: finds how a template writes calls, and does in plain text whatever it does not do."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from specgui.shapes import Json
from specgui.text.messages import Message, ToolCall
from specgui.text.syntax import CALL_ID, DIALECTS, HERMES, CallForm
from specgui.text.template import Template

_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probename", "description": "probetool", "parameters": _PARAMETERS},
}
PROBE_ID = "probe0001"
PROBE_CHAT = (
    Message.of("user", "Question"),
    Message("assistant", ("",), tool_calls=(ToolCall(PROBE_ID, "probename", '{"key": "value"}'),)),
    Message("tool", ("proberesult",), tool_call_id=PROBE_ID),
)
# Of five wordings, SmolLM2-1.7B did best with these. It copies any tag that stands around a result.
INSTRUCTIONS = """You are a helpful assistant with access to these tools:
<tools>
{functions}
</tools>

Answer in plain words when you can. Only if you need a tool, call it in exactly this form:
{example}"""
HERMES_RESULT = "<tool_response>\n{}\n</tool_response>"  # unmarked, a result looks like the user's next question
RESULT, AFTER_RESULTS = "The tool returned: {}", "Use this to answer me."


@dataclass(frozen=True)
class ToolSupport:
    """What a chat format does for itself. By default, nothing."""

    forms: tuple[CallForm, ...] = (HERMES,)
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False

    @classmethod
    def of(cls, template: Template) -> "ToolSupport":
        variables = {"tools": [PROBE_TOOL]}
        offer, whole = (_loosely(template.attempt(chat, variables=variables)) for chat in (PROBE_CHAT[:1], PROBE_CHAT))
        if "probetool" not in offer:
            return cls()
        written = whole.rpartition("Question")[2]
        for forms in DIALECTS.values():
            if _loosely(_opening(forms[0], "probename").replace(CALL_ID, PROBE_ID)) in written:
                return cls(forms, True, True, "proberesult" in written)
        # It asks for calls of this form, and drops them from the history.
        if _loosely(HERMES.trigger + HERMES.head) in offer and "probename" not in written:
            return cls(shows_tools=True, shows_results=_loosely(HERMES_RESULT.format("proberesult")) in written)
        return cls()

    def arrange(self, messages: Sequence[Message], tools: Sequence[Json], thought: str = "") -> list[Message]:
        """`thought` starts each turn whose calls we write."""
        arranged = _renumbered(messages)
        if self.forms[0].is_single:
            arranged = _one_call_at_a_time(arranged)
        if not self.shows_calls:
            arranged = [_with_calls_written(message, thought) for message in arranged]
        if not self.shows_results:
            arranged = _with_results_written(arranged, is_trained=self.shows_tools)
        if tools and not self.shows_tools:
            functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            text = INSTRUCTIONS.format(functions=functions, example=_written(ToolCall("", "NAME", '{"KEY": VALUE}')))
            own = [arranged.pop(0).text] if arranged and arranged[0].role == "system" else []
            arranged.insert(0, Message.of("system", "\n\n".join([*own, text])))
        return arranged


def _loosely(text: str) -> str:
    return re.sub(r'[\s"]', "", text)


def _opening(form: CallForm, name: str) -> str:
    return form.trigger + form.head + name + form.middle


def _written(call: ToolCall) -> str:
    return _opening(HERMES, call.name) + call.arguments + HERMES.tail


def _renumbered(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates want ids of nine characters, and random ones would change the prompt from run to run.

    Results are put in the order of their calls, since most templates show nothing else to match them by.
    """
    renumbered, waiting, count = list[Message](), list[tuple[str, str]](), 0
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        numbered = []
        for message in run:
            if is_result:
                place = next((place for place, (given, _) in enumerate(waiting) if given == message.tool_call_id), 0)
                message = replace(message, tool_call_id=waiting.pop(place)[1] if waiting else "call00000")
            elif message.tool_calls:
                calls = [replace(call, id=f"call{n:05}") for n, call in enumerate(message.tool_calls, count + 1)]
                waiting = [(old.id, new.id) for old, new in zip(message.tool_calls, calls, strict=True)]
                message, count = replace(message, tool_calls=tuple(calls)), count + len(calls)
            numbered.append(message)
        renumbered += sorted(numbered, key=lambda message: message.tool_call_id)
    return renumbered


def _one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Each call is followed by its result. Such a turn has no place for text, so that joins the reasoning."""
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    called, spread = {call.id for message in messages for call in message.tool_calls}, list[Message]()
    for message in messages:
        reasoning = "\n\n".join(filter(None, (message.reasoning, message.text)))
        for call in message.tool_calls:
            spread += filter(None, (Message("assistant", ("",), reasoning, (call,)), results.get(call.id)))
            reasoning = ""
        if not message.tool_calls and message.tool_call_id not in called:
            spread.append(message)
    return spread


def _with_calls_written(message: Message, thought: str) -> Message:
    if not message.tool_calls:
        return message
    text = "\n".join(filter(None, [message.text, *map(_written, message.tool_calls)]))
    return Message.of(message.role, thought + text)


def _with_results_written(messages: Sequence[Message], is_trained: bool) -> list[Message]:
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        alike = list(run)
        results = [(HERMES_RESULT if is_trained else RESULT).format(message.text) for message in alike]
        written += [Message("user", (*results,) if is_trained else (*results, AFTER_RESULTS))] if is_result else alike
    return written
