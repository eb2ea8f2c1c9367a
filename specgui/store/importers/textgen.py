"""One chat history of text-generation-webui: rows of a question and its reply, with notes on each by its place."""

import re
from datetime import datetime
from functools import partial
from typing import Any

from specgui.errors import InputError
from specgui.store.importers.tree import Chat, Json, Piece, as_list, as_object, as_text, call_of, inside, joined
from specgui.store.records import Attachment

NO_QUESTION = "<|BEGIN-VISIBLE-CHAT|>"  # stands before a character's greeting
UNNAMED = re.compile(r"history|persistent|\d{8}")  # in the names that the program gives to its files
MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # strptime would want those of the locale
TIME = re.compile(r"(\w{3}) (\d\d?), (\d{4}) (\d\d?):(\d\d)")
INLINE_PICTURE = re.compile(r'<img src="data:image/jpeg;base64,[\w+/=]+">')
# A reply is kept as the model wrote it, so its thinking is between that model's own tags.
THOUGHT_TAGS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
)
FINAL_CHANNEL = re.compile(r"\A\s*(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def is_export(entry: Json) -> bool:
    rows = entry.get("data")
    is_older = "data_visible" in entry or (isinstance(rows, list) and any(isinstance(row, list) for row in rows))
    return ("internal" in entry or is_older) and not entry.keys() & {"messages", "conversations"}


def read(entry: Json, name: str) -> Chat:
    """A chat's title is the name of its file. `visible` is only the same text, escaped for a page."""
    chat = Chat(title="" if UNNAMED.search(name) else name)
    key = "internal" if "internal" in entry else "data"
    for number, row in enumerate(as_list(entry.get(key), f"`{key}`")):
        if not isinstance(row, list) or len(row) != 2:
            raise InputError(f"row {number + 1} of `{key}` needs to be a question and a reply. Mend it there.")
        for role, text in zip(("user", "assistant"), row, strict=True):
            place = f"{role}_{number}"
            notes = as_object(inside(entry, "metadata", place), f"`metadata.{place}`")
            _add_versions(chat, place, role, text, notes)
    return chat


def _add_versions(chat: Chat, place: str, role: str, text: Any, notes: Json) -> None:
    """All versions share the rows after them there. Here those go on from the one that is showing."""
    versions = list(as_list(notes.get("versions"), f"`metadata.{place}.versions`")) or [notes]
    showing, parent = _showing(versions, notes.get("current_version_index"), text), chat.current
    # The row is the later text, if the reply was continued. Files stay with it, since a copy for each is unbounded.
    versions[showing] = notes | {"content": text, "timestamp": inside(versions[showing], "timestamp")}
    for number, version in enumerate(versions):
        created = _seconds(inside(version, "timestamp"))
        chat.add(f"{place}.{number}", parent, role, created, partial(_pieces, chat, role, version))
    chat.current = f"{place}.{showing}"


def _showing(versions: list[Any], index: Any, text: Any) -> int:
    numbers = range(len(versions))
    if index in numbers:
        return int(index)
    return next((number for number in numbers if inside(versions[number], "content") == text), numbers[-1])


def _seconds(stamp: Any) -> float:
    """It has no zone, so it is taken for local time. 0 stands for a time that is not known."""
    if not (found := TIME.fullmatch(str(stamp).strip())):
        return 0
    try:
        day, year, hour, minute = map(int, found.groups()[1:])
        return max(datetime(year, MONTHS.index(found[1]) + 1, day, hour, minute).timestamp(), 0)
    except (ValueError, OverflowError, OSError):
        return 0


def _pieces(chat: Chat, role: str, given: Any) -> list[Piece]:
    version, files, markers = as_object(given), [], []
    for file in map(as_object, as_list(version.get("attachments"))):
        if file.get("type") == "image":
            markers.append(chat.picture())
        elif content := as_text(file.get("content")):
            files.append(Attachment(name=as_text(file.get("name")) or "file", text=content))
        else:
            markers.append(chat.file(file.get("name")))
    text = INLINE_PICTURE.sub(lambda _: chat.picture(), as_text(version.get("content")))
    if role == "user":
        return [Piece(role, joined(*markers, "" if text.strip() == NO_QUESTION else text), attachments=files)]
    pieces = []
    for step in map(as_object, as_list(version.get("tool_sequence"))):
        if "tool_calls" not in step:
            pieces.append(Piece("tool", as_text(step.get("content")), answers=as_text(step.get("tool_call_id"))))
            continue
        pieces.append(_with_thought_apart(as_text(step.get("content"))))
        for call in as_list(step.get("tool_calls")):
            name, arguments = inside(call, "function", "name"), inside(call, "function", "arguments")
            pieces.append(call_of(inside(call, "id"), name, arguments))
    return [*pieces, _with_thought_apart(text), Piece(role, joined(*markers), attachments=files)]


def _with_thought_apart(text: str) -> Piece:
    start = text.lstrip()
    if "\n</think>" in text and "<think>" not in text:  # the chat format itself opened the thought
        start = "<think>" + start
    for opening, closing in THOUGHT_TAGS:
        if start.startswith(opening):
            thought, _, answer = start.removeprefix(opening).partition(closing)
            return Piece("assistant", FINAL_CHANNEL.sub("", answer).lstrip(), thought.strip())
    return Piece("assistant", FINAL_CHANNEL.sub("", text))
