"""Gathers a request's events into the messages that are kept."""

import codecs
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from specgui.events import Event, Finished, Progress, Text, Token
from specgui.runtime.countdown import Countdown
from specgui.runtime.output import describe_dropped
from specgui.store.records import Call, Figures, Mark, StoredMessage
from specgui.text.stream import token_name


class Writing:
    def __init__(self, replies: Sequence[StoredMessage], dropped_turns: int = 0) -> None:
        """`dropped_turns` were left out before the generator saw the chat."""
        self.replies, self._dropped_turns = replies, dropped_turns
        self.reading: Progress | None = None
        self.countdown, self.has_begun = Countdown(), False
        self._thinking_since: dict[int, float] = {}
        self._by_sample = {reply.recipe.sample: reply for reply in replies if reply.recipe}
        self._decoders = {sample: codecs.getincrementaldecoder("utf-8")("replace") for sample in self._by_sample}

    def add(self, event: Event) -> None:
        reply = self._by_sample.get(event.sample)
        if isinstance(event, Progress):
            self.reading = event
            self.countdown.add(event, time.monotonic())
        elif reply and isinstance(event, Text):
            self.reading, self.has_begun = None, True
            reply.content += event.text
            reply.reasoning += event.reasoning
            self._time_thinking(reply, event)
            for call in event.calls:
                if call.name:
                    reply.tool_calls.append(Call(id=call.id, name=call.name, arguments=""))
                reply.tool_calls[call.index].arguments += call.arguments
            reply.marks += [self._mark(token, event.sample) for token in event.tokens]
        elif reply and reply.recipe and isinstance(event, Finished):
            stats = replace(event.stats, dropped_turns=event.stats.dropped_turns + self._dropped_turns)
            reply.recipe.outcome, reply.recipe.figures = event.reason, Figures(**asdict(stats))
            if self._dropped_turns:
                reply.recipe.notices.append(describe_dropped(self._dropped_turns))
            reply.recipe.notices += event.notices

    def close(self) -> None:
        for reply in self.replies:
            if reply.recipe and reply.recipe.outcome == "unfinished":
                reply.recipe.outcome = "cancelled"

    def _time_thinking(self, reply: StoredMessage, event: Text) -> None:
        if event.reasoning:
            self._thinking_since.setdefault(event.sample, time.monotonic())
        if (event.text or event.calls) and reply.recipe and (since := self._thinking_since.pop(event.sample, None)):
            reply.recipe.thinking_seconds = time.monotonic() - since

    def _mark(self, token: Token, sample: int) -> Mark:
        return Mark(
            text=self._decoders[sample].decode(token.spelling),
            origin=token.origin,
            probability=None if token.logprob is None else _probability(token.logprob),
            alternatives=[(token_name(other.spelling), _probability(other.logprob)) for other in token.alternatives],
            rejected=None if token.rejected is None else token_name(token.rejected),
        )


def _probability(logprob: float) -> float:
    return round(math.exp(logprob), 4)
