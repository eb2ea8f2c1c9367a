"""The SQLite file that holds conversations: its schema, its upgrades and its transactions."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from specgui.errors import SpecguiError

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
        "ALTER TABLE conversations ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE messages ADD COLUMN is_chosen INTEGER NOT NULL DEFAULT 0",  # among its siblings
        "CREATE TABLE prepared (place TEXT NOT NULL, field TEXT NOT NULL, value TEXT NOT NULL, UNIQUE (place, field))",
    ),
    (
        # The thumbnail comes first, or SQLite would read through the picture to reach it.
        """CREATE TABLE pictures (
            place TEXT NOT NULL, digest TEXT NOT NULL, thumbnail BLOB NOT NULL, data BLOB NOT NULL,
            UNIQUE (place, digest))""",
        "CREATE INDEX by_digest ON pictures (digest, place)",
    ),
)
SCHEMA_VERSION = len(MIGRATIONS)
LOCK_WAIT_SECONDS = 10


class Database:
    """Safe to share between threads, and between servers that use one data folder."""

    def __init__(self, folder: Path | None) -> None:
        """With no folder, nothing outlasts the process. A file that cannot be used is not touched."""
        self._lock, self._depth = threading.RLock(), 0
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

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """One inside another is part of it."""
        try:
            with self._lock, nullcontext() if self._depth else self._db:
                self._depth += 1
                try:
                    yield self._db
                finally:
                    self._depth -= 1
        except sqlite3.Error as error:
            raise SpecguiError(
                f"The conversations could not be read or saved ({error}). Check the disk and the data folder."
            ) from error

    def outside_changes(self) -> int:
        """A number that moves when another server writes."""
        with self.transaction() as db:
            return db.execute("PRAGMA data_version").fetchone()[0]

    def empty_log(self) -> None:
        """It holds every earlier state of the pages that a deletion has made zeros."""
        with self.transaction() as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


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
