"""From options to an engine. Whatever can be refused is refused before weights are fetched or loaded."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from specgui.backends import choice
from specgui.backends.base import DECODE_ROWS, Backend, Capacity
from specgui.backends.maker import Model
from specgui.engine.engine import Engine
from specgui.errors import SpecguiError
from specgui.model import catalog, hub
from specgui.model.config import ModelConfig
from specgui.model.lora import Adapters
from specgui.model.stored import Stored
from specgui.progress import Report
from specgui.settings import ModelOptions
from specgui.text import formats, gguf_tokenizer
from specgui.text.tokenizer import Tokenizer, load_tokenizer, mismatch

log = logging.getLogger(__name__)

MEASURING = "Measuring this machine"
DEFAULT_CONTEXT = 4096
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
        if stored.format == "GGUF" and not tokenizer_place:
            tokenizer = gguf_tokenizer.read_tokenizer(stored.gguf.metadata, name)
        else:
            tokenizer = load_tokenizer(tokenizer_place or stored.folder)
        is_gguf = stored.format == "GGUF"
        facts = (
            gguf_tokenizer.read_facts(stored.gguf.metadata, tokenizer) if is_gguf else formats.read_facts(stored.folder)
        )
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


class Loader:
    """Constructing it checks the options and fetches the files; `build_engine` takes the memory."""

    def __init__(self, options: ModelOptions, report: Report, reclaimable: int = 0) -> None:
        """`reclaimable` is memory that will be freed before `build_engine`."""
        self.options, self._report = options, report
        if not choice.is_quick(options):
            report("Preparing the kernels", None)
        self.maker = choice.choose(options)
        self.notices = self.maker.notices
        tokenizer = options.tokenizer and hub.find_extra(
            options.tokenizer, "a tokenizer's file or folder", hub.TOKENIZER_FILES, hub.TOKENIZER_FILES[:2], report
        )
        self.target = self._find(options.model or self.maker.default_model(), tokenizer or None)
        self.chat_format = formats.load_format(self.target.facts, self.target.tokenizer, options.chat_format)
        self.adapters = Adapters(options.lora, self.target.config, report) if options.lora else None
        trained = options.trained_context or self.target.config.trained_context
        self.context = options.context or min(DEFAULT_CONTEXT, int(trained * options.rope_scale))
        self.models = [self._target_model(replace(self.target.config, trained_context=trained))]
        self._fetch(reclaimable)
        self.draft_name: str | None = None
        try:
            self._add_draft(reclaimable)
        except SpecguiError as error:
            if options.draft != "auto":
                raise
            self.models, self.draft_name = self.models[:1], None
            self.notices.append(f"Running without a draft model. {error}")
        self.memory = sum(map(self.maker.memory_needed, self.models))

    def build_backends(self) -> list[Backend]:
        started = time.perf_counter()
        with ExitStack() as on_failure:
            backends = []
            for model in self.models:
                backends.append(self.maker.build(model, self._report_on(model)))
                on_failure.callback(backends[-1].close)
            if self.adapters:
                backends[0].adapt(self.adapters, self._report)
            on_failure.pop_all()
        log.info("Loaded %s (%s) in %.1f s", self.target.name, backends[0].description, time.perf_counter() - started)
        return backends

    def build_engine(self) -> Engine:
        backends = self.build_backends()
        self._report(MEASURING, None)
        return Engine(*backends)

    def draft_alone(self) -> ModelOptions:
        """The options that load the draft as a model in its own right, for comparison."""
        if not self.draft_name:
            raise SpecguiError("No draft model is loaded. Choose one first.")
        options, draft = self.options, self.models[1]
        shared = options.model_dump(include={"device", "backend", "dtype", "threads", "kernels", "trust_export"})
        quantize = "auto" if draft.stored.format == "export" else self.maker.quantization(draft)
        own = {"model": draft.name, "draft": "none", "quantize": quantize, "context": self.context}
        own["tokenizer"] = options.tokenizer if self.draft_name == "self" else None
        stretch = {"rope_scale": options.draft_rope_scale, "rope_alpha": options.draft_rope_alpha}
        return ModelOptions.parse(shared | own | stretch | {"compile": options.compile})

    def _find(self, name: str, tokenizer: Path | None) -> Files:
        stored = hub.find_model(name, self._report)
        return Files.read(name, stored, self.maker.read_config(stored), tokenizer)

    def _report_on(self, model: Model) -> Report:
        return lambda activity, fraction: self._report(f"{activity}: {model.name}", fraction)

    def _target_model(self, config: ModelConfig) -> Model:
        options = self.options
        if options.cache_tokens and options.cache_tokens < self.context:
            raise SpecguiError(f"--cache-tokens must be at least the context, which is {self.context}.")
        slots = (options.cache_tokens or self.context) + DECODE_ROWS
        capacity = Capacity(self.context, slots, options.chunk_size or self.maker.chunk)
        if wanted := options.experts_per_token:
            if wanted > config.experts:
                raise SpecguiError(f"The model has {config.experts or 'no'} experts. Change --experts-per-token.")
            config = replace(config, experts_per_token=wanted)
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
        stretch = options.draft_rope_scale * (options.draft_rope_alpha or 1)
        context = max(16, min(self.context, DRAFT_CONTEXT, int(files.config.trained_context * stretch)))
        config = files.config.stretched(context, options.draft_rope_scale, options.draft_rope_alpha)
        quantize = options.draft_quantize
        if name == "self":
            config, quantize = target.config, "int4" if quantize == "auto" else quantize
        slots = (min(target.capacity.slots, context) if name == "self" else target.capacity.slots) + DECODE_ROWS
        capacity = replace(target.capacity, context=context, slots=slots)
        self.models.append(Model(files.name, files.stored, config, capacity, quantize, is_draft=True))
        self._fetch(reclaimable)
        self.draft_name = name

    def _fetch(self, reclaimable: int) -> None:
        """Fetch the latest model's weights, if there is room for all so far."""
        model = self.models[-1]
        self.maker.require_memory(self.models, reclaimable)
        self.maker.fetch(model, self._report)
