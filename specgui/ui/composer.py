"""The message box: its text, its files, and the messages that wait their turn."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape

from pydantic import Field, ValidationError

from specgui.errors import InputError, SpecguiError
from specgui.retrieval.counting import count_text
from specgui.retrieval.showing import why_unseen
from specgui.runtime.generator import Generator
from specgui.store.attachments import MOST_FILES
from specgui.store.records import Attachment, Record, StoredMessage, StoredPicture, new_id
from specgui.store.scans import describe_scans, name_pages
from specgui.text.messages import clean
from specgui.text.prompts import room_for_reply
from specgui.ui import excerpts, pictures
from specgui.ui.elements import alert, button, icon
from specgui.ui.form import Form
from specgui.ui.visit import Visit

ID = re.compile("[0-9a-f]{32}")  # the browser names what it makes, so that nothing is made twice if it must try again
WITHOUT_PICTURES = "This model cannot see this chat's pictures. You can go on: it is told only their names."


class Chip(Record):
    """A waiting file, without its text."""

    name: str
    characters: int
    tokens: int | None
    scanned_pages: list[int] = []
    pictures: list[StoredPicture] = []
    needs_sight: bool = False
    picture_tokens: int | None = None
    counted_by: str = ""  # the model that would take so many

    @property
    def is_picture(self) -> bool:
        return self.needs_sight and not self.scanned_pages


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
    visit.prepared.album.fill(each for file in files for each in file.pictures)  # a new chat has no album yet
    return StoredMessage(id=key, role="user", content=clean(queued.text), attachments=files)


def forget(visit: Visit, key: str, queued: Queued) -> None:
    """Its pictures stay, for the message that it has become."""
    fields = [f"queued:{key}", *(f"{kind}:{file}" for file in queued.files for kind in ("chip", "file"))]
    visit.prepared.write(dict.fromkeys(fields))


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
    chip.pictures, chip.needs_sight = file.pictures, file.needs_sight
    with suppress(SpecguiError):  # no model
        if (generator := visit.host.generator()).shows_tokens:
            chip.tokens = count_text(generator, file.text)
        _count_pictures(visit, chip, generator)
    with visit.transaction():
        if len(_loose_chips(visit)) >= MOST_FILES:
            raise InputError(f"{file.name} was left out: a message takes {MOST_FILES} files at most.")
        visit.prepared.write({f"chip:{key}": chip.model_dump_json(), f"file:{key}": file.model_dump_json()})
        visit.prepared.album.keep([file])


def detach(visit: Visit, key: str) -> None:
    with visit.transaction():
        visit.prepared.write({f"chip:{key}": None, f"file:{key}": None})
        visit.prepared.album.prune()
    visit.store.database.empty_log()


def load_larger_context(visit: Visit) -> None:
    visit.require_idle()
    visit.host.start_with_context(excerpts.require_offer(visit, _context_needed(visit, _loose_chips(visit).values())))


def render_files(visit: Visit, chat_has_pictures: bool) -> list[str]:
    chips, why_blind = _loose_chips(visit), pictures.why_blind(visit)
    _count_for_new_model(visit, chips)
    drawn = [_render_chip(visit, key, chip) for key, chip in chips.items()]
    if why_blind and (unseen := next((chip for chip in chips.values() if chip.needs_sight), None)):
        drawn.insert(0, pictures.render_blindness(visit, why_unseen(unseen.name, not unseen.is_picture, why_blind)))
    elif why_blind and chat_has_pictures:
        drawn.insert(0, pictures.render_blindness(visit, WITHOUT_PICTURES))
    return drawn + excerpts.render_offer(visit, _context_needed(visit, chips.values()), "larger-context")


def _render_chip(visit: Visit, key: str, chip: Chip) -> str:
    context = visit.host.current.context if visit.host.current else 0
    way_out = "it may be refused" if chip.is_picture else "the model will get " + _parts_of(chip)
    warnings = f", too long for the context of {context:,}: {way_out}" * (0 < context < _context_needed(visit, [chip]))
    shown = {each.page for each in chip.pictures} if chip.picture_tokens or chip.needs_sight else ()
    if unread := [page for page in chip.scanned_pages if page not in shown]:
        warnings += f" · {describe_scans(unread)}"
    mark = pictures.thumbnail(chip.pictures[0], chip.name) if chip.needs_sight else icon("file")
    return (
        f'<span class="chip{" over" if warnings else ""}" data-file="{key}">{mark}'
        f"<span>{escape(chip.name)} · {_size_of(chip)}{warnings}</span>"
        f"{button(f'Remove {chip.name}', 'detach', key, as_icon='close')}</span>"
    )


def _parts_of(chip: Chip) -> str:
    return "some pages" if chip.needs_sight else "passages"


def _size_of(chip: Chip) -> str:
    """In tokens, if the model can tell."""
    if chip.is_picture:
        picture = chip.pictures[0]
        return f"{chip.picture_tokens:,} tokens" if chip.picture_tokens else f"{picture.width:,} × {picture.height:,}"
    scans = f"scanned {name_pages([each.page for each in chip.pictures])}"
    if chip.picture_tokens:
        return f"{_tokens(chip):,} tokens with {scans}"
    if chip.needs_sight:
        return scans
    return f"{chip.characters:,} characters" if chip.tokens is None else f"{chip.tokens:,} tokens"


def render_queue(visit: Visit) -> list[str]:
    chips, drawn = _chips(visit), []
    for key, queued in queue_of(visit).items():
        own = [chips[file] for file in queued.files if file in chips]
        files = pictures.gallery([(chip.pictures[0], chip.name) for chip in own if chip.is_picture])
        files += "".join(f'<p class="file">{escape(chip.name)}</p>' for chip in own if not chip.is_picture)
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
    tokens = sum(map(_tokens, chips))
    return tokens and tokens + room_for_reply(Form.of(visit).usable, context)


def _tokens(chip: Chip) -> int:
    return (chip.tokens or 0) + (chip.picture_tokens or 0)


def _count_pictures(visit: Visit, chip: Chip, generator: Generator) -> None:
    chip.picture_tokens, chip.counted_by = None, _seer(generator)
    if chip.pictures and chip.counted_by:
        visit.prepared.album.fill(chip.pictures)
        chip.picture_tokens = sum(generator.picture_tokens(each.picture) or 0 for each in chip.pictures) or None


def _count_for_new_model(visit: Visit, chips: dict[str, Chip]) -> None:
    """The count is kept, so that a waiting picture is read once for each model, and not for each drawing."""
    for key, chip in chips.items():
        if chip.pictures and (generator := visit.host.current) and chip.counted_by != _seer(generator):
            with suppress(SpecguiError):  # the model says why when it is sent
                _count_pictures(visit, chip, generator)
            with visit.transaction():
                if visit.prepared.get(f"chip:{key}"):  # else it was sent or removed meanwhile
                    visit.prepared.write({f"chip:{key}": chip.model_dump_json()})


def _seer(generator: Generator) -> str:
    return "" if generator.why_blind else generator.model


def _chips(visit: Visit) -> dict[str, Chip]:
    return {key: Chip.model_validate_json(value) for key, value in visit.prepared.under("chip").items()}


def _loose_chips(visit: Visit) -> dict[str, Chip]:
    taken = {file for queued in queue_of(visit).values() for file in queued.files}
    return {key: chip for key, chip in _chips(visit).items() if key not in taken}
