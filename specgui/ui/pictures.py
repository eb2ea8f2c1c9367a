"""Pictures on the page: their thumbnails, and what is said when the model cannot see them."""

from collections.abc import Sequence
from html import escape

from specgui.model.catalog import SMOLVLM
from specgui.store.records import StoredPicture
from specgui.ui.elements import button
from specgui.ui.model_panel import short_name
from specgui.ui.visit import Visit


def thumbnail(picture: StoredPicture, name: str) -> str:
    """It has its shape before its pixels come, so that the chat does not jump. See assets/page/pictures.js."""
    label = escape(f"{name}, page {picture.page}" if picture.page else name)
    return (
        f'<button class="picture" data-local="picture" data-id="{escape(picture.digest)}" title="{label}" '
        f'aria-label="Open {label}" style="--ratio: {picture.width / picture.height:.4f}">'
        f'<picture-thumbnail digest="{escape(picture.digest)}"></picture-thumbnail></button>'
    )


def gallery(named: Sequence[tuple[StoredPicture, str]]) -> str:
    return f'<div class="gallery">{"".join(thumbnail(*each) for each in named)}</div>' if named else ""


def why_blind(visit: Visit) -> str:
    """Empty if the model sees, or none is ready. The model's own reason can name paths, so it is for the owner."""
    if not ((current := visit.host.current) and current.why_blind) or visit.host.status.loading:
        return ""
    if visit.caller.is_owner:
        return current.why_blind
    return f"{short_name(current.model)} cannot see pictures. Ask the owner for a model that can."


def render_blindness(visit: Visit, text: str) -> str:
    host = visit.host
    can_load = visit.caller.is_owner and not (host.remote or host.fixed or visit.job)
    is_offered = can_load and host.current and host.current.model != SMOLVLM
    offer = button(f"Load {short_name(SMOLVLM)}", "load", SMOLVLM) if is_offered else ""
    return f'<p class="alert blind more" role="status"><span>{escape(text)}</span>{offer}</p>'
