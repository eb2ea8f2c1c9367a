"""What a generator yields. `sample` says which of a request's `n` replies an event belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Literal

Origin = Literal["target", "draft", "lookup", "grammar"]
FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
INDEX = attrgetter("index")


@dataclass(frozen=True, kw_only=True)
class Alternative:
    id: int
    piece: bytes
    logprob: float
    spelling: bytes


@dataclass(frozen=True, kw_only=True)
class Token:
    """`logprob` and `alternatives` come with the `logprobs` setting, and are the model's, before samplers."""

    id: int
    piece: bytes  # its text in UTF-8, which may be part of a character; empty for a special token
    origin: Origin
    rejected: bytes | None = None  # the spelling of the guess that was wrong here
    logprob: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    spelling: bytes  # its piece, or a special token's name


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A long prompt is being read, or the reply is waiting its turn. Before either, new pictures are encoded."""

    sample: int
    computed: int
    total: int
    place: int = 0  # in the queue, from 1; 0 once it is being read
    stage: Literal["prompt", "pictures"] = "prompt"  # for pictures, the counts are of steps, not of tokens


@dataclass(frozen=True, kw_only=True)
class CallDelta:
    """More of a tool call. Only the first for each `index` has an `id` and a `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # together, a call's make a JSON object


@dataclass(frozen=True, kw_only=True)
class Text:
    """More of a reply. Its parts can lag `tokens` while a character, a marker or a stop string is unfinished."""

    sample: int
    text: str
    tokens: tuple[Token, ...]
    reasoning: str = ""  # comes before the text, and calls after it
    calls: tuple[CallDelta, ...] = ()

    @property
    def all_text(self) -> str:
        """For comparing replies, and for logs."""
        return self.reasoning + self.text + "".join(call.name + call.arguments for call in self.calls)

    @staticmethod
    def joined(parts: Sequence["Text"], sample: int = 0) -> "Text":
        """Of one sample. It has one delta for each call."""
        calls = []
        for _, group in groupby(sorted((call for part in parts for call in part.calls), key=INDEX), INDEX):
            deltas = list(group)
            calls.append(replace(deltas[0], arguments="".join(delta.arguments for delta in deltas)))
        return Text(
            sample=parts[0].sample if parts else sample,
            text="".join(part.text for part in parts),
            tokens=tuple(token for part in parts for token in part.tokens),
            reasoning="".join(part.reasoning for part in parts),
            calls=tuple(calls),
        )


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Times are in seconds. Rates cover the time from the first token to the last."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    time_to_first_token: float
    tokens_per_second: float
    target_passes: int  # with those that read the prompt
    drafted: int
    accepted: int
    accepted_lengths: dict[int, int]  # how many passes accepted 0 guesses, 1 guess and so on
    prompt_seconds: float
    draft_seconds: float
    target_seconds: float
    bytes_per_second: float  # of the target's weights and cache
    peak_memory: int  # in bytes, since the process started
    peak_slots: int  # tokens held in the KV cache, by all replies at the time
    context: int
    dropped_turns: int
    seed: int
    reasoning_tokens: int = 0
    grammar_seconds: float = 0  # on masks, and on checking tokens and guesses
    plain_seconds: float = 0  # an estimate of what plain decoding would have taken, from the first token to the last


@dataclass(frozen=True, kw_only=True)
class Finished:
    """A reply's last event. `notices` are sentences for the user."""

    sample: int
    reason: FinishReason
    stats: Stats
    notices: tuple[str, ...] = ()
    stop: str | None = None  # the stop string that ended it


Event = Progress | Text | Finished
