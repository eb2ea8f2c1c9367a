"""What a reply was given of files that did not fit, and the offer of a context in which they would."""

from html import escape

from specgui.errors import InputError
from specgui.retrieval.larger_context import context_to_offer
from specgui.retrieval.selection import describe_excerpt, describe_turns, places_of
from specgui.retrieval.showing import describe_shown
from specgui.store.records import Excerpt, StoredMessage
from specgui.ui.elements import button, note
from specgui.ui.visit import Visit


def render(reply: StoredMessage, offer: str) -> str:
    if not (reply.recipe and (selection := reply.recipe.selection)):
        return ""
    excerpts = "".join(map(_render_excerpt, selection.excerpts))
    notes = "".join(map(note, describe_shown(selection.shown) + describe_turns(selection)))
    return f'<div class="given">{excerpts}{notes}{offer}</div>'


def context_needed_by(reply: StoredMessage) -> int:
    return reply.recipe.selection.context_needed if reply.recipe and reply.recipe.selection else 0


def render_offer(visit: Visit, needed: int, action: str, target: str = "") -> list[str]:
    if not (context := _offer(visit, needed)) or visit.job:
        return []
    label = f"Read it all: reload the model with a context of {context:,}"
    return [f'<p class="more">{button(label, action, target)}</p>']


def require_offer(visit: Visit, needed: int) -> int:
    if not (context := _offer(visit, needed)):
        raise InputError("The model has changed since that was offered. Set its context on the Models tab.")
    return context


def _offer(visit: Visit, needed: int) -> int:
    host = visit.host
    if not (visit.caller.is_owner and (current := host.current)) or host.status.loading:
        return 0
    return context_to_offer(needed, current.context, host.longest_context)


def _render_excerpt(excerpt: Excerpt) -> str:
    passages = "".join(f"<p><b>{escape(one.place)}</b>\n{escape(one.text)}</p>" for one in excerpt.passages)
    return note(describe_excerpt(excerpt)) + (
        passages
        and f"<details><summary>Passages: {escape(places_of(excerpt))}</summary>"
        f'<div class="passages" tabindex="0">{passages}</div></details>'
    )
