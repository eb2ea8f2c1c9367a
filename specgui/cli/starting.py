"""How the first load and the page share a server's start, and what keeps it short."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from specgui.system.progress import READING_WEIGHTS, Report


class StartingTurns:
    """The load goes first, until it reports slow work. Only the reading of cached weights goes on while the page
    starts: other work may import, and two threads that import one package can each see it half made. Passes that
    were timed meanwhile would also seem slow."""

    def __init__(self, progress: Report) -> None:
        self._progress = progress
        self._load_is_slow, self._page_is_up = threading.Event(), threading.Event()

    def report(self, activity: str, fraction: float | None) -> None:
        """For the loading thread."""
        self._progress(activity, fraction)
        self._load_is_slow.set()
        if not activity.startswith(READING_WEIGHTS):
            self._page_is_up.wait()

    def wait_for(self, loading: threading.Thread) -> None:
        while loading.is_alive() and not self._load_is_slow.wait(0.05):
            pass

    @contextmanager
    def starting_page(self) -> Iterator[None]:
        gc.disable()  # collections would take a quarter of Gradio's import, and find little
        try:
            yield
        finally:
            gc.enable()
            self._page_is_up.set()
