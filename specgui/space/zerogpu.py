"""Generation on ZeroGPU, which lends a GPU to a forked process for a minute at a time.

The parent loads the weights, and checks and encodes each request. The child has none of the parent's
threads, so it starts an engine of its own over those weights.
"""

import itertools
import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import gradio as gr
import spaces

from specgui.backends.base import Backend
from specgui.engine.engine import Engine
from specgui.errors import NotReadyError, SpecguiError
from specgui.events import Event, Finished
from specgui.generator import Generator, Job
from specgui.loading import Loader
from specgui.pacing import Events
from specgui.runner import Runner
from specgui.settings import ModelOptions

LENT_SECONDS, MARGIN_SECONDS = 60, 8
FIXED = "On ZeroGPU, models are placed at start-up. Change the Space's variables, and restart it."
OUT_OF_TIME = "ZeroGPU lends its GPU for a minute at a time. Press Continue for more."


def suited(options: ModelOptions) -> ModelOptions:
    """ZeroGPU has no torch.compile."""
    return options.changed(compile=False, compile_prefill=False)


class ForkingGenerator(Generator):
    def _build(self, loader: Loader) -> Backend:
        # On this thread, since `spaces` intercepts CUDA only on the one that imported it.
        self._backends, self._has_runner = loader.build_backends(), False
        # A shared flag for each request: the child cannot see the parent's events.
        self._stops, self._turns = multiprocessing.RawArray("b", 1024), itertools.count()

        def in_child(job: Job, flag: int) -> Iterator[Event | SpecguiError]:
            yield from self._generate(job, flag)

        self._in_child = spaces.GPU(duration=LENT_SECONDS)(in_child)
        return self._backends[0]

    def close(self) -> None:
        self._stops[:] = [1] * len(self._stops)

    def _occupancy(self) -> tuple[int, int, int]:
        return 0, self._backends[0].capacity.slots, 0

    def _run(self, job: Job, cancel: threading.Event | None) -> Events:
        flag = next(self._turns) % len(self._stops)
        self._stops[flag] = 0
        try:
            with closing(self._in_child(job, flag)) as events:
                try:
                    for event in events:
                        if isinstance(event, SpecguiError):
                            raise event
                        self._stops[flag] |= bool(cancel and cancel.is_set())
                        yield event
                finally:
                    self._stops[flag] = 1
        except gr.Error as error:  # such as a visitor's GPU quota
            raise NotReadyError(f"ZeroGPU: {error.message}") from error

    def _generate(self, job: Job, flag: int) -> Iterator[Event | SpecguiError]:
        cancel, deadline, is_late = threading.Event(), time.monotonic() + LENT_SECONDS - MARGIN_SECONDS, False
        try:
            if not self._has_runner:  # a child may be kept for the next call, with its cache
                self._runner, self._has_runner = Runner(lambda: Engine(*self._backends)), True
            with closing(super()._run(job, cancel)) as events:
                for event in events:
                    is_late = is_late or time.monotonic() > deadline
                    if is_late or self._stops[flag]:
                        cancel.set()
                    if is_late and isinstance(event, Finished) and event.reason == "cancelled":
                        event = replace(event, reason="length", notices=(*event.notices, OUT_OF_TIME))
                    yield event
        except SpecguiError as error:
            yield error  # `spaces` would pass on only its class's name
