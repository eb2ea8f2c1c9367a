"""The pictures in an export. Ours has each once, as a data URL under its digest."""

import time
from collections.abc import Sequence
from functools import cache

from specgui.errors import InputError
from specgui.store.readers import picture
from specgui.store.records import Attachment, StoredMessage
from specgui.system.workers import Unfinished, Workers
from specgui.text.picture_files import SECONDS, require_small
from specgui.text.picture_parts import bytes_in

# What all of an import's pictures may take, for each megabyte that it may have. A small file can be a vast picture.
PIXELS_A_MEGABYTE, SECONDS_A_MEGABYTE = 40_000_000, 5


def data_urls(messages: Sequence[StoredMessage]) -> dict[str, str]:
    distinct = {each.digest: each for message in messages for file in message.attachments for each in file.pictures}
    return {digest: each.picture.data_url for digest, each in distinct.items()}


class ImportedPictures:
    """Anyone can write an export, so its pictures are read like any other file."""

    def __init__(self, limit: int) -> None:
        self._workers, megabytes = Workers(picture.read, most=1, patience=0), limit / (1 << 20)
        self._pixels_left, self._seconds_left = megabytes * PIXELS_A_MEGABYTE, megabytes * SECONDS_A_MEGABYTE

    def read(self, url: object, name: str) -> Attachment:
        if min(self._pixels_left, self._seconds_left) <= 0:
            raise InputError("there are more pictures than one import can read. Import fewer chats at once.")
        require_small(len(data := bytes_in(url, name)), name)
        started = time.monotonic()
        try:
            file = self._workers.run(data, name, seconds=SECONDS)
        except Unfinished as reason:
            raise InputError(f"{name} cannot be read as a picture ({reason}). Export the chat again.") from reason
        finally:
            self._seconds_left -= time.monotonic() - started
        self._pixels_left -= file.pictures[0].width * file.pictures[0].height
        return file

    def fill(self, messages: Sequence[StoredMessage], urls: object) -> None:
        """Gives the pictures of our own export their bytes."""

        @cache
        def read(digest: str, name: str) -> Attachment:
            if not (isinstance(urls, dict) and digest in urls):
                raise InputError(f"`pictures` lacks one that {name} needs. Export the chat again.")
            return self.read(urls[digest], name)

        for message in messages:
            for file in message.attachments:
                if file.pictures and message.role != "user":
                    raise InputError("only a user's message can have a picture. Move it to one.")
                file.pictures = [
                    read(each.digest, file.name[:255]).pictures[0].model_copy(update={"page": each.page})
                    for each in file.pictures
                ]
