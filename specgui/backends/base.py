"""What the engine asks of a back end. The engine names slots; the back end owns their layout."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specgui.cache.patches import EMBEDDING, Patches
from specgui.cache.slots import NO_CELL
from specgui.model.config import ModelConfig
from specgui.model.heads.base import DraftHead
from specgui.model.lora import Adapters
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import SamplingParams
from specgui.system import machine
from specgui.system.progress import Report, report_nothing

COMMON_TOKENS = 16384  # a vocabulary's first, roughly
Rows = Any  # an array of the back end's own kind, on its device. It can be sliced
Placed = tuple[int, int, float]  # what the device put in a blank: the parent's row in the segment, token, confidence


@dataclass(frozen=True)
class Capacity:
    """A back end's own limits. The engine has none that depend on the device."""

    context: int  # tokens in one lane
    slots: int  # tokens in all lanes together, with the guesses of one pass
    chunk: int  # prompt tokens in one pass
    shared_chunk: int  # prompt tokens in a pass that other replies are waiting on
    decode_rows: int  # the most rows in a pass that reads no prompt
    whole_rows: int = 0  # the most rows of a picture that see each other, and so share a pass

    @property
    def prompt_rows(self) -> int:
        return max(self.chunk, self.whole_rows)

    @property
    def rows(self) -> int:
        return self.prompt_rows + self.decode_rows

    @property
    def cache_tokens(self) -> int:
        return self.slots - self.decode_rows


@dataclass(frozen=True)
class Segment:
    """One lane's rows in a flat batch.

    A row attends to `context`, to its ancestors in the segment and to itself; its position is the
    number of tokens before it on that path. A negative token is a placeholder: -1 - i stands for
    entry i of what is `held` on the device, and passed with the batch. If that entry is a whole
    search, the row is a *blank*: the device gives it the search's next best guess, and its parent.

    Recurrent layers have no slots. Their state after the context is in a *cell*, and only what the segment `saves`
    outlasts the pass. Its last save may be over its `start`, if no other segment starts there.
    """

    context: Sequence[int]  # slots, in order of position
    tokens: Sequence[int]
    slots: Sequence[int]  # where each row's keys and values go
    parents: Sequence[int]  # an earlier row, or -1 to follow the context
    outputs: int  # how many of the last rows need logits
    params: SamplingParams | None = None  # if set, the back end may draw for those rows; it is the first one's
    start: int = NO_CELL
    saves: Mapping[int, int] = field(default_factory=dict)  # for some rows, the cell that gets the state after it
    patches: Patches | None = None  # if it has rows of a picture, or follows one that has moved RoPE

    @classmethod
    def chain(cls, context: Sequence[int], tokens: Sequence[int], slots: Sequence[int], outputs: int) -> "Segment":
        return cls(context, tokens, slots, range(-1, len(tokens) - 1), outputs)

    @classmethod
    def replay(cls, cell: int, outputs: Sequence[int]) -> "Segment":
        """For `Backend.advance`."""
        count = len(outputs)
        return cls([], outputs, [0] * count, range(-1, count - 1), 0, start=cell, saves={count - 1: cell})


def links_of(segments: Sequence[Segment]) -> NDArray[np.int32]:
    """For each row of a batch: the row that it follows, or -1; its segment's start; and the cell that it saves to."""
    links: list[tuple[int, int, int]] = []
    for segment in segments:
        first = len(links)
        for row, parent in enumerate(segment.parents):
            links.append((first + parent if parent >= 0 else -1, segment.start, segment.saves.get(row, NO_CELL)))
    return np.array(links, np.int32)


def patches_of(segments: Sequence[Segment]) -> Patches | None:
    """For all the rows of a batch."""
    if not any(segment.patches for segment in segments):
        return None
    tables, embeddings = [], list[Floats]()
    for segment in segments:
        own = segment.patches or Patches.none(len(segment.tokens))
        tables.append(table := own.table.copy())
        table[table[:, EMBEDDING] >= 0, EMBEDDING] += sum(map(len, embeddings))
        embeddings += own.embeddings
    return Patches(np.concatenate(tables), embeddings)


@dataclass(frozen=True)
class Result:
    """What a pass gave for each output row, in order. It is good until that back end's next pass."""

    logits: Callable[[int], Floats]
    draws: Mapping[int, int] = field(default_factory=dict)  # where the back end drew; -1 if it could not
    held: Sequence[int] = ()  # the tokens that the placeholders stood for
    placed: Mapping[int, Sequence[Placed]] = field(default_factory=dict)  # for each placeholder's blanks, in order
    share_drafted: float = 1  # of the draft's steps that were queued, since a search may stop early


class Backend(ABC):
    """One loaded model with its KV cache. All calls come from one thread."""

    config: ModelConfig
    capacity: Capacity
    description: str
    weight_bytes: int  # read by each pass
    slot_bytes: int
    device_type = "cpu"
    draws_on_device = False  # if so, a pass hands over its tokens, and fetching logits is dear
    identity = ""  # all that its speed depends on; if set, what is measured of it is kept between starts

    @abstractmethod
    def forward(self, segments: Sequence[Segment], held: object = None) -> Result: ...

    def advance(self, segments: Sequence[Segment]) -> None:
        """Take recurrent states along the guesses that were kept. Rejected ones so leave no trace.

        In place of tokens, the segments have the numbers of outputs of the last pass.
        """
        raise NotImplementedError

    def move_windows(self, moves: Mapping[int, int]) -> None:
        """From the next pass on, these slots have these window slots. At first, each has its own modulo their count."""
        raise NotImplementedError

    @cached_property
    def cells(self) -> int:
        return self.config.cells(self.capacity.slots)

    @abstractmethod
    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        """Replace the LoRA adapters. What the cache holds is stale afterwards."""

    @abstractmethod
    def states(self, slots: Sequence[int]) -> list[Rows]:
        """For each of the config's `kept_states`, what entered that layer for the tokens in these slots."""

    def tune(self, report: Report = report_nothing) -> None:  # noqa: B027
        """Choose by timing among ways that give the same results. It may write to any slot."""

    def padded_rows(self, rows: int) -> int:
        """The number of rows that a pass of `rows` pays for."""
        return rows

    def peak_memory(self) -> int:
        return machine.peak_memory()

    @abstractmethod
    def close(self) -> None:
        """Free the weights and the cache."""


def checked_moves(backend: Backend, moves: Mapping[int, int]) -> list[int]:
    """The window slots. A kernel would write wherever one pointed."""
    if not all(
        0 <= slot < backend.capacity.slots and 0 <= to < backend.config.window_slots for slot, to in moves.items()
    ):
        raise ValueError("a slot or a window slot is out of range")
    return list(moves.values())


def trial_segment(backend: Backend, rows: int, keys: int = 0) -> Segment:
    """For timing. Its tokens differ, since a row costs more if it brings in experts of its own."""
    tokens = np.random.default_rng(rows).integers(min(backend.config.vocabulary, COMMON_TOKENS), size=rows).tolist()
    chain = Segment.chain(array("i", range(keys)), tokens, range(keys, keys + rows), rows)
    return replace(chain, start=0, saves={0: 0}) if backend.cells else chain


class HeadBackend(ABC):
    """One loaded draft head with its KV cache. It is of the same kind as its target's back end."""

    head: DraftHead
    capacity: Capacity
    token_ids: NDArray[np.int64]  # the target's, for each of the head's logits

    @abstractmethod
    def run(self, stage: str, segments: Sequence[Segment], *inputs: Rows) -> list[Rows]:
        """Each input has a row for each of the segments', and each result for each of their outputs."""

    @abstractmethod
    def stack(self, rows: Sequence[Rows]) -> Rows: ...

    @abstractmethod
    def largest(self, rows: Rows, count: int) -> tuple[NDArray[np.int64], Floats]:
        """The places of each row's largest values, from the largest, and those values."""

    @abstractmethod
    def close(self) -> None: ...
