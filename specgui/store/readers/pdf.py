"""The text of a PDF, where each page starts in it, which pages are scans, and pictures of those."""

import io
from collections.abc import Sequence
from typing import Any

from specgui.errors import InputError
from specgui.store.readers import picture
from specgui.store.records import Attachment, StoredPicture
from specgui.store.scans import MOST_SCANS
from specgui.text.messages import clean
from specgui.text.picture_files import encoded

MOST_PAGES = 2000
# A scan is mostly picture, though it may have margins. Its only text is a stamp, such as the scanner's name.
LEAST_PICTURE_SHARE, LONGEST_STAMP = 0.3, 100
SCAN_SIDE = 1600  # pixels on its longer side: about 140 an inch on A4, at which small print is still legible


def read(data: bytes, name: str, most_characters: int) -> Attachment:
    """Stops at the page that passes `most_characters`."""
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    texts, starts, scans, length = [], [], [], 0
    try:
        pages = PdfReader(io.BytesIO(data)).pages
        if len(pages) > MOST_PAGES:
            raise InputError(f"{name} has more pages than the limit of {MOST_PAGES:,}. Attach a part of it.")
        for number, page in enumerate(pages, 1):
            text, is_scan = _read_page(page)
            starts.append(length)
            if is_scan:
                scans.append(number)
            if text:
                texts.append(text + "\n\n")
                length += len(texts[-1])
            if length > most_characters + len("\n\n"):
                break
    except FileNotDecryptedError as error:
        raise InputError(f"{name} is locked with a password. Attach a copy without one.") from error
    text, pictures = "".join(texts).rstrip(), _drawn(data, scans[:MOST_SCANS]) if scans else []
    return Attachment(name=name, text=text, page_starts=starts, scanned_pages=scans, pictures=pictures)


def _drawn(data: bytes, numbers: Sequence[int]) -> list[StoredPicture]:
    """Whole pages, since a scan may be turned, or lie in strips or layers. None, if PDFium refuses the file."""
    from pypdfium2 import PdfDocument, PdfiumError

    pictures = []
    try:
        with PdfDocument(data) as document:
            for number in numbers:
                page = document[number - 1]
                image = page.render(scale=SCAN_SIDE / max(page.get_size())).to_pil().convert("RGB")
                pictures.append(picture.stored(encoded(image, is_lossy=True), number))
                page.close()
    except PdfiumError:
        return []
    return pictures


def _read_page(page: Any) -> tuple[str, bool]:
    """Its text, and whether it is a scan."""
    areas = []

    def measure_picture(operator: bytes, operands: object, matrix: Sequence[float], text_matrix: object) -> None:
        if operator in (b"Do", b"INLINE IMAGE"):  # a picture is a unit square, stretched by the matrix
            areas.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))

    text = clean(page.extract_text(visitor_operand_before=measure_picture)).strip()
    if not areas or len(text) > LONGEST_STAMP:
        return text, False
    return text, sum(areas) >= LEAST_PICTURE_SHARE * abs(page.mediabox.width * page.mediabox.height)
