"""The list of conversations, and what is done to a whole one: rename, pin, delete, export and import."""

import time
from collections.abc import Iterator
from datetime import date, timedelta
from html import escape
from itertools import groupby
from pathlib import Path

from specgui.store import exchange
from specgui.store.album import Album
from specgui.store.attachments import LARGEST_FILE
from specgui.store.conversations import Conversations, Listed
from specgui.ui.elements import button, note
from specgui.ui.form import Form
from specgui.ui.tab import Tab
from specgui.ui.visit import Answer, Visit

EPOCH, LAST_DAY = date(1970, 1, 1), 2_000_000  # an import can hold any time


def render(visit: Visit, tab: Tab) -> list[str]:
    if not (entries := visit.store.listing(tab.search, tab.listed + 1)):
        return [note("No chat matches." if tab.search.strip() else "Your chats will be listed here.")]
    busy, drawn = {job.place for job in visit.service.jobs.of(visit.caller.names)}, []
    for heading, group in groupby(entries[: tab.listed], lambda entry: _heading(entry, tab.zone)):
        drawn.append(f"<h2>{heading}</h2>")
        drawn += [_row(entry, entry.id == tab.chat, entry.id in busy) for entry in group]
    return drawn + [f'<p class="more">{button("Show more", "@more")}</p>'] * (len(entries) > tab.listed)


def rename(visit: Visit, chat: str, title: str) -> None:
    visit.store.update(chat, title=exchange.title_from(title))


def delete(visit: Visit, chat: str) -> Answer:
    title = visit.to(chat).begun().title
    visit.service.jobs.stop(chat)
    restore = visit.store.delete(chat)

    def bring_back() -> Answer:
        restore()
        return Answer(opened=chat if chat == visit.chat else None)

    undo = visit.site.undoing.offer(visit.caller.visitor, bring_back)
    return Answer(note=f"“{title}” was deleted.", undo=undo, opened="" if chat == visit.chat else None)


def bring_in(visit: Visit, path: Path) -> Answer:
    """The latest is opened, and goes to the top of the list. Settings that a file does not name stay as they are."""
    notices, chosen = list[str](), Form.of(visit).chosen
    wholes = exchange.read_import(
        path, notices, limit=exchange.LARGEST_IMPORT if visit.caller.is_owner else LARGEST_FILE
    )
    for conversation, _ in wholes:
        conversation.settings = visit.service.allowance.within_limits(visit.caller, chosen | conversation.settings)
    latest = max(reversed([conversation for conversation, _ in wholes]), key=lambda c: c.updated)
    latest.updated = time.time()
    visit.store.create(wholes)
    said = (
        f"Imported {len(wholes):,} conversations, under their own dates." if wholes[1:] else "Imported 1 conversation."
    )
    return Answer(note=" ".join([said, *notices]), opened=latest.id)


def export(visit: Visit, kind: str) -> tuple[str, Iterator[str]]:
    """A file's name and its text."""
    if kind == "all":
        keys = [entry.id for entry in reversed(visit.store.listing(most=-1))]
        return "chats.jsonl", (exchange.to_json(*whole) for key in keys for whole in _read(visit.store, key))
    write, suffix = (exchange.to_json, ".json") if kind == "json" else (exchange.to_markdown, ".md")
    return exchange.file_name(visit.begun().title, suffix), (write(*whole) for whole in _read(visit.store, visit.chat))


def _read(store: Conversations, key: str) -> list[exchange.Whole]:
    """Empty if it has just been deleted."""
    with store.database.transaction():
        conversation, messages = store.get(key), store.messages(list(store.outline(key).parents))
        return [(conversation, Album(store.database, key).filled(messages))] if conversation else []


def _heading(entry: Listed, zone: int) -> str:
    if entry.pinned:
        return "Pinned"
    moments = time.time(), entry.updated
    today, day = (EPOCH + timedelta(min(max(0, (moment + 60 * zone) // 86400), LAST_DAY)) for moment in moments)
    if (age := (today - day).days) in (0, 1):
        return ("Today", "Yesterday")[age]
    return f"{day:%A}" if 0 < age < 7 else f"{day.day} {day:%B}" + f" {day.year}" * (day.year != today.year)


def _row(entry: Listed, is_open: bool, is_busy: bool) -> str:
    key, title = entry.id, escape(entry.title)
    mark = '<span class="writing" role="img" aria-label="Being written"></span>' if is_busy else ""
    pin = button("Unpin", "unpin", key, as_icon="unpin") if entry.pinned else button("Pin", "pin", key, as_icon="pin")
    return (
        f'<div class="entry" data-key="{key}"><a href="?chat={key}" data-local="open" data-id="{key}" title="{title}"'
        f'{" aria-current=page" * is_open}>{mark}{title}</a><span class="tools">{pin}'
        f"{button('Rename', '@rename', key, as_icon='edit')}{button('Delete', 'delete', key, as_icon='delete')}"
        "</span></div>"
    )
