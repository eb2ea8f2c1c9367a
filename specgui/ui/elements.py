"""Small pieces of HTML. A button names a `data-action` for the server, or a `data-local` one for the browser."""

from html import escape

# Named lists. The browser puts each into the element whose `data-part` has its name, an element for each string.
Parts = dict[str, list[str]]


def icon(name: str) -> str:
    return f'<svg class="icon" aria-hidden="true"><use href="#icon-{name}"/></svg>'


def button(
    label: str, action: str, target: str | None = None, *, as_icon: str = "", with_icon: str = "", attributes: str = ""
) -> str:
    """An action that starts with @ is the browser's own."""
    kind = "local" if action.startswith("@") else "action"
    data = f'data-{kind}="{action.lstrip("@")}" data-id="{escape(target or "")}" {attributes}'.rstrip()
    if as_icon:
        return (
            f'<button class="tool" {data} aria-label="{escape(label)}" title="{escape(label)}">{icon(as_icon)}</button>'
        )
    return f"<button {data}>{icon(with_icon) if with_icon else ''}{escape(label)}</button>"


def alert(text: str, dismissing: str = "") -> str:
    close = button("Dismiss", dismissing, as_icon="close") if dismissing else ""
    return f'<p class="alert" role="alert"><span>{escape(text)}</span>{close}</p>'


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def waiting(text: str, fraction: float | None = None, time_left: str = "") -> str:
    bar = "" if fraction is None else f' <progress value="{fraction:.2f}"></progress> {fraction:.0%}'
    return f'<p class="waiting" role="status">{escape(text)}{bar}{time_left and f" · {time_left}"}</p>'


def holder(part: str, classes: str = "") -> str:
    return f'<div class="{classes}" data-part="{escape(part)}"></div>'
