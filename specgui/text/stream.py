"""Turns tokens into text as they come, never showing half a character or any part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), known: bytes = b"") -> None:
        """If the reply starts with `known`, that much is left out: the prompt has shown it already."""
        self.stopped = False
        self._stops, self._known = stops, known
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        if piece:
            piece, self._known = piece.removeprefix(self._known), b""
        text = self._held + self._decoder.decode(piece)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        # Hold back from the first place where a stop string might yet begin.
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        shown = next(undecided, len(text))
        self._held = text[shown:]
        return text[:shown]

    def finish(self) -> str:
        """Release what was held for a stop string. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held
