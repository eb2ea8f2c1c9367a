"""Generation on ZeroGPU, which lends a GPU to a forked process for a minute at a time.

The parent loads the weights, and checks and encodes each request. The child has none of the parent's
threads, so it starts an engine of its own over those weights.
"""

import itertools
import math
import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import gradio as gr
import spaces

from specgui.errors import NotReadyError, SpecguiError
from specgui.events import Event, Finished, Stats
from specgui.runtime.executor import Executor
from specgui.runtime.loading import Loader
from specgui.runtime.output import Job
from specgui.runtime.pacing import Events
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing
from specgui.text.picture_format import ROW

# A call is refused if it asks for more time than the visitor has left that day, so each asks only for what it needs.
MOST_SECONDS, STARTING_SECONDS, MARGIN_SECONDS = 60, 10, 5
PROMPT_RATE, FIRST_REPLY_RATE = 2000, 20  # cautious, in tokens a second; the second only until a reply is timed
TOWER_SECONDS = 15  # a guess: a fresh child loads the vision tower, and encodes every picture of the chat
FIXED = "On ZeroGPU, models are placed at start-up. Change the Space's variables, and restart it."
OUT_OF_TIME = "The time for which ZeroGPU lent its GPU ran out. Press Continue for more."


def suited(options: ModelOptions) -> ModelOptions:
    """ZeroGPU has no torch.compile."""
    return options.changed(compile=False, compile_prefill=False)


class ForkingExecutor(Executor):
    def __init__(self, loader: Loader) -> None:
        # On this thread, since `spaces` intercepts CUDA only on the one that imported it.
        self._loader, self._backends = loader, loader.build_backends()
        self.target, loader.report = self._backends[0], report_nothing
        self._in_this_child: Executor | None = None
        # A shared flag for each request: the child cannot see the parent's events.
        self._stops, self._turns = multiprocessing.RawArray("b", 1024), itertools.count()
        self._reply_rate: float = FIRST_REPLY_RATE

        def in_child(job: Job, flag: int, seconds: int) -> Iterator[Event | SpecguiError]:
            yield from self._generate(job, flag, seconds)

        self._in_child = spaces.GPU(duration=lambda job, flag, seconds: seconds)(in_child)

    def close(self) -> None:
        self._stops[:] = [1] * len(self._stops)

    def occupancy(self) -> tuple[int, int, int]:
        return 0, self.target.capacity.slots, 0

    def _seconds_for(self, job: Job) -> int:
        reading = len(job.prompt.ids) / PROMPT_RATE + (TOWER_SECONDS if ROW in job.prompt.ids else 0)
        writing = (job.settings.max_tokens or self._loader.context) / self._reply_rate
        return min(MOST_SECONDS, math.ceil(STARTING_SECONDS + reading + writing + MARGIN_SECONDS))

    def _learn_rate(self, stats: Stats) -> None:
        """Of passes, not tokens: in the next reply every guess may be wrong."""
        if (passes := sum(stats.accepted_lengths.values())) >= 16:
            self._reply_rate = 0.8 * stats.tokens_per_second * passes / stats.completion_tokens

    def run(self, job: Job, cancel: threading.Event | None) -> Events:
        flag = next(self._turns) % len(self._stops)
        self._stops[flag] = 0
        try:
            with closing(self._in_child(job, flag, self._seconds_for(job))) as events:
                try:
                    for event in events:
                        if isinstance(event, SpecguiError):
                            raise event
                        if isinstance(event, Finished):
                            self._learn_rate(event.stats)
                        self._stops[flag] |= bool(cancel and cancel.is_set())
                        yield event
                finally:
                    self._stops[flag] = 1
        except gr.Error as error:  # such as a visitor's GPU quota
            raise NotReadyError(f"ZeroGPU: {error.message}") from error

    def _generate(self, job: Job, flag: int, seconds: int) -> Iterator[Event | SpecguiError]:
        cancel, deadline, is_late = threading.Event(), time.monotonic() + seconds - MARGIN_SECONDS, False
        try:
            # A child may be kept for the next call, with its cache.
            self._in_this_child = self._in_this_child or Executor(self._loader, self._backends)
            with closing(self._in_this_child.run(job, cancel)) as events:
                for event in events:
                    is_late = is_late or time.monotonic() > deadline
                    if is_late or self._stops[flag]:
                        cancel.set()
                    if is_late and isinstance(event, Finished) and event.reason == "cancelled":
                        event = replace(event, reason="length", notices=(*event.notices, OUT_OF_TIME))
                    yield event
        except SpecguiError as error:
            yield error  # `spaces` would pass on only its class's name
