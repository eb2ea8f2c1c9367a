"""From options to back ends. Whatever can be refused is refused before weights are fetched or loaded."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from specgui.backends import choice
from specgui.backends.base import Backend, HeadBackend
from specgui.backends.executorch.factory import ExecuTorchFactory
from specgui.backends.factory import HeadModel, Model
from specgui.errors import CancelledError, SpecguiError
from specgui.model import catalog, hub
from specgui.model.formats.stored import Stored
from specgui.model.generation_defaults import read_defaults
from specgui.model.heads.mtp import MTP, Mtp
from specgui.model.heads.registry import read_head
from specgui.model.lora import Adapters
from specgui.runtime import sanity, sizing
from specgui.runtime.files import SIBLING, STRANGER, Files, HeadFiles
from specgui.runtime.sight import Sight, find_sight
from specgui.settings import ModelOptions
from specgui.speculation.translation import Translator
from specgui.system.memory import TooLittleMemoryError
from specgui.system.progress import Report
from specgui.text import formats
from specgui.text.tokenizer import is_same_vocabulary

log = logging.getLogger(__name__)

PREPARING = "Preparing the kernels"
NO_DRAFT = "Running without a draft model."
LOOKUP_SECONDS = 15  # for which a load waits on the hub, for drafts that nobody asked for
DRAFT_CONTEXT = 2048  # the draft reads only part of a longer chat

Backends = tuple[Backend, Backend | HeadBackend | None]  # the target's, and the draft's
Found = TypeVar("Found", bound=Files | HeadFiles)


def open_adapters(entries: Sequence[str], model: Model, options: ModelOptions, report: Report) -> Adapters | None:
    if not entries:
        return None
    if model.stored.format == "ExecuTorch":
        raise SpecguiError("A .pte file takes no adapter. Merge it into the model with peft, and export that.")
    adapters = Adapters(entries, model.config, report)
    if model.stored.format != "export" and options.backend != "transformers":  # those refuse any adapter
        adapters.require_same_head(model.source)
    return adapters


class Loader:
    """Constructing it checks the options and fetches the files; `build_backends` takes the memory."""

    def __init__(
        self,
        options: ModelOptions,
        report: Report,
        reclaimable: int = 0,
        chats: int = sizing.CHATS,
        defers_draft: bool = False,
    ) -> None:
        """`reclaimable` is memory that will be freed before `build_backends`. `chats` may run at once.

        With `defers_draft`, the weights of a draft that `auto` has chosen are left for `fetch_draft`.
        """
        self.options, self.report, self._reclaimable = options, report, reclaimable
        self.draft: Files | HeadFiles | None = None
        self.draft_kind = ""
        self.draft_format: formats.ChatFormat | None = None  # of a draft with another tokenizer
        self.is_draft_deferred = False
        self.sight: Sight | None = None
        self.quantize = options.quantize
        if not choice.is_quick(options):
            report(PREPARING, None)
        self.factory = choice.choose(options)
        tokenizer = options.tokenizer and hub.find_extra(
            options.tokenizer, "a tokenizer's file or folder", hub.TOKENIZER_FILES, hub.TOKENIZER_FILES[:2], report
        )
        name = options.model or self.factory.default_model()
        if (stored := hub.find_model(name, report)).format == "ExecuTorch":
            self.factory = ExecuTorchFactory(options)
        self.notices = self.factory.notices
        self.target = self._read(name, stored, tokenizer or None)
        self.chat_format = formats.load_format(self.target.facts, self.target.tokenizer, options.chat_format)
        if options.lora:  # so that a wrong one is refused before the model's weights are fetched
            Adapters(options.lora, self.target.config, report)
        self.defaults, faults = read_defaults(self.target.stored)
        self.notices += faults
        self.context = sizing.least_context(options, self.target.config)
        self._size(options.cache_tokens or self.context)
        self._choose_precision()
        was_whole, self.target = stored.is_whole, self._fetched(self.target, report)
        self.why_blind = self._find_sight()
        self._size(options.cache_tokens or self.context)
        if not was_whole and stored.scheme:  # its config gave only the usual width of its matrices
            self._choose_precision()
        self.factory.check_weights(self.models[0])
        self.adapters = open_adapters(options.lora, self.models[0], options, report)
        if options.draft == "auto" and self.factory.takes_drafts:
            self._choose_draft(defers_draft)
        elif options.draft not in ("auto", "none"):
            self._add_draft(options.draft, report, defers=False)
        self._grow(chats)
        self.memory = sum(map(self.factory.memory_needed, self.models))

    @property
    def draft_name(self) -> str | None:
        if self.options.draft == "self":
            return "self"
        return self.draft.name if self.draft else None

    def build_backends(self) -> Backends:
        started = time.perf_counter()
        with ExitStack() as on_failure:
            target = self._build(self.models[0], self.target, self.report)
            on_failure.callback(target.close)
            if self.adapters:
                target.adapt(self.adapters, self.report)
            draft = self.build_draft(self.report) if self.draft and not self.is_draft_deferred else None
            on_failure.pop_all()
        log.info("Loaded %s (%s) in %.1f s", self.target.name, target.description, time.perf_counter() - started)
        return target, draft

    def fetch_draft(self, report: Report) -> None:
        assert self.draft
        self.draft = self._fetched(self.draft, report)
        self._size(self.models[0].capacity.cache_tokens)
        self.factory.check_weights(self.models[1])

    def build_draft(self, report: Report) -> Backend | HeadBackend:
        if isinstance(model := self.models[1], HeadModel):
            return self.factory.build_head(model, _naming(model, report))
        assert isinstance(self.draft, Files)
        return self._build(model, self.draft, report)

    def translator(self) -> Translator | None:
        if not (self.draft_format and isinstance(self.draft, Files)):
            return None
        return Translator(self.target.vocabulary(self.chat_format), self.draft.vocabulary(self.draft_format))

    def draft_alone(self) -> ModelOptions | None:
        """The options that load the draft as a model in its own right, for comparison. A head is not one."""
        if not isinstance(self.draft, Files):
            return None
        options, draft = self.options, self.models[1]
        shared = options.model_dump(include={"device", "backend", "dtype", "threads", "kernels", "trust_export"})
        quantize = "auto" if draft.stored.format == "export" else self.factory.quantization(draft)
        context = options.context or min(self.context, int(draft.config.plain_context * options.draft_rope_scale))
        own = {"model": draft.name, "draft": "none", "quantize": quantize, "context": context, "cache_tokens": context}
        own["tokenizer"] = options.tokenizer if self.draft_name == "self" else None
        stretch = {"rope_scale": options.draft_rope_scale, "rope_alpha": options.draft_rope_alpha}
        return ModelOptions.parse(shared | own | stretch | {"compile": options.compile})

    def _build(self, model: Model, files: Files, report: Report) -> Backend:
        with ExitStack() as on_failure:
            backend = on_failure.enter_context(closing(self.factory.build(model, _naming(model, report))))
            if (source := model.known_source) and source.unproven_format:
                sanity.require_english(backend, files.tokenizer, model.name, source.unproven_format)
            on_failure.pop_all()
        return backend

    def _read(self, name: str, stored: Stored, tokenizer: Path | None = None) -> Files:
        return Files.read(name, stored, self.factory.read_config(stored), tokenizer)

    def _choose_precision(self) -> None:
        """`auto` takes the most precise format that fits. If none does, the fault is that of the usual one."""
        try:
            self._require_room()
            return
        except TooLittleMemoryError as error:
            fault, usual = error, self.models[0]
        for smaller in self.factory.smaller_formats if self.quantize == "auto" else ():
            self.quantize = smaller
            self._size(usual.capacity.cache_tokens)
            with suppress(SpecguiError):
                self._require_room()
                self.notices.append(
                    f"The weights were cut to {self.quantize} to fit the free memory, so replies are a little worse."
                )
                return
        raise fault

    def _find_sight(self) -> str:
        """Why the model takes no pictures, if it does not. It still reads text, unless a projector was named."""
        try:
            self.sight = find_sight(self.target, self.options.mmproj, self.factory, self.report)
        except SpecguiError as error:
            if isinstance(error, CancelledError) or self.options.mmproj != "auto":
                raise
            self.notices.append(f"Running without pictures. {error}")  # only the owner sees this, which may name paths
            return f"{self.target.name} cannot see pictures here. Its owner was told why when it loaded."
        if self.sight:
            return ""
        if self.options.mmproj == "none":
            return "Pictures are switched off. Set mmproj to auto."
        advice = ", or name its projector with --mmproj" if self.target.stored.format == "GGUF" else ""
        return f"{self.target.name} cannot see pictures. Choose a model that can, such as {catalog.SMOLVLM}{advice}."

    def _choose_draft(self, defers: bool) -> None:
        """The best that can be had, or else none."""
        target, fault, deadline = self.target, None, time.monotonic() + LOOKUP_SECONDS

        def impatiently(activity: str, fraction: float | None) -> None:
            self.report(activity, fraction)
            if time.monotonic() > deadline:
                raise SpecguiError("Hugging Face did not answer in time. Name a --draft to wait for it, or use none.")

        for name in catalog.drafts_for(target.name, target.config, target.tokenizer.specials, self.factory.on_cpu):
            try:
                self._add_draft(name, impatiently, defers)
                break
            except CancelledError:
                raise
            except SpecguiError as error:
                self.draft, self.draft_kind, self.draft_format, fault = None, "", None, fault or error
                self._size(self.models[0].capacity.cache_tokens)
        if fault:
            outcome = f"Drafting with {self.draft.name}, the next best." if self.draft else NO_DRAFT
            self.notices.append(f"{outcome} {fault}")

    def _add_draft(self, name: str, looking: Report, defers: bool) -> None:
        stored = self.target.stored if name in ("self", MTP) else hub.find_model(name, looking)
        if name == MTP or stored.is_head:
            if self.target.stored.format == "export":
                raise SpecguiError(
                    f"{name} reads hidden states, which an exported model does not give. Name the original model."
                )
            head = Mtp(self.target.config) if name == MTP else read_head(stored.folder, self.target.config)
            self.draft, self.draft_kind = HeadFiles(name, stored, head), f"{head.kind} head"
        else:
            self.draft = draft = self.target if name == "self" else self._read(name, stored)
            if draft.config.recurrences:
                raise SpecguiError(
                    f"{draft.name} has recurrent layers, and cannot draft. Choose another draft, or auto."
                )
            self.draft_kind = SIBLING
            if not is_same_vocabulary(self.target.tokenizer.pieces, draft.tokenizer.pieces):
                self.draft_kind, self.draft_format = STRANGER, formats.load_format(draft.facts, draft.tokenizer)
        self._size(self.models[0].capacity.cache_tokens)
        self._require_room()
        self.is_draft_deferred = defers and not stored.is_whole
        if not self.is_draft_deferred:
            self.fetch_draft(self.report)

    def _size(self, cache_tokens: int) -> None:
        self.models = [self._target_model(cache_tokens)]
        if isinstance(draft := self.draft, HeadFiles):
            # A head's last block may reach past the end of the context.
            capacity = self.factory.capacity(self.context + draft.head.block_size, cache_tokens)
            shape = draft.head.config, capacity, self.options.draft_quantize
            self.models.append(HeadModel(draft.name, draft.stored, *shape, True, draft.head, self.models[0]))
        elif draft:
            self.models.append(self._draft_model(draft, self.models[0]))

    def _target_model(self, cache_tokens: int) -> Model:
        options, config = self.options, self.target.config
        if cache_tokens < self.context:
            raise SpecguiError(f"--cache-tokens must be at least the context, which is {self.context}.")
        capacity = self.factory.capacity(self.context, cache_tokens)
        config = replace(config, trained_context=options.trained_context or config.trained_context)
        if wanted := options.experts_per_token:
            if wanted > config.experts:
                raise SpecguiError(f"The model has {config.experts or 'no'} experts. Change --experts-per-token.")
            config = config.with_mlps(lambda mlp: replace(mlp, experts_per_token=wanted))
        if isinstance(self.draft, HeadFiles):
            config = replace(config, kept_states=self.draft.head.taps)
        if self.sight:
            family = self.sight.encoder.family
            config, capacity = family.seeing(config), replace(capacity, whole_rows=family.whole_rows)
        if self.factory.has_window_slots:
            config = config.with_window_slots(capacity.slots, capacity.rows)
        config = config.stretched(self.context, options.rope_scale, options.rope_alpha)
        return Model(self.target.name, self.target.stored, config, capacity, self.quantize, is_draft=False)

    def _draft_model(self, files: Files, target: Model) -> Model:
        options = self.options
        stretch = options.draft_rope_scale * (options.draft_rope_alpha or 1)
        context = max(16, min(self.context, DRAFT_CONTEXT, int(files.config.trained_context * stretch)))
        config = files.config.stretched(context, options.draft_rope_scale, options.draft_rope_alpha)
        quantize, slots = options.draft_quantize, target.capacity.slots
        if files is self.target:
            config = replace(target.config, window_slots=0, takes_pictures=False)
            config = config.with_attentions(lambda mixer: replace(mixer, sees_whole_pictures=False))
            quantize, slots = "int4" if quantize == "auto" else quantize, min(slots, context)
        capacity = self.factory.capacity(context, slots)
        return Model(files.name, files.stored, config, capacity, quantize, is_draft=True)

    def _grow(self, chats: int) -> None:
        """The models fit at the least context. Give them what more the memory allows."""
        held, more = self.models[0].capacity.cache_tokens, sizing.LONGEST_CONTEXT
        needed = sum(map(self.factory.memory_needed, self.models))
        spare = self.factory.spare_memory(self.models, self._reclaimable)
        spare -= min(max(0, spare), self.sight.encoder.memory_needed) if self.sight else 0
        self._size(held + more)
        spare_tokens = held + more * spare / max(1, sum(map(self.factory.memory_needed, self.models)) - needed)
        self.context, cache_tokens = sizing.sizes(self.options, self.target.config, spare_tokens, chats)
        self.longest_context = sizing.longest_context(self.options, self.target.config, spare_tokens)
        self._size(cache_tokens)
        if self.context < (wanted := sizing.wanted_context(self.options, self.target.config)):
            self.notices.append(
                f"Free memory allows a context of {self.context:,} tokens, of the model's {wanted:,}. "
                "--cache-dtype 8bit would make room for more."
            )

    def _require_room(self) -> None:
        """For all the models so far, before the latest one's weights are fetched."""
        self.factory.require_memory(self.models, self._reclaimable)
        self.factory.check_options(self.models[-1])

    def _fetched(self, files: Found, report: Report) -> Found:
        if files.stored.is_whole:
            return files
        hub.fetch_weights(files.name, files.stored, report)
        # Only the weights show whether an output head that is said to be tied is one of its own.
        return replace(files, config=self.factory.read_config(files.stored)) if isinstance(files, Files) else files


def _naming(model: Model, report: Report) -> Report:
    return lambda activity, fraction: report(f"{activity}: {model.name}", fraction)
