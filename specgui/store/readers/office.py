"""Word, PowerPoint, Excel, their OpenDocument kin, RTF and EPUB, as Markdown."""

import io
import re
from zipfile import ZipFile

from specgui.errors import InputError
from specgui.store.readers import slides
from specgui.store.records import Attachment

ZIP, OLE, RTF = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"{\\rtf"  # OLE holds the older formats, and locked newer ones
LARGEST_UNPACKED = 256 << 20
# What only a program that follows a document's inner links needs: their targets, and where they lead.
ANCHOR, INNER_LINK = re.compile(r'<a id="[^"<>]*"></a>'), re.compile(r"(?<!\\)\[([^][\n]*)\]\(#[^()\s]*\)")


def read(data: bytes, name: str, most_characters: int) -> Attachment:
    import anydoc

    if data.startswith(ZIP) and sum(part.file_size for part in ZipFile(io.BytesIO(data)).infolist()) > LARGEST_UNPACKED:
        raise InputError(f"{name} unpacks to more than the limit of {LARGEST_UNPACKED >> 20} MB. Attach a part of it.")
    is_deck = anydoc.format_from_bytes(data) == "pptx"
    try:
        # With any other `ocr`, the library would send a scan to its makers.
        text = anydoc.to_markdown_bytes(slides.marked(data) if is_deck else data, ocr="reject")
    except anydoc.EncryptedError as error:
        raise InputError(f"{name} is locked with a password or DRM. Attach a copy without that.") from error
    except anydoc.ResourceLimitError as error:
        raise InputError(f"{name} is too large or too deeply nested to read. Attach a part of it.") from error
    except anydoc.UnsupportedError as error:
        raise InputError(
            f"{name} is an archive, or a kind of document that cannot be read. Unpack it, or save it as a PDF."
        ) from error
    text, starts = INNER_LINK.sub(r"\1", ANCHOR.sub("", text)), list[int]()
    if is_deck:
        text, starts = slides.unmarked(text)
    text = text.rstrip()[: most_characters + 1]
    return Attachment(name=name, text=text, is_markdown=True, page_starts=starts, is_deck=is_deck)
