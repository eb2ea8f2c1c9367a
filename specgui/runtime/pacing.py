"""Hands a request's events from the thread that makes them to whoever iterates, no more often than was asked."""

import queue
import threading
import time
from collections.abc import Callable, Generator

from specgui.events import Event, Finished, Text
from specgui.settings import Settings

Events = Generator[Event, None, None]
EventQueue = queue.SimpleQueue[Event | Exception]
REST_OF_PASS_SECONDS = 0.02


def paced(start: Callable[[], None], events: EventQueue, settings: Settings, closed: threading.Event) -> Events:
    """`start` is called at the first step, and `closed` is set however the iteration ends."""
    unfinished, due = settings.n, 0.0
    try:
        start()
        while unfinished:
            batch = [events.get()]
            while isinstance(batch[-1], Text) or not events.empty():
                try:
                    batch.append(events.get(timeout=max(_patience(batch[-1]), due - time.perf_counter())))
                except queue.Empty:
                    break
            for event in _joined(batch):
                if isinstance(event, Exception):
                    raise event
                unfinished -= isinstance(event, Finished)
                if isinstance(event, Text):
                    due = time.perf_counter() + settings.stream_interval
                yield event
    finally:
        closed.set()  # must not block: a web server may close us on its event loop


def _patience(last: Event | Exception) -> float:
    """After an accepted guess, more of its pass is on the way. Sending it all as one takes less time from the next."""
    guessed = isinstance(last, Text) and last.tokens and last.tokens[-1].origin != "target"
    return REST_OF_PASS_SECONDS if guessed else 0


def _joined(events: list[Event | Exception]) -> list[Event | Exception]:
    """One `Text` for each sample, in the place of its first."""
    joined: list[Event | Exception] = []
    texts: dict[int, list[Text]] = {}
    for event in events:
        if isinstance(event, Text):
            texts.setdefault(event.sample, []).append(event)
        if not isinstance(event, Text) or len(texts[event.sample]) == 1:
            joined.append(event)
    for index, event in enumerate(joined):
        if isinstance(event, Text):
            parts = texts[event.sample]
            joined[index] = Text.joined(parts)
    return joined
