"""What the fronts may ask of a model, whether it runs here, on ZeroGPU or on a remote server."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

from specgui.engine.reply import SOLE_TENANT, Tenant
from specgui.errors import InputError
from specgui.runtime.pacing import Events
from specgui.settings import ModelOptions, Settings
from specgui.system.progress import Report, report_nothing
from specgui.text.messages import Messages
from specgui.text.picture_parts import with_pictures_read
from specgui.text.picture_reader import PictureReader
from specgui.text.pictures import Picture


class Generator(ABC):
    """Messages and settings in, a Python generator of events out. Any number of threads may use it at once."""

    model: str
    draft: str | None
    description: str
    device: str
    defaults: Settings  # the model's own, for whatever a request leaves out
    context: int = 0  # in tokens; 0 if that is not known, and likewise the vocabulary
    vocabulary: int = 0
    shows_tokens: bool = True  # whether `encode` and `decode` work
    why_blind: str = ""  # a sentence on why it takes no pictures; empty if it does, or may
    awaited_draft: str | None = None  # one that is still downloading; it then becomes `draft`
    thinks_by_default: bool | None = None  # None if the model has no choice
    adapters: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()

    def chat(
        self,
        messages: Messages,
        settings: Settings | None = None,
        *,
        cancel: Event | None = None,
        tenant: Tenant = SOLE_TENANT,
    ) -> Events:
        """Answer OpenAI-style messages. A last message from the assistant is continued.

        Bad input raises here, before anything is generated. Closing the result stops the reply.
        So does setting `cancel`, from any thread, and then the final figures still arrive.
        """
        return self._generate(self.read_pictures(messages, tenant=tenant), True, settings or Settings(), cancel, tenant)

    def complete(
        self,
        text: str | Sequence[int],
        settings: Settings | None = None,
        *,
        cancel: Event | None = None,
        tenant: Tenant = SOLE_TENANT,
    ) -> Events:
        """Like `chat`, for plain text or token ids. A special token's spelling stands for the token."""
        return self._generate(text, False, settings or Settings(), cancel, tenant)

    @abstractmethod
    def _generate(
        self, given: Any, is_chat: bool, settings: Settings, cancel: Event | None, tenant: Tenant
    ) -> Events: ...

    @abstractmethod
    def encode(
        self,
        given: str | Messages,
        settings: Settings | None = None,
        *,
        bos: bool = False,
        special_tokens: bool = False,
    ) -> list[int]:
        """The ids of plain text, or of the prompt that `chat` would make of messages.

        Without truncation, that may be longer than the context, so that it can be counted.
        In plain text, `special_tokens` makes a special token's spelling stand for that token.
        """

    @abstractmethod
    def token_names(self, tokens: Sequence[int]) -> list[str]:
        """Each token on its own: its text, a special token's name, or `bytes:\\xe2` for part of a character."""

    @abstractmethod
    def decode(self, tokens: Iterable[int], *, special_tokens: bool = True) -> str:
        """Special tokens are spelled out, or else left out."""

    @abstractmethod
    def close(self) -> None:
        """End the replies in progress, and free the models."""

    def use_adapters(self, *adapters: str | Path, on_progress: Report = report_nothing) -> None:
        """Replace the LoRA adapters, each given as NAME or NAME:SCALE. Replies in progress end."""
        raise InputError("This model's adapters cannot be changed from here. Change them where it runs.")

    def reconfigure(self, options: ModelOptions, report: Report) -> bool:
        """Take on other options. False means that they need a new load."""
        return False

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Raises if it can tell beforehand that the answer's format would be refused."""

    def picture_tokens(self, picture: Picture) -> int | None:
        """What it takes of the context, if that can be told."""
        return None

    def read_pictures(self, messages: Messages, *, tenant: Tenant = SOLE_TENANT) -> Messages:
        """The messages, with their `image_url` parts decoded, as `chat` does. Recent ones are not decoded again."""

        def read(data: bytes, name: str) -> Picture:
            if self.why_blind:
                raise InputError(self.why_blind)
            return self._picture_reader.read(data, name, tenant.cache_key)

        return with_pictures_read(messages, read)

    @cached_property
    def _picture_reader(self) -> PictureReader:
        return PictureReader()

    def lacks(self, setting: str) -> bool:
        return False

    def occupancy(self) -> tuple[int, int, int]:
        """Replies in progress, the cache's slots, and how many of those are held."""
        return 0, 0, 0

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
