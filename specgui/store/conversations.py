"""Conversations in SQLite."""

import copy
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from specgui.errors import OverLimitError, SpecguiError
from specgui.store.album import Album
from specgui.store.database import Database
from specgui.store.records import Conversation, Outline, StoredMessage

MOST_FOR_A_VISITOR = 500
MOST_WORDS = 16  # of a search
JSON_COLUMNS = {"settings", "candidates", "attachments", "recipe", "marks", "tool_calls"}
DELETED = "The conversation was deleted in another tab. Start a new one."
HAS_WORD = """(instr(folded(title), {word}) OR EXISTS (
    SELECT 1 FROM messages WHERE conversation = c.id AND (instr(folded(content), {word}) OR attachments != '[]' AND
        EXISTS (SELECT 1 FROM json_tree(attachments)
            WHERE key IN ('name', 'text') AND instr(folded(atom), {word})))))"""

Restore = Callable[[], None]


class Listed(NamedTuple):
    id: str
    title: str
    updated: float
    pinned: bool


class Conversations:
    """The owner's, or one visitor's."""

    def __init__(self, folder: Path | None) -> None:
        self.database, self._visitors = Database(folder), ("", "")
        self._transaction = self.database.transaction

    def of(self, visitor: str, former: str | None = None) -> "Conversations":
        """The same store, showing only that visitor's conversations, and those kept under a former name of theirs.

        The owner's name is empty.
        """
        view = copy.copy(self)
        view._visitors = visitor, former or visitor
        return view

    def listing(self, search: str = "", most: int = 50) -> list[Listed]:
        """Pinned ones, and then the latest. Each word of `search` must be in the title, a message or a file."""
        words = search.casefold().split()[:MOST_WORDS]
        conditions = "".join(f" AND {HAS_WORD.format(word=f'?{4 + index}')}" for index in range(len(words)))
        query = f"""SELECT id, title, updated, pinned FROM conversations c WHERE visitor IN (?1, ?2){conditions}
            ORDER BY pinned DESC, updated DESC LIMIT ?3"""
        with self._transaction() as db:
            return [Listed(*row) for row in db.execute(query, [*self._visitors, most, *words])]

    def get(self, conversation: str | None) -> Conversation | None:
        query = f"SELECT {', '.join(Conversation.model_fields)} FROM conversations WHERE id = ? AND visitor IN (?, ?)"
        with self._transaction() as db:
            row = db.execute(query, [conversation, *self._visitors]).fetchone()
        return Conversation(**_decoded(row)) if row else None

    def outline(self, conversation: str) -> Outline:
        with self._transaction() as db:
            if not self._has(conversation):
                return Outline({})
            rows = db.execute("SELECT id, parent FROM messages WHERE conversation = ? ORDER BY number", [conversation])
            return Outline(dict(map(tuple, rows)))

    def messages(self, ids: Sequence[str], leave_out: Iterable[str] = ()) -> list[StoredMessage]:
        """`leave_out` names bulky fields that the caller will not look at."""
        columns = ", ".join(f"m.{name}" for name in StoredMessage.model_fields if name not in leave_out)
        query = f"SELECT {columns} FROM json_each(?) wanted JOIN messages m ON m.id = wanted.value ORDER BY wanted.key"
        with self._transaction() as db:
            return [StoredMessage(**_decoded(row)) for row in db.execute(query, [json.dumps(ids)])]

    def picture(self, digest: str, is_thumbnail: bool, unbegun: str) -> bytes | None:
        """From any of these conversations, or from the place of the one that is `unbegun`."""
        query = f"""SELECT {"thumbnail" if is_thumbnail else "data"} FROM pictures WHERE digest = ? AND (place = ?
            OR EXISTS (SELECT 1 FROM conversations WHERE id = place AND visitor IN (?, ?)))"""
        with self._transaction() as db:
            row = db.execute(query, [digest, unbegun, *self._visitors]).fetchone()
        return row[0] if row else None

    def create(self, conversations: Iterable[tuple[Conversation, Sequence[StoredMessage]]]) -> None:
        """All of them, or none."""
        with self._transaction() as db:
            for conversation, messages in conversations:
                _insert(db, "conversations", conversation.model_dump() | {"visitor": self._visitors[0]})
                for message in messages:
                    _insert(db, "messages", message.model_dump() | {"conversation": conversation.id})
                    Album(self.database, conversation.id).keep(message.attachments)
            counting = "SELECT count(*) FROM conversations WHERE visitor = ?"
            if self._visitors[0] and db.execute(counting, self._visitors[:1]).fetchone()[0] > MOST_FOR_A_VISITOR:
                raise OverLimitError(f"A visitor can keep {MOST_FOR_A_VISITOR} conversations. Delete some first.")

    def append(self, conversation: str, messages: Sequence[StoredMessage], **changes: Any) -> None:
        """A conversation from under a former name moves to the present one."""
        with self._transaction() as db:
            if not self._has(conversation):
                raise SpecguiError(DELETED)
            for message in messages:
                _insert(db, "messages", message.model_dump() | {"conversation": conversation})
            self.update(conversation, **changes, updated=time.time(), visitor=self._visitors[0])

    def advance(self, conversation: str, message: StoredMessage) -> bool:
        """Append under the message that is showing, unless another tab has gone on from it."""
        with self._transaction() as db:
            query = """UPDATE conversations SET current = ?, updated = ?
                WHERE id = ? AND current = ? AND visitor IN (?, ?)"""
            if not db.execute(query, [message.id, time.time(), conversation, message.parent, *self._visitors]).rowcount:
                return False
            _insert(db, "messages", message.model_dump() | {"conversation": conversation})
            return True

    def update(self, conversation: str, **changes: Any) -> None:
        with self._transaction() as db:
            if not (old := self.get(conversation)):
                return
            if "current" in changes:
                self._remember_forks(conversation, old.current, changes["current"])
            _update(db, "conversations", conversation, changes)

    def last_shown_under(self, conversation: str, message: str | None) -> str | None:
        """The end of the branch that each fork below the message last showed."""
        query = "SELECT id FROM messages WHERE conversation = ? AND is_chosen"
        with self._transaction() as db:
            chosen = {key for (key,) in db.execute(query, [conversation])}
            return self.outline(conversation).end_under(message, chosen)

    def update_replies(self, replies: Iterable[StoredMessage], fields: set[str]) -> None:
        """Only for replies that are still being written: a finished message never changes."""
        with self._transaction() as db:
            for reply in replies:
                _update(db, "messages", reply.id, reply.model_dump(include=fields))

    def delete(self, conversation: str) -> Restore:
        """It goes from the disk at once. What brings it back holds it in memory."""
        with self._transaction() as db:
            restore = self._snapshot(conversation, with_prepared=True)
            db.execute("DELETE FROM conversations WHERE id = ?", [conversation])
            for table in ("prepared", "pictures"):
                db.execute(f"DELETE FROM {table} WHERE place = ?", [conversation])
        self.database.empty_log()
        return restore

    def delete_messages(self, conversation: str, messages: Sequence[str], current: str | None) -> Restore:
        """The first is above the others. What follows them moves up to its place."""
        with self._transaction() as db:
            restore, parent = self._snapshot(conversation), self.outline(conversation).parents[messages[0]]
            among, named = "IN (SELECT value FROM json_each(?))", [conversation, json.dumps(messages)]
            db.execute(f"DELETE FROM messages WHERE conversation = ? AND id {among}", named)
            db.execute(f"UPDATE messages SET parent = ? WHERE conversation = ? AND parent {among}", [parent, *named])
            _update(db, "conversations", conversation, {"current": current, "candidates": []})
            Album(self.database, conversation).prune()
        self.database.empty_log()
        return restore

    def _snapshot(self, conversation: str, with_prepared: bool = False) -> Restore:
        """Restoring keeps what has been added since."""

        def rows(table: str, column: str) -> list[dict[str, Any]]:
            with self._transaction() as db:
                found = db.execute(f"SELECT * FROM {table} WHERE {column} = ? ORDER BY rowid", [conversation])
                return [{name: value for name, value in dict(row).items() if name != "number"} for row in found]

        def restore() -> None:
            with self._transaction() as db:
                known = {message["id"] for message in messages}
                newer = [message for message in rows("messages", "conversation") if message["id"] not in known]
                db.execute("DELETE FROM messages WHERE conversation = ?", [conversation])
                for table, kept in (("conversations", [own]), ("messages", messages + newer), *others.items()):
                    for row in kept:
                        db.execute(_inserting(table, row, "OR IGNORE"), row)
                Album(self.database, conversation).prune()  # of a waiting file that has been removed since
                if not newer:
                    _update(db, "conversations", conversation, {"current": own["current"]})

        if not self._has(conversation):
            raise SpecguiError(DELETED)
        (own,), messages = rows("conversations", "id"), rows("messages", "conversation")
        others = {"prepared": rows("prepared", "place") if with_prepared else [], "pictures": rows("pictures", "place")}
        return restore

    def _remember_forks(self, conversation: str, *ends: str | None) -> None:
        outline = self.outline(conversation)
        path = (message for end in ends for message in outline.path_to(end))
        forks = {outline.parents[message]: message for message in path if len(outline.siblings(message)) > 1}
        query = """UPDATE messages SET is_chosen = (id = ?2)
            WHERE conversation = ?3 AND parent IS ?1 AND is_chosen != (id = ?2)"""
        with self._transaction() as db:
            db.executemany(query, [(*fork, conversation) for fork in forks.items()])

    def _has(self, conversation: str) -> bool:
        query = "SELECT 1 FROM conversations WHERE id = ? AND visitor IN (?, ?)"
        with self._transaction() as db:
            return db.execute(query, [conversation, *self._visitors]).fetchone() is not None


def _encoded(values: dict[str, Any]) -> dict[str, Any]:
    return {name: json.dumps(to_jsonable_python(v)) if name in JSON_COLUMNS else v for name, v in values.items()}


def _decoded(row: sqlite3.Row) -> dict[str, Any]:
    return {name: json.loads(value) if name in JSON_COLUMNS else value for name, value in dict(row).items()}


def _inserting(table: str, columns: Iterable[str], on_conflict: str = "") -> str:
    return f"INSERT {on_conflict} INTO {table} ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"


def _insert(db: sqlite3.Connection, table: str, values: dict[str, Any]) -> None:
    db.execute(_inserting(table, values), _encoded(values))


def _update(db: sqlite3.Connection, table: str, row: str, values: dict[str, Any]) -> None:
    assignments = ", ".join(f"{name} = :{name}" for name in values)
    db.execute(f"UPDATE {table} SET {assignments} WHERE id = :row", _encoded(values) | {"row": row})
