"""What the page says about who is using it, and the link to hand to others."""

from html import escape

import segno

from specgui.api.gate import largest_upload
from specgui.serving.access import on_a_space
from specgui.ui.elements import Parts, alert, button, note
from specgui.ui.visit import Visit

FLEETING = "This Space's disk does not last: chats are lost when it restarts. Export those that you want to keep."


def draw(visit: Visit) -> Parts:
    """Start-up warnings name paths, so only the owner sees them."""
    caller = visit.caller
    return {
        "warnings": [note(FLEETING)] * on_a_space() + [alert(text) for text in visit.site.warnings if caller.is_owner],
        "role": _render_role(visit) if visit.service.access.is_public or caller.login else [],
        "=who": ["owner" if caller.is_owner else caller.visitor],
        "=login": [caller.login or ""],
        "=largest-upload": [str(largest_upload(caller))],
    }


def _render_role(visit: Visit) -> list[str]:
    caller = visit.caller
    if caller.is_owner:
        role = "You are the owner. Visitors do not see your chats."
    else:
        reach = "anyone with your login sees them" if caller.login else "only this browser lists them"
        role = f"You are a visitor. Your chats are kept on this server, and {reach}."
    if not (caller.is_owner or caller.login):  # under a login, the token changes nothing
        role += f" {button('I am the owner', '@owner')}"
    if caller.has_credentials:
        role += f" {button('Sign out', '@sign-out')}"
    return [f'<p class="note">{role}</p>', *filter(None, [visit.site.share_link])]


def render_link(link: str) -> str:
    code = segno.make(link).svg_inline(scale=4, dark="#000", light="#fff", title="A QR code of the share link")
    return f'<p class="link">{code}<a href="{escape(link)}">{escape(link)}</a></p>'
