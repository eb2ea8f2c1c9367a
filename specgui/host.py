"""Holds the model that a server's fronts share, and swaps it."""

import logging
import threading
from dataclasses import dataclass

from specgui.errors import NotReadyError, SpecguiError
from specgui.generator import Generator
from specgui.loading import Loader
from specgui.progress import Report, report_nothing
from specgui.settings import ModelOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    loading: bool = True
    activity: str = "Starting"
    fraction: float | None = None
    error: str | None = None  # of the latest load


class ModelHost:
    def __init__(self, options: ModelOptions, report: Report = report_nothing) -> None:
        self.options = options  # of the model that is loaded
        self.wanted = options  # of the latest attempt
        self.status = Status()
        self.current: Generator | None = None
        self._report = report
        self._memory = 0
        self._lock = threading.Lock()

    def generator(self) -> Generator:
        if current := self.current:
            return current
        if self.status.loading:
            raise NotReadyError(f"The model is still loading ({self.status.activity}). Try again when it is ready.")
        raise NotReadyError(f"No model is loaded. {self.status.error}")

    def start_loading(self, options: ModelOptions) -> threading.Thread:
        """Watch `status` for the outcome."""
        if not self._lock.acquire(blocking=False):
            raise NotReadyError("Another model is loading. Wait for it to finish.")
        self.status, self.wanted = Status(), options
        thread = threading.Thread(target=self._load, args=(options,), name="specgui-load", daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        current, self.current = self.current, None
        if current:
            current.close()

    def _load(self, options: ModelOptions) -> None:
        had_one, error = self.current is not None, self._try(options)
        if error and had_one and not self.current:
            self._try(self.options)
        self.status = Status(loading=False, error=error)
        self._lock.release()

    def _try(self, options: ModelOptions) -> str | None:
        try:
            # The old model serves on while the new one is checked and downloaded.
            loader = Loader(options, self._progress, reclaimable=self._memory if self.current else 0)
            self.close()
            self.current, self.options, self._memory = Generator(loader), options, loader.memory
        except SpecguiError as error:
            log.error("%s", error)
            return str(error)
        except Exception as error:
            log.exception("Loading failed")
            return f"Loading failed ({type(error).__name__}: {error}). The log has the details; try another model."
        for notice in self.current.notices:
            log.warning("%s", notice)
        return None

    def _progress(self, activity: str, fraction: float | None) -> None:
        self.status = Status(True, activity, fraction)
        self._report(activity, fraction)


def draft_alone(options: ModelOptions, generator: Generator, report: Report = report_nothing) -> Generator:
    """Load a generator's draft as a model in its own right, for comparison."""
    if not generator.draft:
        raise SpecguiError("No draft model is loaded. Choose one first.")
    is_self = generator.draft == "self"
    quantize = options.draft_quantize
    if quantize == "auto" and (is_self or "kernels" in generator.description):
        quantize = "int4" if is_self else "int6"
    alone = options.changed(
        model=generator.model if is_self else generator.draft,
        draft="none",
        quantize=quantize,
        draft_quantize="auto",
        context=generator.context,
        rope_scale=options.draft_rope_scale,
        rope_alpha=options.draft_rope_alpha,
        trained_context=None,
        cache_tokens=None,
        profile=None,
    )
    return Generator(Loader(alone, report))
