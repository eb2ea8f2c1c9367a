"""Quantized weights on disk, so that a second start is quick."""

import hashlib
import logging
import os
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from specgui.backends.cpu.native import Bytes, claim_pages
from specgui.system.files import cache_folder, replacing

log = logging.getLogger(__name__)

LAYOUT_VERSION = 12  # part of the key: raise it when the packing or the quantizer changes
PIECE_BYTES = 1 << 24  # each with a checksum
UNUSED_SECONDS = 30 * 24 * 3600  # after which cached weights make way for new ones


def file_for(origin: Path | None, *recipe: object) -> Path:
    """`recipe` is all that decides its bytes."""
    key = hashlib.sha256(repr((LAYOUT_VERSION, *recipe)).encode()).hexdigest()[:32]
    return cache_folder() / "weights" / f"{_mark(origin)}-{key}.bin"


def copies_of(files: Iterable[Path]) -> list[Path]:
    """The cached weights that were made from any of these files, at any precision, and before any change to them."""
    marks = set(map(_mark, files))
    return [copy for copy in (cache_folder() / "weights").glob("*.bin") if copy.name.partition("-")[0] in marks]


def _mark(origin: Path | None) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(origin)) if origin else b"").hexdigest()[:16]


def save(file: Path, memory: Bytes) -> None:
    try:
        for other in file.parent.glob("*.bin"):
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                other.unlink(missing_ok=True)
        with replacing(file) as partial, partial.open("wb") as out:
            out.write(memory.data)
            out.writelines(_checksum(memory[start:][:PIECE_BYTES]) for start in range(0, len(memory), PIECE_BYTES))
    except OSError as error:
        log.warning("The quantized weights were not cached (%s), so the next start will be slow too.", error)


def _checksum(memory: Bytes) -> bytes:
    return zlib.crc32(memory.data).to_bytes(4, "little")


def read_into(memory: Bytes, file: Path, threads: int) -> bool:
    """Whether it was there, and whole."""

    def read(start: int) -> bytes:
        piece = memory[start:][:PIECE_BYTES]
        claim_pages(piece)  # if the read did that, Linux would hold up other threads that allocate
        with file.open("rb") as part:
            part.seek(start)
            part.readinto(piece.data)
        return _checksum(piece)

    try:
        with file.open("rb") as cached, ThreadPoolExecutor(threads) as readers:
            checksums = b"".join(readers.map(read, range(0, len(memory), PIECE_BYTES)))
            cached.seek(len(memory))
            if cached.read(len(checksums) + 1) != checksums:
                return False
    except OSError:
        return False
    with suppress(OSError):
        file.touch()
    return True
