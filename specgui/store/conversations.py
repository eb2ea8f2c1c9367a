"""Conversations in SQLite."""

import copy
import json
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from specgui.errors import OverLimitError, SpecguiError
from specgui.store.records import Conversation, Outline, StoredMessage

APPLICATION_ID = 0x53504743
# The statements that bring a database from each version to the next. Never change one that has been released.
MIGRATIONS = (
    (
        """CREATE TABLE conversations (
            id TEXT PRIMARY KEY, title TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL,
            system_prompt TEXT NOT NULL, settings TEXT NOT NULL, current TEXT, candidates TEXT NOT NULL)""",
        "CREATE INDEX by_update ON conversations (updated)",
        """CREATE TABLE messages (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
            conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
            parent TEXT, role TEXT NOT NULL, created REAL NOT NULL, content TEXT NOT NULL,
            attachments TEXT NOT NULL, recipe TEXT NOT NULL, marks TEXT NOT NULL)""",
        "CREATE INDEX by_conversation ON messages (conversation, number, id, parent)",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    (
        "ALTER TABLE conversations ADD COLUMN visitor TEXT NOT NULL DEFAULT ''",
        "DROP INDEX by_update",
        "CREATE INDEX by_visitor ON conversations (visitor, updated)",
    ),
    (
        "ALTER TABLE messages ADD COLUMN reasoning TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE messages ADD COLUMN tool_calls TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE messages ADD COLUMN tool_call_id TEXT NOT NULL DEFAULT ''",
    ),
)
SCHEMA_VERSION = len(MIGRATIONS)
MOST_FOR_A_VISITOR = 500
LOCK_WAIT_SECONDS = 10
JSON_COLUMNS = {"settings", "candidates", "attachments", "recipe", "marks", "tool_calls"}


class Conversations:
    """The owner's, or one visitor's. Safe to share between threads, and between servers that use one data folder."""

    def __init__(self, folder: Path | None) -> None:
        """With no folder, nothing outlasts the process. A file that cannot be used is not touched."""
        self._lock, self._visitor = threading.Lock(), ""
        path = folder and folder / "conversations.db"
        try:
            if path and path.exists():
                _inspect(path)
            elif folder:
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._db = sqlite3.connect(path or ":memory:", timeout=LOCK_WAIT_SECONDS, check_same_thread=False)
            _migrate(self._db)
        except (OSError, sqlite3.OperationalError) as error:
            raise SpecguiError(f"Cannot use {path} ({error}). Check its permissions, or use --data-dir.") from error
        self._db.row_factory = sqlite3.Row
        self._db.create_function("folded", 1, str.casefold, deterministic=True)

    def of(self, visitor: str) -> "Conversations":
        """The same store, showing only that visitor's conversations. The owner's name is empty."""
        view = copy.copy(self)
        view._visitor = visitor
        return view

    def listing(self, search: str = "", most: int = 50) -> list[tuple[str, str]]:
        """Ids and titles, latest first. `search` looks in titles and messages, in any letter case."""
        query = """
            SELECT id, title FROM conversations c
            WHERE visitor = :visitor AND (:words = '' OR instr(folded(title), :words)
               OR EXISTS (SELECT 1 FROM messages WHERE conversation = c.id AND instr(folded(content), :words)))
            ORDER BY updated DESC LIMIT :most"""
        with self._transaction() as db:
            rows = db.execute(query, {"words": search.strip().casefold(), "most": most, "visitor": self._visitor})
            return list(map(tuple, rows))

    def get(self, conversation: str | None) -> Conversation | None:
        query = f"SELECT {', '.join(Conversation.model_fields)} FROM conversations WHERE id = ? AND visitor = ?"
        with self._transaction() as db:
            row = db.execute(query, [conversation, self._visitor]).fetchone()
        return Conversation(**_decoded(row)) if row else None

    def outline(self, conversation: str) -> Outline:
        with self._transaction() as db:
            rows = db.execute("SELECT id, parent FROM messages WHERE conversation = ? ORDER BY number", [conversation])
            return Outline(dict(map(tuple, rows)) if self._has(conversation) else {})

    def messages(self, ids: Sequence[str], leave_out: Iterable[str] = ()) -> list[StoredMessage]:
        """`leave_out` names bulky fields that the caller will not look at."""
        columns = ", ".join(f"m.{name}" for name in StoredMessage.model_fields if name not in leave_out)
        query = f"SELECT {columns} FROM json_each(?) wanted JOIN messages m ON m.id = wanted.value ORDER BY wanted.key"
        with self._transaction() as db:
            return [StoredMessage(**_decoded(row)) for row in db.execute(query, [json.dumps(ids)])]

    def create(self, conversations: Iterable[tuple[Conversation, Sequence[StoredMessage]]]) -> None:
        """All of them, or none."""
        with self._transaction() as db:
            for conversation, messages in conversations:
                _insert(db, "conversations", conversation.model_dump() | {"visitor": self._visitor})
                for message in messages:
                    _insert(db, "messages", message.model_dump() | {"conversation": conversation.id})
            counting = "SELECT count(*) FROM conversations WHERE visitor = ?"
            if self._visitor and db.execute(counting, [self._visitor]).fetchone()[0] > MOST_FOR_A_VISITOR:
                raise OverLimitError(f"A visitor can keep {MOST_FOR_A_VISITOR} conversations. Delete some first.")

    def append(self, conversation: str, messages: Sequence[StoredMessage], **changes: Any) -> None:
        with self._transaction() as db:
            if not self._has(conversation):
                raise SpecguiError("The conversation was deleted in another tab. Start a new one.")
            for message in messages:
                _insert(db, "messages", message.model_dump() | {"conversation": conversation})
            _update(db, "conversations", conversation, changes | {"updated": time.time()})

    def advance(self, conversation: str, message: StoredMessage) -> bool:
        """Append under the message that is showing, unless another tab has gone on from it."""
        with self._transaction() as db:
            query = "UPDATE conversations SET current = ?, updated = ? WHERE id = ? AND visitor = ? AND current = ?"
            if not db.execute(query, [message.id, time.time(), conversation, self._visitor, message.parent]).rowcount:
                return False
            _insert(db, "messages", message.model_dump() | {"conversation": conversation})
            return True

    def update(self, conversation: str, **changes: Any) -> None:
        with self._transaction() as db:
            if self._has(conversation):
                _update(db, "conversations", conversation, changes)

    def update_replies(self, replies: Iterable[StoredMessage], fields: set[str]) -> None:
        """Only for replies that are still being written: a finished message never changes."""
        with self._transaction() as db:
            for reply in replies:
                _update(db, "messages", reply.id, reply.model_dump(include=fields))

    def delete(self, conversation: str) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM conversations WHERE id = ? AND visitor = ?", [conversation, self._visitor])
        with self._transaction() as db:  # the log holds every earlier state of the pages that are now zeros
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _has(self, conversation: str) -> bool:
        query = "SELECT 1 FROM conversations WHERE id = ? AND visitor = ?"
        return self._db.execute(query, [conversation, self._visitor]).fetchone() is not None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise SpecguiError(
                f"The conversations could not be read or saved ({error}). Check the disk and the data folder."
            ) from error


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    """SQLite does not wait for the lock that this takes, and another server may be starting."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _migrate(db: sqlite3.Connection) -> None:
    _use_write_ahead_log(db)
    db.execute("PRAGMA foreign_keys = ON")
    db.execute("PRAGMA secure_delete = ON").fetchall()  # what is deleted or replaced is overwritten
    with db:
        db.execute("BEGIN IMMEDIATE")  # the version is read under the lock, since another server may be starting
        for version in range(db.execute("PRAGMA user_version").fetchone()[0], SCHEMA_VERSION):
            for statement in (*MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                db.execute(statement)


def _inspect(path: Path) -> None:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            db.execute("BEGIN")  # one snapshot, since another server may be making the tables
            pragmas = ("user_version", "application_id", "quick_check(1)")
            version, application, health = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
            (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError as error:
        version, application, health, tables = 0, 0, str(error), 0
    if version > SCHEMA_VERSION and application == APPLICATION_ID:
        raise SpecguiError(f"{path} is from a newer specgui, and was left as it is. Upgrade, or use --data-dir.")
    if health != "ok" or (tables and application != APPLICATION_ID):
        raise SpecguiError(
            f"{path} is damaged or not ours, and was left as it is. Restore it from a backup, or move it away."
        )


def _encoded(values: dict[str, Any]) -> dict[str, Any]:
    return {name: json.dumps(to_jsonable_python(v)) if name in JSON_COLUMNS else v for name, v in values.items()}


def _decoded(row: sqlite3.Row) -> dict[str, Any]:
    return {name: json.loads(value) if name in JSON_COLUMNS else value for name, value in dict(row).items()}


def _insert(db: sqlite3.Connection, table: str, values: dict[str, Any]) -> None:
    db.execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES (:{', :'.join(values)})", _encoded(values))


def _update(db: sqlite3.Connection, table: str, row: str, values: dict[str, Any]) -> None:
    assignments = ", ".join(f"{name} = :{name}" for name in values)
    db.execute(f"UPDATE {table} SET {assignments} WHERE id = :row", _encoded(values) | {"row": row})
