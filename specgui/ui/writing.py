"""Gathers a request's events into the messages that are kept."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import asdict

from specgui.events import Event, Finished, Progress, Text, Token
from specgui.store.records import Figures, Mark, Message


class Writing:
    def __init__(self, replies: Sequence[Message]) -> None:
        self.replies = replies
        self.reading: Progress | None = None
        self._by_sample = {reply.recipe.sample: reply for reply in replies if reply.recipe}
        self._decoders = {sample: codecs.getincrementaldecoder("utf-8")("replace") for sample in self._by_sample}

    def add(self, event: Event) -> None:
        reply = self._by_sample.get(event.sample)
        if isinstance(event, Progress):
            self.reading = event
        elif reply and isinstance(event, Text):
            self.reading = None
            reply.content += event.text
            reply.marks += [self._mark(token, event.sample) for token in event.tokens]
        elif reply and reply.recipe and isinstance(event, Finished):
            reply.recipe.outcome, reply.recipe.figures = event.reason, Figures(**asdict(event.stats))
            reply.recipe.notices += event.notices

    def close(self) -> None:
        for reply in self.replies:
            if reply.recipe and reply.recipe.outcome == "unfinished":
                reply.recipe.outcome = "cancelled"

    def _mark(self, token: Token, sample: int) -> Mark:
        return Mark(
            text=self._decoders[sample].decode(token.piece),
            origin=token.origin,
            probability=None if token.logprob is None else _probability(token.logprob),
            alternatives=[(_shown(other.piece), _probability(other.logprob)) for other in token.alternatives],
            rejected=None if token.rejected is None else _shown(token.rejected),
        )


def _probability(logprob: float) -> float:
    return round(math.exp(logprob), 4)


def _shown(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")
