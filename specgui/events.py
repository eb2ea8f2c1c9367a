"""What a generator yields. `sample` says which of a request's `n` replies an event belongs to."""

from dataclasses import dataclass
from typing import Literal

Origin = Literal["target", "draft", "lookup"]
FinishReason = Literal["stop", "length", "cancelled"]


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
    """A long prompt is being read, or the reply is waiting its turn."""

    sample: int
    computed: int
    total: int
    place: int = 0  # in the queue, from 1; 0 once it is being read


@dataclass(frozen=True, kw_only=True)
class Text:
    """More of a reply. `text` can lag `tokens` while a character or a stop string is unfinished."""

    sample: int
    text: str
    tokens: tuple[Token, ...]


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


@dataclass(frozen=True, kw_only=True)
class Finished:
    """A reply's last event. `notices` are sentences for the user."""

    sample: int
    reason: FinishReason
    stats: Stats
    notices: tuple[str, ...] = ()


Event = Progress | Text | Finished
