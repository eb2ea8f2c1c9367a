"""Pictures among the parts of OpenAI-style messages. Each must carry its own bytes: no address is ever followed."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from specgui.errors import InputError, TooLargeError
from specgui.text.pictures import Picture

MOST_PICTURES = 100  # in one request
MOST_PIXELS_IN_ALL = 400_000_000  # or a request of small files could take minutes to decode
DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)

Read = Callable[[bytes, str], Picture]  # from a file's bytes, and what to call it


def is_picture_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"


def picture_part(url: object) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def url_of(part: Mapping[str, Any]) -> object:
    given = part.get("image_url")
    return given.get("url") if isinstance(given, Mapping) else given


def with_pictures_read(messages: Iterable[Any], read: Read) -> list[Any]:
    """A `Picture` takes each such part's place. All else is left for `read_messages` to judge."""
    messages, pixels = list(messages), 0
    if (count := sum(is_picture_part(part) for given in messages for part in _parts_of(given))) > MOST_PICTURES:
        raise TooLargeError(f"There are {count:,} pictures, and the limit is {MOST_PICTURES}. Send fewer.")

    def checked(part: Mapping[str, Any], name: str) -> Picture:
        nonlocal pixels
        picture = read(bytes_in(url_of(part), name), name)
        if (pixels := pixels + picture.size[0] * picture.size[1]) > MOST_PIXELS_IN_ALL:
            raise TooLargeError(f"The pictures have over {MOST_PIXELS_IN_ALL // 10**6} megapixels in all. Shrink them.")
        return picture

    return _replacing_pictures(messages, checked) if count else messages


def with_pictures_blank(messages: Iterable[Any]) -> list[Any]:
    """For logs, and for measuring the text."""
    return _replacing_pictures(messages, lambda part, name: {"type": "image_url"})


def bytes_in(url: object, name: str) -> bytes:
    if not (isinstance(url, str) and (head := DATA_URL.match(url))):
        raise InputError(
            f"{name} must be sent as base64, in a URL like data:image/png;base64,… "
            "No address is fetched, and no path is opened."
        )
    # Tools wrap its lines, escape it for a URL, use the alphabet for URLs, or leave its padding out.
    text = "".join(unquote(url[head.end() :]).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InputError(f"{name} is not valid base64. Encode the file again.") from error


def _parts_of(message: object) -> list[Any]:
    return parts if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list) else []


def _replacing_pictures(messages: Iterable[Any], change: Callable[[Any, str], object]) -> list[Any]:
    changed, count = [], 0
    for message in messages:
        parts = []
        for part in _parts_of(message):
            count += is_picture_part(part)
            parts.append(change(part, f"Picture {count}") if is_picture_part(part) else part)
        changed.append({**message, "content": parts} if parts else message)
    return changed
