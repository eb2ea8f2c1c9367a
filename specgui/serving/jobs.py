"""Work that the server does for a page, such as writing a reply. It belongs to no request and no tab."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from dataclasses import dataclass, field

from specgui.errors import InputError, NotReadyError, SpecguiError
from specgui.serving.access import Caller
from specgui.serving.changes import Changes

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30  # for which a visitor's job outlasts their last tab
ENDING_SECONDS = 20  # a stopped job ends with the model's pass, which may be reading a long prompt
OWN_FAULT = "The server met a fault of its own. Try again; the owner can see the log."
BUSY = "A reply is still being written. Wait for it, or press Stop."

Steps = Generator[object, None, None]  # each yields the job's state, as the page is to show it


@dataclass(eq=False)
class Job:
    caller: Caller
    place: str
    cancel: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)
    state: object = None
    watched: float = field(default_factory=time.monotonic)
    was_stopped: bool = False
    failure: str | None = None


class Jobs:
    """One for each place, such as a conversation."""

    def __init__(self, changes: Changes) -> None:
        self._changes, self._running, self._lock = changes, dict[str, Job](), threading.Lock()
        self._is_closed = False

    def at(self, place: str) -> Job | None:
        return self._running.get(place)

    def of(self, visitors: Collection[str]) -> list[Job]:
        with self._lock:
            return [job for job in self._running.values() if job.caller.visitor in visitors]

    def start(
        self, caller: Caller, place: str, work: Callable[[threading.Event], Steps], then: Callable[[Job], None]
    ) -> None:
        """The first step is taken here, so that a refusal is raised to whoever asked. `then` follows the last."""
        job = Job(caller, place)
        with self._lock:
            if self._is_closed:
                raise NotReadyError("The server is stopping. Try again when it is back.")
            if self._running.setdefault(place, job) is not job:
                raise InputError(BUSY)
        try:
            job.state = next(steps := work(job.cancel))
        except BaseException:
            self._release(job)
            raise
        # ZeroGPU finds in the context whose request this is, and so whose quota pays.
        context = contextvars.copy_context()
        threading.Thread(
            target=context.run, args=(self._run, job, steps, then), name="specgui-job", daemon=True
        ).start()
        if not caller.is_owner:
            threading.Thread(target=_end_when_unwatched, args=(job,), name="specgui-watch", daemon=True).start()

    def stop(self, place: str) -> None:
        """Returns when what it had written is saved."""
        if job := self.at(place):
            job.cancel.set()
            job.over.wait(ENDING_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._is_closed, places = True, list(self._running)
        for place in places:
            self.stop(place)

    def _run(self, job: Job, steps: Steps, then: Callable[[Job], None]) -> None:
        try:
            with closing(steps):
                for state in steps:
                    is_progress, job.state = state is job.state, state
                    (self._changes.announce_progress if is_progress else self._changes.announce)(job.caller.visitor)
        except SpecguiError as error:
            job.failure = str(error)
        except Exception:
            log.exception("A job failed")
            job.failure = OWN_FAULT
        job.was_stopped = job.cancel.is_set()
        self._release(job, then)

    def _release(self, job: Job, then: Callable[[Job], None] = lambda job: None) -> None:
        job.cancel.set()  # which also gives its replies back to the caller's allowance
        with self._lock:
            del self._running[job.place]
        try:
            then(job)
        except SpecguiError as error:
            log.warning("%s", error)
        finally:
            job.over.set()
            self._changes.announce(job.caller.visitor)


def _end_when_unwatched(job: Job) -> None:
    while not job.over.wait(1):
        if time.monotonic() - job.watched > PATIENCE_SECONDS:
            job.cancel.set()
