"""How pictures stand in a prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specgui.errors import InputError
from specgui.text.messages import Message
from specgui.text.pictures import Picture

STAND_IN = "\ufdd2"  # for a picture, while a chat is handled as text. Unicode keeps it for such private use
ROW = -1  # among a prompt's ids: a row that carries an embedding


class Layout(NamedTuple):
    text: str  # takes the marker's place. It has the marker again for each stretch of rows
    counts: tuple[int, ...]  # of the rows in each
    width: int = 0  # of their grid, if RoPE follows it


@dataclass(frozen=True)
class PictureFormat:
    marker: str
    marker_id: int
    framed: str  # the marker with what the model's template puts around it
    keeps_marker: bool  # whether the rows follow it, rather than take its place
    layout: Callable[[Picture], Layout]

    def spelled(self, text: str, pictures: Sequence[Picture]) -> str:
        first, *later = text.split(self.marker)
        if len(later) != len(pictures):
            raise InputError("The model's chat template does not show each picture once. Name another --chat-format.")
        return first + "".join(
            self.layout(picture).text + after for picture, after in zip(pictures, later, strict=True)
        )

    def with_rows(self, ids: Sequence[int], pictures: Sequence[Picture]) -> list[int]:
        counts, whole = iter([count for picture in pictures for count in self.layout(picture).counts]), []
        for token in ids:
            whole += [token] * self.keeps_marker + [ROW] * next(counts) if token == self.marker_id else [token]
        return whole

    def rows(self, message: Message) -> int:
        return sum(sum(self.layout(picture).counts) for picture in message.pictures)


def with_stand_ins(message: Message) -> Message:
    """As one text, with nothing between a picture and its neighbours, as templates write them."""
    text, after_text = "", False
    for part in message.map_text(lambda text: text.replace(STAND_IN, "\ufffd")).parts:
        text += "\n" * after_text + part if isinstance(part, str) else STAND_IN
        after_text = isinstance(part, str)
    return replace(message, parts=(text,))


def pictures_in(messages: Sequence[Message]) -> list[Picture]:
    return [picture for message in messages for picture in message.pictures]


def without_pictures(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, parts=(message.text,)) for message in messages]
