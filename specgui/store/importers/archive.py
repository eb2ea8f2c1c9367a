"""The conversations in a ChatGPT .zip. They are unpacked in memory, and the pictures beside them are not."""

import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from specgui.errors import SpecguiError

# The privacy portal's download has the usual .zip inside another.
WANTED = re.compile(r"(?:\A|[/\\])(conversations(?:-\d+)?\.json|conversations__[^/\\]*\.zip)\Z", re.IGNORECASE)
WAY_OUT = "Unzip it, and import the files whose names start with `conversations`, one at a time."


def is_zip(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) in (b"PK\3\4", b"PK\5\6")
    except OSError:
        return False  # reading it as text says why


def conversation_files(path: Path, limit: int) -> Iterator[tuple[str, bytes]]:
    """Names and contents. `limit` is on all that is unpacked, in bytes."""
    archives: list[Path | io.BytesIO] = [path]
    room, is_found = limit, False
    try:
        for source in archives:
            with ZipFile(source) as archive:
                for member in sorted(archive.infolist(), key=lambda member: member.filename):
                    if not (wanted := WANTED.search(member.filename)):
                        continue
                    if (room := room - max(member.file_size, member.compress_size)) < 0:
                        raise SpecguiError(
                            f"Nothing was imported: {path.name} unpacks to more than the limit of {limit:,} bytes. "
                            + WAY_OUT
                        )
                    # With other methods, zipfile unpacks without bound however little is asked for.
                    if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & 1:
                        raise SpecguiError(
                            f"Nothing was imported: {path.name} has a password, or an unusual compression. {WAY_OUT}"
                        )
                    with archive.open(member) as file:
                        data = file.read(member.file_size + 1)
                    if wanted[1].lower().endswith(".json"):
                        is_found = True
                        yield f"{path.name}, {wanted[1]}", data
                    elif source is path:
                        archives.append(io.BytesIO(data))
    except (BadZipFile, zlib.error, EOFError, OSError, ValueError, OverflowError, NotImplementedError) as error:
        raise SpecguiError(f"Nothing was imported: {path.name} is damaged ({error}). Download it again.") from error
    if not is_found:
        raise SpecguiError(
            f"Nothing was imported: {path.name} has no conversations.json, as ChatGPT's export does. "
            "Unzip it, and import the JSON file that holds the chats."
        )
