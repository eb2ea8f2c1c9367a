"""Lays the page out, and connects its panels."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder, is_in_or_equal
from gradio_client.utils import is_file_obj, is_http_url_like, traverse

from specgui.errors import SpecguiError
from specgui.serving.access import Caller
from specgui.serving.remote import NOT_OURS, RemoteGenerator
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store.presets import Presets
from specgui.system.files import shipped_folder
from specgui.ui import sharing
from specgui.ui.chat import Chat
from specgui.ui.chat_panel import ChatPanel
from specgui.ui.client_api import add_client_api
from specgui.ui.library_panel import LibraryPanel
from specgui.ui.model_panel import ModelPanel, Updates
from specgui.ui.models_tab import ModelsTab
from specgui.ui.notebook_panel import NotebookPanel
from specgui.ui.session import Session
from specgui.ui.settings_panel import SettingsPanel, Values
from specgui.ui.widgets import QUIET, caller_of, live_html, visiting

WAITING_EVENTS = 2048


class Page(gr.Blocks):
    """Gradio would download any URL that a request gives as a file, whatever its size."""

    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *others: Any, **options: Any) -> Any:
        traverse(inputs, _require_uploaded, is_file_obj)
        return await super().preprocess_data(block_fn, inputs, *others, **options)


def _require_uploaded(file: dict[str, Any]) -> None:
    path = os.path.abspath(file["path"])
    if is_http_url_like(file["path"]) or not (is_in_or_equal(path, get_upload_folder()) and os.path.isfile(path)):
        raise gr.Error("Only a file that was just uploaded can be used. Upload it.", print_exception=False)


def build_page(service: Service, chat: Chat, presets: Presets, initial: Settings, warnings: Sequence[str]) -> gr.Blocks:
    logo = (shipped_folder("assets") / "logo.svg").read_text(encoding="utf-8")
    if service.access.is_public and initial.max_tokens:  # or a visitor's first message would be refused
        initial = initial.changed(max_tokens=min(initial.max_tokens, service.options.visitor_max_tokens))
    with Page(title="specgui", analytics_enabled=False, fill_width=True, delete_cache=(600, 600)) as page:
        state = gr.State(Session())
        with gr.Sidebar(label="Chats", width=260, elem_id="library"):
            gr.HTML(f'<h1 class="brand">{logo}specgui</h1>', apply_default_css=False)
            library = LibraryPanel(service, chat, state)
            role = live_html("role")
        with gr.Column(elem_id="centre"):
            status = live_html("status", "followModel")
            cautions = gr.HTML(elem_id="warnings", apply_default_css=False, visible=False)
            with gr.Tabs(elem_id="views"):
                with gr.Tab("Chat"):
                    panel = ChatPanel(chat, state)
                with gr.Tab("Notebook"), gr.Column():
                    notebook = NotebookPanel(service)
                models_tab = ModelsTab(service)
        with gr.Sidebar(label="Settings", position="right", width=330, elem_id="settings"):
            models = ModelPanel(service, status)
            settings = SettingsPanel(presets, initial, service.host, state)
            race_draft = gr.Checkbox(label="Race the draft alone too", elem_id="race-draft")
            gr.Button("Light or dark", size="sm").click(None, js="() => specgui.toggleTheme()", **QUIET)

        def keep_settings(values: Values, request: gr.Request) -> None:
            with suppress(SpecguiError):  # a half-typed value is reported when it is used
                session = visiting(values[state], request)
                if session.conversation:
                    chat.store_of(session).update(session.conversation, **settings.read(values).stored)

        def greet(request: gr.Request) -> Any:
            caller = caller_of(request)
            shown = sharing.render_warnings(caller, warnings)
            return (
                sharing.render_role(caller, service.access.is_public, page.share_url),
                gr.update(value=shown, visible=bool(shown)),
                gr.update(visible=caller.is_owner and not (service.host.remote or service.host.fixed)),
            )

        def follow_model(caller: Caller) -> Updates:
            current = service.host.current
            if isinstance(current, RemoteGenerator) and not current.is_specgui:
                return models_tab.updates(caller) | settings.lacking(current.lacks, NOT_OURS) | panel.lacking(NOT_OURS)
            return models_tab.updates(caller)

        remote_dependents = [*settings.components, settings.switch, *panel.speculation_tools] * bool(
            service.host.remote
        )
        page.load(greet, None, [role, cautions, race_draft], **QUIET)
        models.wire(page, [*models_tab.outputs, *remote_dependents], follow_model, models_tab.listing)
        models_tab.wire(models)
        settings.wire(page, {"fn": keep_settings, "inputs": {state, *settings.components}, **QUIET}, status)
        panel.wire(settings, race_draft, library.listing, library.render)
        library.wire(page, panel, settings)
        notebook.wire(settings)
        add_client_api(service)
    page.queue(max_size=WAITING_EVENTS)  # always given: on ZeroGPU the default is 1, and a page load sends more
    _calm_queue(page)
    return page


def _calm_queue(page: gr.Blocks) -> None:
    """Left alone, it polls a thousand times a second, which stalls the kernels' threads.

    It also keeps a record of each event for a monitoring page that is closed here, and sums them all up after each.
    """
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.025, 0.25
    page._queue.ANALYTICS_MAX_EVENTS = 0
