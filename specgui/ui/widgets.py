"""Small pieces that every panel uses."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from specgui.errors import SpecguiError
from specgui.serving.access import Caller
from specgui.ui.session import Session

# No spinners, and no listing in Gradio's API page: these events belong to this page alone.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}


def for_owner(name: str) -> dict[str, Any]:
    """Like QUIET. The name is only a label for the tests: each such handler checks the caller itself."""
    return QUIET | {"api_name": f"owner_{name}"}


def caller_of(request: gr.Request) -> Caller:
    return request.state.caller


def visiting(session: Session, request: gr.Request) -> Session:
    """Each request says who sent it, and what their tab has open, which a restarted server has forgotten."""
    caller = caller_of(request)
    if caller.visitor != session.caller.visitor:
        session.open(request.headers.get("x-specgui-conversation") or None)
        session.attachments = []
    session.caller = caller
    return session


def live_html(elem_id: str, behaviour: str = "connect") -> Any:
    """HTML that sends `act` events: by default, from its buttons. `behaviour` is a function in page.js."""
    script = f"specgui.{behaviour}(element, watch, (data) => trigger('act', data));"
    return gr.HTML(elem_id=elem_id, js_on_load=script, apply_default_css=False)


def sent(event: gr.EventData, *names: str) -> list[str]:
    """What page.js put into an `act` event."""
    return [str(getattr(event, name, None) or "") for name in names]


def warn(text: str) -> None:
    gr.Warning(escape(text), duration=15)  # a toast takes HTML


@contextmanager
def warning_on_error() -> Iterator[None]:
    try:
        yield
    except SpecguiError as error:
        warn(str(error))


@contextmanager
def discarding(*uploads: str) -> Iterator[None]:
    """An upload is read once. Left in Gradio's folder, its text would outlast the chat that it went into."""
    try:
        yield
    finally:
        for path in map(Path, uploads):
            with suppress(OSError):
                path.unlink()
                if len(path.parent.name) == 64:  # a folder of its own, named by a hash of the text
                    path.parent.rmdir()
