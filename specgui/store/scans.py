"""What becomes of a PDF's scanned pages. They are not read, and both the user and the model are told so."""

from collections.abc import Sequence
from itertools import groupby

from specgui.errors import InputError

MOST_RUNS = 8  # of pages that are named in one sentence


def refuse_if_only_scans(name: str, pages: Sequence[str], scanned: Sequence[int]) -> None:
    if scanned and {number for number, text in enumerate(pages, 1) if text} <= set(scanned):
        raise InputError(f"{name} is a scan: its pages are pictures, with no text to read. Run OCR on it first.")


def describe_scans(pages: Sequence[int]) -> str:
    if len(pages) == 1:
        return f"page {pages[0]} is a scan or a picture, and was not read"
    return f"pages {_as_runs(pages)} are scans or pictures, and were not read"


def _as_runs(pages: Sequence[int]) -> str:
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else f"{run[0]}" for run in runs[:MOST_RUNS])
    others = sum(map(len, runs[MOST_RUNS:]))
    return f"{named} and {others} more" if others else named
