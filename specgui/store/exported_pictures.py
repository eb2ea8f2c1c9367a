"""The pictures of an export: each once, as a data URL under its digest."""

from collections.abc import Sequence
from functools import cache

from specgui.errors import InputError
from specgui.store.readers import picture
from specgui.store.records import StoredMessage, StoredPicture
from specgui.system.workers import Unfinished, Workers
from specgui.text.picture_files import SECONDS, require_small
from specgui.text.picture_parts import bytes_in

PIXELS_A_BYTE = 40  # of the limit on an import's size. A photo has about 4, and a screenshot about 10


def data_urls(messages: Sequence[StoredMessage]) -> dict[str, str]:
    distinct = {each.digest: each for message in messages for file in message.attachments for each in file.pictures}
    return {digest: each.picture.data_url for digest, each in distinct.items()}


class ImportedPictures:
    """Anyone can write an export, so its pictures are read like any other file's."""

    def __init__(self, limit: int) -> None:
        self._workers, self._most_pixels, self._pixels = Workers(picture.read, 1, 0), limit * PIXELS_A_BYTE, 0

    def fill(self, messages: Sequence[StoredMessage], urls: object) -> None:
        @cache
        def read(digest: str, name: str) -> StoredPicture:
            if not (isinstance(urls, dict) and digest in urls):
                raise InputError(f"`pictures` lacks one that {name} needs. Export the chat again.")
            return self._read(bytes_in(urls[digest], name), name)

        for message in messages:
            for file in message.attachments:
                if file.pictures and message.role != "user":
                    raise InputError("only a user's message can have a picture. Move it to one.")
                file.pictures = [
                    read(each.digest, file.name[:255]).model_copy(update={"page": each.page}) for each in file.pictures
                ]

    def _read(self, data: bytes, name: str) -> StoredPicture:
        require_small(len(data), name)
        try:
            (found,) = self._workers.run(data, name, seconds=SECONDS).pictures
        except Unfinished as reason:
            raise InputError(f"{name} cannot be read as a picture ({reason}). Export the chat again.") from reason
        self._pixels += found.width * found.height
        if self._pixels > self._most_pixels:
            raise InputError(f"the pictures have over {self._most_pixels // 10**6:,} megapixels. Import fewer chats.")
        return found
