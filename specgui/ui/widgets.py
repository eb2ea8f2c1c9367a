"""Small pieces that every panel uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

import gradio as gr

from specgui.errors import SpecguiError

# No spinners, and no listing in Gradio's API page: these events belong to this page alone.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}


def live_html(elem_id: str) -> Any:
    """HTML whose buttons send an `act` event."""
    script = "specgui.connect(element, watch, (data) => trigger('act', data));"
    return gr.HTML(elem_id=elem_id, js_on_load=script, apply_default_css=False)


def warn(text: str) -> None:
    gr.Warning(escape(text), duration=15)  # a toast takes HTML


@contextmanager
def warning_on_error() -> Iterator[None]:
    try:
        yield
    except SpecguiError as error:
        warn(str(error))
