"""Counts tokens, by the model's tokenizer or, where a remote server keeps that to itself, by an estimate."""

import json
import math
from collections.abc import Sequence

from specgui.runtime.generator import Generator
from specgui.settings import Settings
from specgui.text.messages import Message
from specgui.text.pictures import Picture
from specgui.text.prompts import MESSAGE_OVERHEAD

SLICE = 1 << 15  # characters. A tokenizer takes hundreds of bytes of memory for each token that it is given at once
BYTES_A_TOKEN = 3  # English prose has about 4, so that the estimate errs towards fitting
PICTURE_TOKENS = 2000  # models that we know take from 64 to about this many for a page


def count_text(generator: Generator, text: str, most: float = math.inf) -> int:
    """Stops once it is past `most`."""
    if not generator.shows_tokens:
        return math.ceil(len(text.encode()) / BYTES_A_TOKEN)
    count = 0
    for start in range(0, len(text), SLICE):
        if (count := count + len(generator.encode(text[start : start + SLICE]))) > most:
            break
    return count


def count_picture(generator: Generator, picture: Picture) -> int:
    return generator.picture_tokens(picture) or PICTURE_TOKENS


def count_message(generator: Generator, message: Message, most: float = math.inf) -> int:
    pictures = sum(count_picture(generator, picture) for picture in message.pictures)
    return count_text(generator, message.all_text, most) + pictures + MESSAGE_OVERHEAD


def count_prompt(generator: Generator, messages: Sequence[Message], settings: Settings) -> int:
    if generator.shows_tokens:
        return len(generator.encode(messages, settings.changed(truncation="disabled")))
    return sum(count_message(generator, m) for m in messages) + count_text(generator, json.dumps(settings.tools))
