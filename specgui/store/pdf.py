"""The text of a PDF."""

import io
from contextlib import closing

from specgui.errors import InputError
from specgui.system.workers import Unfinished, Worker

MOST_PAGES = 500
# A few kilobytes can unpack to hours of drawing, so the time allowed follows the size of the file.
LEAST_SECONDS, SECONDS_A_MEGABYTE, MOST_SECONDS = 10, 50, 120


def pdf_text(data: bytes, name: str, most_characters: int) -> str:
    """Stops at the page that passes `most_characters`."""
    seconds = min(LEAST_SECONDS + SECONDS_A_MEGABYTE * len(data) / (1 << 20), MOST_SECONDS)
    try:
        with closing(Worker(_extract)) as worker:
            return worker.run(data, name, most_characters, seconds=seconds)
    except Unfinished as reason:
        raise InputError(f"{name} cannot be read as a PDF ({reason}). Save it again, or paste its text.") from reason


def _extract(data: bytes, name: str, most_characters: int) -> str:
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    text = ""
    try:
        pages = PdfReader(io.BytesIO(data)).pages
        if len(pages) > MOST_PAGES:
            raise InputError(f"{name} has more pages than the limit of {MOST_PAGES}. Attach a part of it.")
        for page in pages:
            text += page.extract_text() + "\n\n"
            if len(text.strip()) > most_characters:
                break
    except FileNotDecryptedError as error:
        raise InputError(f"{name} is locked with a password. Attach a copy without one.") from error
    return text.strip()
