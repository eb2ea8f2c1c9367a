"""The owner's Models tab: what is on this machine, downloads, and how each model is loaded."""

from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import gradio as gr

from specgui.errors import InputError
from specgui.serving.access import Caller
from specgui.serving.library import Entry
from specgui.serving.service import Service
from specgui.settings import Described, ModelOptions
from specgui.store.model_options import REMEMBERED
from specgui.text.formats import NEEDED_TOKENS
from specgui.ui.model_panel import ModelPanel, Updates, short_name
from specgui.ui.settings_panel import Values
from specgui.ui.transcript import button
from specgui.ui.widgets import caller_of, for_owner, live_html, sent, warning_on_error

FIRST_SHOWN = ("quantize", "context", "chat_format", "lora")
FOR_TRANSFORMERS = {"backend": "transformers", "draft": "none"}
BUTTONS: dict[str, Any] = {"load": "primary", "download": "secondary", "unload": "secondary", "cancel": "stop"}


class ModelsTab:
    def __init__(self, service: Service) -> None:
        self._service, self._host, self._fields = service, service.host, ModelOptions.describe()
        with gr.Tab("Models", visible=False) as self._tab, gr.Column(elem_id="models"):
            self._table = live_html("model-table")
            self._name = gr.Textbox(
                label="Model to load or download",
                placeholder="owner/model, owner/model-GGUF:Q4_K_M, or a path",
                max_lines=1,
                elem_id="model-name",
            )
            with gr.Row(elem_classes="toolbar"):
                self._buttons = {
                    action: gr.Button(action.capitalize(), size="sm", variant=look, elem_id=f"model-{action}")
                    for action, look in BUTTONS.items()
                }
            with gr.Row(elem_classes="options"):
                self._controls = {name: _control(self._fields[name]) for name in FIRST_SHOWN}
            with gr.Accordion("More load options", open=False), gr.Row(elem_classes="options"):
                self._controls |= {name: _control(self._fields[name]) for name in REMEMBERED if name not in FIRST_SHOWN}
        self.outputs = [self._tab, self._table, self._name, *self._buttons.values(), *self._controls.values()]

    def updates(self, caller: Caller) -> Updates:
        host = self._host
        if not self._is_for(caller):
            return {self._tab: gr.update(visible=False)}
        loading = host.status.loading
        updates: Updates = {self._tab: gr.update(visible=True)}
        for action, control in self._buttons.items():
            updates[control] = gr.update(interactive=loading == (action == "cancel"))
        if host.current and not loading and not host.status.error:  # after a failure, what was typed stays
            updates |= self._showing(host.current.model, host.options)
        return updates

    def listing(self, caller: Caller) -> Updates:
        return {self._table: self._render()} if self._is_for(caller) else {}

    def wire(self, panel: ModelPanel) -> None:
        def handler(action: str) -> Callable[..., Any]:
            def run(values: Values, request: gr.Request) -> Iterator[Any]:
                steps: Any = [gr.skip()]
                with warning_on_error():
                    self._perform(caller_of(request), action, values)
                    steps = panel.refresh(caller_of(request))
                yield from steps

            return run

        def act(event: gr.EventData, request: gr.Request) -> Iterator[Any]:
            caller, (action, name) = caller_of(request), sent(event, "action", "id")
            steps: Any = [gr.skip()]
            with warning_on_error():
                caller.require_owner("choose models here")
                options = self._host.options_for(name)
                needs_it = any(e.needs_transformers and e.name == name for e in self._service.library.entries())
                changes = FOR_TRANSFORMERS if needs_it and options.backend != "transformers" else {}
                if action == "options":
                    steps = [self._showing(name, options.changed(**changes))]
                else:
                    self._service.load(caller, name, changes)
                    steps = panel.refresh(caller)
            yield from steps

        for action, control in self._buttons.items():
            control.click(handler(action), {self._name, *self._controls.values()}, panel.outputs, **for_owner(action))
        self._table.act(act, None, panel.outputs, **for_owner("model_row"))

    def _is_for(self, caller: Caller) -> bool:
        return caller.is_owner and not (self._host.remote or self._host.fixed)

    def _perform(self, caller: Caller, action: str, values: Values) -> None:
        caller.require_owner(f"{action} models" if action != "cancel" else "cancel a load")
        name = (values[self._name] or "").strip()
        if action == "cancel":
            self._host.cancel()
        elif action == "unload":
            self._host.start_unloading()
        elif not name:
            raise InputError("Type a model's name first, or press Options in the list.")
        elif action == "download":
            self._host.start_download(name)
        else:
            typed = {key: str(values[control] or "").strip() for key, control in self._controls.items()}
            given = ModelOptions.tidied({key: text for key, text in typed.items() if text and key != "lora"})
            given["lora"] = [line.strip() for line in typed["lora"].splitlines() if line.strip()]
            self._service.load(caller, name, ModelOptions.parse(given).model_dump(include=set(REMEMBERED)))

    def _showing(self, name: str, options: ModelOptions) -> Updates:
        values = {key: getattr(options, key) for key in self._controls} | {"lora": "\n".join(options.lora)}
        return {self._name: name} | {self._controls[key]: "" if v is None else str(v) for key, v in values.items()}

    def _render(self) -> str:
        library = self._service.library
        rows = "".join(map(self._render_row, library.entries()))
        folder = f" and in {escape(str(library.folder))}" if library.folder else ". --models-dir adds a folder"
        note = (
            f'<p class="note">{"These are" if rows else "There are no models"} in the Hugging Face cache{folder}.</p>'
        )
        head = "<tr><th>Model</th><th>Format</th><th>On disk</th><th>Memory</th><th></th></tr>"
        return f"<table>{head}{rows}</table>{note}" if rows else note

    def _render_row(self, entry: Entry) -> str:
        is_loaded = bool(self._host.current and self._host.current.model == entry.name)
        if entry.needs_transformers:
            memory = "through transformers"
        elif entry.fault:
            memory = f'<span class="fault">{escape(entry.fault)}</span>'
        else:
            fits = "fits" if self._service.library.fits(entry) else "<b>does not fit</b>"
            memory = f"{entry.needed / 1e9:.1f} GB, {fits}"
        usable = not entry.fault or entry.needs_transformers
        actions = button("Loaded" if is_loaded else "Load", "load", entry.name, enabled=usable and not is_loaded)
        return (
            f"<tr{' aria-current=true' if is_loaded else ''}>"
            f'<td data-tip="{escape(entry.name)}">{escape(short_name(entry.name))}</td>'
            f"<td>{escape(entry.format)}</td><td>{entry.size / 1e9:.2f} GB</td><td>{memory}</td>"
            f"<td>{actions}{button('Options', 'options', entry.name)}</td></tr>"
        )


def _control(field: Described) -> Any:
    shared: Any = {"label": field.name, "info": field.help, "elem_id": f"option-{field.name}", "min_width": 300}
    if field.choices or field.name == "chat_format":
        choices = field.choices or ["auto", *NEEDED_TOKENS]
        return gr.Dropdown(choices, value=field.default, allow_custom_value=not field.choices, **shared)
    if field.name == "lora":
        return gr.Textbox(placeholder="One on each line", max_lines=4, **shared)
    return gr.Textbox(max_lines=1, **shared)
