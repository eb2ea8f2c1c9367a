"""Finds where each slide of a .pptx starts. The converter runs them together, so each is given a mark beforehand."""

import io
import re
from itertools import accumulate
from zipfile import ZipFile

SLIDE, SHAPES = re.compile(r"ppt/slides/[^/]+\.xml"), re.compile(rb"<p:spTree\b[^<>/]*>")
MARK = "specguiSlideStarts"
TEXT_BOX = f"<p:sp><p:txBody><a:p><a:r><a:t>{MARK}</a:t></a:r></a:p></p:txBody></p:sp>".encode()


def marked(data: bytes) -> bytes:
    """The deck as it came if a slide cannot be marked, since those after it would get wrong numbers."""
    with ZipFile(io.BytesIO(data)) as deck, ZipFile(copy := io.BytesIO(), "w") as out:
        for name in dict.fromkeys(deck.namelist()):
            part = b"" if name.startswith("ppt/media/") else deck.read(name)
            if SLIDE.fullmatch(name):
                if not (shapes := SHAPES.search(part)):
                    return data
                part = part[: shapes.end()] + TEXT_BOX + part[shapes.end() :]
            out.writestr(name, part)
    return copy.getvalue()


def unmarked(text: str) -> tuple[str, list[int]]:
    """And where each slide starts in it, if they were marked."""
    before, *slides = re.split(f"{MARK}\n*", text)
    return before + "".join(slides), list(accumulate(map(len, [before, *slides])))[:-1]
