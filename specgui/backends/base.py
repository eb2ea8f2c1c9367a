"""What the engine asks of a back end. The engine names slots; the back end owns their layout."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from specgui.model.config import ModelConfig
from specgui.model.lora import Adapters
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import SamplingParams
from specgui.system import machine
from specgui.system.progress import Report, report_nothing


@dataclass(frozen=True)
class Capacity:
    """A back end's own limits. The engine has none that depend on the device."""

    context: int  # tokens in one lane
    slots: int  # tokens in all lanes together, with the guesses of one pass
    chunk: int  # prompt tokens in one pass
    shared_chunk: int  # prompt tokens in a pass that other replies are waiting on
    decode_rows: int  # the most rows in a pass that reads no prompt

    @property
    def rows(self) -> int:
        return self.chunk + self.decode_rows

    @property
    def cache_tokens(self) -> int:
        return self.slots - self.decode_rows


@dataclass(frozen=True)
class Segment:
    """One lane's rows in a flat batch.

    A row attends to `context`, to its ancestors in the segment and to itself; its position is the
    number of tokens before it on that path. A negative token is a placeholder: -1 - i stands for
    entry i of the `Proposal.held` that is passed with the batch.
    """

    context: Sequence[int]  # slots, in order of position
    tokens: Sequence[int]
    slots: Sequence[int]  # where each row's keys and values go
    parents: Sequence[int]  # an earlier row, or -1 to follow the context
    outputs: int  # how many of the last rows need logits
    rule: SamplingParams | None = None  # if set, the back end may draw for those rows; it is the first one's

    @classmethod
    def chain(cls, context: Sequence[int], tokens: Sequence[int], slots: Sequence[int], outputs: int) -> "Segment":
        return cls(context, tokens, slots, range(-1, len(tokens) - 1), outputs)


@dataclass(frozen=True)
class Result:
    """What a pass gave for each output row, in order. It is good until that back end's next pass."""

    logits: Callable[[int], Floats]
    draws: Mapping[int, int] = field(default_factory=dict)  # where the back end drew; -1 if it could not
    held: Sequence[int] = ()  # the tokens that the placeholders stood for


class Precedents(ABC):
    """Both models' logits at the places in one reply's recent trees. A draft corrects its guesses by them."""

    @abstractmethod
    def note(self, logits: Floats, slot: int, position: int, was_read: bool) -> None:
        """The target's logits after the guess in this slot of the draft's, or after the root if that is -1.

        Either the draft's last call read that guess, or its next has it among the `unread`.
        """


@dataclass(frozen=True)
class DraftRequest:
    opening: Segment  # brings the draft up to date; it has one output
    rule: SamplingParams
    depth: int
    chain: bool  # draw exactly `depth` tokens in a line, and say from what
    bias: Floats | None
    conversation: Sequence[int]  # its tokens, which are likely to come again
    precedents: Precedents | None = None
    unread: Sequence[Segment] = ()  # of one row each, for the precedents


@dataclass(frozen=True)
class Effort:
    """How hard to draft. Costs are in tokens: what the same time would yield otherwise."""

    prices: Sequence[float]  # of one guess in the target's pass, of two, and so on to the most that could pay
    step_cost: float
    row_share: float  # what one more row costs the draft, as a share of a step
    likely_depth: int  # for a back end that cannot look at its guesses as it goes


@dataclass(frozen=True)
class Guess:
    parent: int  # an earlier guess for the same request, or -1
    token: int
    confidence: float  # that it is right if its parent is
    drawn_with: Mapping[int, float] | None = None
    slot: int | None = None  # one of the spare ones, if the draft has read it there


@dataclass(frozen=True)
class Proposal:
    guesses: list[list[Guess]]  # for each request
    steps: int
    held: object = None  # guessed tokens that have stayed on the device


# The confidence that a back end gives when it has not looked.
FIRST_CHOICE, SECOND_CHOICE = 0.7, 0.13


class Backend(ABC):
    """One loaded model with its KV cache. All calls come from one thread."""

    config: ModelConfig
    capacity: Capacity
    description: str
    weight_bytes: int  # read by each pass
    slot_bytes: int
    device_type = "cpu"
    draws_on_device = False  # if so, a pass hands over its tokens, and fetching logits is dear
    asynchronous = False  # whether `draft` returns before its work is done

    @abstractmethod
    def forward(self, segments: Sequence[Segment], held: object = None) -> Result: ...

    @abstractmethod
    def draft(
        self, requests: Sequence[DraftRequest], spare_slots: Sequence[int], effort: Effort, vocabulary: int
    ) -> Proposal:
        """Guess how each request goes on, in ids under `vocabulary`. `spare_slots` are scratch space."""

    @abstractmethod
    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        """Replace the LoRA adapters. What the cache holds is stale afterwards."""

    def new_precedents(self, vocabulary: int) -> Precedents | None:
        """None, if this back end's drafts make no use of them."""
        return None

    def tune(self, report: Report = report_nothing) -> None:  # noqa: B027
        """Choose by timing among ways that give the same results. It may write to any slot."""

    def time_pass(self, segment: Segment) -> float:
        """The seconds that a pass would take. Every row must be an output. It may write anything to their slots."""
        started = time.perf_counter()
        self.forward([segment]).logits(0)
        return time.perf_counter() - started

    def padded_rows(self, rows: int) -> int:
        """The number of rows that a pass of `rows` pays for."""
        return rows

    def peak_memory(self) -> int:
        return machine.peak_memory()

    @abstractmethod
    def close(self) -> None:
        """Free the weights and the cache."""
