"""Chats as other programs write them. What a model should get is kept, or else refused by name."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specgui.errors import InputError
from specgui.shapes import read_json
from specgui.store.exported_pictures import ImportedPictures
from specgui.store.records import Attachment
from specgui.text.messages import INLINE_THOUGHT, Message, attributed, read_calls
from specgui.text.picture_parts import is_picture_part, url_of

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "function_call": "call",  # as ShareGPT files have them: the text is the call, as JSON
}
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
UNUSABLE_KEYS = "image images audio audios video videos".split()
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
    return system + _with_call_ids(turns)


def split_off_pictures(messages: Sequence[Any], pictures: ImportedPictures) -> tuple[list[Any], list[list[Attachment]]]:
    """The messages without their `image_url` parts; and for each of the user's, its pictures."""
    rest, found = [], []
    for number, fields in enumerate(map(fields_of, messages), 1):
        if _role_in(fields) == "user":
            parts = fields["content"] if isinstance(fields.get("content"), list) else []
            name = f"picture in message {number}"
            found.append([pictures.read(url_of(part), name) for part in parts if is_picture_part(part)])
            fields |= {"content": [part for part in parts if not is_picture_part(part)]} if found[-1] else {}
        rest.append(fields)
    return rest, found


def _role_in(fields: dict[str, Any]) -> str | None:
    return SPEAKERS.get(str(fields.get("role") or fields.get("from")).strip().lower())


def _read_turn(fields: dict[str, Any], place: str) -> Message:
    if not (role := _role_in(fields)):
        raise InputError(f"{place} needs a role of system, user, assistant or tool (or human or gpt).")
    _refuse_unusable(fields, place)
    text = _text_of(fields.get("content") or fields.get("value", fields.get("content")))
    calls = text if role == "call" else fields.get("tool_calls") or fields.get("function_call")
    calls = [] if calls in NOTHING else read_json(calls, f"{place}'s call")
    if text is None and (not calls or fields.get("content") is not None):
        raise InputError(f"{place} needs text in `content` or `value`.")
    if calls and role not in ("assistant", "call"):
        raise InputError(f"{place} has `tool_calls`, so its role must be assistant.")
    if role == "tool":
        return Message(role, (text or "",), tool_call_id=str(fields.get("tool_call_id") or ""))
    text = "" if role == "call" else attributed(text or "", fields.get("name"))
    if role in ("system", "user"):
        return Message.of(role, text)
    reasoning = next(filter(None, (_text_of(fields.get(key)) for key in REASONING_KEYS)), "")
    made = read_calls(calls if isinstance(calls, list) else [calls], place)
    if not all(isinstance(call.parsed(), dict) for call in made):
        raise InputError(f"{place} has a call whose arguments are not a JSON object. Mend them.")
    return Message("assistant", (text,), "" if INLINE_THOUGHT.match(text) else reasoning, made)


def _with_call_ids(turns: Sequence[Message]) -> list[Message]:
    """Where a file has none, results follow their calls in order."""
    numbers, unanswered, named = itertools.count(1), list[str](), []
    for turn in turns:
        if turn.tool_calls:
            calls = tuple(replace(call, id=call.id or f"call_{next(numbers)}") for call in turn.tool_calls)
            turn, unanswered = replace(turn, tool_calls=calls), [call.id for call in calls]
        elif turn.role == "tool" and unanswered:
            place = unanswered.index(turn.tool_call_id) if turn.tool_call_id in unanswered else 0
            turn = replace(turn, tool_call_id=unanswered.pop(place))
        named.append(turn)
    return named


def _text_of(value: Any) -> str | None:
    """Text, or text in parts. None if any part is something else."""
    parts = value if isinstance(value, list) else [value]
    texts = [fields_of(part).get("text") if isinstance(part, dict) else part for part in parts]
    strings = [text for text in texts if isinstance(text, str)]
    return "\n".join(strings) if len(strings) == len(texts) else None


def _refuse_unusable(fields: dict[str, Any], place: str) -> None:
    for key in UNUSABLE_KEYS:
        if fields.get(key) and fields[key] not in NOTHING:
            raise InputError(f"{place} has `{key}`, which cannot be imported. Leave that out.")
