"""One conversation of ChatGPT's conversations.json."""

import json
import re
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from typing import Any

from specgui.errors import InputError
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
    key_of,
    seconds,
)

# A citation or widget between private-use characters, an older citation, or an end of the text that one is about.
MARKER = re.compile("\ue200([^\ue200\ue201]*)\ue201?|【[^【】†]*†[^【】]*】|[\ue201-\ue206]")
THINKING_TOOL = "a8km123"  # the author of o1's thoughts
TEXT_KEYS = ("title", "url", "text", "result", "summary", "content", "model_set_context")


def is_export(entry: Json) -> bool:
    return "mapping" in entry and "messages" not in entry


def read(entry: Json) -> Chat:
    times = seconds(entry.get("create_time")), seconds(entry.get("update_time"))
    chat = Chat(str(entry.get("title") or ""), *times, current=key_of(entry.get("current_node")))
    for key, node in as_object(entry["mapping"], "`mapping`").items():
        role, created = inside(node, "message", "author", "role"), seconds(inside(node, "message", "create_time"))
        chat.add(key, inside(node, "parent"), role, created, partial(_pieces, chat, node))
    return chat


def _pieces(chat: Chat, node: Any) -> list[Piece]:
    if not (message := as_object(as_object(node).get("message"))):
        return []
    author, content, notes = (as_object(message.get(key)) for key in ("author", "content", "metadata"))
    role, kind, recipient = author.get("role"), content.get("content_type"), message.get("recipient") or "all"
    if kind == "user_editable_context" or notes.get("is_user_system_message"):
        return [Piece("system", _instructions(chat, content, notes))]
    if kind == "reasoning_recap":  # only how long the thinking took
        return []
    if kind == "thoughts":
        thoughts = map(as_object, as_list(content.get("thoughts")))
        texts = (as_text(thought.get(key)) for thought in thoughts for key in ("summary", "content"))
        return [Piece("assistant", reasoning=joined(*texts))]
    text = _text(chat, content)
    if role == "tool" and author.get("name") == THINKING_TOOL:
        return [Piece("assistant", reasoning=text)]
    if role == "tool":
        shown = as_list(inside(notes, "aggregate_result", "messages"))
        plots = (chat.picture() for each in shown if inside(each, "message_type") == "image")
        return [Piece("tool", joined(text, *plots), tool=as_text(author.get("name")))]
    if role == "assistant" and recipient != "all":
        return [call_of("", recipient, text)]
    if kind == "model_editable_context" or notes.get("is_visually_hidden_from_conversation"):
        chat.losses.update([Loss.HIDDEN] if text.strip() else [])
        return []
    if role not in ("system", "user", "assistant"):
        raise InputError("the author is not known.")
    # A picture is listed here as well as among the parts.
    files = [as_object(file) for file in as_list(notes.get("attachments"))]
    files = [f for f in files if kind != "multimodal_text" or not as_text(f.get("mime_type")).startswith("image/")]
    text = _with_links(chat, text, notes) if role == "assistant" else text
    return [Piece(role, joined(*(chat.file(file.get("name")) for file in files), text))]


def _instructions(chat: Chat, content: Json, notes: Json) -> str:
    """The user's own words if the export has them, since `content` wraps them in directions for ChatGPT."""
    own = (inside(notes, "user_context_message_data", key) for key in ("about_user_message", "about_model_message"))
    wrapped = (content.get(key) for key in ("user_profile", "user_instructions"))
    return joined(*map(as_text, own)) or joined(*map(as_text, wrapped)) or _text(chat, content)


def _text(chat: Chat, content: Json) -> str:
    if "parts" in content:
        return joined(*(_part(chat, part) for part in as_list(content["parts"])))
    if content and not content.keys() & {*TEXT_KEYS, "user_profile", "user_instructions"}:
        return chat.unreadable()
    return joined(*(as_text(content.get(key)) for key in TEXT_KEYS))


def _part(chat: Chat, part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    if "text" in part:  # as a transcript of speech has
        return as_text(part["text"])
    kind = as_text(part.get("content_type"))
    if "audio" in kind or "video" in kind:
        return chat.left_out(Loss.SOUND, "A recording")
    return chat.picture() if "image" in kind else chat.unreadable()


def _with_links(chat: Chat, text: str, notes: Json) -> str:
    """A reference serves one marker only, so the text cannot grow past the size of the file."""
    links: dict[str, deque[str]] = defaultdict(deque)
    for reference in as_list(notes.get("content_references")):
        links[str(inside(reference, "matched_text"))].append(_link(reference))
    older = {str(inside(c, "start_ix")): _link(inside(c, "metadata")) for c in as_list(notes.get("citations"))}

    def resolved(marker: re.Match[str]) -> str:
        if len(marker[0]) == 1:
            return ""
        link = links[marker[0]].popleft() if links[marker[0]] else ""
        return link or older.get(str(marker.start())) or _spelled_out(chat, *(marker[1] or "").split("\ue202"))

    return MARKER.sub(resolved, text)


def _link(reference: Any) -> str:
    alt, title, url = (inside(reference, key) for key in ("alt", "title", "url"))
    if isinstance(alt, str) and alt.strip():
        return alt
    label = " ".join(re.sub(r"[\[\]]", "", str(title or "source")).split())
    return f" ([{label}]({url}))" if url and isinstance(url, str) else ""


def _spelled_out(chat: Chat, kind: str, *fields: str) -> str:
    """What a marker itself says, where the export has no reference for it."""
    if kind in ("i", "image", "image_group"):
        return chat.picture()
    if kind.endswith("entity") and fields:
        with suppress(ValueError, RecursionError):
            match json.loads(fields[0]):
                case [_, str(name), *_]:
                    return name
    if kind == "url" and len(fields) == 2 and fields[1].startswith("http"):
        return f"[{fields[0]}]({fields[1]})"
    chat.losses.add(Loss.SOURCES)
    return fields[0] if kind in ("url", "link_title", "video") and fields else ""
