"""Export and import of conversations."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from specgui.errors import InputError, SpecguiError
from specgui.settings import Settings
from specgui.shapes import read_tools
from specgui.store.exported_pictures import ImportedPictures, data_urls
from specgui.store.importers import archive, chatgpt, open_webui, textgen
from specgui.store.importers.tree import Chat, Loss, grown
from specgui.store.markdown_blocks import closed, fenced
from specgui.store.records import Conversation, Outline, StoredMessage, new_id
from specgui.store.third_party import fields_of, read_turns, split_off_pictures
from specgui.system.files import decode_text, is_version, read_text
from specgui.text.messages import Message, clean

FORMAT, FORMAT_VERSION = "specgui-conversation", 2  # which added reasoning, tools and pictures to version 1
LARGEST_IMPORT = 256 << 20  # reading takes up to 17 times as much memory
LONGEST_TITLE = 200
MOST_CANDIDATES = 32  # the highest `n`

Whole = tuple[Conversation, list[StoredMessage]]


def title_from(text: str) -> str:
    title = " ".join(text[:400].split())
    return (title if len(title) <= 60 else title[:59].rstrip() + "…") or "Untitled"


def title_of(question: StoredMessage) -> str:
    return title_from(question.content or ", ".join(file.name for file in question.attachments))


def file_name(title: str, suffix: str) -> str:
    return "chat-" + ("-".join(re.findall(r"\w+", title))[:50] or "untitled") + suffix


def to_json(conversation: Conversation, messages: Sequence[StoredMessage]) -> str:
    """Pictures must have their bytes."""
    content = {"format": FORMAT, "version": FORMAT_VERSION, **conversation.model_dump(mode="json")}
    content |= {"messages": [m.model_dump(mode="json") for m in messages], "pictures": data_urls(messages)}
    return json.dumps(content, ensure_ascii=False) + "\n"


def to_markdown(conversation: Conversation, messages: Sequence[StoredMessage]) -> str:
    """The branch that is showing, as it was typed and written, but with an end to each block that lacks one."""
    # Each is a text with a frame, which goes around it once it has been closed.
    parts = [("{}", "# " + " ".join(conversation.title.split()))]
    if conversation.system_prompt:
        parts += [("## System\n\n{}", conversation.system_prompt)]
    for message in showing(conversation, messages):
        parts += [("## {}", message.role.capitalize())]
        if message.reasoning:
            parts += [("<details><summary>Reasoning</summary>\n\n{}\n\n</details>", message.reasoning)]
        for file in message.attachments:
            name = " ".join(file.name.split())
            parts += [("{}", f"Picture: {name}" if file.is_picture else f"File: {name}\n{fenced(file.text)}")]
        parts += [("{}", message.content)] if message.content else []
        for call in message.whole_calls:
            parts += [("{}", f"Calls `{call.name}` with:\n\n{textwrap.indent(call.arguments, '    ')}")]
    frames, texts = zip(*parts, strict=True)
    return "\n\n".join(map(str.format, frames, closed(texts))) + "\n"


def showing(conversation: Conversation, messages: Sequence[StoredMessage]) -> list[StoredMessage]:
    by_id = {message.id: message for message in messages}
    path = Outline({message.id: message.parent for message in messages}).path_to(conversation.current)
    return [by_id[key] for key in path]


def as_whole(turns: Sequence[Message], title: str = "", settings: dict[str, Any] | None = None) -> Whole:
    """A conversation with one branch."""
    messages: list[StoredMessage] = []
    for turn in turns:
        if turn.role != "system":
            messages.append(StoredMessage.of(turn, messages[-1].id if messages else None))
    return around(messages, "\n\n".join(turn.text for turn in turns if turn.role == "system"), title, settings)


def around(
    messages: list[StoredMessage], system_prompt: str, title: str = "", settings: dict[str, Any] | None = None
) -> Whole:
    """The conversation of one branch, in which each message is the parent of the next."""
    if not messages:
        raise InputError("this conversation has no messages.")
    conversation = Conversation(
        title=title_from(title) if title else title_of(messages[0]),
        system_prompt=system_prompt,
        settings=settings or {},
        current=messages[-1].id,
    )
    return conversation, messages


def read_import(path: Path, notices: list[str] | None = None, *, limit: int = LARGEST_IMPORT) -> list[Whole]:
    """Each conversation gets new ids, so an import never touches what is there.

    `notices` gains a sentence for each kind of thing that was left out. `limit` is in bytes, and for a .zip is on
    what is unpacked.
    """
    wholes, titles, pictures = [], defaultdict[Loss, list[str]](list), ImportedPictures(limit)
    for name, text in _texts(path, limit):
        for place, entry in _entries(text, name):
            try:
                whole, losses = _read_any(_cleaned(entry), clean(path.stem), pictures)
            except (InputError, RecursionError) as error:
                raise SpecguiError(f"Nothing was imported. {name}{place}: {error}") from error
            wholes += [] if Loss.EMPTY in losses else [whole]
            for loss in losses:
                titles[loss].append(whole[0].title)
    if not wholes:
        raise SpecguiError(f"Nothing was imported: {path.name} holds no conversation. Choose another file.")
    if notices is not None:
        notices += [_notice(loss, titles[loss]) for loss in Loss if loss in titles]
    return wholes


def _notice(loss: Loss, titles: Sequence[str]) -> str:
    chats = f"“{titles[0]}”" if len(titles) == 1 else f"{len(titles):,} chats, such as “{titles[0]}”"
    return f"In {chats}, {loss.value}."


def _texts(path: Path, limit: int) -> Iterable[tuple[str, str]]:
    if archive.is_zip(path):
        return ((name, decode_text(data, name, limit)) for name, data in archive.conversation_files(path, limit))
    return [(path.name, read_text(path, limit))]


def _cleaned(value: Any) -> Any:
    """JSON can spell half a surrogate pair, and SQLite cannot store one."""
    return json.loads(clean(json.dumps(value, ensure_ascii=False)))


def _entries(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """One at a time, so that a long JSONL file is never in memory as values and as conversations at once."""
    values = _values(text, name)
    first = list(islice(values, 2))
    if first and all(_is_message(value) for _, value in first):  # one message on each line
        yield "", [value for _, value in chain(first, values)]
        return
    for line, value in chain(first, values):
        place = f", line {line}" if len(first) > 1 else ""
        if isinstance(value, list) and not any(map(_is_message, value)):
            yield from ((f"{place}, conversation {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield place, value


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """JSON, JSONL, or any run of JSON values, each with the line that it starts on."""
    at, line, decoder, space = 0, 1, json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    while (start := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SpecguiError(f"Nothing was imported: {name} is not valid JSON ({error}). Mend it there.") from error
        yield line, value
        line += text.count("\n", start, at)


def _is_message(entry: Any) -> bool:
    return bool(fields_of(entry).keys() & {"role", "from"})


def _read_any(entry: Any, name: str, pictures: ImportedPictures) -> tuple[Whole, set[Loss]]:
    chat = _read_foreign(entry, name, pictures) if isinstance(entry, dict) else None
    if chat is None:
        return _read_one(entry, pictures), set()
    conversation, messages = grown(chat)
    question = next((message.content for message in messages if message.role == "user"), "")
    conversation.title = " ".join(chat.title.split())[:LONGEST_TITLE] or title_from(question)
    return (conversation, messages), chat.losses if messages else {Loss.EMPTY}


def _read_foreign(entry: dict[str, Any], name: str, pictures: ImportedPictures) -> Chat | None:
    if chatgpt.is_export(entry):
        return chatgpt.read(entry)
    if open_webui.is_export(entry):
        return open_webui.read(entry, pictures)
    return textgen.read(entry, name) if textgen.is_export(entry) else None


def _read_one(entry: Any, pictures: ImportedPictures) -> Whole:
    fields: dict[str, Any] = {"messages": entry} if isinstance(entry, list) else fields_of(entry)
    if fields.get("format") == FORMAT:
        conversation, messages = _read_ours(fields)
        pictures.fill(messages, fields.get("pictures"))
        return conversation, messages
    listed = fields.get("messages") or fields.get("conversations", fields.get("messages"))
    if not isinstance(listed, list):
        raise InputError(
            "this is not a conversation. It needs a `messages` or `conversations` list, "
            "or to be an export of specgui, ChatGPT, Open WebUI or text-generation-webui."
        )
    title, tools = fields.get("title"), read_tools(fields.get("tools") or fields.get("functions"))
    listed, files = split_off_pictures(listed, pictures)
    conversation, messages = as_whole(
        read_turns(fields, listed), title if isinstance(title, str) else "", {"tools": tools} if tools else {}
    )
    for question, own in zip((message for message in messages if message.role == "user"), files, strict=True):
        question.attachments = own
    return conversation, messages


def _read_ours(fields: dict[str, Any]) -> Whole:
    if not any(is_version(fields.get("version"), version) for version in range(1, FORMAT_VERSION + 1)):
        raise InputError(f"this is not export format 1 or {FORMAT_VERSION}. Upgrade specgui to read it.")
    if not isinstance(fields.get("messages"), list):
        raise InputError("it needs a `messages` list.")
    place, ids, messages = "", dict[str | None, str | None]({None: None}), []
    try:
        own = {key: value for key, value in fields.items() if key not in ("format", "version", "messages", "pictures")}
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
