"""The thread that owns an engine. Loading, compiling and every pass happen on it."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path

from specgui.backends.base import Backend, HeadBackend
from specgui.engine.engine import Engine
from specgui.engine.reply import Reply
from specgui.errors import BusyError, CancelledError, NotReadyError, SpecguiError
from specgui.runtime.loading import Backends
from specgui.runtime.tracing import chrome_trace
from specgui.speculation.choice import drafter_for, speculator_for
from specgui.speculation.translation import Translator
from specgui.system.memory import OUT_OF_MEMORY, is_out_of_memory, return_memory
from specgui.system.progress import Report

log = logging.getLogger(__name__)

MOST_REPLIES = 256  # running and waiting


class Runner:
    """CUDA graphs belong to the thread that recorded them, and web handlers hop between threads."""

    engine: Engine

    def __init__(
        self, build: Callable[[], Backends], translator: Translator | None, report: Report, trace: Path | None = None
    ) -> None:
        """Returns once `build` has made the target and any draft on the new thread, or raises what it raised."""
        self._inbox: queue.SimpleQueue[Sequence[Reply] | Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closed = False
        self._unadmitted = 0
        self._trace, self._translator, self._loaded = trace, translator, ExitStack()
        built: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(build, report, built), name="specgui-engine", daemon=True
        )
        self._thread.start()
        built.result()

    def submit(self, replies: Sequence[Reply]) -> None:
        with self._lock:
            self.require_room(len(replies))
            self._unadmitted += len(replies)
            self._inbox.put(replies)

    def require_room(self, replies: int) -> None:
        if self._closed:
            raise NotReadyError("The model has been unloaded. Load one, then try again.")
        if len(self.engine.replies) + self._unadmitted + replies > MOST_REPLIES:
            raise BusyError("Too many replies are waiting. Try again in a moment.")

    def change(self, action: Callable[[Engine], None]) -> None:
        """End the replies in progress, forget the cache, and run `action` on the engine's thread."""

        def run() -> None:
            self.engine.abort("cancelled")
            action(self.engine)

        self._call(run)

    def add_draft(self, build: Callable[[Report], Backend | HeadBackend]) -> None:
        """Returns when it is in use. Replies come first: it is built only while there are none."""

        def give_way(activity: str, fraction: float | None) -> None:
            while self.engine.replies or not self._inbox.empty():
                if not self._admit(waits=False):
                    self._inbox.put(None)
                    raise CancelledError("Cancelled.")
                self._step()

        def run() -> None:
            give_way("", None)
            draft = self._loaded.enter_context(closing(build(give_way)))
            self.engine.speculator.add(drafter_for(self.engine.target, draft, self._translator, give_way))

        self._call(run)

    def _call(self, action: Callable[[], None]) -> None:
        done: Future[None] = Future()

        def run() -> None:
            try:
                action()
                done.set_result(None)
            except Exception as error:
                done.set_exception(SpecguiError(OUT_OF_MEMORY) if is_out_of_memory(error) else error)

        with self._lock:
            self.require_room(-MOST_REPLIES)
            self._inbox.put(run)
        done.result()

    def close(self) -> None:
        """End the replies in progress, and free the models."""
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector can call from any
            self._thread.join()

    def _run(self, build: Callable[[], Backends], report: Report, built: "Future[None]") -> None:
        failure = None
        with self._loaded as loaded:
            try:
                target, draft = build()
                for backend in filter(None, (target, draft)):
                    loaded.callback(backend.close)
                self.engine = Engine(target, speculator_for(target, draft, self._translator, report))
            except Exception as error:
                failure = SpecguiError(OUT_OF_MEMORY) if is_out_of_memory(error) else error
            else:
                built.set_result(None)
                self._serve()
                self.engine.abort("cancelled")
        return_memory()  # only here has a traceback let go of what was loaded
        if failure:
            built.set_exception(failure)

    def _serve(self) -> None:
        with ExitStack() as tracing:
            while self._admit():
                if self._trace:
                    tracing.enter_context(chrome_trace(self.engine, self._trace))
                    self._trace = None
                self._step()
                if not self.engine.replies:
                    tracing.close()

    def _admit(self, waits: bool = True) -> bool:
        """Take in new replies, and wait if there is nothing to do. False means that it is time to stop."""
        while not self._inbox.empty() or (waits and not self.engine.replies):
            if (replies := self._inbox.get()) is None:
                return False
            if callable(replies):
                replies()
                continue
            for reply in replies:
                try:
                    self.engine.add(reply)
                except ValueError as error:
                    reply.listener.on_end(error)
            with self._lock:
                self._unadmitted -= len(replies)
        return True

    def _step(self) -> None:
        try:
            self.engine.step()
            return
        except Exception as error:
            if is_out_of_memory(error):
                message = OUT_OF_MEMORY
            elif isinstance(error, SpecguiError):
                log.error("%s", message := str(error))
            else:
                log.exception("A step failed")
                message = f"Generation failed ({type(error).__name__}: {error}). The log has the details; try again."
        return_memory()
        self.engine.abort(SpecguiError(message))
