"""Reads the documents and pictures that users attach."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from specgui.errors import InputError
from specgui.store.readers import office, pdf, picture, web_page
from specgui.store.records import Attachment
from specgui.system.files import decode_text, read_bytes
from specgui.system.workers import Unfinished, Worker
from specgui.text import picture_files
from specgui.text.messages import clean

LARGEST_FILE = 10 << 20  # of plain text, and of anything from a visitor
LARGEST_DOCUMENT = 100 << 20  # most of a large one is pictures
MOST_CHARACTERS = 4_000_000
MOST_FILES = 10
# A few kilobytes can unpack to hours of work, so the time allowed follows the size of the file.
LEAST_SECONDS, SECONDS_A_MEGABYTE, MOST_SECONDS = 10, 50, 120
MARKDOWN_SUFFIXES = (".md", ".markdown")

Reader = Callable[[bytes, str, int], Attachment]


def read_attachment(path: Path, name: str = "") -> Attachment:
    name, suffix = clean(name or path.name), path.suffix.lower()
    data = read_bytes(path, LARGEST_DOCUMENT)
    if document := _kind_of(data, suffix):
        seconds = min(LEAST_SECONDS + SECONDS_A_MEGABYTE * len(data) / (1 << 20), MOST_SECONDS)
        file = _read_in_worker(*document, data, name, seconds)
    elif picture_files.SIGNATURE.match(data) or suffix in picture.SUFFIXES:
        return _read_picture(data, name)
    elif len(data) > LARGEST_FILE:
        raise InputError(f"{name} is larger than the limit of {LARGEST_FILE >> 20} MB. Attach a part of it.")
    else:
        text = clean(decode_text(data, name, LARGEST_FILE))
        file = Attachment(name=name, text=text, is_markdown=suffix in MARKDOWN_SUFFIXES)
    if file.is_scan and not file.pictures:
        raise InputError(f"{name} is a scan, and its pages cannot be drawn. Save it again, or run OCR on it.")
    if not (file.text.strip() or file.pictures):
        is_page = suffix in web_page.SUFFIXES
        advice = "To attach its source, name it .txt." if is_page else "Check that it is the right file."
        raise InputError(f"{name} has no text in it. {advice}")
    if len(file.text) > MOST_CHARACTERS:
        raise InputError(f"{name} has more text than the limit of {MOST_CHARACTERS:,} characters. Attach a part of it.")
    return file


def read_picture(path: Path) -> Attachment:
    """Anything else is refused."""
    return _read_picture(read_bytes(path, LARGEST_DOCUMENT), clean(path.name))


def _read_picture(data: bytes, name: str) -> Attachment:
    picture_files.require_small(len(data), name)
    return _read_in_worker(picture.read, "a picture", data, name, picture_files.SECONDS)


def _kind_of(data: bytes, suffix: str) -> tuple[Reader, str] | None:
    """A document's reader, and what to call it. The content counts before the name."""
    if data.startswith((office.ZIP, office.OLE, office.RTF)):
        return office.read, "a document"
    if data.lstrip().startswith(b"%PDF-") or suffix == ".pdf":
        return pdf.read, "a PDF"
    return (web_page.read, "a web page") if suffix in web_page.SUFFIXES else None


def _read_in_worker(reader: Reader, kind: str, data: bytes, name: str, seconds: float) -> Attachment:
    try:
        with closing(Worker(reader)) as worker:
            return worker.run(data, name, MOST_CHARACTERS, seconds=seconds)
    except Unfinished as reason:
        advice = "Save it again" + ", or paste its text" * (reader is not picture.read)
        raise InputError(f"{name} cannot be read as {kind} ({reason}). {advice}.") from reason
