"""The one type of message, from every front down to the template, and how OpenAI's shape is read into it."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from specgui.errors import InputError
from specgui.events import Text
from specgui.shapes import map_strings, read_json
from specgui.text.picture_parts import picture_part, with_pictures_read
from specgui.text.picture_reader import PictureReader
from specgui.text.pictures import Picture

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>\n*|\Z)", re.DOTALL)

Part = str | Picture


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON

    def map_text(self, change: Callable[[str], str]) -> "ToolCall":
        """In the arguments' values, since a template undoes their escapes."""
        arguments = json.dumps(map_strings(self.parsed(), change), ensure_ascii=False)
        return ToolCall(change(self.id), change(self.name), arguments)

    def parsed(self) -> Any:
        """None if the arguments are not whole."""
        try:
            return json.loads(self.arguments)
        except (ValueError, RecursionError):
            return None


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # in a tool's result: the call that it answers

    @classmethod
    def of(cls, role: str, text: str) -> "Message":
        return cls(role, (text,))

    @classmethod
    def written(cls, whole: Text) -> "Message":
        """The reply, from its joined events."""
        calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in whole.calls)
        return cls("assistant", (whole.text,), whole.reasoning, calls)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def is_begun(self) -> bool:
        """As a chat's last message: whether the reply goes on with it."""
        return self.role == "assistant" and not self.tool_calls

    @property
    def is_continued(self) -> bool:
        """Whether it is begun, and has anything yet."""
        return self.is_begun and bool(self.text or self.reasoning)

    @property
    def all_text(self) -> str:
        """About what a prompt must hold of it. A template may leave out the reasoning."""
        return self.text + "".join(call.name + call.arguments for call in self.tool_calls)

    def with_thought_apart(self) -> "Message":
        """For a reply that has its thinking in its text, as an import's or a remote server's may."""
        if self.reasoning or self.role != "assistant" or not (thought := INLINE_THOUGHT.match(self.text)):
            return self
        return replace(self, parts=(self.text[thought.end() :],), reasoning=thought[1].strip())

    def map_text(self, change: Callable[[str], str]) -> "Message":
        """Changes every field that a user or a model wrote."""
        calls = tuple(call.map_text(change) for call in self.tool_calls)
        parts = tuple(change(part) if isinstance(part, str) else part for part in self.parts)
        return Message(self.role, parts, change(self.reasoning), calls, change(self.tool_call_id))

    def to_openai(self) -> dict[str, Any]:
        """As templates and remote servers take it."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        parts = [{"type": "text", "text": p} if isinstance(p, str) else picture_part(p.data_url) for p in self.parts]
        content = parts if self.pictures else self.text
        return {"role": self.role, "content": content} | {key: value for key, value in others.items() if value}


Messages = Iterable[Message | Mapping[str, Any]]


def clean(text: str) -> str:
    """JSON can carry half a surrogate pair, which no tokenizer accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_messages(messages: Messages) -> list[Message]:
    read, is_blank_question = [], False
    for number, given in enumerate(with_pictures_read(messages, PictureReader().read), 1):
        message = given if isinstance(given, Message) else _from_openai(given, number)
        for call in message.tool_calls:
            _require_object(call, number)
        message = message.map_text(clean)
        if message.role == "tool":
            is_blank_question = False
        if message.role == "user":
            has_content = isinstance(given, Message) or given.get("content") is not None
            is_blank_question = has_content and not (message.text.strip() or message.pictures)
        if message.text.strip() or message.role != "system":
            read.append(message)
    if is_blank_question or not any(message.all_text.strip() or message.pictures for message in read):
        raise InputError("The message is empty. Type something to send.")
    return read


def _from_openai(given: Any, number: int) -> Message:
    if not isinstance(given, Mapping) or str(given.get("role")) not in ROLES:
        raise InputError(f"Message {number} needs a role: one of {', '.join(ROLES)}.")
    if unusable := [key for key in ("function_call", "audio") if given.get(key)]:
        raise InputError(f"Message {number} has {unusable[0]}, which is not supported. Leave it out.")
    if (content := given.get("content")) is None:
        # A misspelt key would otherwise pass for a message with nothing in it.
        content = given.get("refusal") or ("" if given.keys() & {"content", "tool_calls"} or len(given) == 1 else None)
    role, parts = ROLES[given["role"]], _read_parts(content, number)
    if role not in ("user", "tool") and any(isinstance(part, Picture) for part in parts):
        raise InputError(f"Message {number} has a picture, so its role must be user or tool.")
    if role == "tool":  # its `name` is the tool's
        return Message(role, parts, tool_call_id=str(given.get("tool_call_id") or ""))
    if name := given.get("name"):
        parts = (attributed(parts[0], name), *parts[1:]) if isinstance(parts[0], str) else (f"{name}: ", *parts)
    if role != "assistant":
        if given.get("tool_calls"):
            raise InputError(f"Message {number} has tool_calls, so its role must be assistant.")
        return Message(role, parts)
    reasoning = given.get("reasoning_content") or given.get("reasoning") or ""
    if not isinstance(reasoning, str):
        raise InputError(f"The reasoning of message {number} must be text.")
    calls = read_calls(given.get("tool_calls") or [], f"Message {number}")
    return Message(role, parts, reasoning, calls)


def _read_parts(content: Any, number: int) -> tuple[Part, ...]:
    """One or more. Neighbouring texts become one."""
    parts: list[Part] = []
    for given in content if isinstance(content, list) else [{"text": content}]:
        if isinstance(given, Picture):
            parts.append(given)
        elif isinstance(given, Mapping) and isinstance(given.get("text"), str):
            parts.append(given["text"])
        else:
            raise InputError(f"The content of message {number} must be text, or a list of text and image_url parts.")
    return joined(parts, "\n") or ("",)


def joined(parts: Iterable[Part], gap: str = "") -> tuple[Part, ...]:
    whole: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        whole += [gap.join(map(str, alike))] if is_text else alike
    return tuple(whole)


def read_calls(given: Any, place: str) -> tuple[ToolCall, ...]:
    calls = []
    for call in given if isinstance(given, list) else [None]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InputError(f"{place} must have a list as its tool_calls, and a function with a name in each.")
        arguments = function.get("arguments") or "{}"
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(ToolCall(str(call and call.get("id") or ""), function["name"], text))
    return tuple(calls)


def _require_object(call: ToolCall, number: int) -> None:
    name = f"In message {number}, the text of the arguments of {call.name[:130]}"
    if not isinstance(read_json(call.arguments, name), dict):
        raise InputError(f"{name} must be a JSON object. Mend it.")


def attributed(text: str, name: object) -> str:
    """No chat format has a place of its own for a speaker's name."""
    return f"{name}: {text}" if name and text.strip() else text


def split_turns(messages: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
    """The opening system messages; and the rest, in turns that each start with a user's message."""
    opening = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    turns: list[list[Message]] = []
    for message in messages[opening:]:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    return list(messages[:opening]), turns


def merge_runs(messages: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one, unless they are calls or their results."""
    merged: list[Message] = []
    for (_, is_plain), run in groupby(messages, lambda m: (m.role, m.role != "tool" and not m.tool_calls)):
        alike = list(run)
        text = "\n\n".join(filter(None, (message.text for message in alike)))
        merged += [replace(alike[-1], parts=(text,))] if is_plain else alike
    return merged


def fold_later_systems(messages: Sequence[Message]) -> list[Message]:
    """A system message in mid-chat becomes the user's, so that it keeps its place."""
    merged = merge_runs(messages)
    return merge_runs(merged[:1] + fold_all_systems(merged[1:]))


def fold_all_systems(messages: Sequence[Message]) -> list[Message]:
    return merge_runs(replace(message, role="user") if message.role == "system" else message for message in messages)


def between_users(messages: Sequence[Message]) -> list[Message]:
    """With an empty user's message wherever the chat would not start, or not end, with one."""
    system, turns = split_turns(messages)
    spoken = [message for turn in turns for message in turn]
    if not spoken or spoken[0].role != "user":
        spoken.insert(0, Message.of("user", ""))
    if spoken[-1].role not in ("user", "tool"):
        spoken.append(Message.of("user", ""))
    return system + spoken
