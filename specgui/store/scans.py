"""What the user and the model are told of a PDF's scanned pages."""

from collections.abc import Sequence
from itertools import groupby

MOST_RUNS = 8  # of pages that are named in one sentence
MOST_SCANS = 20  # of a PDF's pages that are kept as pictures. Each takes about a thousand tokens


def describe_scans(scanned: Sequence[int], shown: Sequence[int] = ()) -> str:
    """`shown` are those of them that the model gets as pictures."""
    said = [f"scanned {name_pages(shown)} below"] if shown else []
    if unread := sorted({*scanned} - {*shown}):
        what = "are scans or pictures, and were" if unread[1:] else "is a scan or a picture, and was"
        said.append(f"{name_pages(unread)} {what} not read")
    return "; ".join(said)


def name_pages(pages: Sequence[int]) -> str:
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else f"{run[0]}" for run in runs[:MOST_RUNS])
    others = sum(map(len, runs[MOST_RUNS:]))
    return f"page{'s' * (len(pages) > 1)} {named}" + f" and {others} more" * bool(others)
