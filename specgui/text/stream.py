"""Turns tokens into text as they come, never showing half a character or any part of a stop string."""

import codecs
import re
from collections.abc import Mapping, Sequence

# A special token that a stop string names goes through the stream as half a surrogate pair, which no text can hold.
STAND_INS = range(0xD800, 0xE000)
HIDDEN = dict.fromkeys(STAND_INS)


class Stops:
    """A stop string that spells a special token matches that token, as well as the same characters as text."""

    def __init__(self, texts: Sequence[str] = (), specials: Mapping[str, int] | None = None) -> None:
        specials, joined = specials or {}, "\0".join(texts)
        named = sorted((name for name in specials if name in joined), key=len, reverse=True)[: len(STAND_INS)]
        by_name = {name: chr(code) for name, code in zip(named, STAND_INS, strict=False)}
        self.stand_ins = {specials[name]: stand_in for name, stand_in in by_name.items()}
        self.texts = tuple(texts)
        if named:
            pattern = re.compile("|".join(map(re.escape, named)))
            self.texts += tuple(pattern.sub(lambda found: by_name[found[0]], text) for text in texts)


class TextStream:
    def __init__(self, stops: Stops | None = None, known: bytes = b"") -> None:
        """If the reply starts with `known`, that much is left out: the prompt has shown it already."""
        self.stopped = False
        self._stops, self._known = stops or Stops(), known
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes, token: int = -1) -> str:
        if piece:
            piece, self._known = piece.removeprefix(self._known), b""
        text, stops = self._held + self._decoder.decode(piece) + self._stops.stand_ins.get(token, ""), self._stops.texts
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)].translate(HIDDEN)
        # Hold back from the first place where a stop string might yet begin.
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        shown = next(undecided, len(text))
        self._held = text[shown:]
        return text[:shown].translate(HIDDEN)

    def finish(self) -> str:
        """Release what was held for a stop string. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held.translate(HIDDEN)


def token_name(spelling: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that no two such tokens look alike."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
