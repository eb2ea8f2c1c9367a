"""What every part of the page works with: the server's shared things, who is asking, and which chat they mean."""

from dataclasses import dataclass
from functools import cached_property

from specgui.errors import InputError
from specgui.serving.access import Caller
from specgui.serving.jobs import BUSY, Job
from specgui.serving.service import Service
from specgui.serving.toolbox import Toolbox
from specgui.settings import Settings
from specgui.store.album import Album
from specgui.store.conversations import DELETED, Conversations
from specgui.store.prepared import Prepared
from specgui.store.presets import Presets
from specgui.store.records import Conversation, StoredMessage
from specgui.ui.markup import Markup
from specgui.ui.undoing import Undoing


@dataclass
class Site:
    service: Service
    conversations: Conversations
    presets: Presets
    flags: Settings  # what a new chat starts from, with this system prompt
    system_prompt: str
    warnings: list[str]  # from start-up
    markup: Markup
    undoing: Undoing
    share_link: str = ""  # as HTML
    removals: int = 0  # of models, so that their lists are drawn again


@dataclass(frozen=True)
class Answer:
    """To the tab that acted. All else that it needs comes by its feed."""

    note: str = ""
    undo: str = ""  # the key to taking the action back
    ask: str = ""  # nothing was done: the tab is to ask this, and then try again as `confirmed`
    opened: str | None = None  # a chat to show


class Visit:
    def __init__(self, site: Site, caller: Caller, chat: str) -> None:
        """`chat` is a conversation's id, or empty for the one that the caller has yet to begin."""
        self.site, self.caller, self.chat = site, caller, chat
        self.service, self.host = site.service, site.service.host
        self.store = site.conversations.of(caller.visitor, caller.browser)
        self.transaction = self.store.database.transaction

    def to(self, chat: str) -> "Visit":
        return Visit(self.site, self.caller, chat)

    @property
    def conversation(self) -> Conversation | None:
        """None if it has not begun. Raises if it is gone, or is someone else's."""
        if not self.chat:
            return None
        if not (conversation := self.store.get(self.chat)):
            raise InputError(DELETED)
        return conversation

    def begun(self) -> Conversation:
        if not (conversation := self.conversation):
            raise InputError("No conversation is open. Send a message to start one.")
        return conversation

    @cached_property
    def prepared(self) -> Prepared:
        """Each browser has its own new chat, so that two people at one server do not type into each other's."""
        conversation = self.conversation
        return Prepared(self.store.database, conversation.id) if conversation else self.unbegun

    @property
    def unbegun(self) -> Prepared:
        return self.desk(f"new {self.caller.browser}")

    def desk(self, name: str) -> Prepared:
        """For what the caller has outside any conversation."""
        return Prepared(self.store.database, f"{name}:{self.caller.visitor}")

    @property
    def job(self) -> Job | None:
        return self.service.jobs.at(self.prepared.place)

    def require_idle(self) -> None:
        if self.job:
            raise InputError(BUSY)

    @property
    def toolbox(self) -> Toolbox | None:
        return self.service.toolbox if self.caller.is_owner else None

    def message(self, key: str, with_marks: bool = False) -> StoredMessage:
        if key not in self.store.outline(self.begun().id).parents:
            raise InputError("That message is no longer in this conversation.")
        return self.store.messages([key], () if with_marks else ("marks",))[0]

    def path(self, last: str | None) -> list[StoredMessage]:
        return self.store.messages(self.store.outline(self.chat).path_to(last), ("marks", "recipe"))

    def path_with_pictures(self, last: str | None, *more: StoredMessage) -> list[StoredMessage]:
        return Album(self.store.database, self.chat).filled([*self.path(last), *more])

    def announce(self) -> int:
        return self.service.changes.announce(*self.caller.names)
