"""Reads pictures in worker processes, and remembers them, since a client sends all of a chat's with each turn."""

import hashlib
import threading
from collections.abc import Hashable

from cachetools import LRUCache

from specgui.errors import BusyError, InputError
from specgui.system.workers import Crowded, Unfinished, Workers
from specgui.text.picture_files import SECONDS, decode_picture, require_small
from specgui.text.pictures import Picture

MOST_WORKERS = 2
REMEMBERED_BYTES, ENTRY_BYTES = 128 << 20, 1024  # the second is about what an entry takes besides its picture


class PictureReader:
    """Any number of threads may use it. Its processes start with the first picture, and end with it."""

    def __init__(self) -> None:
        self._workers, self._lock = Workers(decode_picture, MOST_WORKERS, patience=2 * SECONDS), threading.Lock()
        self._remembered = LRUCache[Hashable, Picture](REMEMBERED_BYTES, lambda kept: len(kept.data) + ENTRY_BYTES)

    def read(self, data: bytes, name: str, namespace: Hashable = None) -> Picture:
        """A quick answer tells what was sent before, so each caller has a `namespace`."""
        require_small(len(data), name)
        key = namespace, hashlib.sha256(data).digest()
        with self._lock:
            if picture := self._remembered.get(key):
                return picture
        try:
            picture = self._workers.run(data, name, seconds=SECONDS)
        except Crowded:
            raise BusyError("The server is busy with other pictures. Try again in a moment.") from None
        except Unfinished as reason:
            raise InputError(f"{name} cannot be read as a picture ({reason}). Save it again.") from reason
        with self._lock:
            self._remembered[key] = picture
        return picture
