"""Export and import of conversations."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from specgui.errors import InputError, SpecguiError
from specgui.settings import Settings
from specgui.shapes import read_tools
from specgui.store.records import Conversation, Outline, StoredMessage, new_id
from specgui.store.third_party import fields_of, read_turns
from specgui.system.files import is_version, read_text
from specgui.text.messages import Message, clean

FORMAT, FORMAT_VERSION = "specgui-conversation", 2  # which added reasoning and tools to version 1
LARGEST_IMPORT = 50 << 20
MOST_CANDIDATES = 32  # the highest `n`

Whole = tuple[Conversation, list[StoredMessage]]


def title_from(text: str) -> str:
    title = " ".join(text[:400].split())
    return (title if len(title) <= 60 else title[:59].rstrip() + "…") or "Untitled"


def file_name(title: str, suffix: str) -> str:
    return "chat-" + ("-".join(re.findall(r"\w+", title))[:50] or "untitled") + suffix


def to_json(conversation: Conversation, messages: Sequence[StoredMessage]) -> str:
    content = {"format": FORMAT, "version": FORMAT_VERSION, **conversation.model_dump(mode="json")}
    return json.dumps(content | {"messages": [m.model_dump(mode="json") for m in messages]}, ensure_ascii=False) + "\n"


def to_markdown(conversation: Conversation, messages: Sequence[StoredMessage]) -> str:
    """The branch that is showing, as it was typed and written."""
    parts = [("System", conversation.system_prompt)] if conversation.system_prompt else []
    parts += [(turn.role.capitalize(), _as_markdown(turn)) for turn in showing(conversation, messages)]
    return f"# {conversation.title}\n" + "".join(f"\n## {speaker}\n\n{text}\n" for speaker, text in parts)


def _as_markdown(message: Message) -> str:
    thought = f"<details><summary>Reasoning</summary>\n\n{message.reasoning}\n\n</details>" if message.reasoning else ""
    calls = (f"Calls `{call.name}` with:\n\n{textwrap.indent(call.arguments, '    ')}" for call in message.tool_calls)
    return "\n\n".join(filter(None, (thought, message.text, *calls)))


def showing(conversation: Conversation, messages: Sequence[StoredMessage]) -> list[Message]:
    by_id = {message.id: message for message in messages}
    path = Outline({message.id: message.parent for message in messages}).path_to(conversation.current)
    return [by_id[key].message for key in path]


def as_whole(turns: Sequence[Message], title: str = "", settings: dict[str, Any] | None = None) -> Whole:
    """A conversation with one branch."""
    messages: list[StoredMessage] = []
    for turn in turns:
        if turn.role != "system":
            messages.append(StoredMessage.of(turn, messages[-1].id if messages else None))
    if not messages:
        raise InputError("this conversation has no messages.")
    conversation = Conversation(
        title=title_from(title or messages[0].content),
        system_prompt="\n\n".join(turn.text for turn in turns if turn.role == "system"),
        settings=settings or {},
        current=messages[-1].id,
    )
    return conversation, messages


def read_import(path: Path) -> list[Whole]:
    """Each conversation gets new ids, so an import never touches what is there."""
    wholes = []
    for place, entry in _entries(read_text(path, LARGEST_IMPORT), path.name):
        try:
            # Through `clean`, since JSON can spell half a surrogate pair and SQLite cannot store one.
            wholes.append(_read_one(json.loads(clean(json.dumps(entry, ensure_ascii=False)))))
        except (InputError, RecursionError) as error:
            raise SpecguiError(f"Nothing was imported. {path.name}{place}: {error}") from error
    if not wholes:
        raise SpecguiError(f"Nothing was imported: {path.name} holds no conversation.")
    return wholes


def _entries(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """JSON, JSONL, or any run of JSON values."""
    values, at, line, decoder, space = [], 0, 1, json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    while (start := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SpecguiError(f"Nothing was imported: {name} is not valid JSON ({error}). Mend it there.") from error
        values.append((f", line {line}", value))
        line += text.count("\n", start, at)
    if values and all(_is_message(value) for _, value in values):  # one message on each line
        yield "", [value for _, value in values]
        return
    for place, value in values:
        place = place if len(values) > 1 else ""
        if isinstance(value, list) and not any(map(_is_message, value)):
            yield from ((f"{place}, conversation {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield place, value


def _is_message(entry: Any) -> bool:
    return bool(fields_of(entry).keys() & {"role", "from"})


def _read_one(entry: Any) -> Whole:
    fields: dict[str, Any] = {"messages": entry} if isinstance(entry, list) else fields_of(entry)
    if fields.get("format") == FORMAT:
        return _read_ours(fields)
    listed = fields.get("messages") or fields.get("conversations", fields.get("messages"))
    if not isinstance(listed, list):
        raise InputError("this is not a conversation. It needs a `messages` or `conversations` list.")
    title, tools = fields.get("title"), read_tools(fields.get("tools") or fields.get("functions"))
    return as_whole(
        read_turns(fields, listed), title if isinstance(title, str) else "", {"tools": tools} if tools else {}
    )


def _read_ours(fields: dict[str, Any]) -> Whole:
    if not any(is_version(fields.get("version"), version) for version in range(1, FORMAT_VERSION + 1)):
        raise InputError(f"this is not export format 1 or {FORMAT_VERSION}. Upgrade specgui to read it.")
    if not isinstance(fields.get("messages"), list):
        raise InputError("it needs a `messages` list.")
    place, ids, messages = "", dict[str | None, str | None]({None: None}), []
    try:
        own = {key: value for key, value in fields.items() if key not in ("format", "version", "messages")}
        conversation = Conversation.model_validate(own)
        Settings.parse(conversation.settings)
        for number, entry in enumerate(fields["messages"], 1):
            place = f"message {number}, "
            message = StoredMessage.model_validate(entry)
            if message.id in ids or message.parent not in ids:
                raise InputError(f"message {number} needs an id of its own, and a parent that comes before it.")
            ids[message.id] = new_id()
            messages.append(message.model_copy(update={"id": ids[message.id], "parent": ids[message.parent]}))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{place}{'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from error
    if not {conversation.current, *conversation.candidates} <= ids.keys():
        raise InputError("`current` or `candidates` names a message that is not in the file.")
    # They are all drawn at once, so one long message named many times would fill the memory.
    if len(conversation.candidates) > min(len(set(conversation.candidates)), MOST_CANDIDATES):
        raise InputError(f"`candidates` may name up to {MOST_CANDIDATES} messages, each of them once.")
    current, candidates = ids[conversation.current], [ids[key] for key in conversation.candidates]
    return conversation.model_copy(update={"id": new_id(), "current": current, "candidates": candidates}), messages
