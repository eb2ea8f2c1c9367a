"""Keeps what the user types, a field at a time."""

from specgui.errors import InputError, TooLargeError
from specgui.settings import Settings
from specgui.ui import composer, form, models_tab
from specgui.ui.notebook import Notebook
from specgui.ui.visit import Visit

LONGEST_FIELD = 1_000_000  # characters
LONGEST_LIGHT = 100_000  # a visitor's longer one counts as a request
MOST_QUEUED = 20


def keep(visit: Visit, field: str, text: str | None, seen: int) -> None:
    """None removes it. `seen` is for the notebook. What was typed for a chat that has gone is let go."""
    kind, _, name = field.partition(":")
    if len(text or "") > 2 * LONGEST_FIELD:  # a queued message is JSON
        raise TooLargeError(f"The text is longer than the limit of {LONGEST_FIELD:,} characters. Shorten it.")
    if len(text or "") > LONGEST_LIGHT:
        visit.service.allowance.count(visit.caller)
    with visit.transaction():
        if field == "notebook":
            Notebook(visit).type(text or "", seen)
        elif kind == "option" and name in models_tab.FIELDS and visit.caller.is_owner:
            models_tab.ModelsTab(visit).type(name, text)
        elif not visit.chat or visit.store.get(visit.chat):
            _keep_for_chat(visit, kind, name, text)


def _keep_for_chat(visit: Visit, kind: str, name: str, text: str | None) -> None:
    if kind == "message":
        visit.prepared.write({kind: text or None})
    elif kind == "system_prompt":
        form.choose(visit, text or "", form.Form.of(visit).chosen)
    elif kind == "setting" and name in Settings.describe():
        form.type_setting(visit, name, text)
    elif kind == "edit" and name in visit.store.outline(visit.chat).parents:
        visit.prepared.write({f"edit:{name}": text})
    elif kind == "queued" and composer.ID.fullmatch(name):
        if text is not None and len(composer.queue_of(visit)) >= MOST_QUEUED:
            raise InputError(f"{MOST_QUEUED} messages are waiting already. Let those go first.")
        composer.enqueue(visit, name, text)
