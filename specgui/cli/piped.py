"""Text that is piped into a command which has a prompt already, and so must not wait for what will never come."""

import io
import os
import stat
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 0.2


class PipedInput:
    """Scripts and CI jobs often hand down a standard input that stays open and silent. It is read meanwhile, on a
    thread, and waited for only if there is a sign of a writer."""

    def __init__(self, limit: int) -> None:
        self._data: Future[bytes] = Future()
        self._has_begun = threading.Event()
        try:
            self._descriptor = sys.stdin.fileno()
            self._status = os.fstat(self._descriptor)
        except (AttributeError, OSError, io.UnsupportedOperation):  # it is closed, or is not a file
            self._finish(b"")
            return
        if stat.S_ISCHR(self._status.st_mode):  # a terminal, or the null device
            self._finish(b"")
        else:
            threading.Thread(target=self._read, args=(limit,), daemon=True).start()

    def collect(self) -> bytes | None:
        """A byte more than the limit at most. None if it is open, and nothing suggests that anything will come."""
        is_coming = self._has_begun.is_set() or self._has_writer() or self._has_begun.wait(GRACE_SECONDS)
        return self._data.result() if is_coming else None

    def _read(self, limit: int) -> None:
        """Not through `sys.stdin`, whose lock a waiting thread would hold when the interpreter exits."""
        data = bytearray()
        with suppress(OSError):
            while len(data) <= limit and (chunk := os.read(self._descriptor, 1 << 16)):
                self._has_begun.set()
                data += chunk
        self._finish(bytes(data[: limit + 1]))

    def _finish(self, data: bytes) -> None:
        self._data.set_result(data)
        self._has_begun.set()

    def _has_writer(self) -> bool:
        """Whether it is a file, or the output of a command, as in a shell's pipeline. Only Linux shows the latter."""
        for output in Path("/proc").glob("[0-9]*/fd/1"):
            with suppress(OSError):
                if stat.S_ISFIFO(self._status.st_mode) and os.path.samestat(output.stat(), self._status):
                    return True
        return stat.S_ISREG(self._status.st_mode)
