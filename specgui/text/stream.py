"""Turns tokens into text as they come, never showing half a character or any part of a stop string."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence

# A special token that a stop string or a marker names goes through the stream as half a surrogate pair, which no text
# can hold.
STAND_INS = range(0xD800, 0xE000)
HIDDEN = dict.fromkeys(STAND_INS)


class Stops:
    """A stop string that spells a special token matches that token, as well as the same characters as text."""

    def __init__(
        self, texts: Sequence[str] = (), specials: Mapping[str, int] | None = None, markers: Iterable[str] = ()
    ) -> None:
        specials, joined = specials or {}, "\0".join([*markers, *texts])
        named = sorted((name for name in specials if name in joined), key=len, reverse=True)[: len(STAND_INS)]
        self._by_name = {name: chr(code) for name, code in zip(named, STAND_INS, strict=False)}
        self._pattern = re.compile("|".join(map(re.escape, named)) or "(?!)")
        self.stand_ins = {specials[name]: stand_in for name, stand_in in self._by_name.items()}
        self.texts = {form: text for text in texts for form in (text, self.streamed(text))}  # each as it was given

    def streamed(self, marker: str) -> str:
        return self._pattern.sub(lambda found: self._by_name[found[0]], marker)


class TextStream:
    def __init__(self, stops: Stops | None = None, known: bytes = b"") -> None:
        """If the reply starts with `known`, that much is left out: the prompt has shown it already."""
        self.stops, self.stopped_by = stops or Stops(), ""
        self._known, self._held = known, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def decode(self, piece: bytes, token: int = -1) -> str:
        if piece:
            piece, self._known = piece.removeprefix(self._known), b""
        return self._decoder.decode(piece) + self.stops.stand_ins.get(token, "")

    def show(self, decoded: str) -> str:
        if self.stopped_by:
            return ""
        text, stops = self._held + decoded, self.stops.texts
        if found := [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            self.stopped_by, self._held = stops[min(found)[1]], ""
            return text[: min(found)[0]].translate(HIDDEN)
        shown = settled_length(text, stops)
        self._held = text[shown:]
        return text[:shown].translate(HIDDEN)

    def finish(self) -> str:
        """Release what was held for a stop string. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held.translate(HIDDEN)


def settled_length(text: str, markers: Iterable[str]) -> int:
    """Up to the first place where a marker might yet begin."""
    undecided = (at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return next(undecided, len(text))


def token_name(spelling: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that no two such tokens look alike."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
