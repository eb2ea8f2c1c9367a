"""What a source of guesses must do. A guess never changes a reply, so a fault in a drafter costs only speed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from specgui.cache.slots import Lane
from specgui.events import Origin
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import Sampler
from specgui.speculation.budget import Budget

Path = tuple[int, ...]  # guessed tokens, in a line from the reply's last


class Request(Protocol):
    """What speculation may know of a reply."""

    sampler: Sampler  # its settings, its noise, and every token so far
    lanes: list[Lane]  # the first has the tokens that the target sees, and their slots in its cache
    namespace: Hashable  # whatever a drafter caches may be reused only under the same one
    tenant: str
    max_tokens: int
    draft_prompt: Sequence[int] | None  # the chat in the format and tokens of a draft with another vocabulary

    @property
    def guess_depth(self) -> int: ...


def is_optional(request: Request) -> bool:
    """Whether a drafter that would not pay may be left out: the settings have named neither one nor a size."""
    return request.sampler.settings.speculation == "auto" and not request.sampler.settings.draft_tokens


class Guess(NamedTuple):
    token: int  # -1 - i stands for entry i of `Proposal.held`
    confidence: float  # that it is right if the path to it is
    drawn_with: Mapping[int, float] | None = None  # for rejection sampling


# What may follow a path, best first. The path may have come from another drafter.
Guesses = Callable[[Path], Sequence[Guess]]


@dataclass(frozen=True)
class Proposal:
    guesses: Mapping[Request, Guesses]  # a request that is not worth drafting for is left out
    seconds: float = 0  # what this usually takes. A drafter that does not win them back is rested
    queued_seconds: float = 0  # of those, what a device has still to do
    held: object = None  # guessed tokens that have stayed on the device
    blanks: Mapping[Request, int] = field(default_factory=dict)  # placeholders for whole searches: see `Segment`


@dataclass(frozen=True)
class Outcome:
    """What the target made of one request's tree. The tokens that it decided are in the sampler's history."""

    checked: Sequence[Path]  # the empty one first, and each before those that go on from it
    accepted: Path
    logits: Callable[[int], Floats]  # the target's, after each of `checked`


class Drafter(Protocol):
    """All calls come from the engine's thread, and every guess and outcome is in the target's tokens.

    So a drafter with another vocabulary translates on its own side. One that reads the target's hidden states finds
    them by the slots in a request's lane, as attention finds keys.
    """

    origin: Origin  # the `speculation` setting names it too

    def propose(self, requests: Sequence[Request], budget: Budget, hints: Mapping[Request, Guesses]) -> Proposal:
        """`hints` are a cheaper drafter's guesses. They will be checked anyway, but may help this one go deeper."""

    def observe(self, request: Request, outcome: Outcome) -> None:
        """Follows each proposal that had guesses for the request."""

    def release(self, request: Request) -> None:
        """Forget it. It has ended, or has lost its place and may come back."""
