"""Holds the model that a server's fronts share, and swaps it."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from specgui.backends import choice
from specgui.errors import CancelledError, InputError, NotReadyError, SpecguiError
from specgui.model import hub
from specgui.runtime.generator import Generator
from specgui.runtime.loading import PREPARING, Loader
from specgui.runtime.local import LocalGenerator
from specgui.serving.remote import Remote
from specgui.settings import ModelOptions
from specgui.store.model_options import OWN_OPTIONS, RememberedOptions
from specgui.system.memory import return_memory
from specgui.system.progress import Report, report_nothing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    loading: bool = True
    activity: str = "Starting"
    fraction: float | None = None
    error: str | None = None  # of the latest load or download


class ModelHost:
    """One slow job runs at a time, on a thread of its own. Watch `status` for its outcome."""

    def __init__(
        self,
        options: ModelOptions,
        report: Report = report_nothing,
        remembered: RememberedOptions | None = None,
        remote: Remote | None = None,
    ) -> None:
        self.options = options  # of the model that is loaded
        self.wanted = options  # of the latest attempt
        self.status = Status()
        self.current: Generator | None = None
        self.loader: Loader | None = None  # that made `current`, unless it is remote
        self.remote = remote
        self.recent: list[str] = []  # models that have been loaded, to go back to
        self.first_model: str | None = None  # if the one that the server started with did load
        self.fixed: str | None = None  # why the model cannot be changed
        self._first, self._report, self._remembered = options, report, remembered
        self._lock, self._cancelled = threading.Lock(), threading.Event()

    def generator(self) -> Generator:
        if current := self.current:
            return current
        if self.status.loading:
            raise NotReadyError(f"The model is still loading ({self.status.activity}). Try again when it is ready.")
        raise NotReadyError("No model is loaded. The owner can load one on the page, or see the log.")

    @property
    def reclaimable(self) -> int:
        """The memory that unloading would free. On a CPU, cache pages that were never written count as free already."""
        current, loader = self.current, self.loader
        if not (current and loader):
            return 0
        return min(loader.memory, psutil.Process().memory_info().rss) if current.device == "cpu" else loader.memory

    @property
    def longest_context(self) -> int:
        """With which the model could be loaded again, by the memory that was free at its load. 0 if it cannot be."""
        return self.loader.longest_context if self.loader and not self.fixed else 0

    def start_with_context(self, context: int) -> threading.Thread:
        """It is not remembered, since the next start may have less memory."""
        cache_tokens = self.options.cache_tokens and max(context, self.options.cache_tokens)
        return self.start_loading(self.options.changed(context=context, cache_tokens=cache_tokens))

    def options_for(self, name: str | None) -> ModelOptions:
        """The server's flags, with what was last chosen for this model. Flags about the first model stay with it."""
        is_first = name == self._first.model
        flags = self._first.model_dump(exclude_defaults=True, exclude=set() if is_first else OWN_OPTIONS)
        remembered = self._remembered.get(name) if self._remembered and name else {}
        return ModelOptions.parse(flags | remembered | {"model": name})

    def start_first(self) -> threading.Thread:
        """Load the model that the flags name, or the device's default. The flags win over its remembered options."""

        def load() -> None:
            if not (self._first.model or self.remote):
                if not choice.is_quick(self._first):
                    self._progress(PREPARING, None)
                self._first = self._first.changed(model=choice.default_model(self._first))
            name = None if self.remote else self._first.model
            remembered = self._remembered.get(name) if self._remembered and name else {}
            self.wanted = ModelOptions.parse(remembered | self._first.given)
            self._load(self.wanted)
            self.first_model = self.recent[0]

        return self._start(load)

    def start_loading(self, options: ModelOptions, remember: bool = False) -> threading.Thread:
        def load() -> None:
            had_one = self.current is not None
            try:
                self._load(options)
            except Exception:
                if had_one and not self.current:
                    self._cancelled.clear()
                    with suppress(Exception):
                        self._load(self.options)
                raise
            if remember and self._remembered and self.loader:
                self._remembered.set(self.loader.target.name, options)

        return self._start(load, options)

    def start_download(self, name: str) -> threading.Thread:
        return self._start(lambda: hub.fetch_weights(name, hub.find_model(name, self._progress), self._progress))

    def start_unloading(self) -> threading.Thread:
        return self._start(self.close)

    def cancel(self) -> None:
        """The job stops at its next report of progress."""
        self._cancelled.set()

    def dismiss_error(self) -> None:
        if self.current and self.status.error:
            self.status = Status(loading=False)

    def adopt(self, generator: Generator, loader: Loader, fixed: str) -> None:
        self.current, self.loader, self.status, self.fixed = generator, loader, Status(loading=False), fixed

    def close(self) -> None:
        """Replies in progress end as if they had been stopped."""
        current, self.current, self.loader = self.current, None, None
        if current:
            current.close()
            del current
            return_memory()

    def _start(self, job: Callable[[], None], wanted: ModelOptions | None = None) -> threading.Thread:
        if self.fixed:
            raise InputError(self.fixed)
        if not self._lock.acquire(blocking=False):
            raise NotReadyError("Another model is loading. Wait for it, or cancel it.")
        self._cancelled.clear()
        self.status, self.wanted = Status(), wanted or self.options
        thread = threading.Thread(target=self._run, args=(job,), name="specgui-load", daemon=True)
        thread.start()
        return thread

    def _run(self, job: Callable[[], None]) -> None:
        message = None
        try:
            job()
        except SpecguiError as error:
            log.error("%s", message := str(error))
        except Exception as error:
            log.exception("Loading failed")
            message = f"Loading failed ({type(error).__name__}: {error}). The log has the details; try another model."
        self.status = Status(loading=False, error=message)
        self._lock.release()

    def _load(self, options: ModelOptions) -> None:
        if self.remote:
            self._progress("Connecting", None)
            opened = self.remote.open(options.model)
            self.close()
            self.current = opened
        elif not (self.current and self.current.reconfigure(options, self._progress)):
            # The old model serves on while the new one is checked and downloaded.
            loader = Loader(options, self._progress, self.reclaimable, defers_draft=True)
            self._stop_if_cancelled()  # the last moment at which that costs nothing
            self.close()
            self.current, self.loader = LocalGenerator(loader), loader
        self.options, self.recent = options, list(dict.fromkeys([self.current.model, *self.recent]))[:10]
        for notice in self.current.notices:
            log.warning("%s", notice)

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("Cancelled.")

    def _progress(self, activity: str, fraction: float | None) -> None:
        self._stop_if_cancelled()
        self.status = Status(True, activity, fraction)
        self._report(activity, fraction)
