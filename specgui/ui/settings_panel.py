"""The system prompt, presets, and a control for each setting in the schema."""

import json
from collections.abc import Callable, Iterable, Mapping
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

import gradio as gr

from specgui.errors import SpecguiError
from specgui.runtime.output import ACCEPTANCE_NOTICES
from specgui.serving.service import Service
from specgui.settings import INTERACTIVE, Described, Settings
from specgui.store.presets import Preset, Presets, read_preset
from specgui.text.messages import clean
from specgui.ui.session import Form, Session
from specgui.ui.transcript import render_alert
from specgui.ui.widgets import QUIET, caller_of, discarding, for_owner, warn, warning_on_error

FORMATS = ("response_format", "regex", "choice", "grammar")
Values = Mapping[Any, Any]  # by component


class SettingsPanel:
    def __init__(self, presets: Presets, flags: Settings, service: Service, state: gr.State) -> None:
        self._presets, self._flags, self._host, self._state = presets, flags, service.host, state
        self._allowance = service.allowance
        initial = flags.over(INTERACTIVE)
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
                for field in fields:
                    self.controls[field.name] = _control(field, getattr(initial, field.name))
                    if field.name == FORMATS[0]:
                        self._verdict = gr.HTML(elem_id="format-check", apply_default_css=False)
        with gr.Accordion("Your presets", open=False):
            self._name = gr.Textbox(label="Preset name", max_lines=1, elem_id="preset-name")
            self._save = gr.Button("Save these settings", size="sm")
            self._delete = gr.Button("Delete the chosen preset", size="sm")
            self._upload = gr.UploadButton("Load a preset file", size="sm", elem_id="preset-file")
        self.components = [self.system_prompt, *self.controls.values()]

    @property
    def defaults(self) -> Settings:
        current = self._host.current
        return INTERACTIVE.over(current.defaults) if current else INTERACTIVE

    def read(self, values: Values) -> Form:
        typed = {name: values[control] for name, control in self.controls.items()}
        given = {name: value for name, value in typed.items() if value != "" or self._fields[name].kind == "array"}
        return Form(clean(values[self.system_prompt] or ""), Settings.parse(Settings.tidied(given)), self.defaults)

    def showing(self, session: Session, settings: Settings) -> dict[Any, Any]:
        """With the model's defaults for what was not chosen."""
        session.defaults = self.defaults
        return self._updates(settings.over(session.defaults), self.controls)

    def starting(self, session: Session) -> dict[Any, Any]:
        """The page was built before the model's own defaults were known."""
        session.defaults = self.defaults
        return self._updates(self._flags.over(session.defaults), session.defaults.beyond(INTERACTIVE))

    def _follow_model(self, values: Values) -> Any:
        """When the model changes, a control that was at the last one's default goes to the new one's."""
        session, new = values[self._state], self.defaults
        if (old := session.defaults) is None or old == new or not self._host.current:
            return gr.skip()
        session.defaults = new
        was = {name: _shown(self._fields[name], getattr(old, name))["value"] or None for name in new.beyond(old)}
        unflagged = was.keys() - self._flags.given.keys()
        untouched = [name for name in unflagged if (values[self.controls[name]] or None) == was[name]]
        return self._updates(new, untouched) or gr.skip()

    def _updates(self, settings: Settings, names: Iterable[str]) -> dict[Any, Any]:
        return {self.controls[name]: gr.update(**_shown(self._fields[name], getattr(settings, name))) for name in names}

    def lacking(self, lacks: Callable[[str], bool], reason: str) -> dict[Any, Any]:
        controls = [self.switch, *(control for name, control in self.controls.items() if lacks(name))]
        return {
            control: gr.update(interactive=False, info=f"{reason}, and has no such setting.") for control in controls
        }

    def wire(self, page: gr.Blocks, keep: dict[str, Any], status: Any) -> None:
        """`keep` is the event that stores the panel with the open conversation. `status` changes with the model."""
        controls = list(self.controls.values())
        mode, acceptance = self.controls["speculation"], self.controls["acceptance"]
        gr.on([component.input for component in self.components], trigger_mode="always_last", **keep)
        self.switch.input(lambda on: "auto" if on else "off", self.switch, mode, **QUIET).then(**keep)
        mode.change(lambda value: value != "off", mode, self.switch, **QUIET)
        acceptance.change(_caution_for, acceptance, self._caution, **QUIET)
        formats = [self.controls[name] for name in FORMATS]
        gr.on(
            [box.change for box in formats],
            self._check_format,
            formats,
            self._verdict,
            trigger_mode="always_last",
            **QUIET,
        )
        self._preset.select(self._choose, [self._state, self._preset], controls, **QUIET).then(**keep)
        self._upload.upload(self._open_file, [self._state, self._upload], controls, **QUIET).then(**keep)
        status.change(self._follow_model, {self._state, *controls}, controls, trigger_mode="always_last", **QUIET)
        self._save.click(self._store, {self._name, *self.components}, self._preset, **for_owner("save_preset"))
        self._delete.click(self._remove, self._preset, self._preset, **for_owner("delete_preset"))
        page.load(self._listing, None, [self._preset, self._name, self._save, self._delete], **QUIET)

    def wire_switches(self, think: gr.Checkbox, tools: gr.Checkbox, keep: dict[str, Any], status: Any) -> None:
        """Each is a short cut to a setting."""
        effort, choice = self.controls["reasoning_effort"], self.controls["tool_choice"]

        def habit() -> bool | None:
            return self._host.current.thinks_by_default if self._host.current else None

        def show(value: str) -> Any:
            return gr.update(value=habit() if value == "auto" else value != "none", visible=habit() is not None)

        think.input(lambda on: ("auto" if habit() else "medium") if on else "none", think, effort, **QUIET).then(**keep)
        gr.on([effort.change, status.change], show, effort, think, trigger_mode="always_last", **QUIET)
        tools.input(lambda on: "auto" if on else "none", tools, choice, **QUIET).then(**keep)
        choice.change(None, choice, tools, js="(choice) => choice.trim() !== 'none'", **QUIET)

    def _check_format(self, request: gr.Request, *texts: str) -> str:
        try:
            typed = {name: text for name, text in zip(FORMATS, texts, strict=True) if text}
            if not (settings := Settings.parse(Settings.tidied(typed))).formats or not self._host.current:
                return ""
            if not self._allowance.may_check(caller_of(request)):
                return '<p class="note">This will be checked when you send.</p>'
            self._host.current.check(settings)
        except SpecguiError as error:
            return render_alert(str(error))
        return f'<p class="note" role="status">✓ This {escape(settings.formats[0])} can be enforced.</p>'

    def _choose(self, session: Session, name: str) -> Any:
        with warning_on_error():
            return self._apply(session, self._presets.load(name or ""))
        return gr.skip()

    def _open_file(self, session: Session, path: str) -> Any:
        with warning_on_error(), discarding(path):
            return self._apply(session, read_preset(Path(path)))
        return gr.skip()

    def _apply(self, session: Session, preset: Preset) -> dict[Any, Any]:
        for notice in preset.notices:
            warn(notice)
        return self.showing(session, preset.settings)

    def _store(self, values: Values, request: gr.Request) -> Any:
        with warning_on_error():
            caller_of(request).require_owner("save presets, which everyone shares")
            # With what it owes to this model's own defaults, so that it means the same under another model.
            settings = self.read(values).settings
            chosen = settings.beyond(INTERACTIVE) | settings.beyond(self.defaults)
            name = self._presets.save(values[self._name] or "", Settings.parse(chosen))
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


def _caution_for(acceptance: str) -> Any:
    return gr.update(value=ACCEPTANCE_NOTICES.get(acceptance), visible=acceptance in ACCEPTANCE_NOTICES)


def _is_slider(field: Described) -> bool:
    return field.kind in ("number", "integer") and field.default is not None


def _shown(field: Described, value: Any) -> dict[str, Any]:
    if _is_slider(field):
        low, high, _ = field.slider or (field.low, field.high, None)
        # A preset may hold a value past the slider's usual ends.
        return {"value": value, "minimum": min(low, value), "maximum": max(high, value)}
    if field.example:
        return {"value": json.dumps(value, ensure_ascii=False) if value else ""}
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
    if field.unset:
        return gr.Textbox(placeholder=field.unset, max_lines=1, **shared)
    example = {"array": '"one", "two\\n"' if field.of_text else "13, 198", "object": '"198": -5'}
    return gr.Textbox(placeholder=field.example or example.get(field.kind), **shared)
