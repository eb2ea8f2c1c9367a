"""The bytes of pictures. They lie apart from the messages that name them, so that drawing a chat reads none."""

from collections.abc import Iterable, Sequence
from functools import cache

from specgui.errors import InputError
from specgui.store.database import Database
from specgui.store.records import Attachment, StoredMessage, StoredPicture

UNNAMED = """DELETE FROM pictures WHERE place = ?1 AND digest NOT IN (
    SELECT json_extract(picture.value, '$.digest')
    FROM messages, json_each(attachments) file, json_each(file.value, '$.pictures') picture WHERE conversation = ?1
    UNION SELECT json_extract(picture.value, '$.digest')
    FROM prepared, json_each(prepared.value, '$.pictures') picture WHERE place = ?1 AND field GLOB 'file:*')"""


class Album:
    def __init__(self, database: Database, place: str) -> None:
        """Its place is that of a `Prepared`: a conversation's id, or a name for a chat that has yet to begin."""
        self._transaction, self._place = database.transaction, place

    def keep(self, files: Iterable[Attachment]) -> None:
        """A picture that comes without its bytes is one that is here already."""
        rows = [(self._place, p.digest, p.thumbnail, p.data) for file in files for p in file.pictures if p.data]
        with self._transaction() as db:
            db.executemany("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?)", rows)

    def fill(self, pictures: Iterable[StoredPicture]) -> None:
        """Gives them their bytes."""

        @cache  # each version of an edited question names the same ones
        def bytes_of(digest: str) -> bytes:
            with self._transaction() as db:
                query = "SELECT data FROM pictures WHERE place = ? AND digest = ?"
                if not (row := db.execute(query, [self._place, digest]).fetchone()):
                    raise InputError("A picture has been deleted, perhaps in another tab. Attach it again.")
            return row[0]

        for picture in pictures:
            picture.data = picture.data or bytes_of(picture.digest)

    def filled(self, messages: Sequence[StoredMessage]) -> list[StoredMessage]:
        self.fill(each for message in messages for file in message.attachments for each in file.pictures)
        return list(messages)

    def prune(self) -> None:
        """Deletes those that no message and no waiting file names."""
        with self._transaction() as db:
            db.execute(UNNAMED, [self._place])
