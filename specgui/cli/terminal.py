"""Logs and progress, on standard error."""

import logging
import sys
import time

from specgui.events import Finished, Progress
from specgui.runtime.countdown import ACTIVITIES, Countdown


def _line_eraser() -> str:
    return "\r\x1b[K" if sys.stderr.isatty() else ""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(_line_eraser() + self.format(record), file=sys.stderr, flush=True)


def start_logging() -> None:
    log = logging.getLogger("specgui")
    if not log.handlers:
        log.addHandler(_Handler())
        log.setLevel(logging.INFO)


class ProgressLine:
    """A `Report`. On a terminal it redraws one line; in a log it writes one for each fifth."""

    def __init__(self) -> None:
        self._shown: tuple[str, int | None] | None = None
        self._countdown = Countdown()

    def __call__(self, activity: str, fraction: float | None, time_left: str = "") -> None:
        step = 1 if sys.stderr.isatty() else 20
        percent = None if fraction is None else int(100 * fraction) // step * step
        if (activity, percent) == self._shown:
            return
        self._shown = activity, percent
        text = activity if percent is None else f"{activity} {percent}%"
        text += time_left and f", {time_left}"
        print(f"\r\x1b[K{text}" if sys.stderr.isatty() else f"{text}\n", end="", file=sys.stderr, flush=True)

    def follow_prompt(self, event: Progress) -> None:
        self._countdown.add(event, time.monotonic())
        self(ACTIVITIES[event.stage], event.computed / event.total, str(self._countdown))

    def clear(self) -> None:
        print(_line_eraser(), end="", file=sys.stderr, flush=True)


def describe_end(end: Finished) -> str:
    stats, notices = end.stats, "".join(f" {notice}" for notice in end.notices)
    drafts = f", {stats.accepted} of {stats.drafted} guesses accepted" if stats.drafted else ""
    return (
        f"{stats.completion_tokens} tokens at {stats.tokens_per_second:.1f} tokens/s, "
        f"first after {stats.time_to_first_token:.2f} s{drafts}, {stats.bytes_per_second / 1e9:.1f} GB/s, "
        f"peak memory {stats.peak_memory / 1e9:.2f} GB, seed {stats.seed}.{notices}"
    )
