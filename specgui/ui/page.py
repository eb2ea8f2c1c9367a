"""Lays the page out. A tab's feed fills its parts, and its actions come back as one event."""

import json
from typing import Any

import gradio as gr

from specgui.system.files import shipped_folder
from specgui.ui import actions
from specgui.ui.client_api import add_client_api
from specgui.ui.elements import holder, icon
from specgui.ui.gradio_internals import Page, sent_with
from specgui.ui.settings_panel import GROUPS
from specgui.ui.visit import Site

WAITING_EVENTS = 2048
START = """const build = document.querySelector("meta[name=specgui-build]").content;
import(`${gradio_config.root}/page/scripts/${build}/main.js`).then(({ start }) => {
    const wire = { send: (details) => trigger('act', details) };
    watch('value', () => wire.onAnswer(JSON.parse(props.value)));
    start(wire);
});"""


def build_page(site: Site) -> Page:
    logo, icons = ((shipped_folder("assets") / name).read_text("utf-8") for name in ("logo.svg", "icons.svg"))
    with Page(title="specgui", analytics_enabled=False, fill_width=True) as page:
        with gr.Sidebar(label="Chats", width=280, elem_id="library"):
            _html(f'{icons}<h1 class="brand">{logo}specgui</h1>')
            _library()
        with gr.Column(elem_id="centre"):
            _html(holder("status"), "status")
            _html(holder("warnings"), "warnings")
            with gr.Tabs(elem_id="views"):
                with gr.Tab("Chat"):
                    _chat()
                with gr.Tab("Notebook"), gr.Column(elem_id="notebook-tab"):
                    _notebook()
                with gr.Tab("Models", elem_id="models-tab"), gr.Column(elem_id="models"):
                    _models()
        with gr.Sidebar(label="Settings", position="right", width=340, elem_id="settings"):
            _settings()
        wire: Any = gr.HTML(html_template="", js_on_load=START, elem_id="wire")

        def act(event: gr.EventData, request: gr.Request) -> str:
            """Through Gradio's queue, since that is how ZeroGPU learns whose quota pays for a reply."""
            asked, caller = sent_with(event), request.state.caller
            answer = actions.answer_to(site, caller, lambda: actions.perform(site, caller, asked))
            return json.dumps(answer | {"number": asked.get("number")})

        quiet: Any = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
        wire.act(act, None, wire, trigger_mode="multiple", **quiet)
        add_client_api(site.service)
    page.queue(max_size=WAITING_EVENTS)  # always given: on ZeroGPU the default is 1
    page.calm_queue()
    return page


def _html(content: str, elem_id: str | None = None) -> None:
    """Gradio makes some only when they are first shown, so each says when it is there to be filled."""
    gr.HTML(content, elem_id=elem_id, apply_default_css=False, js_on_load="dispatchEvent(new Event('specgui-shown'));")


def _box(label: str, elem_id: str, **options: Any) -> None:
    gr.Textbox(label=label, show_label=False, container=False, interactive=True, elem_id=elem_id, **options)


def _library() -> None:
    gr.Button("New chat", size="md", elem_id="new-chat")
    _box("Search chats", "search", placeholder="Search chats", max_lines=1)
    _html('<nav aria-label="Chats" data-part="conversations"></nav>', "conversations")
    _html(holder("role"), "role")
    exports = {"md": "This chat, as Markdown", "json": "This chat, as JSON", "all": "All chats"}
    menu = "".join(f'<button data-local="export" data-id="{kind}">{label}</button>' for kind, label in exports.items())
    _html(
        f'<div class="actions"><button id="import" data-local="import">{icon("upload")}Import</button>'
        f'<details class="menu"><summary>{icon("download")}Export</summary><div>{menu}</div></details>'
        f'<button class="tool" data-local="theme" aria-label="Light or dark" title="Light or dark">{icon("theme")}'
        "</button></div>",
        "library-tools",
    )


def _chat() -> None:
    with gr.Column(elem_id="chat"):
        _html(holder("history"), "history")
    with gr.Column(elem_id="composer"):
        _html(holder("files") + holder("uploads"), "files")
        _box("Message", "message", placeholder="Write a message", max_lines=8, autofocus=True)
        with gr.Row(elem_classes="toolbar"):
            gr.Button("Attach", size="sm", elem_id="attach")
            _html(holder("switches"), "switches")
            _html(holder("context"), "context")
            gr.Button("Stop", size="sm", variant="primary", elem_id="stop")
            gr.Button("Send", size="sm", variant="primary", elem_id="send")


def _notebook() -> None:
    _box("Text to continue", "notebook", placeholder="Once upon a time", lines=16, max_lines=22, autoscroll=False)
    with gr.Row(elem_classes="toolbar"):
        _html(holder("notebook-stats"), "notebook-stats")
        gr.Button("Stop writing", size="sm", variant="primary", elem_id="notebook-stop")
        gr.Button("Continue the text", size="sm", variant="primary", elem_id="notebook-go")


def _models() -> None:
    _html(f"<h2>On this machine</h2>{holder('models/here')}", "model-table")
    _html(f"<h2>Recommended</h2>{holder('models/recommended')}", "recommended")
    _html(
        '<h2>On Hugging Face</h2><form class="actions" data-submit="search">'
        '<input name="text" aria-label="Search Hugging Face" placeholder="Words of a name, such as smollm gguf">'
        f"<button>Search</button></form>{holder('models/found')}",
        "hub",
    )
    _html(f"<h2>Load with options</h2>{holder('options/first', 'options')}", "options")
    with gr.Accordion("More load options", open=False):
        _html(holder("options/more", "options"))
    _html(holder("options/actions", "actions"), "model-actions")


def _settings() -> None:
    _html(holder("pickers"))
    gr.Textbox(
        label="System prompt",
        placeholder="The model's own",
        lines=2,
        max_lines=8,
        interactive=True,
        elem_id="system-prompt",
    )
    _html(holder("speculate") + holder("preset"))
    for group in GROUPS:
        with gr.Accordion("Sampling" if group == "Common" else group, open=group == "Common"):
            _html(holder(f"settings/{group}"))
