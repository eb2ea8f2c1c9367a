"""One chat of Open WebUI's export."""

import html
import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

from specgui.errors import InputError
from specgui.store.exported_pictures import ImportedPictures
from specgui.store.importers.tree import (
    Chat,
    Json,
    Loss,
    Piece,
    as_list,
    as_object,
    as_text,
    call_of,
    inside,
    joined,
    kept_picture,
    key_of,
    seconds,
)
from specgui.store.records import Attachment

FOLD = re.compile(
    r'^<details type="(reasoning|tool_calls|code_interpreter)"((?:\s+\w+="[^"]*")*)>\s*(?:<summary>[^<]*</summary>)?'
    r"(.*?)(?:^</details>|\Z)",
    re.DOTALL | re.MULTILINE,
)
INLINE_PICTURE = re.compile(r"!\[[^\[\]]*\]\((?:data:image/|/api/v1/files/|/cache/image/)[^()\s]*\)")


def is_export(entry: Json) -> bool:
    """Older exports have the chat itself, with no record around it."""
    return isinstance(entry.get("chat"), dict) or inside(entry, "history", "messages") is not None


def read(entry: Json, pictures: ImportedPictures) -> Chat:
    body = entry["chat"] if isinstance(entry.get("chat"), dict) else entry
    chat = Chat(
        title=str(entry.get("title") or body.get("title") or ""),
        created=seconds(entry.get("created_at")) or seconds(body.get("timestamp")),
        updated=seconds(entry.get("updated_at")),
        current=key_of(inside(body, "history", "currentId")),
    )
    settings = as_object(body.get("params") or body.get("options"), "`params`")
    system = settings.get("system") or body.get("system") or ""
    chat.system.append(system if isinstance(system, str) else chat.unreadable())
    if any(value not in (None, "") for key, value in settings.items() if key != "system"):
        chat.losses.add(Loss.SETTINGS)
    tree = as_object(inside(body, "history", "messages"), "`history.messages`")
    nodes = [(key, inside(message, "parentId"), message) for key, message in tree.items()]
    if not nodes:  # `messages` is the branch that is showing, and all that the oldest chats have
        listed = as_list(body.get("messages"), "`messages`")
        nodes = [(str(number), number - 1 if number else None, message) for number, message in enumerate(listed)]
    for key, parent, message in nodes:
        role, created = inside(message, "role"), seconds(inside(message, "timestamp"))
        chat.add(key, parent, role, created, partial(_pieces, chat, message, pictures))
    attached = {file.name for pieces in chat.pieces.values() for piece in pieces for file in piece.attachments}
    if any(_name(file) not in attached and not _is_picture(file) for file in as_list(body.get("files"), "`files`")):
        chat.losses.add(Loss.FILE)
    return chat


def _pieces(chat: Chat, given: Any, pictures: ImportedPictures) -> list[Piece]:
    message = as_object(given)
    if (role := message.get("role")) not in ("system", "user", "assistant"):
        raise InputError("the role is not known.")
    files, markers = [], []
    for file in as_list(message.get("files")):
        text = inside(file, "file", "data", "content") or inside(file, "content")
        if _is_picture(file) and (picture := kept_picture(pictures, role, inside(file, "url"), _name(file))):
            files.append(picture)
        elif _is_picture(file):
            markers.append(chat.picture())
        elif text and isinstance(text, str):
            files.append(Attachment(name=_name(file) or "file", text=text))
        else:
            markers.append(chat.file(_name(file)))
    text = _text(chat, message.get("content"))
    if role != "assistant":
        return [Piece(role, joined(*markers, text), attachments=files)]
    if message.get("sources") or message.get("citations"):
        chat.losses.add(Loss.SOURCES)
    if failure := inside(message, "error", "content"):
        markers.append(f"[The reply failed: {failure}]")
    merged = as_text(inside(message, "merged", "content"))  # one answer made from several models' replies
    return [*_reply(chat, text, message.get("output")), Piece(role, joined(merged, *markers), attachments=files)]


def _name(file: Any) -> str:
    return str(inside(file, "name") or inside(file, "file", "filename") or "")


def _is_picture(file: Any) -> bool:
    return inside(file, "type") == "image" or str(inside(file, "content_type")).startswith("image/")


def _text(chat: Chat, content: Any) -> str:
    """Text, or text in parts."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(as_text(part))
        elif "text" in part:
            texts.append(as_text(part["text"]))
        else:
            texts.append(chat.picture() if "image" in str(part.get("type")) else chat.unreadable())
    return INLINE_PICTURE.sub(lambda _: chat.picture(), joined(*texts))


def _reply(chat: Chat, content: str, output: Any) -> list[Piece]:
    """Newer replies are in `output`, and `content` is empty or a copy. If their words differ, it was edited."""
    shown = _from_folds(chat, content)
    items = [piece for item in as_list(output) for piece in _from_item(chat, as_object(item))]
    if items and _words(shown) in ("", _words(items)):
        return items
    return shown if FOLD.search(content) else [piece for piece in items if not _words([piece])] + shown


def _words(pieces: list[Piece]) -> str:
    return "".join(word for piece in pieces if piece.role == "assistant" for word in piece.text.split())


def _from_item(chat: Chat, item: Json) -> list[Piece]:
    match item.get("type"):
        case "message":
            return [Piece("assistant", _text(chat, item.get("content")).strip())]
        case "reasoning":
            return [Piece("assistant", reasoning=_text(chat, item.get("content") or item.get("summary")).strip())]
        case "function_call":
            return [call_of(item.get("call_id"), item.get("name"), item.get("arguments"))]
        case "function_call_output":
            text = joined(_text(chat, item.get("output")), *_made_files(chat, item.get("files")))
            return [Piece("tool", text, answers=as_text(item.get("call_id")))]
        case "open_webui:code_interpreter":
            return [call_of("", "code_interpreter", item.get("code")), Piece("tool", _spelled(item.get("output")))]
    return [Piece("assistant", chat.unreadable())]


def _from_folds(chat: Chat, content: str) -> list[Piece]:
    pieces, at = [], 0
    for fold in FOLD.finditer(content):
        pieces.append(Piece("assistant", content[at : fold.start()].strip()))
        kind, body, at = fold[1], fold[3].strip(), fold.end()
        given = {key: _unquoted(_unescaped(value)) for key, value in re.findall(r'\s(\w+)="([^"]*)"', fold[2])}
        if kind == "reasoning":  # it is kept as a quotation, which only later versions escape
            body = _unescaped(body) if body.startswith("&gt;") else body
            pieces.append(Piece("assistant", reasoning=re.sub(r"(?m)^> ?", "", body)))
        elif kind == "code_interpreter":
            pieces += [call_of("", kind, body), Piece("tool", _spelled(given.get("output")))]
        else:
            result = _spelled(given["result"] if "result" in given else _unquoted(_unescaped(body)))
            pieces.append(call_of("", str(given.get("name", "")), given.get("arguments")))
            pieces.append(Piece("tool", joined(result, *_made_files(chat, given.get("files")))))
    return [*pieces, Piece("assistant", content[at:].lstrip("\n"))]


def _made_files(chat: Chat, files: Any) -> list[str]:
    is_picture = (_is_picture(file) or str(file).startswith("data:image/") for file in as_list(files))
    return [chat.picture() if each else chat.file("") for each in is_picture]


def _unescaped(text: str) -> str:
    with suppress(ValueError):  # from a character's number with thousands of digits
        return html.unescape(text)
    return text


def _unquoted(text: str) -> Any:
    """The value that the text spells as JSON, or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else as_text(value)
