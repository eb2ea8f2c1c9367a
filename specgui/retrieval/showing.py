"""Decides which of a chat's pictures and scanned pages a reply is given, and tells the user."""

import math
from collections import Counter
from collections.abc import Sequence

from specgui.errors import InputError
from specgui.retrieval.counting import count_picture
from specgui.retrieval.ranking import named_pages
from specgui.runtime.generator import Generator
from specgui.store.records import Attachment, Shown, StoredMessage, turn_starts
from specgui.store.scans import MOST_SCANS, name_pages

# Of the room for a prompt. The rest is for the turns, and for the text of files.
SCANS_SHARE, SCANS_SHARE_BESIDE_TEXT = 3 / 4, 1 / 2


def why_unseen(name: str, is_scan: bool, why_blind: str) -> str:
    """For a file that holds nothing but pictures."""
    return f"{name} is a scan, with no text to read. {why_blind} Or run OCR on it first." if is_scan else why_blind


def require_sight(files: Sequence[Attachment], generator: Generator) -> None:
    if generator.why_blind and (file := next((file for file in files if file.needs_sight), None)):
        raise InputError(why_unseen(file.name, not file.is_picture, generator.why_blind))


def choose_pictures(path: Sequence[StoredMessage], generator: Generator, limit: float, taken: int) -> list[Shown]:
    """An entry for each file with scans, and for each picture that is left out.

    A prompt may have `limit` tokens, of which the system prompt and the latest turn have `taken` some.
    """
    files = [file for message in reversed(path) for file in message.attachments]
    copies, distinct = Counter(f.digest for f in files if f.pictures), {f.digest: f for f in files if f.pictures}
    if generator.why_blind:
        return [_entry(file, [], "sight") for file in distinct.values()]
    has_text = not all(file.needs_sight for file in files)
    share, spent = limit * (SCANS_SHARE_BESIDE_TEXT if has_text else SCANS_SHARE), 0
    named, shown = named_pages(path[turn_starts(path)[-1]].content), []
    for digest, file in distinct.items():
        if file.is_picture:
            continue
        # A remote model may be blind, and should still get the pages that have text.
        if not file.needs_sight and generator.picture_tokens(file.pictures[0].picture) is None:
            shown.append(_entry(file, [], "sight"))
            continue
        pages = []
        for scan in sorted(file.pictures, key=lambda scan: not any(scan.page in run for run in named)):
            cost = copies[digest] * count_picture(generator, scan.picture)
            if spent + cost > min(limit - taken, share if spent else math.inf):
                break
            spent += cost
            pages.append(scan.page)
        shown.append(_entry(file, sorted(pages), "room" if len(pages) < len(file.pictures) else "limit"))
    return shown


def as_shown(path: Sequence[StoredMessage], shown: Sequence[Shown]) -> Sequence[StoredMessage]:
    pages = {entry.digest: entry.pages for entry in shown}

    def cut(file: Attachment) -> Attachment:
        if not file.pictures or (kept := pages.get(file.digest)) is None:
            return file
        return file.model_copy(update={"pictures": [each for each in file.pictures if each.page in kept]})

    return [m.model_copy(update={"attachments": [*map(cut, m.attachments)]}) for m in path] if shown else path


def describe_shown(shown: Sequence[Shown]) -> list[str]:
    names = ", ".join(entry.name for entry in shown if not (entry.pages or entry.unread))
    said = [f"This model cannot see, so it was not shown {names}."] if names else []
    reasons = {
        "sight": "that takes a model that is known to see",
        "room": "the context has no room for more. Name a page in your question to have it go first",
        "limit": f"only a file's first {MOST_SCANS} scans are kept. Attach the others as a file of their own",
    }
    for entry in shown:
        given = f"The model was shown {name_pages(entry.pages)} of {entry.name}, as scanned. " * bool(entry.pages)
        unread = f"It did not read {name_pages(entry.unread)}" if given else _none_read(entry)
        said.append((given + f"{unread}: {reasons[entry.lacking]}." * bool(entry.unread)).strip())
    return list(filter(None, said))


def _none_read(entry: Shown) -> str:
    return f"The model did not read the scanned {name_pages(entry.unread)} of {entry.name}"


def _entry(file: Attachment, pages: list[int], lacking: str) -> Shown:
    unread = [page for page in file.scanned_pages if page not in pages]
    return Shown.model_validate(
        {"name": file.name, "digest": file.digest, "pages": pages, "unread": unread, "lacking": lacking}
    )
