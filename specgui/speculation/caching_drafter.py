"""What draft models and draft heads share: a KV cache of their own, with a lane in it for each reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from specgui.backends.base import Capacity
from specgui.cache.slots import Lane, SlotPool
from specgui.events import Origin
from specgui.speculation.budget import Budget
from specgui.speculation.drafter import Guesses, Outcome, Proposal, Request

OwnLane = TypeVar("OwnLane", bound=Lane)


class CachingDrafter(ABC, Generic[OwnLane]):
    origin: Origin = "draft"

    def __init__(self, capacity: Capacity) -> None:
        self.pool = SlotPool(capacity.cache_tokens)
        self.spare_slots = range(self.pool.size, capacity.slots)  # in which guesses are read
        self._lanes: dict[Request, OwnLane] = {}

    def propose(self, requests: Sequence[Request], budget: Budget, hints: Mapping[Request, Guesses]) -> Proposal:
        try:
            lanes = self._lanes_for(requests, budget)
            return self._propose(lanes, budget, hints) if lanes else Proposal({})
        except BaseException:  # slots may be half written
            self.pool, self._lanes = SlotPool(self.pool.size), {}
            raise

    def observe(self, request: Request, outcome: Outcome) -> None:
        """Its lane follows the request."""

    def release(self, request: Request) -> None:
        if lane := self._lanes.pop(request, None):
            lane.release()

    @abstractmethod
    def _lane_of(self, request: Request) -> OwnLane:
        """Brought up to date, and kept in `_lanes`."""

    @abstractmethod
    def _propose(self, lanes: dict[Request, OwnLane], budget: Budget, hints: Mapping[Request, Guesses]) -> Proposal: ...

    def _is_worth_reading(self, request: Request, lane: Lane, budget: Budget) -> bool:
        return True

    def _lanes_for(self, requests: Sequence[Request], budget: Budget) -> dict[Request, OwnLane]:
        """Those for whose pending tokens there are slots."""
        lanes: dict[Request, OwnLane] = {}
        for request in requests:
            lanes[request] = self._lane_of(request)
            if not self._is_worth_reading(request, lanes[request], budget):
                del lanes[request]
            elif sum(lane.pending for lane in lanes.values()) > self.pool.available:
                del lanes[request]
                self.release(request)
        return lanes
