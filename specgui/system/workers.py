"""Runs libraries over strangers' text in another process, where the cost can be bounded.

A lexer, a Markdown parser or a PDF reader can be led into quadratic work or worse, and a regular expression
holds the GIL until it is done. A thread cannot be stopped from outside; a process can.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn, TypeVar

import psutil

from specgui.errors import SpecguiError
from specgui.system.children import start_child

Result = TypeVar("Result")

MOST_MEMORY = 1 << 30  # a worker starts with about 25 MB
KEEP_SECONDS = 10  # how long a job may remember what it has read
WATCH_SECONDS = 0.05
LEAST_SHARE = 1 / 20  # of a core; a worker that seems to get less is stuck


class Unfinished(Exception):
    """The job ran out of time or memory, or failed, or had no process to run in."""


class Crowded(Unfinished):
    """No worker came free in time."""


class Worker:
    """A process that runs one job, for one caller at a time.

    The job is a function or a callable object. Every KEEP_SECONDS the process takes a fresh copy of it, so
    an object may keep a cache, and a user's text will not stay there.
    """

    def __init__(self, job: Callable[..., Any]) -> None:
        try:
            self._process = start_child(__name__, stdout=subprocess.PIPE)
        except OSError as error:
            raise Unfinished(f"no process could be started: {error.strerror}") from error
        self.close = weakref.finalize(self, _end, self._process)
        self._job = pickle.dumps(job)
        self._replies = _receiving(self._process.stdout, lambda: None)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, *arguments: Any, seconds: float) -> Any:
        """`seconds` are of processor time, so that a busy machine gives the same result as an idle one."""
        try:
            reply = self._ask(arguments, seconds)
        except BaseException:
            self.close()  # or its late reply would go to the next caller
            raise
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _ask(self, arguments: tuple[Any, ...], seconds: float) -> Any:
        try:
            process = psutil.Process(self._process.pid)
            deadline, last_moment = _seconds_used(process) + seconds, time.monotonic() + seconds / LEAST_SHARE
            _send(self._process.stdin, (self._job, arguments))
            while True:
                with suppress(queue.Empty):
                    if (reply := self._replies.get(timeout=WATCH_SECONDS)) is None:
                        raise Unfinished("its process ended")
                    return reply[0]
                if _seconds_used(process) > deadline or time.monotonic() > last_moment:
                    raise Unfinished(f"it takes more than {seconds:.0f} s")
                if process.memory_info().rss > MOST_MEMORY:
                    raise Unfinished(f"it takes more than {MOST_MEMORY >> 20:,} MB of memory")
        except (OSError, psutil.Error) as error:
            raise Unfinished("its process ended") from error


class Workers:
    """Up to `most` workers for one job, started as they are needed. No caller waits long for another."""

    def __init__(self, job: Callable[..., Any], most: int, patience: float) -> None:
        self._job, self._patience = job, patience
        # The latest one back goes out first, as its cache is the warmest. None stands for one yet to start.
        self._free: queue.LifoQueue[Worker | None] = queue.LifoQueue()
        for _ in range(most):
            self._free.put(None)

    def run(self, *arguments: Any, seconds: float) -> Any:
        try:
            worker = self._free.get(timeout=self._patience)
        except queue.Empty:
            raise Crowded("the server is busy") from None
        try:
            if worker is None or not worker.is_alive:
                worker = Worker(self._job)
            return worker.run(*arguments, seconds=seconds)
        finally:
            self._free.put(worker)


class _Alarm(BaseException):
    """Not an Exception, which a library might catch and go on."""


def within(seconds: float, step: Callable[[], Result]) -> Result | None:
    """For a job to give up on one of its steps, and go on with the rest. None if the step takes longer.

    Windows has no such timer, so there only the whole job's limit holds.
    """
    if not hasattr(signal, "setitimer"):
        return step()
    signal.signal(signal.SIGPROF, _ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            return step()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _Alarm:
        return None


def _ring(*_: Any) -> NoReturn:
    raise _Alarm


def serve() -> None:
    """The worker's side."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr  # a library's print must not get among the replies
    requests = _receiving(sys.stdin.buffer, lambda: os._exit(0))
    while True:
        _serve_for(KEEP_SECONDS, requests, replies)


def _serve_for(seconds: float, requests: "queue.SimpleQueue[Any]", replies: IO[bytes]) -> None:
    """The copy of the job, and all that it has read, go when this returns."""
    job, until = None, time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        try:
            pickled_job, arguments = requests.get(timeout=left)
        except queue.Empty:
            return
        try:
            job = job or pickle.loads(pickled_job)
            reply = job(*arguments)
        except (SpecguiError, Unfinished) as error:
            reply = error
        except Exception as error:  # odd input can make a library raise nearly anything
            reply = Unfinished(str(error)[:100] or type(error).__name__)
        _send(replies, (reply,))


def _send(stream: Any, message: tuple[Any, ...]) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _receiving(stream: Any, when_ended: Callable[[], object]) -> "queue.SimpleQueue[Any]":
    """The stream's messages, and then None. A queue can be waited for with a timeout on every system."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError), stream:
            while True:
                messages.put(pickle.load(stream))
        when_ended()
        messages.put(None)

    threading.Thread(target=receive, daemon=True).start()
    return messages


def _seconds_used(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
    with suppress(OSError):  # part of a request may be left unsent
        process.stdin.close()  # type: ignore[union-attr]
