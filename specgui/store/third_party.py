"""Chats as other programs write them. What a model should get is kept, or else refused by name."""

import re
from collections.abc import Sequence
from typing import Any

from specgui.errors import InputError
from specgui.text.messages import Message, attributed

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
}
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
UNUSABLE_KEYS = "tools functions tool_calls function_call image images audio audios video videos".split()
NOTHING: tuple[Any, ...] = (None, "", [], {}, "[]")  # some data sets keep their lists of tools as JSON text


def fields_of(entry: Any) -> dict[str, Any]:
    """`System Prompt` and `systemPrompt` both become `system_prompt`."""
    if not isinstance(entry, dict):
        return {}
    return {re.sub(r"[ -]|(?<=[a-z])(?=[A-Z])", "_", key.strip()).lower(): value for key, value in entry.items()}


def read_turns(fields: dict[str, Any], messages: Sequence[Any]) -> list[Message]:
    """The messages, after any system prompt that stands beside them in `fields`."""
    _refuse_unusable(fields, "it")
    turns = [_read_turn(fields_of(message), f"message {number}") for number, message in enumerate(messages, 1)]
    system: list[Message] = []
    for key in SYSTEM_KEYS:
        if fields.get(key) in NOTHING:
            continue
        if (text := _text_of(fields[key])) is None:
            raise InputError(f"`{key}` needs to be text, or a list of text parts.")
        if Message.of("system", text) not in system + turns:  # converters often write it in both places
            system.append(Message.of("system", text))
    return system + turns


def _read_turn(fields: dict[str, Any], place: str) -> Message:
    role = SPEAKERS.get(str(fields.get("role") or fields.get("from")).strip().lower())
    if not role:
        raise InputError(f"{place} needs a role of system, user or assistant (or human or gpt).")
    _refuse_unusable(fields, place)
    text = _text_of(fields.get("content") or fields.get("value", fields.get("content")))
    if text is None:
        raise InputError(f"{place} needs text in `content` or `value`.")
    text = attributed(text, fields.get("name"))
    reasoning = next(filter(None, (_text_of(fields.get(key)) for key in REASONING_KEYS)), None)
    if reasoning and role == "assistant" and not text.lstrip().startswith("<think>"):
        text = f"<think>\n{reasoning}\n</think>\n\n{text}"
    return Message.of(role, text)


def _text_of(value: Any) -> str | None:
    """Text, or text in parts. None if any part is something else."""
    parts = value if isinstance(value, list) else [value]
    texts = [fields_of(part).get("text") if isinstance(part, dict) else part for part in parts]
    strings = [text for text in texts if isinstance(text, str)]
    return "\n".join(strings) if len(strings) == len(texts) else None


def _refuse_unusable(fields: dict[str, Any], place: str) -> None:
    for key in UNUSABLE_KEYS:
        if fields.get(key) and fields[key] not in NOTHING:
            raise InputError(f"{place} has `{key}`, and only text can be given to the model. Leave that out.")
