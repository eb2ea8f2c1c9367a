"""Reads the text of files that users attach."""

import codecs
import io
from pathlib import Path

from specgui.errors import InputError, SpecguiError
from specgui.files import decode_text
from specgui.store.records import Attachment
from specgui.text.prompts import clean

LARGEST_FILE = 10 << 20
MOST_CHARACTERS = 1_000_000
MOST_PAGES = 500
MOST_FILES = 10


def read_attachment(path: Path) -> Attachment:
    name = path.name
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{name} is larger than the limit of {LARGEST_FILE >> 20} MB. Attach a part of it.")
    data = path.read_bytes()
    is_pdf = data.lstrip().startswith(b"%PDF-") or path.suffix.lower() == ".pdf"
    text = _pdf_text(data, name) if is_pdf else _plain_text(data, name)
    if not text.strip():
        advice = "It may be a scan: run OCR on it first." if is_pdf else "Check that it is the right file."
        raise InputError(f"{name} has no text in it. {advice}")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{name} has more text than the limit of {MOST_CHARACTERS:,} characters. Attach a part of it.")
    return Attachment(name=clean(name), text=clean(text))


def _plain_text(data: bytes, name: str) -> str:
    binary = InputError(f"{name} is a binary file. Attach text, code or a PDF.")
    if b"\0" in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise binary
    text = decode_text(data, name, LARGEST_FILE)
    if "\0" in text:
        raise binary
    return text


def _pdf_text(data: bytes, name: str) -> str:
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    try:
        pages = PdfReader(io.BytesIO(data)).pages
        if len(pages) > MOST_PAGES:
            raise InputError(f"{name} has more pages than the limit of {MOST_PAGES}. Attach a part of it.")
        text = ""
        for page in pages:
            text += page.extract_text() + "\n\n"
            if len(text) > MOST_CHARACTERS:
                break
    except SpecguiError:
        raise
    except FileNotDecryptedError as error:
        raise InputError(f"{name} is locked with a password. Attach a copy without one.") from error
    except Exception as error:  # a damaged PDF can make pypdf raise nearly anything
        raise InputError(
            f"{name} cannot be read as a PDF ({str(error)[:100]}). Save it again, or paste its text."
        ) from error
    return text.strip()
