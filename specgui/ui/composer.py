"""The message box: its text, its files, and the messages that wait their turn."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape

from pydantic import Field, ValidationError

from specgui.errors import InputError, SpecguiError
from specgui.retrieval.counting import count_text
from specgui.store.attachments import MOST_FILES
from specgui.store.records import Attachment, Record, StoredMessage, new_id
from specgui.store.scans import describe_scans
from specgui.text.messages import clean
from specgui.text.prompts import room_for_reply
from specgui.ui import excerpts
from specgui.ui.elements import alert, button, icon
from specgui.ui.form import Form
from specgui.ui.visit import Visit

ID = re.compile("[0-9a-f]{32}")  # the browser names what it makes, so that nothing is made twice if it must try again


class Chip(Record):
    """A waiting file, without its text."""

    name: str
    characters: int
    tokens: int | None
    scanned_pages: list[int] = []


class Queued(Record):
    """Every message is kept as one of these before it is sent."""

    text: str
    files: list[str] = Field([], max_length=10 * MOST_FILES)
    fault: str = ""  # why it could not go when its turn came


def queue_of(visit: Visit) -> dict[str, Queued]:
    return {key: Queued.model_validate_json(value) for key, value in visit.prepared.under("queued").items()}


def enqueue(visit: Visit, key: str, value: str | None) -> None:
    if value is not None:
        try:
            Queued.model_validate_json(value)
        except ValidationError:
            raise InputError("That is not a message. Reload the page.") from None
        if visit.store.messages([key], ("marks",)):  # it has been sent
            return
    visit.prepared.write({f"queued:{key}": value})


def message_from(visit: Visit, key: str, queued: Queued) -> StoredMessage:
    kept = [visit.prepared.get(f"file:{file}") for file in queued.files]
    if not all(kept):
        raise InputError("A file did not arrive, so the message was not sent. Attach it again, or send without it.")
    files = [Attachment.model_validate_json(file) for file in kept if file]
    return StoredMessage(id=key, role="user", content=clean(queued.text), attachments=files)


def forget(visit: Visit, key: str, queued: Queued) -> None:
    visit.prepared.write({f"queued:{key}": None})
    for file in queued.files:
        detach(visit, file)


def put_back(visit: Visit, text: str, files: Sequence[Attachment] = ()) -> None:
    """Before whatever the box holds."""
    visit.prepared.write({"message": "\n\n".join(filter(None, [text, visit.prepared.get("message")]))})
    for file in files:
        attach(visit, new_id(), file)


def take_back(visit: Visit, key: str) -> None:
    with visit.transaction():
        if queued := queue_of(visit).get(key):
            put_back(visit, queued.text)
            visit.prepared.write({f"queued:{key}": None})


def attach(visit: Visit, key: str, file: Attachment) -> None:
    chip = Chip(name=file.name, characters=len(file.text), tokens=None, scanned_pages=file.scanned_pages)
    with suppress(SpecguiError):  # no model
        if (generator := visit.host.generator()).shows_tokens:
            chip.tokens = count_text(generator, file.text)
    with visit.transaction():
        if len(_loose_chips(visit)) >= MOST_FILES:
            raise InputError(f"{file.name} was left out: a message takes {MOST_FILES} files at most.")
        visit.prepared.write({f"chip:{key}": chip.model_dump_json(), f"file:{key}": file.model_dump_json()})


def detach(visit: Visit, key: str) -> None:
    visit.prepared.write({f"chip:{key}": None, f"file:{key}": None})


def load_larger_context(visit: Visit) -> None:
    visit.require_idle()
    visit.host.start_with_context(excerpts.require_offer(visit, _context_needed(visit, _loose_chips(visit).values())))


def render_files(visit: Visit) -> list[str]:
    context, chips, drawn = visit.host.current.context if visit.host.current else 0, _loose_chips(visit), []
    for key, chip in chips.items():
        size = f"{chip.characters:,} characters" if chip.tokens is None else f"{chip.tokens:,} tokens"
        is_over = 0 < context < _context_needed(visit, [chip])
        warnings = f", too long for the context of {context:,}: the model will get passages" * is_over
        warnings += f" · {describe_scans(chip.scanned_pages)}" if chip.scanned_pages else ""
        remove = button(f"Remove {chip.name}", "detach", key, as_icon="close")
        drawn.append(
            f'<span class="chip{" over" if warnings else ""}" data-file="{key}">{icon("file")}'
            f"<span>{escape(chip.name)} · {size}{warnings}</span>{remove}</span>"
        )
    return drawn + excerpts.render_offer(visit, _context_needed(visit, chips.values()), "larger-context")


def render_queue(visit: Visit) -> list[str]:
    chips, drawn = _chips(visit), []
    for key, queued in queue_of(visit).items():
        files = "".join(f'<p class="file">{escape(chips[file].name)}</p>' for file in queued.files if file in chips)
        standing = (
            "<span>Next, after this reply</span>"
            if visit.job
            else f"<span>Not sent</span>{button('Send now', 'send', key)}"
        )
        drawn.append(
            f'<section class="queued" data-key="{key}"><div class="bubble">{files}'
            f'<div class="text">{escape(queued.text)}</div></div>{alert(queued.fault) if queued.fault else ""}'
            f'<div class="actions">{standing}{button("Back to the box", "take-back", key)}</div></section>'
        )
    return drawn


def _context_needed(visit: Visit, chips: Iterable[Chip]) -> int:
    """Roughly, since the message has yet to be written."""
    context = visit.host.current.context if visit.host.current else 0
    tokens = sum(chip.tokens or 0 for chip in chips)
    return tokens and tokens + room_for_reply(Form.of(visit).usable, context)


def _chips(visit: Visit) -> dict[str, Chip]:
    return {key: Chip.model_validate_json(value) for key, value in visit.prepared.under("chip").items()}


def _loose_chips(visit: Visit) -> dict[str, Chip]:
    taken = {file for queued in queue_of(visit).values() for file in queued.files}
    return {key: chip for key, chip in _chips(visit).items() if key not in taken}
