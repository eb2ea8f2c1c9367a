"""What each of the page's buttons does. They all arrive as one Gradio event."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, ValidationError

from specgui.errors import InputError, SpecguiError
from specgui.serving.access import Caller
from specgui.serving.jobs import OWN_FAULT
from specgui.text.messages import clean
from specgui.ui import branches, composer, form, listing, model_panel, race, settings_panel
from specgui.ui.chat import Chat
from specgui.ui.models_tab import ModelsTab
from specgui.ui.notebook import Notebook
from specgui.ui.visit import Answer, Site, Visit

log = logging.getLogger(__name__)

MALFORMED = "The request is not as the page sends it. Reload the page."


class Act(BaseModel):
    action: str
    chat: str = ""
    id: str = ""  # of what it is done to
    text: str = ""
    confirmed: bool = False
    lens: bool = False  # whether the tab has one open


Action = Callable[[Visit, Act], Any]  # which may give an `Answer`

FOR_ANYONE: dict[str, Action] = {
    "send": lambda visit, act: Chat(visit, act.lens).send(act.id),
    "edit": lambda visit, act: Chat(visit, act.lens).edit(act.id),
    "regenerate": lambda visit, act: Chat(visit, act.lens).regenerate(act.id),
    "answer": lambda visit, act: Chat(visit, act.lens).answer(act.id),
    "continue": lambda visit, act: Chat(visit, act.lens).continue_reply(act.id),
    "replay": lambda visit, act: Chat(visit, act.lens).replay(act.id),
    "allow": lambda visit, act: Chat(visit, act.lens).answer_call(act.id, is_allowed=True),
    "deny": lambda visit, act: Chat(visit, act.lens).answer_call(act.id, is_allowed=False),
    "stop": lambda visit, act: _stop(visit, visit.prepared.place),
    "dismiss": lambda visit, act: visit.prepared.write({"failure": None}),
    "race": lambda visit, act: race.start(visit, act.id, with_draft=False),
    "close-race": lambda visit, act: _close_race(visit),
    "switch": lambda visit, act: branches.switch(visit, act.id),
    "undo": lambda visit, act: branches.take_question_back(visit),
    "delete-message": lambda visit, act: branches.delete_message(visit, act.id),
    "take-back": lambda visit, act: composer.take_back(visit, act.id),
    "detach": lambda visit, act: composer.detach(visit, act.id),
    "hand-on": lambda visit, act: form.hand_on(visit),
    "rename": lambda visit, act: listing.rename(visit, act.id, act.text),
    "pin": lambda visit, act: visit.store.update(act.id, pinned=True),
    "unpin": lambda visit, act: visit.store.update(act.id, pinned=False),
    "delete": lambda visit, act: listing.delete(visit, act.id),
    "restore": lambda visit, act: visit.site.undoing.undo(visit.caller.visitor, act.id),
    "preset": lambda visit, act: settings_panel.choose_preset(visit, act.text),
    "notebook": lambda visit, act: Notebook(visit).start(),
    "notebook-stop": lambda visit, act: _stop(visit, Notebook(visit).place),
    "model": lambda visit, act: model_panel.choose_model(visit, act.text),
}
# Each with what a visitor is told that they cannot do.
FOR_THE_OWNER: dict[str, tuple[str, Action]] = {
    "race-draft": ("race the draft alone", lambda visit, act: race.start(visit, act.id, with_draft=True)),
    "save-preset": ("save presets", lambda visit, act: settings_panel.save_preset(visit, act.text, act.confirmed)),
    "delete-preset": ("delete presets", lambda visit, act: settings_panel.delete_preset(visit, act.id, act.confirmed)),
    "larger-context": ("change the context", lambda visit, act: composer.load_larger_context(visit)),
    "read-whole": ("change the context", lambda visit, act: Chat(visit, act.lens).answer_with_whole_files(act.id)),
    "draft": ("change the draft", lambda visit, act: model_panel.choose_draft(visit, act.text)),
    "dismiss-error": ("dismiss that", lambda visit, act: visit.host.dismiss_error()),
    "cancel-load": ("cancel a load", lambda visit, act: visit.host.cancel()),
    "unload": ("unload models", lambda visit, act: visit.host.start_unloading()),
    "load": ("load models", lambda visit, act: ModelsTab(visit).load(act.id)),
    "load-typed": ("load models", lambda visit, act: ModelsTab(visit).load_typed()),
    "options": ("load models", lambda visit, act: ModelsTab(visit).show_options(act.id)),
    "download": ("download models", lambda visit, act: ModelsTab(visit).download(act.id)),
    "remove": ("delete models", lambda visit, act: ModelsTab(visit).remove(act.id, act.confirmed)),
    "search": ("search for models", lambda visit, act: ModelsTab(visit).ask_hub(act.text, for_quants=False)),
    "quants": ("search for models", lambda visit, act: ModelsTab(visit).ask_hub(act.id, for_quants=True)),
}


def answer_to(site: Site, caller: Caller, doing: Callable[[], Answer]) -> dict[str, Any]:
    """For the tab, with the revision in which its feed will show what was done."""
    try:
        answer = asdict(doing())
    except SpecguiError as error:
        answer = {"fault": str(error)}
    except Exception:  # Gradio would tell the tab nothing that it can act on
        log.exception("An action failed")
        answer = {"fault": OWN_FAULT}
    return answer | {"revision": site.service.changes.announce(*caller.names)}


def perform(site: Site, caller: Caller, asked: dict[str, Any]) -> Answer:
    site.service.allowance.count_light(caller)
    try:
        act = Act.model_validate({key: clean(v) if isinstance(v, str) else v for key, v in asked.items()})
    except ValidationError:
        raise InputError(MALFORMED) from None
    visit = Visit(site, caller, act.chat)
    if act.action in FOR_THE_OWNER:
        doing, action = FOR_THE_OWNER[act.action]
        visit.caller.require_owner(doing)
    elif act.action in FOR_ANYONE:
        action = FOR_ANYONE[act.action]
    else:
        raise InputError(MALFORMED)
    return answer if isinstance(answer := action(visit, act), Answer) else Answer()


def _stop(visit: Visit, place: str) -> None:
    if job := visit.service.jobs.at(place):
        job.cancel.set()


def _close_race(visit: Visit) -> None:
    if (job := visit.job) and isinstance(job.state, race.Race):
        visit.service.jobs.stop(job.place)
    visit.prepared.write({"race": None})
