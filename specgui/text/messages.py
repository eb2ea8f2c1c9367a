"""The one type of message, from every front down to the template, and how OpenAI's shape is read into it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from specgui.errors import InputError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

Part = str  # text is the only kind so far


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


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

    @property
    def text(self) -> str:
        return "\n".join(self.parts)

    def map_text(self, change: Callable[[str], str]) -> "Message":
        """Changes every field that a user or a model wrote."""
        calls = tuple(ToolCall(change(call.id), change(call.name), change(call.arguments)) for call in self.tool_calls)
        return Message(self.role, (*map(change, self.parts),), change(self.reasoning), calls, change(self.tool_call_id))

    def to_openai(self) -> dict[str, Any]:
        """As templates and remote servers take it."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": self.text} | {key: value for key, value in others.items() if value}


Messages = Iterable[Message | Mapping[str, Any]]


def clean(text: str) -> str:
    """JSON can carry half a surrogate pair, which no tokenizer accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_messages(messages: Messages) -> list[Message]:
    read, is_blank_question = [], False
    for number, given in enumerate(messages, 1):
        message = (given if isinstance(given, Message) else _from_openai(given, number)).map_text(clean)
        if message.role == "user":
            has_content = isinstance(given, Message) or given.get("content") is not None
            is_blank_question = has_content and not message.text.strip()
        if message.text.strip() or message.role != "system":
            read.append(message)
    if is_blank_question or not any(message.text.strip() for message in read):
        raise InputError("The message is empty. Type something to send.")
    return read


def _from_openai(given: Any, number: int) -> Message:
    if not isinstance(given, Mapping) or str(given.get("role")) not in ROLES:
        raise InputError(f"Message {number} needs a role: one of {', '.join(ROLES)}.")
    if unusable := [key for key in ("tool_calls", "function_call", "audio") if given.get(key)]:
        raise InputError(f"Message {number} has {unusable[0]}, which is not supported. Leave it out.")
    if (content := given.get("content")) is None:
        # A misspelt key would otherwise pass for a message with nothing in it.
        content = given.get("refusal") or ("" if "content" in given or len(given) == 1 else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"The content of message {number} must be text, or a list of text parts.")
    return Message.of(ROLES[given["role"]], attributed(content, given.get("name")))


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
    """Neighbours of one role become one, unless either has more than text."""
    merged: list[Message] = []
    for (role, is_plain), run in groupby(messages, lambda m: (m.role, m == Message(m.role, m.parts))):
        alike = list(run)
        merged += [Message.of(role, "\n\n".join(filter(None, (m.text for m in alike))))] if is_plain else alike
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
    if spoken[-1].role != "user":
        spoken.append(Message.of("user", ""))
    return system + spoken
