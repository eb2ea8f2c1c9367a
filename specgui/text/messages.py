"""Messages: reading OpenAI's shape, and rearranging them for templates that take only some orders."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from specgui.errors import InputError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Message(NamedTuple):
    role: str
    content: str


def clean(text: str) -> str:
    """JSON can carry half a surrogate pair, which no tokenizer accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_messages(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    read, is_blank_question = [], False
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or str(message.get("role")) not in ROLES:
            raise InputError(f"Message {number} needs a role: one of {', '.join(ROLES)}.")
        role, content = ROLES[message["role"]], _content_of(message, number)
        if role == "user":
            is_blank_question = message.get("content") is not None and not content.strip()
        if content.strip() or role != "system":
            read.append(Message(role, clean(content)))
    if is_blank_question or not any(message.content.strip() for message in read):
        raise InputError("The message is empty. Type something to send.")
    return read


def _content_of(message: Mapping[str, Any], number: int) -> str:
    if unusable := [key for key in ("tool_calls", "function_call", "audio") if message.get(key)]:
        raise InputError(f"Message {number} has {unusable[0]}, which is not supported. Leave it out.")
    content = message.get("content")
    if content is None:
        # A misspelt key would otherwise pass for a message with nothing in it.
        content = message.get("refusal") or ("" if "content" in message or len(message) == 1 else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"The content of message {number} must be text, or a list of text parts.")
    return attributed(content, message.get("name"))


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
    runs = groupby(messages, lambda message: message.role)
    return [Message(role, "\n\n".join(message.content for message in run if message.content)) for role, run in runs]


def fold_later_systems(messages: Sequence[Message]) -> list[Message]:
    """A system message in mid-chat becomes the user's, so that it keeps its place."""
    merged = merge_runs(messages)
    later = (Message("user", message.content) if message.role == "system" else message for message in merged[1:])
    return merge_runs([*merged[:1], *later])


def fold_all_systems(messages: Sequence[Message]) -> list[Message]:
    return merge_runs(Message("user", message.content) if message.role == "system" else message for message in messages)


def between_users(messages: Sequence[Message]) -> list[Message]:
    """With an empty user's message wherever the chat would not start, or not end, with one."""
    system, turns = split_turns(messages)
    spoken = [message for turn in turns for message in turn]
    if not spoken or spoken[0].role != "user":
        spoken.insert(0, Message("user", ""))
    if spoken[-1].role != "user":
        spoken.append(Message("user", ""))
    return system + spoken
