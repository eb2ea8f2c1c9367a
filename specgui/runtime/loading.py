"""From options to back ends. Whatever can be refused is refused before weights are fetched or loaded."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from specgui.backends import choice
from specgui.backends.base import Backend
from specgui.backends.factory import Model
from specgui.errors import CancelledError, SpecguiError
from specgui.model import catalog, hub
from specgui.model.config import ModelConfig
from specgui.model.formats.stored import Stored
from specgui.model.generation_defaults import read_defaults
from specgui.model.lora import Adapters
from specgui.runtime import sizing
from specgui.settings import ModelOptions
from specgui.system.progress import Report
from specgui.text import formats, gguf_tokenizer
from specgui.text.tokenizer import Tokenizer, load_tokenizer, mismatch

log = logging.getLogger(__name__)

PREPARING = "Preparing the kernels"
DRAFT_CONTEXT = 2048  # the draft reads only part of a longer chat


@dataclass(frozen=True)
class Files:
    """A model as far as it is known without its weights."""

    name: str
    stored: Stored
    config: ModelConfig
    tokenizer: Tokenizer
    facts: formats.ChatFacts

    @classmethod
    def read(cls, name: str, stored: Stored, config: ModelConfig, tokenizer_place: Path | None = None) -> "Files":
        gguf = stored.gguf.metadata if stored.format == "GGUF" else None
        if gguf and not tokenizer_place:
            tokenizer = gguf_tokenizer.read_tokenizer(gguf, name)
        else:
            tokenizer = load_tokenizer(tokenizer_place or stored.folder)
        facts = gguf_tokenizer.read_facts(gguf, tokenizer) if gguf else formats.read_facts(stored.folder)
        if tokenizer_place:
            beside = formats.read_facts(tokenizer_place if tokenizer_place.is_dir() else tokenizer_place.parent)
            ends = facts.end_ids | beside.end_ids
            facts = formats.ChatFacts(facts.template or beside.template, beside.names | facts.names, ends)
        # A model may pad its vocabulary, but not by much; a tokenizer may have special tokens to spare.
        if any(tokenizer.pieces[config.vocabulary :]) or len(tokenizer.pieces) < 0.9 * config.vocabulary - 64:
            raise SpecguiError(
                f"The tokenizer has {len(tokenizer.pieces):,} tokens, but {name} has {config.vocabulary:,}. "
                "Put the model's own tokenizer in its folder, or name it with --tokenizer."
            )
        return cls(name, stored, config, tokenizer, facts)


def open_adapters(entries: Sequence[str], model: Model, options: ModelOptions, report: Report) -> Adapters | None:
    if not entries:
        return None
    adapters = Adapters(entries, model.config, report)
    if model.stored.format != "export" and options.backend != "transformers":  # those refuse any adapter
        adapters.require_same_head(model.source)
    return adapters


class Loader:
    """Constructing it checks the options and fetches the files; `build_backends` takes the memory."""

    def __init__(self, options: ModelOptions, report: Report, reclaimable: int = 0, chats: int = sizing.CHATS) -> None:
        """`reclaimable` is memory that will be freed before `build_backends`. `chats` may run at once."""
        self.options, self.report = options, report
        if not choice.is_quick(options):
            report(PREPARING, None)
        self.factory = choice.choose(options)
        self.notices = self.factory.notices
        tokenizer = options.tokenizer and hub.find_extra(
            options.tokenizer, "a tokenizer's file or folder", hub.TOKENIZER_FILES, hub.TOKENIZER_FILES[:2], report
        )
        self.target = self._find(options.model or self.factory.default_model(), tokenizer or None)
        self.chat_format = formats.load_format(self.target.facts, self.target.tokenizer, options.chat_format)
        if options.lora:  # so that a wrong one is refused before the model's weights are fetched
            Adapters(options.lora, self.target.config, report)
        self.defaults, faults = read_defaults(self.target.stored)
        self.notices += faults
        self.context = sizing.least_context(options, self.target.config)
        self.models = [self._target_model(options.cache_tokens or self.context)]
        self.target = self._download(self.target, reclaimable)
        self.models = [self._target_model(options.cache_tokens or self.context)]
        self.factory.check_weights(self.models[0])
        self.adapters = open_adapters(options.lora, self.models[0], options, report)
        self.draft_name: str | None = None
        try:
            self._add_draft(reclaimable)
        except SpecguiError as error:
            if options.draft != "auto" or isinstance(error, CancelledError):
                raise
            self.models, self.draft_name = self.models[:1], None
            self.notices.append(f"Running without a draft model. {error}")
        self._grow(reclaimable, chats)
        self.memory = sum(map(self.factory.memory_needed, self.models))

    def build_backends(self) -> list[Backend]:
        started = time.perf_counter()
        with ExitStack() as on_failure:
            backends = []
            for model in self.models:
                backends.append(self.factory.build(model, self._report_on(model)))
                on_failure.callback(backends[-1].close)
            if self.adapters:
                backends[0].adapt(self.adapters, self.report)
            on_failure.pop_all()
        log.info("Loaded %s (%s) in %.1f s", self.target.name, backends[0].description, time.perf_counter() - started)
        return backends

    def draft_alone(self) -> ModelOptions:
        """The options that load the draft as a model in its own right, for comparison."""
        if not self.draft_name:
            raise SpecguiError("No draft model is loaded. Choose one first.")
        options, draft = self.options, self.models[1]
        shared = options.model_dump(include={"device", "backend", "dtype", "threads", "kernels", "trust_export"})
        quantize = "auto" if draft.stored.format == "export" else self.factory.quantization(draft)
        context = options.context or min(self.context, int(draft.config.plain_context * options.draft_rope_scale))
        own = {"model": draft.name, "draft": "none", "quantize": quantize, "context": context, "cache_tokens": context}
        own["tokenizer"] = options.tokenizer if self.draft_name == "self" else None
        stretch = {"rope_scale": options.draft_rope_scale, "rope_alpha": options.draft_rope_alpha}
        return ModelOptions.parse(shared | own | stretch | {"compile": options.compile})

    def _find(self, name: str, tokenizer: Path | None) -> Files:
        stored = hub.find_model(name, self.report)
        return Files.read(name, stored, self.factory.read_config(stored), tokenizer)

    def _report_on(self, model: Model) -> Report:
        return lambda activity, fraction: self.report(f"{activity}: {model.name}", fraction)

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
        config = config.stretched(self.context, options.rope_scale, options.rope_alpha)
        return Model(self.target.name, self.target.stored, config, capacity, options.quantize, is_draft=False)

    def _add_draft(self, reclaimable: int) -> None:
        options, target = self.options, self.models[0]
        name = options.draft
        if name == "auto":
            name = catalog.known_draft(self.target.config, self.target.tokenizer.specials) or "none"
        if name == "none":
            return
        files = self.target if name == "self" else self._find(name, None)
        if reason := mismatch(self.target.tokenizer.pieces, files.tokenizer.pieces):
            raise SpecguiError(
                f"{name} cannot draft for {target.name}, because it has another tokenizer: {reason}. "
                "Choose a draft from the same family, or none."
            )
        self._draft_files = files
        self.models.append(self._draft_model(target))
        self._draft_files = self._download(files, reclaimable)
        self.models[1] = self._draft_model(target)
        self.factory.check_weights(self.models[1])
        self.draft_name = name

    def _draft_model(self, target: Model) -> Model:
        options, files = self.options, self._draft_files
        stretch = options.draft_rope_scale * (options.draft_rope_alpha or 1)
        context = max(16, min(self.context, DRAFT_CONTEXT, int(files.config.trained_context * stretch)))
        config = files.config.stretched(context, options.draft_rope_scale, options.draft_rope_alpha)
        quantize, slots = options.draft_quantize, target.capacity.slots
        if files is self.target:
            config, quantize, slots = target.config, "int4" if quantize == "auto" else quantize, min(slots, context)
        capacity = self.factory.capacity(context, slots)
        return Model(files.name, files.stored, config, capacity, quantize, is_draft=True)

    def _with_cache(self, cache_tokens: int) -> list[Model]:
        target = self._target_model(cache_tokens)
        return [target, self._draft_model(target)] if self.draft_name else [target]

    def _grow(self, reclaimable: int, chats: int) -> None:
        """The models fit at the least context. Give them what more the memory allows."""
        held, more = self.models[0].capacity.cache_tokens, sizing.LONGEST_CONTEXT
        needed = sum(map(self.factory.memory_needed, self.models))
        with_more = sum(map(self.factory.memory_needed, self._with_cache(held + more)))
        spare_tokens = held + more * self.factory.spare_memory(self.models, reclaimable) / (with_more - needed)
        self.context, cache_tokens = sizing.sizes(self.options, self.target.config, spare_tokens, chats)
        self.models = self._with_cache(cache_tokens)
        if self.context < (wanted := sizing.wanted_context(self.options, self.target.config)):
            self.notices.append(
                f"Free memory allows a context of {self.context:,} tokens, of the model's {wanted:,}. "
                "--cache-dtype 8bit would make room for more."
            )

    def _download(self, files: Files, reclaimable: int) -> Files:
        """Get the latest model's weights, if there is room for all so far."""
        self.factory.require_memory(self.models, reclaimable)
        self.factory.check_options(self.models[-1])
        if files.stored.is_whole:
            return files
        hub.fetch_weights(files.name, files.stored, self.report)
        # Only the weights show whether a head that is said to be tied is one of its own.
        return replace(files, config=self.factory.read_config(files.stored))
