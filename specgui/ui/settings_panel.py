"""The system prompt, presets, and a control for each setting in the schema."""

import json
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import gradio as gr

from specgui.narrator import ACCEPTANCE_NOTICES
from specgui.settings import Described, Settings
from specgui.store.presets import Preset, Presets, read_preset
from specgui.text.prompts import clean
from specgui.ui.session import Form
from specgui.ui.widgets import QUIET, caller_of, for_owner, warn, warning_on_error

Values = Mapping[Any, Any]  # by component


class SettingsPanel:
    def __init__(self, presets: Presets, initial: Settings) -> None:
        self._presets, self.initial = presets, initial
        self._fields = Settings.describe()
        self.system_prompt = gr.Textbox(
            label="System prompt", placeholder="The model's own", lines=2, max_lines=8, elem_id="system-prompt"
        )
        self.switch = gr.Checkbox(
            initial.speculation != "off",
            label="Speculate",
            info="Guess ahead. The reply stays the same.",
            elem_id="speculate",
        )
        self._caution = gr.Markdown(visible=False, elem_classes="caution")
        self._preset = gr.Dropdown(presets.names(), value=None, label="Preset", filterable=False, elem_id="preset")
        self.controls: dict[str, Any] = {}
        for group, fields in groupby(self._fields.values(), lambda field: field.group):
            with gr.Accordion("Sampling" if group == "Common" else group, open=group == "Common"):
                self.controls |= {field.name: _control(field, getattr(initial, field.name)) for field in fields}
        with gr.Accordion("Your presets", open=False):
            self._name = gr.Textbox(label="Preset name", max_lines=1, elem_id="preset-name")
            self._save = gr.Button("Save these settings", size="sm")
            self._delete = gr.Button("Delete the chosen preset", size="sm")
            self._upload = gr.UploadButton("Load a preset file", size="sm", elem_id="preset-file")
        self.components = [self.system_prompt, *self.controls.values()]

    def read(self, values: Values) -> Form:
        typed = {name: values[control] for name, control in self.controls.items()}
        given = {name: value for name, value in typed.items() if value != "" or self._fields[name].kind == "array"}
        return Form(clean(values[self.system_prompt] or ""), Settings.parse(Settings.tidied(given)))

    def showing(self, settings: Settings) -> dict[Any, Any]:
        return {
            control: gr.update(**_shown(self._fields[name], getattr(settings, name)))
            for name, control in self.controls.items()
        }

    def lacking(self, lacks: Callable[[str], bool], reason: str) -> dict[Any, Any]:
        controls = [self.switch, *(control for name, control in self.controls.items() if lacks(name))]
        return {
            control: gr.update(interactive=False, info=f"{reason}, and has no such setting.") for control in controls
        }

    def wire(self, page: gr.Blocks, keep: dict[str, Any]) -> None:
        """`keep` is the event that stores the panel with the open conversation."""
        controls, mode, rule = list(self.controls.values()), self.controls["speculation"], self.controls["acceptance"]
        gr.on([component.input for component in self.components], trigger_mode="always_last", **keep)
        self.switch.input(lambda on: "auto" if on else "off", self.switch, mode, **QUIET).then(**keep)
        mode.change(lambda value: value != "off", mode, self.switch, **QUIET)
        rule.change(
            lambda name: gr.update(value=ACCEPTANCE_NOTICES.get(name), visible=name in ACCEPTANCE_NOTICES),
            rule,
            self._caution,
            **QUIET,
        )
        self._preset.select(self._choose, self._preset, controls, **QUIET).then(**keep)
        self._upload.upload(self._open_file, self._upload, controls, **QUIET).then(**keep)
        self._save.click(self._store, {self._name, *self.components}, self._preset, **for_owner("save_preset"))
        self._delete.click(self._remove, self._preset, self._preset, **for_owner("delete_preset"))
        page.load(self._listing, None, [self._preset, self._name, self._save, self._delete], **QUIET)

    def _choose(self, name: str) -> Any:
        with warning_on_error():
            return self._apply(self._presets.load(name or ""))
        return gr.skip()

    def _open_file(self, path: str) -> Any:
        with warning_on_error():
            return self._apply(read_preset(Path(path)))
        return gr.skip()

    def _apply(self, preset: Preset) -> dict[Any, Any]:
        for notice in preset.notices:
            warn(notice)
        return self.showing(preset.settings)

    def _store(self, values: Values, request: gr.Request) -> Any:
        with warning_on_error():
            caller_of(request).require_owner("save presets, which everyone shares")
            name = self._presets.save(values[self._name] or "", self.read(values).settings)
            gr.Info("The preset was saved.", duration=3)
            return gr.update(choices=self._presets.names(), value=name)
        return gr.skip()

    def _remove(self, name: str | None, request: gr.Request) -> Any:
        with warning_on_error():
            caller_of(request).require_owner("delete presets, which everyone shares")
            self._presets.delete(name or "")
            return gr.update(choices=self._presets.names(), value=None)
        return gr.skip()

    def _listing(self, request: gr.Request) -> Any:
        shown = [gr.update(visible=caller_of(request).is_owner) for _ in range(3)]
        return gr.update(choices=self._presets.names()), *shown


def _is_slider(field: Described) -> bool:
    return field.kind in ("number", "integer") and field.default is not None


def _shown(field: Described, value: Any) -> dict[str, Any]:
    if _is_slider(field):
        low, high, _ = field.slider or (field.low, field.high, None)
        # A preset may hold a value past the slider's usual ends.
        return {"value": value, "minimum": min(low, value), "maximum": max(high, value)}
    if field.kind in ("array", "object"):
        return {"value": json.dumps(value, ensure_ascii=False)[1:-1]}
    return {"value": "" if value is None else str(value) if field.kind == "integer" else value}


def _control(field: Described, value: Any) -> Any:
    shared = {"label": field.name, "info": field.help, "elem_id": f"setting-{field.name}", **_shown(field, value)}
    if _is_slider(field):
        return gr.Slider(step=field.slider[2] if field.slider else 1 if field.kind == "integer" else 0.01, **shared)
    if field.choices:
        return gr.Radio(field.choices, **shared)
    if field.kind == "boolean":
        return gr.Checkbox(**shared)
    example = {"array": '"one", "two\\n"' if field.of_text else "13, 198", "object": '"198": -5', "integer": "random"}
    return gr.Textbox(placeholder=example.get(field.kind), **shared)
