"""One reply in the making: what was asked, its lanes, and its figures."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from specgui.cache.patches import Stretch
from specgui.cache.slots import Lane, SlotPool
from specgui.events import FinishReason, Origin
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import Sampler


@dataclass(frozen=True)
class Tenant:
    """Whose a reply is."""

    name: str = ""  # slots and rows are shared evenly among names
    cache_key: str = ""  # a cache hit tells what was sent before, so tokens are reused only under one key


SOLE_TENANT = Tenant()


@dataclass(frozen=True)
class Decision:
    token: int
    origin: Origin
    rejected: int | None  # the best guess for this place, if all were wrong
    logits: Callable[[], Floats]  # good only during the call that is given this decision


class Listener(Protocol):
    """Called on the engine's thread, so it must not block."""

    def on_prompt(self, computed: int, total: int, place: int = 0) -> None:
        """`place` is in the queue, from 1."""

    def on_token(self, decision: Decision) -> bool:
        """Return True to end the reply here."""

    def on_end(self, reason: FinishReason | Exception) -> None:
        """The last call. The reply's slots are free by now."""


@dataclass
class Tally:
    cached_tokens: int = 0
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    accepted_lengths: Counter[int] = field(default_factory=Counter)
    bytes_read: int = 0  # by the target, after the first token
    prompt_seconds: float = 0
    draft_seconds: float = 0
    target_seconds: float = 0
    plain_seconds: float = 0  # an estimate of the passes that plain decoding would have needed after the first token
    draft_rests: int = 0  # steps in which a drafter was left out because it did not pay
    rolls: int = 0
    peak_slots: int = 0


@dataclass(eq=False)
class Reply:
    prompt: Sequence[int]
    sampler: Sampler
    listener: Listener
    tally: Tally
    end_tokens: frozenset[int] = frozenset()
    negative_prompt: Sequence[int] | None = None  # gives a second lane, for guidance
    pinned: int = 0  # leading tokens that stay when the window rolls
    namespace: Hashable = None  # of the cache
    tenant: str = ""
    draft_prompt: Sequence[int] | None = None
    stretches: Sequence[Stretch] = ()  # of the prompt's pictures

    waited: int = 0  # steps in which there was no room for it
    cancel_signals: list[threading.Event] = field(default_factory=list)
    place: int = 0  # in the queue, as last told to the listener
    lanes: list[Lane] = field(default_factory=list)
    max_tokens: int = 0

    def open(self, pool: SlotPool, context: int) -> None:
        prompts = [self.prompt, *([self.negative_prompt] if self.negative_prompt else [])]
        self.lanes = [pool.lane(prompt, self.namespace, self.end_tokens) for prompt in prompts]
        self.lanes[0].stretches = {stretch.start: stretch for stretch in self.stretches}
        self._window = context // len(self.lanes)
        settings = self.sampler.settings
        if settings.truncation == "auto":  # the window rolls, and a model that loops must still come to an end
            self.max_tokens = settings.max_tokens or self._window
        else:
            room = self._window - max(map(len, prompts))
            self.max_tokens = min(settings.max_tokens or room, room)
        self.tally.cached_tokens = len(self.prompt)  # less what turns out to need computing
        if not all(0 < len(prompt) <= self._window for prompt in prompts):
            raise ValueError("a prompt is empty, or longer than its share of the context")

    @property
    def cancelled(self) -> bool:
        return any(signal.is_set() for signal in self.cancel_signals)

    @property
    def written(self) -> int:
        return self.sampler.position

    @property
    def guess_depth(self) -> int:
        """How far ahead a guess is of use: not past `max_tokens`, nor past a roll of the window."""
        room = min(self._window - len(lane.tokens) for lane in self.lanes)
        return min(room, self.max_tokens - self.written - 1)

    def append(self, token: int) -> None:
        for lane in self.lanes:
            lane.tokens.append(token)

    def roll_if_full(self) -> None:
        """Drop the oldest unpinned tokens. When and how many depends on the request alone."""
        settings = self.sampler.settings
        for lane in self.lanes:
            if len(lane.tokens) > self._window:
                pinned = min(self.pinned if lane is self.lanes[0] else 1, self._window // 2)
                dropped = min(settings.generate_window, self.max_tokens, (self._window - pinned + 1) // 2)
                lane.drop(pinned, pinned + dropped)
                self.tally.rolls += lane is self.lanes[0]

    def release(self) -> None:
        """Give up every slot. The tokens stay, so the reply can go on by computing them again."""
        for lane in self.lanes:
            lane.release()
