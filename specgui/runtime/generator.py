"""Messages and settings in, a Python generator of events out."""

import json
import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from specgui.backends.base import Backend
from specgui.engine.reply import SOLE_TENANT, Reply, Tenant
from specgui.errors import InputError, SpecguiError
from specgui.runtime.loading import Loader, open_adapters
from specgui.runtime.output import OutputProcessor
from specgui.runtime.pacing import EventQueue, Events, paced
from specgui.runtime.runner import Runner
from specgui.sampling.sampler import Sampler, TokenSets
from specgui.settings import ModelOptions, Settings
from specgui.system.progress import Report, report_nothing
from specgui.text import formats, prompts
from specgui.text.messages import clean, read_messages
from specgui.text.prompts import Prompt
from specgui.text.stream import Stops, TextStream, token_name

log = logging.getLogger(__name__)

NO_FORMAT = (
    "This model has no chat format, so it may not answer like an assistant. Try the Notebook, or raw completion."
)
NO_DRAFT = "No draft model is loaded, so nothing was guessed. Choose one, or set speculation to auto."


@dataclass(frozen=True)
class Job:
    """A request that has been checked and encoded."""

    prompt: Prompt
    settings: Settings
    known: bytes  # text that the reply will repeat
    sets: TokenSets
    ends: frozenset[int]
    negative: list[int] | None
    tenant: Tenant
    started: float


def load(model: str | Path | None = None, *, on_progress: Report = report_nothing, **options: Any) -> "Generator":
    """Load a model from a folder, a GGUF file or a Hugging Face id. `options` are the model flags, such as `draft`."""
    named = json.loads(json.dumps(options | {"model": model}, default=os.fspath))  # paths become text
    return Generator(Loader(ModelOptions.parse(named), on_progress))


class Generator:
    """A loaded model, made by `load`. Any number of threads may use it at once."""

    def __init__(self, loader: Loader) -> None:
        target = self._build(loader)
        self._target = loader.target
        self._tokenizer, self._vocabulary = loader.target.tokenizer, loader.target.config.vocabulary
        self._containing = lru_cache(8)(self._tokenizer.containing)
        self._target_model, self._options = loader.models[0], loader.options
        self._load_notices = tuple(loader.notices)
        self._use_format(loader.chat_format)
        self.model: str = loader.target.name
        self.draft: str | None = loader.draft_name
        self.adapters: tuple[str, ...] = loader.options.lora
        self.context: int = loader.context
        self.defaults: Settings = loader.defaults  # the model's own, for whatever a request leaves out
        self.device: str = target.device_type
        self.description: str = target.description

    @property
    def notices(self) -> tuple[str, ...]:
        return (*self._load_notices, *[NO_FORMAT] * self._format.is_guess)

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        settings: Settings | None = None,
        *,
        cancel: threading.Event | None = None,
        tenant: Tenant = SOLE_TENANT,
    ) -> Events:
        """Answer OpenAI-style messages. A last message from the assistant is continued.

        Bad input raises here, before anything is generated. Closing the result stops the reply.
        So does setting `cancel`, from any thread, and then the final figures still arrive.
        """
        started, settings = time.perf_counter(), (settings or Settings()).over(self.defaults)
        return self._start(self._chat_prompt(messages, settings), settings, cancel, tenant, started)

    def complete(
        self,
        text: str | Sequence[int],
        settings: Settings | None = None,
        *,
        cancel: threading.Event | None = None,
        tenant: Tenant = SOLE_TENANT,
    ) -> Events:
        """Continue plain text or token ids, with no chat format. A special token's spelling stands for the token.

        Otherwise like `chat`.
        """
        started, settings = time.perf_counter(), (settings or Settings()).over(self.defaults)
        prompt = prompts.raw_prompt(text, self._tokenizer, self._context_for(settings))
        self._require_known(prompt.ids)
        return self._start(self._with_bos_rule(prompt, settings), settings, cancel, tenant, started)

    def encode(
        self,
        given: str | Iterable[Mapping[str, Any]],
        settings: Settings | None = None,
        *,
        bos: bool = False,
        special_tokens: bool = False,
    ) -> list[int]:
        """The ids of plain text, or of the prompt that `chat` would make of messages.

        Without truncation, that may be longer than the context, so that it can be counted.
        In plain text, `special_tokens` makes a special token's spelling stand for that token.
        """
        settings, tokenizer = settings or Settings(), self._tokenizer
        if isinstance(given, str):
            ids = (tokenizer.encode_spelled if special_tokens else tokenizer.encode)(clean(given))
            return prompts.with_bos(ids, tokenizer) if bos else ids
        if settings.truncation == "auto":
            return self._chat_prompt(given, settings).ids
        return self._with_bos_rule(Prompt(self._format.encode(read_messages(given))), settings).ids

    def token_names(self, tokens: Sequence[int]) -> list[str]:
        """Each token on its own: its text, a special token's name, or `bytes:\\xe2` for part of a character."""
        names = {token: token_name(self._tokenizer.spelling(token)) for token in set(tokens)}
        return [names[token] for token in tokens]

    def decode(self, tokens: Iterable[int], *, special_tokens: bool = True) -> str:
        """Special tokens are spelled out, or else left out."""
        names = self._tokenizer.special_names if special_tokens else {}
        return b"".join(names.get(token) or self._tokenizer.piece(token) for token in tokens).decode(errors="replace")

    def use_adapters(self, *adapters: str | Path, on_progress: Report = report_nothing) -> None:
        """Replace the LoRA adapters, each given as NAME or NAME:SCALE. Replies in progress end."""
        entries = ModelOptions.parse({"lora": list(map(str, adapters))}).lora
        opened = open_adapters(entries, self._target_model, self._options, on_progress)
        self._runner.change(lambda engine: engine.target.adapt(opened, on_progress))
        self.adapters = entries

    def close(self) -> None:
        """End the replies in progress, and free the models."""
        self._runner.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build(self, loader: Loader) -> Backend:
        trace = Path(loader.options.profile) if loader.options.profile else None
        if trace and (trace.is_dir() or not trace.parent.is_dir()):
            raise SpecguiError(f"Cannot write a trace to {trace}. Name a file in a folder that exists.")
        self._runner = Runner(loader.build_backends, loader.report, trace)
        # Also at exit: a thread that is killed inside torch aborts the process.
        weakref.finalize(self, self._runner.close)
        return self._runner.engine.target

    def _occupancy(self) -> tuple[int, int, int]:
        """Replies in progress, the cache's slots, and how many of those are held."""
        engine = self._runner.engine
        return len(engine.replies), engine.pool.size, engine.pool.size - engine.pool.available

    def _use_format(self, chat_format: formats.ChatFormat) -> None:
        self._format, self._ends = chat_format, self._in_vocabulary(formats.end_tokens(self._target.facts, chat_format))

    def _require_known(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self._vocabulary:
                raise InputError(
                    f"There is no token {str(token)[:20]}. This model's ids go up to {self._vocabulary - 1}."
                )

    def _chat_prompt(self, messages: Iterable[Mapping[str, Any]], settings: Settings) -> Prompt:
        context = self._context_for(settings)
        room = min(settings.generate_window, settings.max_tokens or context, context // 2)
        reserve = room if settings.truncation == "auto" else None
        if reserve is None and isinstance(messages, Sized):
            prompts.refuse_flood(len(messages), context)
        prompt = prompts.chat_prompt(read_messages(messages), self._format, context, reserve)
        return self._with_bos_rule(replace(prompt, notices=(NO_FORMAT,) * self._format.is_guess), settings)

    def _with_bos_rule(self, prompt: Prompt, settings: Settings) -> Prompt:
        if settings.add_bos_token or prompt.ids[:1] != [self._tokenizer.bos]:
            return prompt
        return replace(prompt, ids=prompt.ids[1:], pinned=max(0, prompt.pinned - 1))

    def _context_for(self, settings: Settings) -> int:
        """Guidance needs two lanes, and each gets half."""
        return self.context if settings.cfg_scale == 1 else self.context // 2

    def _in_vocabulary(self, tokens: Iterable[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if token < self._vocabulary)

    def _start(
        self, prompt: Prompt, settings: Settings, cancel: threading.Event | None, tenant: Tenant, started: float
    ) -> Events:
        settings = settings.seeded()
        if self._options.verbose:
            log.info("Settings: %s", settings.model_dump_json(exclude={"negative_prompt", "stop"}))
        self._require_known([*settings.logit_bias, *settings.stop_token_ids])
        if not prompt.ids:
            raise InputError("The prompt is empty. Type something to continue.")
        if settings.speculation == "draft" and not self.draft:
            prompt = replace(prompt, notices=(*prompt.notices, NO_DRAFT))
        prompt, known, openers = self._heal(prompt, settings)
        sets = TokenSets(
            self._ends,
            self._in_vocabulary(self._containing(("\n",)) if settings.xtc_probability else ()),
            self._in_vocabulary(self._containing(settings.dry_sequence_breakers) if settings.dry_multiplier else ()),
            openers,
        )
        ends, negative = self._ends | frozenset(settings.stop_token_ids), self._negative_prompt(prompt, settings)
        return self._run(Job(prompt, settings, known, sets, ends, negative, tenant, started), cancel)

    def _run(self, job: Job, cancel: threading.Event | None) -> Events:
        prompt, settings = job.prompt, job.settings
        assert settings.seed is not None
        self._runner.require_room(settings.n)
        events: EventQueue = queue.SimpleQueue()
        replies, closed = [], threading.Event()
        namespace = job.tenant.cache_key if settings.cache_prompt else object()
        stops = Stops(settings.stop + prompt.stops, self._tokenizer.specials)
        for sample in range(settings.n):
            output = OutputProcessor(
                sample=sample,
                prompt=prompt,
                settings=settings,
                tokenizer=self._tokenizer,
                stream=TextStream(stops, job.known),
                end_tokens=job.ends,
                context=self.context,
                peak_memory=self._runner.engine.target.peak_memory,
                events=events,
                started=job.started,
            )
            sampler = Sampler(settings, settings.seed, sample, prompt.ids, self._vocabulary, job.sets)
            replies.append(
                Reply(
                    prompt.ids,
                    sampler,
                    output,
                    output.tally,
                    job.ends,
                    job.negative,
                    prompt.pinned,
                    namespace,
                    job.tenant.name,
                )
            )
            replies[-1].cancel_signals += [closed, cancel] if cancel else [closed]
        return paced(lambda: self._runner.submit(replies), events, settings, closed)

    def _heal(self, prompt: Prompt, settings: Settings) -> tuple[Prompt, bytes, frozenset[int] | None]:
        """The prompt to compute, text that the reply will repeat, and the tokens that it may start with."""
        last = self._tokenizer.piece(prompt.ids[-1])
        # A token that starts inside a character cannot be taken back without breaking that character.
        if not (settings.token_healing and last and len(prompt.ids) > 1) or 0x80 <= last[0] < 0xC0:
            return prompt, b" " * (prompt.opens_turn and self._tokenizer.adds_space), None
        openers = (token for token, piece in enumerate(self._tokenizer.pieces) if piece.startswith(last))
        return replace(prompt, ids=prompt.ids[:-1]), last, self._in_vocabulary(openers)

    def _negative_prompt(self, prompt: Prompt, settings: Settings) -> list[int] | None:
        if settings.cfg_scale == 1:
            return None
        try:
            ids = prompts.raw_prompt(settings.negative_prompt, self._tokenizer, self._context_for(settings)).ids
        except InputError as error:
            raise InputError("negative_prompt is longer than half the context. Shorten it.") from error
        # A model that starts raw text with nothing still needs one token to go on.
        return ids or [prompt.ids[0] if self._format.bos is None else self._format.bos]
