"""Turns one reply's token ids into events."""

import time
from dataclasses import dataclass

from specgui.backends.base import Backend
from specgui.engine.reply import Decision, Tally, Tenant
from specgui.events import Alternative, Finished, FinishReason, Progress, Stats, Text, Token
from specgui.runtime.pacing import EventQueue
from specgui.runtime.structure import Structure
from specgui.sampling import filters
from specgui.sampling.sampler import TokenSets
from specgui.settings import Settings
from specgui.text.constraint import GrammarConstraint
from specgui.text.parser import Parts, ReplyParser
from specgui.text.prompts import Prompt
from specgui.text.stream import Stops, TextStream
from specgui.text.tokenizer import Tokenizer

BACKED_OFF = "The draft model was not saving time, so drafting backed off."
ACCEPTANCE_NOTICES = {
    "rejection": "Rejection sampling keeps the model's distribution, but a seed no longer fixes the reply.",
    "top_k": "top_k acceptance trades accuracy for speed: replies differ from the model's own, whatever the seed.",
}


def describe_dropped(turns: int) -> str:
    which = "The oldest turn was" if turns == 1 else f"The {turns} oldest turns were"
    return f"{which} left out to fit the context."


@dataclass(frozen=True)
class Job:
    """A request that has been checked and encoded."""

    prompt: Prompt
    settings: Settings
    known: bytes  # text that the reply will repeat
    sets: TokenSets
    ends: frozenset[int]
    negative: list[int] | None
    tenant: Tenant
    started: float
    draft_prompt: list[int] | None = None
    structure: Structure = Structure()


class OutputProcessor:
    """The engine's `Listener`. It runs on the engine's thread, so a stop string ends a reply at once."""

    def __init__(
        self, job: Job, sample: int, tokenizer: Tokenizer, stops: Stops, target: Backend, events: EventQueue
    ) -> None:
        self.tally = Tally()
        self._sample, self._prompt, self._settings, self._tokenizer = sample, job.prompt, job.settings, tokenizer
        self._stream, self._end_tokens = TextStream(stops, job.known), job.ends
        self.parser = ReplyParser(job.structure.syntax, self._stream)
        self.parser.skip((tokenizer.piece(token), token) for token in job.structure.begun)
        self.constraint: GrammarConstraint | None = None
        self._target, self._events = target, events
        self._started = self._first = self._last = job.started
        self._count = 0

    def on_prompt(self, computed: int, total: int, place: int = 0) -> None:
        self._events.put(Progress(sample=self._sample, computed=computed, total=total, place=place))

    def on_token(self, decision: Decision) -> bool:
        self._last = time.perf_counter()
        if not self._count:
            self._first = self._last
        self._count += 1
        token = self._describe(decision)
        self._put(self.parser.push(b"" if token.id in self._end_tokens else token.piece, token.id), token)
        return bool(self._stream.stopped_by)

    def on_end(self, reason: FinishReason | Exception) -> None:
        if any(parts := self.parser.finish()):
            self._put(parts)
        if isinstance(reason, Exception):
            self._events.put(reason)
        else:
            notices, stop = self._notices(reason), self._stream.stopped_by or None
            reason = "tool_calls" if reason == "stop" and self.parser.call_count and not stop else reason
            self._events.put(
                Finished(sample=self._sample, reason=reason, stats=self._stats(), notices=notices, stop=stop)
            )

    def _put(self, parts: Parts, *tokens: Token) -> None:
        self._events.put(Text(sample=self._sample, tokens=tokens, **parts._asdict()))

    def _describe(self, decision: Decision) -> Token:
        piece, spelling, logprob, alternatives = self._tokenizer.piece, self._tokenizer.spelling, None, []
        if self._settings.logprobs or self._settings.top_logprobs:
            logprobs = filters.log_softmax(decision.logits())
            logprob = float(logprobs[decision.token])
            wanted = self._settings.top_logprobs
            alternatives = [
                Alternative(id=other, piece=piece(other), logprob=float(logprobs[other]), spelling=spelling(other))
                for other in filters.likeliest(logprobs, wanted or 1)[:wanted].tolist()
            ]
        return Token(
            id=decision.token,
            piece=piece(decision.token),
            origin=decision.origin,
            rejected=None if decision.rejected is None else spelling(decision.rejected),
            logprob=logprob,
            alternatives=tuple(alternatives),
            spelling=spelling(decision.token),
        )

    def _stats(self) -> Stats:
        tally, decoding = self.tally, self._last - self._first
        assert self._settings.seed is not None
        return Stats(
            prompt_tokens=len(self._prompt.ids),
            cached_tokens=tally.cached_tokens if self._count else 0,
            completion_tokens=self._count,
            time_to_first_token=self._first - self._started,
            tokens_per_second=(self._count - 1) / decoding if decoding else 0,
            target_passes=tally.passes,
            drafted=tally.drafted,
            accepted=tally.accepted,
            accepted_lengths=dict(sorted(tally.accepted_lengths.items())),
            prompt_seconds=tally.prompt_seconds,
            draft_seconds=tally.draft_seconds,
            target_seconds=tally.target_seconds,
            bytes_per_second=tally.bytes_read / decoding if decoding else 0,
            peak_memory=self._target.peak_memory(),
            peak_slots=tally.peak_slots,
            context=self._target.capacity.context,
            dropped_turns=self._prompt.dropped_turns,
            seed=self._settings.seed,
            reasoning_tokens=self.parser.thought_tokens,
            grammar_seconds=self.constraint.seconds if self.constraint else 0,
            plain_seconds=tally.plain_seconds,
        )

    def _notices(self, reason: FinishReason) -> tuple[str, ...]:
        notices = list(self._prompt.notices)
        if self._prompt.dropped_turns:
            notices.append(describe_dropped(self._prompt.dropped_turns))
        if self.tally.rolls:
            notices.append("The reply ran past the context, so the model lost sight of the oldest text.")
        if reason == "length" and self._count != self._settings.max_tokens:
            notices.append("The reply ended because it had used up the context.")
        if self.tally.draft_rests > self.tally.passes / 4:
            notices.append(BACKED_OFF)
        if self._settings.speculation != "off" and self._settings.acceptance in ACCEPTANCE_NOTICES:
            notices.append(ACCEPTANCE_NOTICES[self._settings.acceptance])
        return tuple(notices)
