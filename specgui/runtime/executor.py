"""Runs jobs on an engine in this process."""

import queue
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from llguidance import LLTokenizer

from specgui.backends.base import Backend, HeadBackend
from specgui.engine.reply import Reply
from specgui.errors import SpecguiError
from specgui.runtime.loading import Backends, Loader
from specgui.runtime.output import Job, OutputProcessor
from specgui.runtime.pacing import EventQueue, Events, paced
from specgui.runtime.runner import Runner
from specgui.sampling.sampler import Sampler
from specgui.system.progress import Report
from specgui.text.constraint import GrammarConstraint, start_matcher, token_trie
from specgui.text.stream import Stops


class Executor:
    def __init__(self, loader: Loader, built: Backends | None = None) -> None:
        """It builds the loader's back ends, unless they are `built` already."""
        trace = Path(loader.options.profile) if loader.options.profile else None
        if trace and (trace.is_dir() or not trace.parent.is_dir()):
            raise SpecguiError(f"Cannot write a trace to {trace}. Name a file in a folder that exists.")
        self._runner = Runner(lambda: built or loader.build_backends(), loader.translator(), loader.report, trace)
        # Also at exit: a thread that is killed inside torch aborts the process.
        weakref.finalize(self, self._runner.close)
        self.target, self._tokenizer = self._runner.engine.target, loader.target.tokenizer

    def run(self, job: Job, cancel: threading.Event | None) -> Events:
        prompt, settings, structure, target = job.prompt, job.settings, job.structure, self.target
        assert settings.seed is not None
        self._runner.require_room(settings.n)
        events: EventQueue = queue.SimpleQueue()
        replies, closed = [], threading.Event()
        namespace = job.tenant.cache_key if settings.cache_prompt else object()
        stops = Stops(settings.stop + prompt.stops, self._tokenizer.specials, structure.syntax.markers())
        matcher = start_matcher(self._trie, structure.grammar, structure.begun) if structure.grammar else None
        for sample in range(settings.n):
            output = OutputProcessor(job, sample, self._tokenizer, stops, target, events)
            sampler = Sampler(settings, settings.seed, sample, prompt.ids, target.config.vocabulary, job.sets)
            if matcher:
                sampler.constraint = output.constraint = GrammarConstraint(
                    matcher.deep_copy(),
                    output.parser,
                    job.ends,
                    target.config.vocabulary,
                    self._tokenizer.encode_bytes,
                    structure.budget,
                    structure.closing,
                )
            reply = Reply(prompt.ids, sampler, output, output.tally, job.ends, job.negative, prompt.pinned, namespace)
            reply.tenant, reply.cancel_signals = job.tenant.name, [closed, cancel] if cancel else [closed]
            reply.draft_prompt = job.draft_prompt
            replies.append(reply)
        return paced(lambda: self._runner.submit(replies), events, settings, closed)

    @cached_property
    def _trie(self) -> LLTokenizer:
        return token_trie(self._tokenizer, self.target.config.vocabulary)

    def change(self, action: Callable[[Backend], None]) -> None:
        self._runner.change(lambda engine: action(engine.target))

    def add_draft(self, build: Callable[[Report], Backend | HeadBackend]) -> None:
        self._runner.add_draft(build)

    def occupancy(self) -> tuple[int, int, int]:
        engine = self._runner.engine
        return len(engine.replies), engine.pool.size, engine.pool.size - engine.pool.available

    def close(self) -> None:
        self._runner.close()
