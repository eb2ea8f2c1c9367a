"""What one browser tab has open."""

import threading
from dataclasses import dataclass, field

from specgui.errors import InputError
from specgui.serving.access import Caller
from specgui.settings import Settings
from specgui.store.records import Attachment

PAGE = 20  # messages that are drawn at first, and added by "Show earlier"


@dataclass
class Session:
    caller: Caller = Caller()
    conversation: str | None = None
    attachments: list[tuple[Attachment, int | None]] = field(default_factory=list)  # each with its token cost
    defaults: Settings | None = None  # that the controls were last filled from
    lens: bool = False
    shown: int = PAGE
    drawn: int = 0  # a hash of the history that is showing
    search: str = ""
    listed: int = 50
    _cancel: threading.Event | None = None
    _writes: bool = False  # whether that job is writing replies into the conversation

    @property
    def is_busy(self) -> bool:
        return self._cancel is not None and not self._cancel.is_set()

    @property
    def is_writing(self) -> bool:
        return self.is_busy and self._writes

    def begin(self, writes: bool = False) -> threading.Event:
        """Start the tab's one running job. Setting the result stops it, and marks it as over."""
        self.require_idle()
        self._cancel, self._writes = threading.Event(), writes
        return self._cancel

    def require_idle(self) -> None:
        if self.is_busy:
            raise InputError("A reply is still being written. Wait for it, or press Stop.")

    def stop(self) -> None:
        if self._cancel:
            self._cancel.set()

    def is_latest(self, job: threading.Event) -> bool:
        return job is self._cancel

    def open(self, conversation: str | None) -> None:
        self.stop()
        self.conversation, self.shown, self._cancel = conversation, PAGE, None


@dataclass(frozen=True)
class Form:
    """The side panel's values, as they were when the user acted."""

    system_prompt: str
    settings: Settings
    defaults: Settings  # the page's, with the model's own

    @property
    def stored(self) -> dict[str, object]:
        """As a conversation keeps them."""
        return {"system_prompt": self.system_prompt, "settings": self.settings.beyond(self.defaults)}
