"""Reads the text of files that users attach."""

from pathlib import Path

from specgui.errors import InputError
from specgui.store.pdf import pdf_text
from specgui.store.records import Attachment
from specgui.system.files import decode_text
from specgui.text.messages import clean

LARGEST_FILE = 10 << 20
MOST_CHARACTERS = 1_000_000
MOST_FILES = 10


def read_attachment(path: Path, name: str = "") -> Attachment:
    name = name or path.name
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{name} is larger than the limit of {LARGEST_FILE >> 20} MB. Attach a part of it.")
    data = path.read_bytes()
    is_pdf = data.lstrip().startswith(b"%PDF-") or path.suffix.lower() == ".pdf"
    text = pdf_text(data, name, MOST_CHARACTERS) if is_pdf else decode_text(data, name, LARGEST_FILE)
    if not text.strip():
        advice = "It may be a scan: run OCR on it first." if is_pdf else "Check that it is the right file."
        raise InputError(f"{name} has no text in it. {advice}")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{name} has more text than the limit of {MOST_CHARACTERS:,} characters. Attach a part of it.")
    return Attachment(name=clean(name), text=clean(text))
