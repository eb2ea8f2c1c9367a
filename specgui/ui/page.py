"""Lays the page out, and connects its panels."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gradio as gr

from specgui.errors import SpecguiError
from specgui.serving.access import Caller
from specgui.serving.remote import NOT_OURS
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store.presets import Presets
from specgui.system.files import shipped_folder
from specgui.ui import sharing
from specgui.ui.chat import Chat
from specgui.ui.chat_panel import ChatPanel
from specgui.ui.client_api import add_client_api
from specgui.ui.gradio_internals import Page
from specgui.ui.library_panel import LibraryPanel
from specgui.ui.model_panel import ModelPanel, Updates
from specgui.ui.models_tab import ModelsTab
from specgui.ui.notebook_panel import NotebookPanel
from specgui.ui.session import Session
from specgui.ui.settings_panel import SettingsPanel, Values
from specgui.ui.widgets import QUIET, caller_of, live_html, visiting

WAITING_EVENTS = 2048


def build_page(service: Service, chat: Chat, presets: Presets, initial: Settings, warnings: Sequence[str]) -> Page:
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
            settings = SettingsPanel(presets, initial, service, state)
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
                gr.update(visible=caller.is_owner and bool(service.toolbox)),
            )

        def follow_model(caller: Caller) -> Updates:
            current = service.host.current
            if current and current.lacks("speculation"):
                return models_tab.updates(caller) | settings.lacking(current.lacks, NOT_OURS) | panel.lacking(NOT_OURS)
            return models_tab.updates(caller)

        lacked = [*settings.components, settings.switch, *panel.speculation_tools] if service.host.remote else []
        page.load(greet, None, [role, cautions, race_draft, panel.tools], **QUIET)
        models.wire(page, [*models_tab.outputs, *lacked], follow_model, models_tab.listing)
        models_tab.wire(models)
        keep = {"fn": keep_settings, "inputs": {state, *settings.components}, **QUIET}
        settings.wire(page, keep, status)
        settings.wire_switches(panel.think, panel.tools, keep, status)
        panel.wire(settings, race_draft, library.listing, library.render)
        library.wire(page, panel, settings)
        notebook.wire(settings)
        add_client_api(service)
    page.queue(max_size=WAITING_EVENTS)  # always given: on ZeroGPU the default is 1, and a page load sends more
    page.calm_queue()
    return page
