"""Tells each user's open pages that something of theirs has changed."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Follower:
    visitors: Collection[str]
    wake: Callable[[], object]
    is_stale: bool = True  # whether more has changed than a job's progress


class Changes:
    def __init__(self) -> None:
        # A page tells news from an echo of its own edits by the revision, so that goes on rising after a restart.
        self.revision = time.time_ns() // 1000
        self.is_closed = False
        self._followers, self._lock = set[Follower](), threading.Lock()

    @contextmanager
    def following(self, follower: Follower) -> Iterator[None]:
        with self._lock:
            self._followers.add(follower)
        try:
            yield
        finally:
            with self._lock:
                self._followers.remove(follower)

    def announce(self, *visitors: str) -> int:
        """After the change is stored. With no visitor named, it is for everyone. Returns its revision."""
        with self._lock:
            self.revision += 1
            for follower in self._followers:
                if not visitors or any(visitor in follower.visitors for visitor in visitors):
                    follower.is_stale = True
                    follower.wake()
            return self.revision

    def announce_progress(self, visitor: str) -> None:
        with self._lock:
            for follower in self._followers:
                if visitor in follower.visitors:
                    follower.wake()

    def close(self) -> None:
        self.is_closed = True
        self.announce()
