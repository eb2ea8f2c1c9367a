"""What a user has prepared and not yet used: text, files, edits and settings. Each field is kept by itself."""

from collections.abc import Mapping

from specgui.store.album import Album
from specgui.store.database import Database


class Prepared:
    def __init__(self, database: Database, place: str) -> None:
        """A place is a conversation's id, or a name for something else of one user's. The caller checks whose."""
        self._transaction, self.place = database.transaction, place
        self.album = Album(database, place)

    def get(self, field: str) -> str | None:
        with self._transaction() as db:
            row = db.execute("SELECT value FROM prepared WHERE place = ? AND field = ?", [self.place, field]).fetchone()
        return row[0] if row else None

    def under(self, kind: str) -> dict[str, str]:
        """The fields called `kind:name`, by name, in the order that they were first written."""
        query = "SELECT field, value FROM prepared WHERE place = ? AND field GLOB ? ORDER BY rowid"
        with self._transaction() as db:
            return {field[len(kind) + 1 :]: value for field, value in db.execute(query, [self.place, f"{kind}:*"])}

    def write(self, fields: Mapping[str, str | None]) -> None:
        """None removes a field."""
        upsert = "INSERT INTO prepared VALUES (?, ?, ?) ON CONFLICT (place, field) DO UPDATE SET value = excluded.value"
        with self._transaction() as db:
            for field, value in fields.items():
                if value is None:
                    db.execute("DELETE FROM prepared WHERE place = ? AND field = ?", [self.place, field])
                else:
                    db.execute(upsert, [self.place, field, value])

    def move_to(self, other: "Prepared") -> None:
        with self._transaction() as db:
            for table in ("prepared", "pictures"):
                db.execute(f"UPDATE {table} SET place = ? WHERE place = ?", [other.place, self.place])
