"""Runs jobs on an engine in this process."""

import queue
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path

from llguidance import LLTokenizer

from specgui.backends.base import Backend, HeadBackend
from specgui.engine.reply import Reply
from specgui.errors import CancelledError, SpecguiError
from specgui.events import Progress
from specgui.runtime.loading import Backends, Loader
from specgui.runtime.looking import stretches_of
from specgui.runtime.output import Job, OutputProcessor
from specgui.runtime.pacing import EventQueue, Events, paced
from specgui.runtime.runner import Runner
from specgui.sampling.sampler import Sampler
from specgui.system.memory import OUT_OF_MEMORY, is_out_of_memory
from specgui.system.progress import Report
from specgui.text.constraint import GrammarConstraint, start_matcher, token_trie
from specgui.text.picture_format import ROW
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
        self._encoder, self._closing = loader.sight and loader.sight.encoder, threading.Event()

    def run(self, job: Job, cancel: threading.Event | None) -> Events:
        prompt, settings, structure, target = job.prompt, job.settings, job.structure, self.target
        assert settings.seed is not None
        self._runner.require_room(settings.n)
        events: EventQueue = queue.SimpleQueue()
        replies, closed = [], threading.Event()
        namespace = job.tenant.cache_key if settings.cache_prompt else object()
        stops = Stops(settings.stop + prompt.stops, self._tokenizer.specials, structure.syntax.markers())
        matcher = start_matcher(self._trie, structure.grammar, structure.begun) if structure.grammar else None
        # Samplers and drafters go by the text alone. A picture's rows take the first token, which Gemma 4 pads with.
        text, ids = [token for token in prompt.ids if token != ROW], [max(0, token) for token in prompt.ids]
        for sample in range(settings.n):
            output = OutputProcessor(job, sample, self._tokenizer, stops, target, events)
            sampler = Sampler(settings, settings.seed, sample, text, target.config.vocabulary, job.sets)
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
            reply = Reply(ids, sampler, output, output.tally, job.ends, job.negative, prompt.pinned, namespace)
            reply.tenant, reply.cancel_signals = job.tenant.name, [closed, cancel] if cancel else [closed]
            reply.draft_prompt = job.draft_prompt
            replies.append(reply)
        if len(text) == len(ids):
            return paced(lambda: self._runner.submit(replies), events, settings, closed)
        looking = threading.Thread(target=self._look, args=(job, replies, namespace, events), name="specgui-pictures")
        return paced(looking.start, events, settings, closed)

    def _look(self, job: Job, replies: Sequence[Reply], namespace: Hashable, events: EventQueue) -> None:
        """Encodes the pictures, and then submits the replies. Meanwhile the engine goes on with others."""
        told: tuple[int, int] | None = None

        def tell(done: int, total: int) -> None:
            nonlocal told
            if replies[0].cancelled or self._closing.is_set() or not threading.main_thread().is_alive():
                raise CancelledError("Cancelled.")
            if told != (told := (done, total)):
                events.put(Progress(sample=0, computed=done, total=total, stage="pictures"))

        try:
            assert self._encoder
            stretches = stretches_of(job.prompt, self._encoder, namespace, tell)
            for reply in replies:
                reply.stretches = stretches
            self._runner.submit(replies)
        except CancelledError:
            for reply in replies:
                reply.listener.on_end("cancelled")
        except Exception as error:
            events.put(SpecguiError(OUT_OF_MEMORY) if is_out_of_memory(error) else error)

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
        self._closing.set()
        if self._encoder:
            self._encoder.close()
        self._runner.close()
