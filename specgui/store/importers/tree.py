"""Another program's tree of messages, made into ours. One odd message never stops a whole account's import."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import count, groupby
from typing import Any

from specgui.errors import InputError
from specgui.store.exported_pictures import ImportedPictures
from specgui.store.records import Attachment, Call, Conversation, Outline, StoredMessage
from specgui.text.messages import clean

Json = dict[str, Any]
NO_RESULT = "[The export has no result for this call]"
LATEST_TIME = 1e11  # as seconds it is far in the future, and as milliseconds it is in 1973


class Loss(Enum):
    """What an import could not keep. Each value completes "In 3 chats, …"."""

    PICTURE = "pictures were left out. A marker shows where each was"
    SOUND = "sound or video was left out. A marker shows where it was, and transcripts were kept"
    FILE = "files were left out, since the chat does not hold their text. Attach them again if you need them"
    UNREADABLE = "parts in a shape that specgui does not know were left out. A marker shows where each was"
    HIDDEN = "context that was never shown in the chat, such as memories, was left out"
    SOURCES = "citations with no address, widgets or quoted sources were left out"
    SETTINGS = "the model's settings were left out. Set them again if you need them"
    BROKEN = "some messages had lost their place. They now start branches of their own"
    EMPTY = "there were no messages, so nothing was added"


@dataclass
class Piece:
    """Some or all of a message. An assistant's neighbouring pieces become one reply."""

    role: str
    text: str = ""
    reasoning: str = ""
    attachments: list[Attachment] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    answers: str = ""  # in a tool's result: the id of its call, if the export has one
    tool: str = ""  # in a tool's result: whose it is
    created: float = 0

    @property
    def is_empty(self) -> bool:
        return self.role != "tool" and not (self.text.strip() or self.reasoning or self.attachments or self.calls)


def kept_picture(pictures: ImportedPictures, role: object, url: object, name: str) -> Attachment | None:
    """None, unless it is the user's and the export holds its bytes."""
    try:
        return pictures.read(url, name or "picture") if role == "user" else None
    except InputError:
        return None


@dataclass
class Chat:
    """What a reader fills in. A node is one message of the export, under the export's own id."""

    title: str = ""
    created: float = 0
    updated: float = 0
    current: str | None = None
    system: list[str] = field(default_factory=list)
    parents: dict[str, str | None] = field(default_factory=dict)
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    losses: set[Loss] = field(default_factory=set)

    def add(self, key: str, parent: Any, role: Any, created: float, read: Callable[[], list[Piece]]) -> None:
        try:
            pieces = read()
        except InputError:
            pieces = [Piece("user" if role == "user" else "assistant", self.unreadable())]
        self.parents[key] = key_of(parent)
        self.system += [piece.text for piece in pieces if piece.role == "system"]
        self.pieces[key] = [replace(p, created=created) for p in pieces if p.role != "system" and not p.is_empty]

    def left_out(self, loss: Loss, what: str) -> str:
        self.losses.add(loss)
        return f"[{what} was left out]"

    def picture(self) -> str:
        return self.left_out(Loss.PICTURE, "A picture")

    def file(self, name: Any) -> str:
        return self.left_out(Loss.FILE, f"The file {name}" if name and isinstance(name, str) else "A file")

    def unreadable(self) -> str:
        return self.left_out(Loss.UNREADABLE, "Something that could not be read")


def as_text(value: Any) -> str:
    """Like `as_list` and `as_object`, it takes null for empty, and refuses what it would otherwise have to drop."""
    if isinstance(value, dict | list):
        raise InputError("text was expected.")
    return "" if value is None else str(value)


def as_list(value: Any, name: str = "it") -> list[Any]:
    if value and not isinstance(value, list):
        raise InputError(f"{name} needs to be a list. Export it again, or take this conversation out of the file.")
    return value or []


def as_object(value: Any, name: str = "it") -> Json:
    if value and not isinstance(value, dict):
        raise InputError(f"{name} needs to be an object. Export it again, or take this conversation out of the file.")
    return value or {}


def inside(value: Any, *keys: str) -> Any:
    """None if it is not there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def key_of(value: Any) -> str | None:
    return None if value in (None, "") else str(value)


def seconds(value: Any) -> float:
    """From seconds or milliseconds. 0 stands for a time that is not known."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    number = number / 1000 if number >= LATEST_TIME else number
    return number if 0 < number < LATEST_TIME else 0


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def call_of(key: Any, name: Any, arguments: Any) -> Piece:
    """Chat formats need the arguments as an object, so code or a query is put inside one."""
    text = clean(arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False))
    call = Call(id=as_text(key), name=clean(as_text(name)) or "tool", arguments=text.strip() or "{}")
    if not isinstance(call.tool_call.parsed(), dict):
        call.arguments = json.dumps({"input": text}, ensure_ascii=False)
    return Piece("assistant", calls=[call])


def grown(chat: Chat) -> tuple[Conversation, list[StoredMessage]]:
    messages: list[StoredMessage] = []
    last: dict[str | None, StoredMessage | None] = {None: None}  # what stands for each node that ends a run
    began = chat.created or min((p.created for each in chat.pieces.values() for p in each if p.created), default=0)
    began, ids = began or time.time(), (f"call_{number}" for number in count(1))
    for above, run in _runs(chat):
        parent = last[above]
        for piece in _paired([piece for key in run for piece in chat.pieces[key]], ids):
            created = piece.created or (parent.created if parent else began)
            # Through `clean` again, since JSON inside a text can spell half a surrogate pair too.
            parent = StoredMessage.model_validate(
                {"role": piece.role, "content": clean(piece.text), "parent": parent and parent.id, "created": created}
                | {"reasoning": piece.reasoning, "attachments": piece.attachments}
                | {"tool_calls": piece.calls, "tool_call_id": piece.answers}
            )
            messages.append(parent)
        last[run[-1]] = parent
    # The store takes a parent before its children, and siblings in the order that they were made.
    by_id = {message.id: message for message in sorted(messages, key=lambda message: message.created)}
    outline = Outline({key: message.parent for key, message in by_id.items()})
    order = list(outline.children(None))
    for key in order:
        order += outline.children(key)
    showing = last.get(chat.current)
    latest = next((key for key in reversed(by_id) if not outline.children(key)), None)
    conversation = Conversation(
        title=chat.title,
        created=began,
        updated=chat.updated or max((message.created for message in messages), default=began),
        system_prompt=joined(*dict.fromkeys(chat.system)),
        current=showing.id if showing else latest,
    )
    return conversation, [by_id[key] for key in order]


def _runs(chat: Chat) -> Iterator[tuple[str | None, list[str]]]:
    """Each stretch of nodes with no fork in it, and the node above it. Parents come first."""
    outline = Outline(_mended(chat))
    starts = list(outline.children(None))
    for start in starts:
        run = [start]
        while len(children := outline.children(run[-1])) == 1 and run[-1] != chat.current:
            run += children
        starts += children
        yield outline.parents[start], run


def _mended(chat: Chat) -> dict[str, str | None]:
    """A node whose parent is missing, or that closes a cycle, becomes a root."""
    parents, reached_from = dict(chat.parents), dict[str, str]()
    for start in chat.parents:
        key: str | None = start
        while key is not None and key not in reached_from:
            reached_from[key] = start
            if (parent := parents[key]) is not None and (parent not in parents or reached_from.get(parent) == start):
                parents[key] = None
            key = parents[key]
    # Some exports leave out their empty root, which loses nothing.
    roots = {chat.parents[key] for key, parent in parents.items() if parent is None}
    if len(roots) > 1 or roots & parents.keys():
        chat.losses.add(Loss.BROKEN)
    return parents


def _paired(pieces: Sequence[Piece], ids: Iterator[str]) -> Iterator[Piece]:
    """Whole messages, in which each call has one result and each result a call, as chat formats require."""
    groups = [list(group) for _, group in groupby(pieces, lambda piece: piece.role)]
    if groups and groups[0][0].role == "tool":
        groups.insert(0, [])
    for group, following in zip(groups, [*groups[1:], []], strict=False):
        results = following if following and following[0].role == "tool" else []
        if group and group[0].role == "assistant":
            yield from _reply(group, results, ids)
        elif not group or group[0].role == "user":
            yield from group
            yield from _reply([], results, ids) if results else ()


def _reply(pieces: Sequence[Piece], results: Sequence[Piece], ids: Iterator[str]) -> Iterator[Piece]:
    calls = [call for piece in pieces for call in piece.calls]
    if results and not calls:
        calls = call_of("", results[0].tool, "").calls
    places, answers = {call.id: place for place, call in enumerate(calls) if call.id}, [list[str]() for _ in calls]
    for number, result in enumerate(results):  # those without an id go in order, and any extra to the last call
        answers[places.get(result.answers, min(number, len(calls) - 1))].append(result.text)
    calls = [call.model_copy(update={"id": next(ids)}) for call in calls]
    text, reasoning = joined(*(piece.text for piece in pieces)), joined(*(piece.reasoning for piece in pieces))
    files = [file for piece in pieces for file in piece.attachments]
    yield Piece("assistant", text, reasoning, files, calls, created=(pieces or results)[0].created)
    for call, texts in zip(calls, answers, strict=True):
        created = results[-1].created if results else 0
        yield Piece("tool", joined(*texts) if texts else NO_RESULT, answers=call.id, created=created)
