"""Splits a file's text at its own boundaries: pages, headings, paragraphs, rows and sentences."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from specgui.store.records import Attachment, Passage

LONGEST_HEADING, LONGEST_HEADER = 80, 400  # characters of each that are repeated with a passage
HEADING_OR_FENCE = re.compile(r"^(?:(#{1,6}) +(.+)|```.*)", re.MULTILINE)
TABLE = re.compile(r"^(?:\|.*\n?)+", re.MULTILINE)
PARAGRAPH, LINE, SENTENCE, CLAUSE = map(re.compile, (r"\n[ \t]*\n", r"\n", r"[.!?][\"”’)]?\s|[。！？।]", r"[\s，、；]"))


@dataclass(frozen=True)
class Chunk:
    """A stretch of a file that may become a passage."""

    text: str
    place: str  # as a reader would cite it
    page: int = 0
    headings: str = ""  # all those that it stands under
    header: str = ""  # of the table that it starts within


def split(file: Attachment, size: int) -> list[Chunk]:
    """Each has `size` bytes at most. Bytes follow tokens more closely than characters do, across scripts."""
    text, chunks, line, counted = file.text, [], 1, 0
    # A PDF's lines end wherever the margin falls.
    is_pdf = file.page_starts and not file.is_deck
    boundaries = (PARAGRAPH, SENTENCE, LINE, CLAUSE) if is_pdf else (PARAGRAPH, LINE, SENTENCE, CLAUSE)
    tables = _tables(file)
    table = next(tables, None)
    for first, last, page, headings in _sections(file):
        for start, end in _cuts(text, first, last, size, boundaries):
            if (content := text[start:end]).isspace():
                continue
            while table and table[1] <= start:
                table = next(tables, None)
            line, counted = line + text.count("\n", counted, start), start
            place = file.page_name(page) if page else " › ".join(headings[-2:]) or f"from line {line:,}"
            header = table[2][:size] if table and table[0] < start else ""
            chunks.append(Chunk(content, place, page, " ".join(headings), header))
    return chunks


def passages_of(chosen: Mapping[int, Chunk]) -> list[Passage]:
    """From some of a file's chunks, by their numbers. Neighbours join, unless a page or a section ends between them."""
    runs: list[list[Chunk]] = []
    for number, chunk in sorted(chosen.items()):
        before = chosen.get(number - 1)
        if not before or (before.page, before.headings) != (chunk.page, chunk.headings):
            runs.append([])
        runs[-1].append(chunk)
    texts = ("".join([f"{run[0].header}\n", *(chunk.text for chunk in run)]).lstrip("\n").rstrip() for run in runs)
    return [Passage(place=run[0].place, text=text) for run, text in zip(runs, texts, strict=True)]


def _sections(file: Attachment) -> Iterator[tuple[int, int, int, list[str]]]:
    """Where each starts and ends, its page or 0, and the headings above it."""
    if file.page_starts:
        for page, (start, end) in enumerate(pairwise([*file.page_starts, len(file.text)]), 1):
            yield start, min(end, len(file.text)), page, []
        return
    start, after_heading, headings, is_code = 0, 0, dict[int, str](), False
    for found in HEADING_OR_FENCE.finditer(file.text if file.is_markdown else ""):
        if not found[1]:
            is_code = not is_code
        elif not is_code:
            if file.text[after_heading : found.start()].strip():  # a heading with nothing under it joins the next
                yield start, found.start(), 0, list(headings.values())
                start = found.start()
            after_heading = found.end()
            headings = {level: title for level, title in headings.items() if level < len(found[1])}
            headings[len(found[1])] = found[2][:LONGEST_HEADING].strip("*# ")
    yield start, len(file.text), 0, list(headings.values())


def _cuts(
    text: str, start: int, end: int, size: int, boundaries: tuple[re.Pattern[str], ...]
) -> Iterator[tuple[int, int]]:
    """Each ends at the strongest boundary past its first third, and at the last one of that kind."""
    while start < end:
        stop = start + len(text[start : min(end, start + size)].encode()[:size].decode(errors="ignore"))
        if stop < end:
            ends = (
                [found.end() for found in kind.finditer(text, (2 * start + stop) // 3, stop)] for kind in boundaries
            )
            stop = next(filter(None, ends), [stop])[-1]
        yield start, stop
        start = stop


def _tables(file: Attachment) -> Iterator[tuple[int, int, str]]:
    """Where each starts and ends, and the row that names its columns."""
    if file.name.lower().endswith((".csv", ".tsv")):
        yield 0, len(file.text), _header(file.text, "[,;\t]")
    elif file.is_markdown:
        yield from ((table.start(), table.end(), _header(table[0], r"\|")) for table in TABLE.finditer(file.text))


def _header(table: str, separator: str) -> str:
    """The first row that is half as full as any near the top, since people put titles and empty rows above it."""
    rows = table.split("\n", 10)[:10]
    filled = [sum(bool(cell.strip(" -:")) for cell in re.split(separator, row)) for row in rows]
    header = next((row for row, cells in zip(rows, filled, strict=True) if 2 * cells > max(filled)), "")
    return header[:LONGEST_HEADER]
