"""The owner's Models tab: what is on this machine, what else there is, and how each model is loaded."""

import json
import threading
from dataclasses import asdict
from functools import partial
from html import escape

from specgui.errors import InputError
from specgui.serving.jobs import Job, Steps
from specgui.serving.library import Entry
from specgui.serving.offers import Offer
from specgui.settings import ModelOptions
from specgui.store.model_options import REMEMBERED
from specgui.ui.controls import render_control
from specgui.ui.elements import Parts, alert, button, note, waiting
from specgui.ui.model_panel import short_name
from specgui.ui.visit import Answer, Visit

FIRST_SHOWN = ("quantize", "context", "chat_format", "lora")
FIELDS = ("model", *REMEMBERED)
FOR_TRANSFORMERS = {"backend": "transformers", "draft": "none"}


class ModelsTab:
    def __init__(self, visit: Visit) -> None:
        self._visit, self._host, self._library = visit, visit.host, visit.service.library
        self._kept = visit.desk("models")

    @property
    def is_offered(self) -> bool:
        return self._visit.caller.is_owner and not (self._host.remote or self._host.fixed)

    def draw(self) -> Parts:
        fields, waits = ModelOptions.describe(), "disabled" * self._host.status.loading
        names = {"Load": "load-typed", "Download": "download", "Unload": "unload"}
        return {f"=option:{name}": [text] for name, text in self._typed().items()} | {
            "options/first": [render_control("option", fields[name]) for name in ("model", *FIRST_SHOWN)],
            "options/more": [render_control("option", fields[name]) for name in REMEMBERED if name not in FIRST_SHOWN],
            "options/actions": [button(label, action, attributes=waits) for label, action in names.items()],
            "models/found": self._found(),
        }

    def draw_lists(self) -> Parts:
        """These can take seconds."""
        library = self._library
        rows = [*map(self._entry_row, library.entries()), *map(self._other_row, library.others())]
        folder = f" and in {library.folder}" if library.folder else ". --models-dir adds a folder"
        return {
            "models/here": [
                *rows,
                note(f"{'These are' if rows else 'There are no models'} in the Hugging Face cache{folder}."),
            ],
            "models/recommended": [_offer_row(offer) for offer in library.recommended()],
        }

    def type(self, name: str, text: str | None) -> None:
        self._kept.write({f"option:{name}": text})

    def show_options(self, name: str) -> None:
        options = self._host.options_for(name).changed(**self._changes_for(name))
        self._kept.write({f"option:{key}": text for key, text in _as_typed(name, options).items()})

    def load(self, name: str) -> None:
        self._visit.service.load(self._visit.caller, name, self._changes_for(name))
        self._kept.write({f"option:{key}": None for key in FIELDS})

    def load_typed(self) -> None:
        typed = {key: text.strip() for key, text in self._typed().items()}
        given = ModelOptions.tidied({key: typed[key] for key in REMEMBERED if typed[key] and key != "lora"})
        given["lora"] = [line.strip() for line in typed["lora"].splitlines() if line.strip()]
        options = ModelOptions.parse(given).model_dump(include=set(REMEMBERED))
        self._visit.service.load(self._visit.caller, self._typed_name(), options)

    def download(self, name: str) -> None:
        self._host.start_download(name or self._typed_name())

    def remove(self, name: str, is_confirmed: bool) -> Answer:
        if is_confirmed:
            freed = self._library.remove(name)
            self._visit.site.removals += 1
            return Answer(note=f"{_gigabytes(freed)} was freed.")
        what = name if self._library.is_downloaded(name) else f"specgui's quantized copies of {name}"
        return Answer(ask=f"Delete {what} from the disk? That frees {_gigabytes(self._library.freed_by(name))}.")

    def ask_hub(self, words: str, for_quants: bool) -> None:
        jobs = self._visit.service.jobs
        if jobs.at(self._kept.place):
            raise InputError("Hugging Face has yet to answer the last search. Wait a moment.")
        jobs.start(self._visit.caller, self._kept.place, partial(self._ask, words, for_quants), self._asked)

    def _ask(self, words: str, for_quants: bool, cancel: threading.Event) -> Steps:
        yield None
        offers = self._library.quants(words) if for_quants else self._library.search(words)
        about = f"The quants of {words}" if for_quants else f"{len(offers) or 'No'} found for “{words}”"
        self._kept.write({"found": json.dumps([about, list(map(asdict, offers))])})

    def _asked(self, job: Job) -> None:
        self._kept.write({"failure": job.failure})

    def _found(self) -> list[str]:
        if self._visit.service.jobs.at(self._kept.place):
            return [waiting("Asking Hugging Face")]
        if failure := self._kept.get("failure"):
            return [alert(failure)]
        about, offers = json.loads(self._kept.get("found") or '["Nothing is sent until you search.", []]')
        return [note(about), *(_offer_row(Offer(**offer)) for offer in offers)]

    def _typed(self) -> dict[str, str]:
        current = self._host.current
        return _as_typed(current.model if current else "", self._host.options) | self._kept.under("option")

    def _typed_name(self) -> str:
        if not (name := self._typed()["model"].strip()):
            raise InputError("Type a model's name first, or press Options in the list.")
        return name

    def _changes_for(self, name: str) -> dict[str, str]:
        needs_it = any(entry.needs_transformers and entry.name == name for entry in self._library.entries())
        return FOR_TRANSFORMERS if needs_it and self._host.options_for(name).backend != "transformers" else {}

    def _entry_row(self, entry: Entry) -> str:
        is_loaded = bool((current := self._host.current) and current.model == entry.name)
        if entry.needs_transformers:
            memory = "through transformers"
        else:
            fit = "fits" if self._library.fits(entry) else "does not fit"
            memory = entry.fault or f"needs {_gigabytes(entry.needed)}, {fit}"
        is_usable = (not entry.fault or entry.needs_transformers) and not is_loaded
        actions = button("Loaded" if is_loaded else "Load", "load", entry.name, attributes="disabled" * (not is_usable))
        actions += button("Options", "options", entry.name) + _deleting(entry)
        return _row(entry.name, short_name(entry.name), [entry.format, _on_disk(entry), memory], actions, is_loaded)

    def _other_row(self, entry: Entry) -> str:
        return _row(
            entry.name, short_name(entry.name), [entry.fault or "A draft head", _on_disk(entry)], _deleting(entry)
        )


def _as_typed(name: str, options: ModelOptions) -> dict[str, str]:
    values = {key: getattr(options, key) for key in FIELDS} | {"model": name, "lora": "\n".join(options.lora)}
    return {key: "" if value is None else str(value) for key, value in values.items()}


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def _on_disk(entry: Entry) -> str:
    return f"{_gigabytes(entry.size)} on disk" + f", and {_gigabytes(entry.copies)} quantized" * bool(entry.copies)


def _deleting(entry: Entry) -> str:
    label = "Delete" if entry.is_downloaded else "Delete the quantized copies"
    return button(label, "remove", entry.name, as_icon="delete") if entry.is_downloaded or entry.copies else ""


def _offer_row(offer: Offer) -> str:
    size = "on disk" if offer.is_here else f"{_gigabytes(offer.size)} to download" * bool(offer.size)
    facts = [offer.about, size, {True: "fits here", False: "does not fit here", None: ""}[offer.fits]]
    if offer.has_quants:
        return _row(offer.name, offer.name, facts, button("Choose a quant", "quants", offer.name))
    actions = button("Load", "load", offer.name) + button("Download", "download", offer.name) * (not offer.is_here)
    return _row(offer.name, offer.name, facts, actions)


def _row(name: str, title: str, facts: list[str], actions: str, is_loaded: bool = False) -> str:
    about = note(" · ".join(fact.rstrip(".") for fact in facts if fact))
    return (
        f'<div class="model" role="group" aria-label="{escape(name)}" data-key="{escape(name)}"'
        f'{" aria-current=true" * is_loaded}><div><b title="{escape(name)}">{escape(title)}</b>{about}</div>'
        f'<div class="actions">{actions}</div></div>'
    )
