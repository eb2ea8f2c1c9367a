"""What OpenAI's Responses and Anthropic's Messages share: one reply, as a list of blocks that open, grow and close."""

import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from specgui.api.transport import Answer
from specgui.errors import InputError
from specgui.events import Event, Finished, Text
from specgui.shapes import Json
from specgui.text.picture_parts import picture_part, url_of

Kind = Literal["reasoning", "text", "call"]
PICTURE_TYPES = ("input_image", "image")  # in Responses, and in Messages


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # of a call, and likewise the id
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._latest: list[Json] = []
        self._end: Finished | None = None

    @property
    def end(self) -> Finished:
        assert self._end
        return self._end

    def is_cut(self, block: Block) -> bool:
        return block is self.blocks[-1] and self._end is not None and self._end.reason in ("length", "cancelled")

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    def add(self, event: Event) -> None:
        self._latest = []
        if isinstance(event, Finished):
            self._end = event
            if not self.blocks:
                self._open("text")
            self._latest += self.closed(self.blocks[-1])
        elif isinstance(event, Text):
            for kind, piece, name, call_id in _pieces(event):
                if name or not self.blocks or self.blocks[-1].kind != kind:
                    self._open(kind, name, call_id)
                self.blocks[-1].pieces.append(piece)
                self._latest += self.grown(self.blocks[-1], piece) if piece else []

    def chunks(self, event: Event) -> list[Json]:
        return self._latest

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> None:
        self._latest += self.closed(self.blocks[-1]) if self.blocks else []
        self.blocks.append(Block(len(self.blocks), kind, name, call_id))
        self._latest += self.opened(self.blocks[-1])


def _pieces(event: Text) -> Iterator[tuple[Kind, str, str, str]]:
    if event.reasoning:
        yield "reasoning", event.reasoning, "", ""
    if event.text:
        yield "text", event.text, "", ""
    yield from (("call", call.arguments, call.name, call.id) for call in event.calls)


def objects_in(value: Any, name: str) -> list[Json]:
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise InputError(f"{name} must be a list of objects.")
    return value


def object_in(body: Json, name: str) -> Json:
    if not isinstance(value := body.get(name) or {}, dict):
        raise InputError(f"{name} must be an object.")
    return value


def text_in(content: Any, name: str) -> str:
    """Text, or a list of parts that are all text."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in objects_in(content, name):
        if not isinstance(part.get("text", part.get("refusal")), str):
            raise InputError(f"{name} has a part of the type {str(part.get('type'))[:40]}, which cannot be read there.")
    return "\n".join(part.get("text", part.get("refusal")) for part in content)


def content_in(content: Any, name: str) -> str | list[Json]:
    """Like `text_in`, but pictures may be among the parts. Then it gives a chat completion's parts."""
    parts = [] if content is None or isinstance(content, str) else objects_in(content, name)
    if not any(part.get("type") in PICTURE_TYPES for part in parts):
        return text_in(content, name)
    return [
        picture_part(_url_in(part)) if part.get("type") in PICTURE_TYPES else {"text": text_in([part], name)}
        for part in parts
    ]


def _url_in(part: Json) -> object:
    match part.get("source"):
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"  # the bytes tell their format, whatever `media_type` says
        case {"url": url}:
            return url
    return url_of(part)


def one_reply(fields: Json) -> Json:
    if fields.get("n") not in (None, 1):
        raise InputError("n is only for /v1/chat/completions. Leave it out.")
    return fields
