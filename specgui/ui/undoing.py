"""What brings back something deleted. It is held only in memory, so the disk is clean at once."""

import secrets
import threading
from collections.abc import Callable

from specgui.errors import InputError

KEEP_SECONDS = 120
MOST_FOR_ONE = 10


class Undoing:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], Callable[[], object]] = {}
        self._lock = threading.Lock()

    def offer(self, visitor: str, restore: Callable[[], object]) -> str:
        key = secrets.token_hex(8)
        with self._lock:
            self._kept[visitor, key] = restore
            for old in [entry for entry in self._kept if entry[0] == visitor][:-MOST_FOR_ONE]:
                del self._kept[old]
        forgetting = threading.Timer(KEEP_SECONDS, self._take, [visitor, key])
        forgetting.daemon = True
        forgetting.start()
        return key

    def undo(self, visitor: str, key: str) -> object:
        if not (restore := self._take(visitor, key)):
            raise InputError(f"That can no longer be undone: it is held for {KEEP_SECONDS} s, and not over a restart.")
        return restore()

    def _take(self, visitor: str, key: str) -> Callable[[], object] | None:
        with self._lock:
            return self._kept.pop((visitor, key), None)
