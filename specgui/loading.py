"""From options to an engine. Whatever can be refused is refused before weights are fetched or loaded."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

from specgui.backends import choice
from specgui.backends.base import DECODE_ROWS, Capacity
from specgui.backends.maker import Model
from specgui.engine.engine import Engine
from specgui.errors import SpecguiError
from specgui.model import catalog, hub
from specgui.model.config import ModelConfig, read_config
from specgui.progress import Report
from specgui.settings import ModelOptions
from specgui.text import formats
from specgui.text.tokenizer import Tokenizer, load_tokenizer, mismatch

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 4096
DRAFT_CONTEXT = 2048  # the draft reads only part of a longer chat


@dataclass(frozen=True)
class Files:
    """A model as far as it is known without its weights."""

    name: str
    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer

    @classmethod
    def find(cls, name: str, report: Report) -> "Files":
        folder = hub.find_description(name, report)
        files = cls(name, folder, read_config(folder), load_tokenizer(folder))
        if any(files.tokenizer.pieces[files.config.vocabulary :]):
            raise SpecguiError(
                f"The tokenizer in {name} has {len(files.tokenizer.pieces):,} tokens, but the model only "
                f"{files.config.vocabulary:,}. Put the model's own tokenizer in its folder."
            )
        return files


class Loader:
    """Constructing it checks the options and fetches the files; `build_engine` takes the memory."""

    def __init__(self, options: ModelOptions, report: Report, reclaimable: int = 0) -> None:
        """`reclaimable` is memory that will be freed before `build_engine`."""
        self.options, self._report = options, report
        report("Preparing the kernels", None)
        self.maker = choice.choose(options)
        self.notices = self.maker.notices
        self.target = Files.find(options.model or self.maker.default_model(), report)
        self.chat_format = formats.load_format(self.target.folder, self.target.tokenizer)
        self.end_tokens = formats.end_tokens(self.target.folder, self.chat_format)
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

    def build_engine(self) -> Engine:
        started = time.perf_counter()
        backends = [self.maker.build(model, self._report_on(model)) for model in self.models]
        self._report("Measuring this machine", None)
        engine = Engine(*backends)
        log.info("Loaded %s (%s) in %.1f s", self.target.name, engine.target.description, time.perf_counter() - started)
        return engine

    def _report_on(self, model: Model) -> Report:
        return lambda activity, fraction: self._report(f"{activity}: {model.name}", fraction)

    def _target_model(self, config: ModelConfig) -> Model:
        options = self.options
        if options.cache_tokens and options.cache_tokens < self.context:
            raise SpecguiError(f"--cache-tokens must be at least the context, which is {self.context}.")
        slots = (options.cache_tokens or self.context) + DECODE_ROWS
        capacity = Capacity(self.context, slots, options.chunk_size or self.maker.chunk)
        config = config.stretched(self.context, options.rope_scale, options.rope_alpha)
        return Model(self.target.name, self.target.folder, config, capacity, options.quantize, is_draft=False)

    def _add_draft(self, reclaimable: int) -> None:
        options, target = self.options, self.models[0]
        name = options.draft
        if name == "auto":
            name = catalog.known_draft(self.target.config, self.target.tokenizer.specials) or "none"
        if name == "none":
            return
        files = self.target if name == "self" else Files.find(name, self._report)
        if reason := mismatch(self.target.tokenizer, files.tokenizer):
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
        self.models.append(Model(files.name, files.folder, config, capacity, quantize, is_draft=True))
        self._fetch(reclaimable)
        self.draft_name = name

    def _fetch(self, reclaimable: int) -> None:
        """Fetch the latest model's weights, if there is room for all so far."""
        model = self.models[-1]
        self.maker.require_memory(self.models, reclaimable)
        self.maker.fetch(model, self._report)
