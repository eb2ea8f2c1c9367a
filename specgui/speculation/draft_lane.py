"""A draft model's view of one reply, and the tree that it grows there. Tokens here are the draft's own."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from specgui.backends.base import Segment
from specgui.cache.slots import Lane, SlotPool
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import SamplingParams
from specgui.speculation.drafter import Guess, Guesses, Outcome, Path, Request


@dataclass
class Draft:
    """One request's part in a proposal. A draft model's `grow` fills in its guesses."""

    lane: "DraftLane"
    opening: Segment  # brings the lane up to date; it has one output
    params: SamplingParams
    depth: int
    is_chain: bool = False  # draw exactly `depth` tokens in a line, and say from what
    bias: Floats | None = None
    hints: Guesses | None = None
    # Only for a draft with another vocabulary:
    opening_bias: Floats | None = None  # stands in for `bias` at the first token
    noise_ids: NDArray[np.int32] | None = None  # for each token, the target's whose noise it is drawn with
    advance: Callable[[Path], int] = len  # how many of the target's tokens a path makes
    guesses: dict[Path, list[Guess]] = field(default_factory=dict)
    blank: int | None = None  # in place of those, the placeholder for a search that has stayed on the device

    def after(self, path: Path) -> Sequence[Guess]:
        return self.guesses.get(path, ())


class DraftLane(Lane, ABC):
    """Of a long prompt it has `view` tokens from each end."""

    def __init__(self, pool: SlotPool, request: Request, tokens: Sequence[int], view: int) -> None:
        super().__init__(pool, [*tokens[:view], *tokens[view:][-view:]], request.namespace)
        self._history, self._seen = request.sampler.history, len(request.sampler.history)

    def follow(self) -> None:
        """Take in what the target has written since the last time."""
        if written := self._history[self._seen :]:
            self._seen += len(written)
            self._append(written)

    @abstractmethod
    def _append(self, written: Sequence[int]) -> None: ...

    def prepare(self, draft: Draft) -> None:
        """Before it grows. Its bias and its hints are still in the target's tokens."""

    def guesses_for_target(self, draft: Draft) -> Guesses:
        return draft.after

    def verdicts(self, outcome: Outcome, read: Container[Path]) -> Iterator[tuple[Path, Floats]]:
        """The target's logits after those of the `read` paths that it has checked."""
        return ((path, outcome.logits(row)) for row, path in enumerate(outcome.checked) if path in read)


class SiblingLane(DraftLane):
    """For a draft with the target's vocabulary, which the two may pad to different sizes."""

    def __init__(self, pool: SlotPool, request: Request, vocabulary: int, view: int) -> None:
        self._vocabulary = vocabulary
        super().__init__(pool, request, request.sampler.history, view)  # which leaves pictures out
        self.tokens = array("i", self._known(self.tokens))

    def _append(self, written: Sequence[int]) -> None:
        self.tokens.extend(self._known(written))

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._vocabulary else 0 for token in tokens]
