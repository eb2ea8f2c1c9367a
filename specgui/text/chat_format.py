"""What every chat format does: from messages to a prompt's token ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from specgui.shapes import Json
from specgui.text.messages import Message
from specgui.text.picture_format import PictureFormat
from specgui.text.syntax import THINK_TAGS, Thinking
from specgui.text.tokenizer import Tokenizer
from specgui.text.tools import ToolSupport


@dataclass(frozen=True)
class Extras:
    """What a prompt is made of, besides its messages."""

    tools: Sequence[Json] = ()
    variables: Json = field(default_factory=dict)
    pictures: PictureFormat | None = None  # if the model sees


NO_EXTRAS = Extras()


class ChatFormat(ABC):
    name: str
    end_names: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()  # text that ends a turn, where no token does
    bos: int | None = None  # as the configs name it, whether or not prompts start with it
    takes_pictures = False
    is_guess = False  # whether the model's files left the format open
    for_tools: "ChatFormat | None" = None  # takes over where a chat has tools
    thinking: Thinking | None = None
    thinks_by_default: bool | None = None  # None if there is no choice

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @property
    def ends(self) -> frozenset[int]:
        return frozenset(self.tokenizer.specials[name] for name in self.end_names if name in self.tokenizer.specials)

    @cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport()

    def suited_to(self, messages: Sequence[Message], extras: Extras) -> "ChatFormat":
        has_tools = extras.tools or any(message.tool_calls for message in messages)
        return self.for_tools if self.for_tools and has_tools else self

    @abstractmethod
    def encode(self, messages: Sequence[Message], extras: Extras = NO_EXTRAS) -> list[int]:
        """If the last message is the assistant's, the prompt ends inside it, so that it is continued."""

    @abstractmethod
    def opening(self, messages: Sequence[Message], extras: Extras) -> tuple[Thinking | None, list[int]]:
        """How the reply may think, and tokens for what the prompt has of it already."""


def split_begun(messages: Sequence[Message]) -> tuple[Sequence[Message], Message]:
    return (messages[:-1], messages[-1]) if messages[-1].is_begun else (messages, Message.of("assistant", ""))


def written_so_far(begun: Message, thinking: Thinking = THINK_TAGS, is_open: bool = False) -> str:
    """A reply that is to be continued, as the model wrote it. `is_open` if the template has opened the thinking."""
    if not begun.reasoning and (begun.text.startswith(thinking.opening) or thinking.closing in begun.text):
        # The caller has written the markers, as some do to force thinking or to skip it.
        return begun.text.removeprefix(thinking.opening).lstrip("\n") if is_open else begun.text
    text = thinking.answer_head + begun.text if begun.text else ""
    if begun.text and (is_open or begun.reasoning):
        text = thinking.padding + thinking.closing + thinking.gap + text
    if begun.reasoning:
        text = ("" if is_open else thinking.opening + thinking.padding) + begun.reasoning + text
    return text
