"""What a visitor may have. The owner has no limits but the server's own."""

import threading
import time
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from specgui.errors import BusyError, OverLimitError
from specgui.serving.access import Caller
from specgui.settings import ServerOptions, Settings

MOST_ADDRESSES = 10_000  # remembered at once
LIGHT_REQUESTS = 20  # for each ordinary one. Steady typing is saved 120 times a minute


@dataclass
class _Use:
    moments: deque[float] = field(default_factory=deque)
    running: dict[threading.Event, int] = field(default_factory=dict)  # replies, until the event is set


class Allowance:
    def __init__(self, options: ServerOptions) -> None:
        self._options, self._lock = options, threading.RLock()
        self._limits = {"max_tokens": options.visitor_max_tokens, "n": options.visitor_replies}
        self._uses: OrderedDict[str, _Use] = OrderedDict()

    def count(self, caller: Caller, times_as_many: int = 1) -> None:
        """One request that costs the server something."""
        if caller.is_owner:
            return
        with self._lock:
            moments, now = self._use(caller).moments, time.monotonic()
            most = times_as_many * self._options.visitor_requests
            while moments and moments[0] < now - 60:
                moments.popleft()
            if len(moments) >= most:
                raise BusyError(f"You have made {most} requests in a minute, which is the limit. Wait a little.")
            moments.append(now)

    def count_light(self, caller: Caller) -> None:
        """Saving what is typed, or opening a chat. Those have a count of their own, and a higher limit."""
        self.count(replace(caller, address=f"page of {caller.address}"), LIGHT_REQUESTS)

    def within_limits(self, caller: Caller, settings: dict[str, Any]) -> dict[str, Any]:
        """For settings that the caller did not type, such as a preset's."""
        limits = {} if caller.is_owner else self._limits
        return settings | {name: min(settings[name], most) for name, most in limits.items() if settings.get(name)}

    def may_check(self, caller: Caller) -> bool:
        """A format, as it is typed. That has a count of its own, so that typing does not use up a visitor's replies."""
        with suppress(BusyError):
            self.count(replace(caller, address=f"checks by {caller.address}"))
            return True
        return False

    def admit(self, caller: Caller, settings: Settings, over: threading.Event) -> None:
        """The replies count as running until `over` is set."""
        if caller.is_owner:
            return
        options = self._options
        for name, most in self._limits.items():
            if (getattr(settings, name) or 0) > most:
                raise OverLimitError(f"{name} is {getattr(settings, name)}, and the limit here is {most}. Lower it.")
        with self._lock:
            use = self._use(caller)
            use.running = {event: n for event, n in use.running.items() if not event.is_set() and event is not over}
            if sum(use.running.values()) + settings.n > options.visitor_replies:
                raise BusyError(f"You can have {options.visitor_replies} replies at once. Wait for one to finish.")
            self.count(caller)
            use.running[over] = settings.n

    def bounded(self, caller: Caller, settings: Settings) -> Settings:
        """A visitor who names no max_tokens gets the most that a visitor may have."""
        if caller.is_owner or settings.max_tokens:
            return settings
        return settings.changed(max_tokens=self._options.visitor_max_tokens)

    def _use(self, caller: Caller) -> _Use:
        use = self._uses[caller.address] = self._uses.pop(caller.address, _Use())
        if len(self._uses) > MOST_ADDRESSES:
            self._uses.popitem(last=False)
        return use
