"""A control for each kind of field in the schema.

They are our own HTML, since Gradio's clamp a typed number, reset to whatever was last loaded, and lose what is typed
as they appear. The browser keeps each `data-field` in step with the part of that name.
"""

from html import escape
from typing import Any

from specgui.settings import Described
from specgui.ui.elements import button

EXAMPLES = {"object": '"198": -5', "array": "13, 198"}


def render_control(kind: str, field: Described, value: Any = None, lacking: str = "", verdict: str = "") -> str:
    """`kind` is setting or option. `lacking` is why it cannot be used, and `verdict` is HTML about its value."""
    key, label = f"{kind}-{field.name}", escape(field.label)
    bound = f'data-field="{kind}:{field.name}" aria-describedby="{key}-help"{" disabled" * bool(lacking)}'
    named, slider = f'id="{key}-box" {bound}', ""
    if kind == "setting" and field.kind in ("number", "integer") and field.default is not None:
        low, high, step = field.slider or (field.low or 0, field.high or 0, 1 if field.kind == "integer" else 0.01)
        box = f'<input type="number" step="{step if field.kind == "integer" else "any"}" {named}>'
        ends = f'min="{min(low, value)}" max="{max(high, value)}" step="{step}"'  # a typed value may lie past them
        slider = f'<input type="range" {ends} aria-label="{label}, as a slider" {bound}>'
    elif field.choices:
        box = f"<select {named}>{''.join(f'<option>{choice}</option>' for choice in field.choices)}</select>"
    elif field.kind == "boolean":
        box = f'<input type="checkbox" data-on="true" data-off="false" {named}>'
    elif field.unset or field.kind in ("number", "integer"):
        box = f'<input type="text" class="short" placeholder="{field.unset}" {named}>'
    else:
        texts = "One on each line" if kind == "option" else '"one", "two\\n"'
        example = field.example or (texts if field.of_text else EXAMPLES.get(field.kind, ""))
        box = f'<textarea rows="1" spellcheck="false" placeholder="{escape(example)}" {named}></textarea>'
    reset = (
        button(f"Reset {field.label}", "@reset", f"setting:{field.name}", as_icon="undo") if kind == "setting" else ""
    )
    return (
        f'<div class="control" id="{key}"><label for="{key}-box">{label}</label>{box}{reset}{slider}'
        f'<p class="help" id="{key}-help"><code>{field.name}</code> {escape(lacking or field.help)}</p>{verdict}</div>'
    )


def render_switch(key: str, label: str, setting: str, on: str, off: str, is_disabled: bool = False) -> str:
    """A short cut to a setting. `off` lists the values that show as off; the first is the one that it sets."""
    return (
        f'<label class="switch" id="{key}"><input type="checkbox" data-field="setting:{setting}" data-on="{on}" '
        f'data-off="{off}"{" disabled" * is_disabled}>{label}</label>'
    )
