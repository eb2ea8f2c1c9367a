"""What the page says about who is using it, and the link to hand to others."""

from collections.abc import Sequence
from html import escape

import segno

from specgui.serving.access import Caller, on_a_space
from specgui.ui.transcript import render_alert

FLEETING = "This Space's disk does not last: chats are lost when it restarts. Export those that you want to keep."


def render_warnings(caller: Caller, warnings: Sequence[str]) -> str:
    """Start-up warnings name paths, so only the owner sees them."""
    fleeting = f'<p class="note">{FLEETING}</p>' if on_a_space() else ""
    return fleeting + "".join(map(render_alert, warnings if caller.is_owner else ()))


def render_role(caller: Caller, is_public: bool, link: str | None) -> str:
    if not (is_public or caller.login):
        return ""
    if caller.is_owner:
        role = "You are the owner. Visitors do not see your chats."
    else:
        role = "You are a visitor. Your chats are kept on this server, and only this browser lists them."
    if not (caller.is_owner or caller.login):  # under a login, the token changes nothing
        role += ' <button data-local="owner">I am the owner</button>'
    if caller.has_credentials:
        role += ' <button data-local="sign-out">Sign out</button>'
    if not link:
        return f'<p class="note">{role}</p>'
    code = segno.make(link).svg_inline(scale=4, dark="#000", light="#fff", title="A QR code of the share link")
    return f'<p class="note">{role}</p><p class="link">{code}<a href="{escape(link)}">{escape(link)}</a></p>'
