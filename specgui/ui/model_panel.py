"""The model and draft selectors, and the status line that follows a load."""

from html import escape
from typing import Any

import gradio as gr

from specgui.host import ModelHost
from specgui.model import catalog, hub
from specgui.ui.transcript import render_alert
from specgui.ui.widgets import QUIET, warning_on_error

DRAFT_WORDS = ("auto", "none", "self")


class ModelPanel:
    def __init__(self, host: ModelHost, status: gr.HTML) -> None:
        self._host, self._status = host, status
        self._model = gr.Dropdown(
            label="Model", info="Or type a Hugging Face id or a folder.", allow_custom_value=True, elem_id="model"
        )
        self._draft = gr.Dropdown(label="Draft", allow_custom_value=True, elem_id="draft")
        self._timer = gr.Timer(0.5, active=False)

    def wire(self, page: gr.Blocks) -> None:
        selectors = [self._model, self._draft]
        outputs: list[Any] = [self._status, self._timer, *selectors]
        page.load(self._refresh, None, outputs, **QUIET)
        self._timer.tick(self._tick, None, outputs, **QUIET)
        gr.on([self._model.input, self._draft.input], self._choose, selectors, outputs, **QUIET)

    def _choose(self, model: str | None, draft: str | None) -> Any:
        host, wanted = self._host, ((model or "").strip(), (draft or "").strip() or "auto")
        if wanted == self._selected() and (host.current or host.status.loading):
            return gr.skip()
        with warning_on_error():
            host.start_loading(host.options.changed(model=wanted[0] or None, draft=wanted[1]))
        return self._refresh()

    def _selected(self) -> tuple[str, str]:
        host = self._host
        options = host.wanted if host.status.loading or not host.current else host.options
        return options.model or (host.current.model if host.current else ""), options.draft

    def _tick(self) -> Any:
        return {self._status: self._describe()} if self._host.status.loading else self._refresh()

    def _refresh(self) -> Any:
        loading, (model, draft) = self._host.status.loading, self._selected()
        names = list(dict.fromkeys([*catalog.SUGGESTED, *hub.cached_models(), *filter(None, [model])]))
        return (
            self._describe(),
            gr.Timer(active=loading),
            gr.update(choices=names, value=model or None, interactive=not loading),
            gr.update(choices=[*DRAFT_WORDS, *names], value=draft, interactive=not loading),
        )

    def _describe(self) -> str:
        status, generator = self._host.status, self._host.current
        if status.loading:
            value = "" if status.fraction is None else f' value="{status.fraction:.2f}"'
            return f'<p class="state" role="status"><progress{value}></progress> {escape(status.activity)}</p>'
        if not generator:
            return render_alert(f"{status.error} Choose a model in the settings panel.")
        model, draft = (
            escape((name or "none").rstrip("/").rpartition("/")[2]) for name in (generator.model, generator.draft)
        )
        return (
            f'<p class="state ready" role="status">'
            f'<b data-tip="{escape(generator.description)}">{model}</b> <span>draft: {draft}</span></p>'
            + render_alert(status.error or "")
            + "".join(f'<p class="note">{escape(notice)}</p>' for notice in generator.notices)
        )
