"""The generator for a model on this machine. It checks and encodes each request, and hands it to an executor."""

import json
import logging
import os
import time
from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from threading import Event, Thread
from typing import Any

from specgui.engine.reply import Tenant
from specgui.errors import CancelledError, InputError
from specgui.runtime.executor import Executor
from specgui.runtime.generator import Generator
from specgui.runtime.loading import NO_DRAFT, Loader, open_adapters
from specgui.runtime.output import Job
from specgui.runtime.pacing import Events
from specgui.runtime.structure import Structures, extras_of, with_schema_shown
from specgui.sampling.sampler import TokenSets
from specgui.settings import ModelOptions, Settings
from specgui.system.progress import Report, report_nothing
from specgui.text import formats, prompts
from specgui.text.chat_format import Extras
from specgui.text.messages import Message, Messages, clean, read_messages
from specgui.text.picture_format import ROW, pictures_in, without_pictures
from specgui.text.pictures import Picture
from specgui.text.prompts import Prompt
from specgui.text.stream import token_name

log = logging.getLogger(__name__)

NO_FORMAT = (
    "This model has no chat format, so it may not answer like an assistant. Try the Notebook, or raw completion."
)
USERS_TEXT = set("negative_prompt stop chat_template_kwargs response_format regex choice grammar tools".split())
NO_PLACE_FOR_PICTURES = "This chat format has no place for a picture. Use the model's own template."
NOT_GUESSED = "No draft model is loaded, so nothing was guessed. Choose one, or set speculation to auto."


def load(model: str | Path | None = None, *, on_progress: Report = report_nothing, **options: Any) -> Generator:
    """Load a model from a folder, a GGUF file or a Hugging Face id. `options` are the model flags, such as `draft`."""
    named = json.loads(json.dumps(options | {"model": model}, default=os.fspath))  # paths become text
    return LocalGenerator(Loader(ModelOptions.parse(named), on_progress))


class LocalGenerator(Generator):
    def __init__(self, loader: Loader, executor: Executor | None = None) -> None:
        self._executor = executor or Executor(loader)
        self._target, self._tokenizer = loader.target, loader.target.tokenizer
        self._containing = lru_cache(8)(self._tokenizer.containing)
        self._target_model, self._options, self._load_notices = loader.models[0], loader.options, tuple(loader.notices)
        self.model, self.draft, self.adapters = loader.target.name, loader.draft_name, loader.options.lora
        self.context, self.vocabulary, self.defaults = loader.context, loader.target.config.vocabulary, loader.defaults
        self.device, self.description = self._executor.target.device_type, self._executor.target.description
        self._structures, self._sight, self._why_model_is_blind = Structures(), loader.sight, loader.why_blind
        self._use_format(loader.chat_format)
        self._draft_format, self._closed = loader.draft_format, Event()
        if loader.is_draft_deferred:
            self.draft, self.awaited_draft = None, loader.draft_name
            Thread(target=self._await_draft, args=(loader,), name="specgui-draft", daemon=True).start()

    def encode(
        self,
        given: str | Messages,
        settings: Settings | None = None,
        *,
        bos: bool = False,
        special_tokens: bool = False,
    ) -> list[int]:
        settings, tokenizer = settings or Settings(), self._tokenizer
        if isinstance(given, str):
            ids = (tokenizer.encode_spelled if special_tokens else tokenizer.encode)(clean(given))
            return prompts.with_bos(ids, tokenizer) if bos else ids
        if settings.truncation == "auto":
            ids = self._chat_prompt(given, settings).ids
        else:
            messages = with_schema_shown(read_messages(given), settings, tokenizer, self.context)[0]
            extras = self._extras(messages, settings)
            ids = self._with_bos_rule(
                Prompt(self._format.suited_to(messages, extras).encode(messages, extras)), settings
            ).ids
        return [self._sight.row_id if token == ROW else token for token in ids] if self._sight else ids

    def picture_tokens(self, picture: Picture) -> int | None:
        if not self._sight:
            return None
        spelling, layout = self._sight.format, self._sight.format.layout(picture)
        framed = spelling.framed.replace(spelling.marker, layout.text)
        return len(spelling.with_rows(self._tokenizer.encode_spelled(framed), [picture]))

    def check(self, settings: Settings) -> None:
        if settings.formats:
            self._structures.check(self._without_own_stops(settings))

    def token_names(self, tokens: Sequence[int]) -> list[str]:
        names = {token: token_name(self._tokenizer.spelling(token)) for token in set(tokens)}
        return [names[token] for token in tokens]

    def decode(self, tokens: Iterable[int], *, special_tokens: bool = True) -> str:
        names = self._tokenizer.special_names if special_tokens else {}
        return b"".join(names.get(token) or self._tokenizer.piece(token) for token in tokens).decode(errors="replace")

    def use_adapters(self, *adapters: str | Path, on_progress: Report = report_nothing) -> None:
        entries = ModelOptions.parse({"lora": list(map(str, adapters))}).lora
        opened = open_adapters(entries, self._target_model, self._options, on_progress)
        self._executor.change(lambda target: target.adapt(opened, on_progress))
        self.adapters = entries

    def reconfigure(self, options: ModelOptions, report: Report) -> bool:
        changed = {name for name, value in options if value != getattr(self._options, name)}
        if not changed or not changed <= {"lora", "chat_format"}:
            return False
        chat_format = formats.load_format(self._target.facts, self._tokenizer, options.chat_format)
        if options.lora != self.adapters:
            self.use_adapters(*options.lora, on_progress=report)
        self._use_format(chat_format)
        self._options = options
        return True

    def occupancy(self) -> tuple[int, int, int]:
        return self._executor.occupancy()

    def close(self) -> None:
        self._closed.set()
        self._executor.close()

    def _await_draft(self, loader: Loader) -> None:
        def stop_if_closed(activity: str, fraction: float | None) -> None:
            if self._closed.is_set():
                raise CancelledError("Cancelled.")

        try:
            log.info("Downloading the draft %s. The model answers meanwhile.", self.awaited_draft)
            loader.fetch_draft(stop_if_closed)
            self._executor.add_draft(loader.build_draft)
            self.draft = self.awaited_draft
        except Exception as error:  # whatever went wrong, the model still answers
            if not self._closed.is_set():
                loader.notices.append(f"{NO_DRAFT} {error}")
                log.warning("%s", loader.notices[-1])
        finally:
            self._load_notices = tuple(loader.notices)
            self.notices, self.awaited_draft = self._load_notices + self._format_notices, None

    def _draft_prompt(self, prompt: Prompt, settings: Settings) -> list[int] | None:
        if self._draft_format and prompt.messages and settings.speculation in ("auto", "draft"):
            with suppress(InputError):  # if its template refuses the chat, it reads the model's prompt as text
                return self._draft_format.encode(
                    without_pictures(prompt.messages), extras_of(settings, self._draft_format)
                )
        return None

    def _use_format(self, chat_format: formats.ChatFormat) -> None:
        self._format, self._ends = chat_format, self._in_vocabulary(formats.end_tokens(self._target.facts, chat_format))
        self.thinks_by_default = chat_format.thinks_by_default
        self.why_blind = self._why_model_is_blind or ("" if chat_format.takes_pictures else NO_PLACE_FOR_PICTURES)
        self._format_notices = (NO_FORMAT,) if chat_format.is_guess else ()
        self.notices = self._load_notices + self._format_notices

    def _chat_prompt(self, messages: Messages, settings: Settings) -> Prompt:
        context = self._context_for(settings)
        reserve = prompts.room_for_reply(settings, context) if settings.truncation == "auto" else None
        if reserve is None and isinstance(messages, Sized):
            prompts.refuse_flood(len(messages), context)
        read, notices = with_schema_shown(read_messages(messages), settings, self._tokenizer, self.context)
        extras = self._extras(read, settings)
        prompt = prompts.chat_prompt(read, self._format.suited_to(read, extras), context, reserve, extras)
        return self._with_bos_rule(replace(prompt, notices=self._format_notices + notices), settings)

    def _extras(self, messages: Sequence[Message], settings: Settings) -> Extras:
        if self.why_blind and pictures_in(messages):
            raise InputError(self.why_blind)
        if any(message.pictures for message in messages if message.role not in ("user", "tool")):
            raise InputError("Only a user's message or a tool's result can hold a picture. Move it to one.")
        return extras_of(settings, self._format, self._sight.format if self._sight else None)

    def _raw_prompt(self, text: str | Sequence[int], settings: Settings) -> Prompt:
        prompt = prompts.raw_prompt(text, self._tokenizer, self._context_for(settings))
        prompts.require_known(prompt.ids, self.vocabulary)
        return self._with_bos_rule(prompt, settings)

    def _with_bos_rule(self, prompt: Prompt, settings: Settings) -> Prompt:
        if settings.add_bos_token or prompt.ids[:1] != [self._tokenizer.bos]:
            return prompt
        return replace(prompt, ids=prompt.ids[1:], pinned=max(0, prompt.pinned - 1))

    def _context_for(self, settings: Settings) -> int:
        return prompts.context_for(settings, self.context)

    def _in_vocabulary(self, tokens: Iterable[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if token < self.vocabulary)

    def _generate(self, given: Any, is_chat: bool, settings: Settings, cancel: Event | None, tenant: Tenant) -> Events:
        started, settings = time.perf_counter(), settings.over(self.defaults).seeded()
        settings = self._without_own_stops(settings)
        prompt = self._chat_prompt(given, settings) if is_chat else self._raw_prompt(given, settings)
        if self._options.verbose:
            log.info("Settings: %s", settings.model_dump_json(exclude=USERS_TEXT))
        prompts.require_known([*settings.logit_bias, *settings.stop_token_ids], self.vocabulary)
        if not prompt.ids:
            raise InputError("The prompt is empty. Type something to continue.")
        if settings.speculation == "draft" and not self.draft:
            prompt = replace(prompt, notices=(*prompt.notices, NOT_GUESSED))
        chat_format = self._format.suited_to(prompt.messages, extras_of(settings, self._format))
        structure = self._structures.of(settings, prompt, chat_format)
        prompt = replace(prompt, notices=prompt.notices + structure.notices)
        # A healed reply would repeat text that the grammar has seen already.
        prompt, known, openers = self._heal(prompt, settings.token_healing and not structure.grammar)
        sets = TokenSets(
            self._ends,
            self._in_vocabulary(self._containing(("\n",)) if settings.xtc_probability else ()),
            self._in_vocabulary(self._containing(settings.dry_sequence_breakers) if settings.dry_multiplier else ()),
            openers,
        )
        after_calls = (self._tokenizer.specials.get(form.end_token) for form in structure.syntax.forms)
        ends = self._ends | self._in_vocabulary(filter(None, after_calls)) | frozenset(settings.stop_token_ids)
        negative, draft_prompt = self._negative_prompt(prompt, settings), self._draft_prompt(prompt, settings)
        job = Job(prompt, settings, known, sets, ends, negative, tenant, started, draft_prompt, structure)
        return self._executor.run(job, cancel)

    def _without_own_stops(self, settings: Settings) -> Settings:
        """A format is refused beside the caller's stop strings. The model's own give way to it."""
        return settings.changed(stop=()) if settings.formats and settings.stop == self.defaults.stop else settings

    def _heal(self, prompt: Prompt, is_wanted: bool) -> tuple[Prompt, bytes, frozenset[int] | None]:
        """The prompt to compute, text that the reply will repeat, and the tokens that it may start with."""
        last = self._tokenizer.piece(prompt.ids[-1])
        # A token that starts inside a character cannot be taken back without breaking that character.
        if not (is_wanted and last and len(prompt.ids) > 1) or 0x80 <= last[0] < 0xC0:
            return prompt, b" " if prompt.opens_turn and self._tokenizer.adds_space else b"", None
        openers = (token for token, piece in enumerate(self._tokenizer.pieces) if piece.startswith(last))
        return replace(prompt, ids=prompt.ids[:-1]), last, self._in_vocabulary(openers)

    def _negative_prompt(self, prompt: Prompt, settings: Settings) -> list[int] | None:
        if settings.cfg_scale == 1:
            return None
        if self._target_model.capacity.decode_rows < 2:
            raise InputError("Guidance needs two sequences at once, and this model runs one. Set cfg_scale to 1.")
        try:
            ids = prompts.raw_prompt(settings.negative_prompt, self._tokenizer, self._context_for(settings)).ids
        except InputError as error:
            raise InputError("negative_prompt is longer than half the context. Shorten it.") from error
        # A model that starts raw text with nothing still needs one token to go on.
        return ids or [prompt.ids[0] if self._format.bos is None else self._format.bos]
