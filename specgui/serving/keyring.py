"""The owner's token and the page's logins, kept in the data folder so that they outlast a restart."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

log = logging.getLogger(__name__)

LOGIN_SECONDS = 30 * 86400


def kept_token(data_folder: Path) -> str:
    path, token = data_folder / "owner-token", secrets.token_urlsafe(24)
    try:
        data_folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(data_folder / ".lock"):  # another server may be starting
            path.touch(0o600)
            if len(kept := path.read_text("ascii").strip()) >= len(token):
                return kept
            path.write_text(token, "ascii")
    except (OSError, ValueError) as error:
        log.warning("The owner's token cannot be kept, so it is new at each start: %s", error)
    return token


class Logins:
    """A browser holds a random ticket. An empty file is named by its hash with the login, so the folder gives
    neither away, and a new password ends the old one's tickets."""

    def __init__(self, data_folder: Path, logins: Iterable[str]) -> None:
        self._folder, self._logins = data_folder / "logins", list(logins)
        self._unsaved: set[Path] = set()  # for a folder that cannot be written

    def begin(self, login: str) -> str:
        path = self._path(ticket := secrets.token_urlsafe(24), login)
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            for old in self._folder.iterdir():
                if not _is_current(old):
                    old.unlink(missing_ok=True)
            path.touch()
        except OSError:
            self._unsaved.add(path)
        return ticket

    def user_of(self, ticket: str) -> str | None:
        for login in self._logins if ticket else ():
            if (path := self._path(ticket, login)) in self._unsaved or _is_current(path):
                return login.partition(":")[0]
        return None

    def end(self, ticket: str) -> None:
        for login in self._logins:
            self._unsaved.discard(path := self._path(ticket, login))
            with suppress(OSError):
                path.unlink()

    def _path(self, ticket: str, login: str) -> Path:
        return self._folder / hashlib.sha256(ascii([ticket, login]).encode()).hexdigest()


def _is_current(path: Path) -> bool:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime < LOGIN_SECONDS
    return False
