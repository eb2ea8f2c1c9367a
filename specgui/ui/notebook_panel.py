"""The notebook: plain text that the model continues, with no chat format."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import gradio as gr

from specgui.events import Finished, Text
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store.records import Figures
from specgui.ui.chat import REDRAW_SECONDS
from specgui.ui.session import Session
from specgui.ui.settings_panel import SettingsPanel, Values
from specgui.ui.transcript import render_stats
from specgui.ui.widgets import QUIET, visiting, warn, warning_on_error


class NotebookPanel:
    def __init__(self, service: Service) -> None:
        self._service, self._state = service, gr.State(Session())
        self._text = gr.Textbox(
            label="Text to continue", placeholder="Once upon a time", lines=16, max_lines=22, elem_id="notebook"
        )
        with gr.Row(elem_classes="toolbar"):
            self._stop = gr.Button("Stop writing", size="sm", variant="stop", elem_id="notebook-stop")
            self._go = gr.Button("Continue the text", size="sm", variant="primary", elem_id="notebook-go")
        self._stats = gr.HTML(elem_id="notebook-stats", apply_default_css=False)

    def wire(self, settings: SettingsPanel) -> None:
        def go(values: Values, request: gr.Request) -> Iterator[Any]:
            with warning_on_error():
                session = visiting(values[self._state], request)
                yield from self._continue(session, values[self._text] or "", settings.read(values).settings)
            yield {self._text: gr.update(interactive=True)}

        self._go.click(go, {self._state, self._text, *settings.components}, [self._text, self._stats], **QUIET)
        self._stop.click(Session.stop, self._state, **QUIET)

    def _continue(self, session: Session, text: str, settings: Settings) -> Iterator[Any]:
        settings = settings.changed(n=1, stream_interval=max(settings.stream_interval, REDRAW_SECONDS))
        cancel = session.begin()
        try:
            with closing(self._service.generate(session.caller, text, settings, cancel, is_chat=False)) as events:
                for event in events:
                    if isinstance(event, Text):
                        text += event.text
                        # Locked meanwhile, since the next update would overwrite what was typed.
                        yield {self._text: gr.update(value=text, interactive=False)}
                    elif isinstance(event, Finished):
                        for notice in event.notices:
                            warn(notice)
                        yield {self._stats: render_stats(Figures(**asdict(event.stats)))}
        finally:
            cancel.set()
