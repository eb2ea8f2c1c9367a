"""Lays the page out, and connects its panels."""

from collections.abc import Sequence
from contextlib import suppress

import gradio as gr

from specgui.errors import SpecguiError
from specgui.files import shipped_folder
from specgui.host import ModelHost
from specgui.settings import Settings
from specgui.store.conversations import Conversations
from specgui.store.presets import Presets
from specgui.ui.chat import Chat
from specgui.ui.chat_panel import ChatPanel
from specgui.ui.library_panel import LibraryPanel
from specgui.ui.model_panel import ModelPanel
from specgui.ui.notebook_panel import NotebookPanel
from specgui.ui.session import Session
from specgui.ui.settings_panel import SettingsPanel, Values
from specgui.ui.transcript import render_alert
from specgui.ui.widgets import QUIET


def build_page(
    host: ModelHost, store: Conversations, presets: Presets, initial: Settings, warnings: Sequence[str]
) -> gr.Blocks:
    chat, logo = Chat(host, store), (shipped_folder("assets") / "logo.svg").read_text(encoding="utf-8")
    with gr.Blocks(title="specgui", analytics_enabled=False, fill_width=True, delete_cache=(3600, 3600)) as page:
        state = gr.State(Session())
        with gr.Sidebar(label="Chats", width=260, elem_id="library"):
            gr.HTML(f'<h1 class="brand">{logo}specgui</h1>', apply_default_css=False)
            library = LibraryPanel(store, chat, state)
        with gr.Column(elem_id="centre"):
            status = gr.HTML(elem_id="status", apply_default_css=False)
            if warnings:
                gr.HTML("".join(map(render_alert, warnings)), elem_id="warnings", apply_default_css=False)
            with gr.Tabs(elem_id="views"):
                with gr.Tab("Chat"):
                    panel = ChatPanel(chat, state)
                with gr.Tab("Notebook"):
                    notebook = NotebookPanel(host)
        with gr.Sidebar(label="Settings", position="right", width=330, elem_id="settings"):
            models = ModelPanel(host, status)
            settings = SettingsPanel(presets, initial)
            race_draft = gr.Checkbox(label="Race the draft alone too", elem_id="race-draft")
            gr.Button("Light or dark", size="sm").click(None, js="() => specgui.toggleTheme()", **QUIET)

        def keep_settings(values: Values) -> None:
            with suppress(SpecguiError):  # a half-typed value is reported when it is used
                if conversation := values[state].conversation:
                    store.update(conversation, **settings.read(values).stored)

        models.wire(page)
        settings.wire(page, {"fn": keep_settings, "inputs": {state, *settings.components}, **QUIET})
        panel.wire(settings, race_draft, library.listing, library.render)
        library.wire(page, panel, settings)
        notebook.wire(settings)
    return page
