"""A conversation as it is kept: a tree of messages, and which of them is showing."""

import hashlib
import time
import uuid
from collections.abc import Container, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from specgui.events import Origin
from specgui.store.scans import describe_scans
from specgui.text.messages import Message, Part, ToolCall, joined
from specgui.text.pictures import Picture


def new_id() -> str:
    return uuid.uuid4().hex


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


class StoredPicture(Record):
    """Its bytes are kept in an `Album`, and are here only on their way to that or to the model."""

    digest: str
    width: PositiveInt
    height: PositiveInt
    page: NonNegativeInt = 0  # of a PDF, if it is a scan
    data: bytes = Field(default=b"", exclude=True, repr=False)
    thumbnail: bytes = Field(default=b"", exclude=True, repr=False)

    @property
    def picture(self) -> Picture:
        assert self.data, "Album.fill comes first"
        return Picture(self.data)


class Attachment(Record):
    """A document, or a picture: that has neither text nor pages."""

    name: str
    text: str
    is_markdown: bool = False  # whether its headings and tables are marked
    page_starts: list[NonNegativeInt] = []  # where each page or slide starts in the text
    is_deck: bool = False
    scanned_pages: list[int] = []  # counted from 1
    pictures: list[StoredPicture] = []  # itself, or the first of its scanned pages

    @field_validator("page_starts")
    @classmethod
    def _in_order(cls, starts: list[int]) -> list[int]:
        if starts != sorted(starts):
            raise ValueError("the pages must be in order")
        return starts

    @property
    def digest(self) -> str:
        """It names the file in a reply's recipe, since a message's id changes on import."""
        return hashlib.sha256("".join([self.text, *(p.digest for p in self.pictures)]).encode()).hexdigest()[:16]

    @property
    def is_picture(self) -> bool:
        return not (self.text or self.page_starts)

    @property
    def is_scan(self) -> bool:
        """Whether all of its pages are."""
        scanned = set(self.scanned_pages)
        return bool(scanned) and all(number in scanned for number, text in enumerate(self.pages, 1) if text)

    @property
    def needs_sight(self) -> bool:
        return bool(self.pictures) and (self.is_picture or self.is_scan)

    @property
    def pages(self) -> list[str]:
        return [self.text[start:end] for start, end in pairwise([*self.page_starts, len(self.text)])]

    def page_name(self, number: int) -> str:
        return f"{'slide' if self.is_deck else 'page'} {number}"

    @property
    def label(self) -> str:
        """For the model."""
        scans = describe_scans(self.scanned_pages, [each.page for each in self.pictures])
        return f"{self.name} ({scans})" if self.scanned_pages else self.name

    @property
    def quoted(self) -> str:
        """All of its text, as the model is given it."""
        if self.is_picture:
            return "" if self.pictures else f"File: {self.name} (a picture, which is not shown)\n\n"
        if not (text := self.text):
            return f"File: {self.label}\n\n"
        if len(self.page_starts) > 1:
            text = "".join(f"[{self.page_name(n)}]\n{page}" for n, page in enumerate(self.pages, 1) if page)
        return f"File: {self.label}\n```\n{text.rstrip()}\n```\n\n"

    @property
    def parts(self) -> list[Part]:
        parts: list[Part] = [self.quoted]
        for each in self.pictures:
            parts += [f"[page {each.page}]\n", each.picture, "\n"] if each.page else [each.picture]
        return parts


class Passage(Record):
    place: str
    text: str


class Excerpt(Record):
    """What a reply was given of a file that did not fit."""

    name: str
    digest: str
    passages: list[Passage] = []
    share: float = Field(default=0, ge=0, le=1)
    is_matched: bool = False  # or else the passages are a sample


class Shown(Record):
    """What a reply was given of a file's scanned pages. With no pages of either kind, a picture that was left out."""

    name: str
    digest: str
    pages: list[int] = []
    unread: list[int] = []
    lacking: Literal["sight", "room", "limit"] = "room"  # why those were not


class Selection(Record):
    """How a chat with files was fitted to the model and its context."""

    shown: list[Shown] = []
    excerpts: list[Excerpt] = []
    dropped_turns: NonNegativeInt = 0  # but not their files
    context_needed: NonNegativeInt = 0  # for all of it; 0 if the model or the memory does not reach that far


class Figures(Record):
    """The part of a reply's `Stats` that the page shows. The rest is kept as it came."""

    model_config = ConfigDict(extra="allow")

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    time_to_first_token: float
    tokens_per_second: float
    drafted: int
    accepted: int
    accepted_lengths: dict[int, int]
    prompt_seconds: float
    draft_seconds: float
    target_seconds: float
    context: int

    @property
    def decoding_seconds(self) -> float:
        return (self.completion_tokens - 1) / self.tokens_per_second if self.tokens_per_second else 0

    def extra(self, name: str) -> float:
        """A figure that older replies lack."""
        value = getattr(self, name, 0)
        return value if type(value) in (int, float) and 0 <= value < 1e9 else 0


class Recipe(Record):
    """All that went into a reply besides the messages before it."""

    model: str
    draft: str | None
    backend: str
    options: dict[str, Any]  # those that differ from the defaults
    settings: dict[str, Any]  # in full, with the seed, since defaults can change
    system_prompt: str
    sample: int = 0
    begun: str = ""  # the text that the reply went on from
    begun_reasoning: str = ""
    selection: Selection | None = None
    outcome: Literal["stop", "length", "tool_calls", "cancelled", "unfinished"] = "unfinished"
    thinking_seconds: float = 0  # once the thinking is over
    figures: Figures | None = None
    notices: list[str] = []


class Mark(Record):
    """One token, for the lens."""

    text: str
    origin: Origin
    probability: float | None = None
    alternatives: list[tuple[str, float]] = []
    rejected: str | None = None


class Call(Record):
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut short

    @property
    def tool_call(self) -> ToolCall:
        return ToolCall(self.id, self.name, self.arguments)


class StoredMessage(Record):
    """A message in its place in the tree, with how it was made."""

    id: str = Field(default_factory=new_id)
    parent: str | None = None
    role: Literal["user", "assistant", "tool"]
    content: str
    created: float = Field(default_factory=time.time)
    attachments: list[Attachment] = []
    recipe: Recipe | None = None
    marks: list[Mark] = []
    reasoning: str = ""
    tool_calls: list[Call] = []
    tool_call_id: str = ""  # in a tool's result: the call that it answers

    @classmethod
    def of(cls, message: Message, parent: str | None) -> "StoredMessage":
        calls = [Call(**asdict(call)) for call in message.tool_calls]
        parts = {"reasoning": message.reasoning, "tool_calls": calls, "tool_call_id": message.tool_call_id}
        return cls.model_validate({"role": message.role, "content": message.text, "parent": parent} | parts)

    @property
    def whole_calls(self) -> list[Call]:
        return [call for call in self.tool_calls if isinstance(call.tool_call.parsed(), dict)]

    @property
    def message(self) -> Message:
        parts = joined(filter(None, [*(part for file in self.attachments for part in file.parts), self.content]))
        calls = tuple(call.tool_call for call in self.whole_calls)
        return Message(self.role, parts or ("",), self.reasoning, calls, self.tool_call_id)


def turn_starts(path: Sequence[StoredMessage]) -> list[int]:
    return [index for index, message in enumerate(path) if message.role == "user" or not index]


class Conversation(Record):
    id: str = Field(default_factory=new_id)
    title: str = ""
    created: float = Field(default_factory=time.time)
    updated: float = Field(default_factory=time.time)
    system_prompt: str = ""
    settings: dict[str, Any] = {}
    current: str | None = None  # the last message of the branch that is showing
    candidates: list[str] = []  # replies that the user has yet to choose between
    pinned: bool = False


class Outline:
    """The shape of a conversation's tree. Siblings are in the order that they were made."""

    def __init__(self, parents: dict[str, str | None]) -> None:
        self.parents = parents
        self._children: dict[str | None, list[str]] = {}
        for message, parent in parents.items():
            self._children.setdefault(parent, []).append(message)

    def children(self, parent: str | None) -> list[str]:
        return self._children.get(parent, [])

    def siblings(self, message: str) -> list[str]:
        return self.children(self.parents[message])

    def path_to(self, message: str | None) -> list[str]:
        path = []
        while message:
            path.append(message)
            message = self.parents[message]
        return path[::-1]

    def end_under(self, message: str | None, chosen: Container[str] = ()) -> str | None:
        """A fork takes its chosen branch, or else its latest."""
        while children := self.children(message):
            message = next((child for child in children if child in chosen), children[-1])
        return message

    def subtree(self, message: str) -> list[str]:
        found = [message]
        for member in found:
            found += self.children(member)
        return found
