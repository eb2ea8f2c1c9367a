"""The one door through which the page and the API generate, so that limits, metrics and logs cover both."""

import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from specgui.errors import BusyError, NotReadyError, SpecguiError
from specgui.events import Finished, Text
from specgui.runtime.generator import Generator
from specgui.runtime.pacing import Events
from specgui.serving.access import Access, Caller
from specgui.serving.allowance import Allowance
from specgui.serving.changes import Changes
from specgui.serving.host import ModelHost
from specgui.serving.jobs import Jobs
from specgui.serving.library import Library
from specgui.serving.metrics import Metrics
from specgui.serving.toolbox import Toolbox
from specgui.settings import ModelOptions, ServerOptions, Settings
from specgui.text.messages import Message, Messages
from specgui.text.picture_parts import with_pictures_blank

log = logging.getLogger(__name__)

SWITCHING_PATIENCE = 300  # seconds
INTERRUPTED = "The reply was cut short: the model was unloaded or changed, or the server is stopping. Try again."


class Service:
    def __init__(self, host: ModelHost, options: ServerOptions) -> None:
        self.host, self.options = host, options
        self.access, self.allowance, self.metrics = Access(options), Allowance(options), Metrics(host)
        self.library = Library(host, options.models_dir)
        self.toolbox = Toolbox(options.mcp)
        self.changes = Changes()
        self.jobs = Jobs(self.changes)
        self.running: set[Events] = set()
        self._switching = threading.Lock()

    def generate(
        self,
        caller: Caller,
        given: str | Sequence[int] | Messages,
        settings: Settings,
        cancel: threading.Event,
        is_chat: bool = True,
        generator: Generator | None = None,
        prompt_cache_key: str = "",
    ) -> Events:
        """The caller must set `cancel` when it is done, however that comes about.

        A reply that is cancelled by anyone else gives its figures, and then raises.
        """
        try:
            generator = generator or self.host.generator()
            settings = self.allowance.bounded(caller, settings)
            self.allowance.admit(caller, settings, cancel)
            start: Any = generator.chat if is_chat else generator.complete
            events = start(given, settings, cancel=cancel, tenant=caller.tenant(prompt_cache_key))
            return self._watched(events, given, cancel)
        except SpecguiError as error:
            self.metrics.refuse(error)
            raise

    @property
    def _visitor_models(self) -> list[str]:
        named = self.options.visitor_models
        return list(dict.fromkeys(filter(None, [self.host.first_model, *named]))) if named else []

    def models_for(self, caller: Caller) -> list[str]:
        """Those that the caller can switch to, apart from any that the owner may name."""
        if not caller.is_owner:
            return self._visitor_models
        if self.host.remote:
            return self.host.remote.known
        return [*self.host.recent, *self.options.visitor_models, *(entry.name for entry in self.library.entries())]

    def models_to_name(self, caller: Caller) -> list[str]:
        """Those that the caller's request loads by naming them. For the owner, none that would need downloading."""
        if self.host.fixed:
            return []
        if not caller.is_owner or self.host.remote:
            return self.models_for(caller)
        usable = (entry.name for entry in self.library.entries() if not entry.fault)
        return list(dict.fromkeys([*self.host.recent, *usable]))

    def generator_named(self, caller: Caller, name: str) -> Generator:
        """That model if the caller may load it, once the replies in progress have ended. Else the loaded one."""
        host = self.host
        is_loaded = bool((current := host.current) and current.model == name)
        if is_loaded or not name or (host.status.loading and not self._switching.locked()):
            return host.generator()
        # Most clients name some other server's model, and should not wait while every model here is read.
        is_known = host.remote or name in (*host.recent, *self._visitor_models) or self.library.is_on_disk(name)
        if not is_known or name not in self.models_to_name(caller):
            return host.generator()
        with self._switching:
            if not (host.current and host.current.model == name):
                deadline = time.monotonic() + SWITCHING_PATIENCE
                while self.running:
                    if time.monotonic() > deadline:
                        raise BusyError(f"{name} was not loaded, since replies are still being written. Try again.")
                    time.sleep(0.05)
                self.load(caller, name, {}).join()
                if host.status.error:
                    # The cause can name the host's paths.
                    cause = host.status.error if caller.is_owner else "Name another model, or tell the owner."
                    raise NotReadyError(f"{name} could not be loaded. {cause}")
            return host.generator()

    def load(self, caller: Caller, model: str | None, changes: Mapping[str, Any]) -> threading.Thread:
        """With no `model`, `changes` apply to the one that is loaded."""
        host = self.host
        if changes or model not in self._visitor_models:
            caller.require_owner("load other models, or change how one is loaded")
        self.allowance.count(caller)
        is_loaded = host.current and model in (None, host.current.model)
        base = host.options if is_loaded else host.options_for(model or host.wanted.model)
        options = ModelOptions.parse(base.model_dump(exclude_defaults=True) | dict(changes))
        return host.start_loading(options, remember=bool(changes))

    def _watched(self, events: Events, given: object, cancel: threading.Event) -> Events:
        texts: defaultdict[int, str] = defaultdict(str)
        is_interrupted = False
        with closing(events), ExitStack() as ending:
            self.running.add(events)
            ending.callback(self.running.discard, events)
            for event in events:
                if isinstance(event, Text) and self.options.log_chats:
                    texts[event.sample] += event.all_text
                elif isinstance(event, Finished):
                    self.metrics.record(event)
                    is_interrupted |= event.reason == "cancelled" and not cancel.is_set()
                    if self.options.log_chats:  # as JSON, so that no text can pass for a line of the log
                        logged = {"prompt": _for_log(given), "reply": texts[event.sample]}
                        log.info("Chat: %s", json.dumps(logged))
                yield event
            if is_interrupted:
                raise NotReadyError(INTERRUPTED)


def _for_log(given: Any) -> object:
    """It shows where each picture was, and holds none."""
    if isinstance(given, str):
        return given
    return with_pictures_blank(each.to_openai() if isinstance(each, Message) else each for each in given)
