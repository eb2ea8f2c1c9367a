"""A chat's settings and presets, as the side panel shows them."""

from contextlib import suppress
from html import escape
from pathlib import Path

from specgui.errors import InputError, SpecguiError
from specgui.runtime.generator import Generator
from specgui.runtime.output import ACCEPTANCE_NOTICES
from specgui.serving.remote import NOT_OURS
from specgui.settings import INTERACTIVE, Settings
from specgui.store.presets import Preset, read_preset
from specgui.ui.controls import render_control, render_switch
from specgui.ui.elements import Parts, alert, button, note
from specgui.ui.form import Form, apply_preset, as_typed, read_typed
from specgui.ui.visit import Answer, Visit

GROUPS = list(dict.fromkeys(field.group for field in Settings.describe().values()))


class SettingsPanel:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._checked: tuple[object, str] = None, ""  # the last format that was checked, and the verdict

    def draw(self, form: Form) -> Parts:
        current, settings = self._visit.host.current, form.usable
        values, verdicts = settings.model_dump(mode="json"), self._verdicts(form, settings, current)
        parts: Parts = {f"settings/{group}": [] for group in GROUPS} | {"=system_prompt": [form.system_prompt]}
        for name, field in Settings.describe().items():
            lacking = f"{NOT_OURS}, and has no such setting." if current and current.lacks(name) else ""
            control = render_control("setting", field, values[name], lacking, verdicts.get(name, ""))
            parts[f"settings/{field.group}"].append(control)
            parts[f"=setting:{name}"] = [form.faulty.get(name) or as_typed(field, values[name])]
        is_lacking = bool(current and current.lacks("speculation"))
        about = (
            f"{NOT_OURS}, so the lens and the race are off." if is_lacking else "Guess ahead. The reply stays the same."
        )
        parts["speculate"] = [
            render_switch("speculate", "Speculate", "speculation", "auto", "off", is_lacking),
            note(about),
        ]
        return parts | {"switches": self._switches(current)} | self._presets(form)

    def _switches(self, current: Generator | None) -> list[str]:
        switches = []
        if current and (habit := current.thinks_by_default) is not None:
            on, off = ("auto", "none") if habit else ("medium", "none auto")
            switches.append(render_switch("think", "Think", "reasoning_effort", on, off))
        if self._visit.toolbox:
            switches.append(render_switch("tools", "Tools", "tool_choice", "auto", "none"))
        return switches

    def _verdicts(self, form: Form, settings: Settings, current: Generator | None) -> dict[str, str]:
        verdicts = {}
        if caution := ACCEPTANCE_NOTICES.get(settings.acceptance):
            verdicts["acceptance"] = alert(caution)
        if settings.formats and current:
            formats = {name: getattr(settings, name) for name in settings.formats}
            if self._checked[0] != (subject := (formats, current.model)):
                self._checked = subject, self._check(current, Settings.parse(formats))
            verdicts[settings.formats[0]] = self._checked[1]
        for name, text in form.faulty.items():
            try:
                read_typed(name, text)
            except InputError as error:
                verdicts[name] = alert(str(error))
        return verdicts

    def _check(self, current: Generator, settings: Settings) -> str:
        if not self._visit.service.allowance.may_check(self._visit.caller):
            return note("This will be checked when you send.")
        try:
            current.check(settings)
        except SpecguiError as error:
            return alert(str(error))
        return note("✓ This can be enforced.")

    def _presets(self, form: Form) -> Parts:
        presets, name, shown = self._visit.site.presets, self._visit.prepared.get("preset") or "", "None"
        with suppress(SpecguiError):  # there is none, or it has gone
            shown = name if form.follows(presets.load(name)) else f"{name} (changed)"
        names = presets.names()
        state = [] if shown == name else [f'<option value="" disabled>{escape(shown)}</option>']
        options = "".join([*state, *(f'<option value="{escape(n)}">{escape(n)}</option>' for n in names)])
        tools = button("Load a preset file", "@preset-file", as_icon="upload")
        if self._visit.caller.is_owner:
            tools = button("Save as a preset", "@save-preset", name, as_icon="save") + tools
            tools += button("Delete this preset", "delete-preset", name, as_icon="delete") * bool(
                presets.own_file(name)
            )
        return {
            "preset": [
                f'<div class="choice" id="preset"><label for="preset-box">Preset</label>'
                f'<select id="preset-box" data-shows="preset" data-change="preset">{options}</select>{tools}</div>'
            ],
            "=preset": [name if shown == name else ""],
        }


def choose_preset(visit: Visit, name: str) -> Answer:
    return _apply(visit, visit.site.presets.load(name), name)


def open_preset(visit: Visit, path: Path) -> Answer:
    return _apply(visit, read_preset(path), None)


def save_preset(visit: Visit, name: str, is_confirmed: bool) -> Answer:
    presets, form = visit.site.presets, Form.of(visit)
    # With what it owes to this model's own defaults, so that it means the same under another model.
    chosen = Settings.parse(form.settings.beyond(INTERACTIVE) | form.settings.beyond(form.defaults))
    if (old := presets.own_file(name)) and not is_confirmed:
        return Answer(ask=f"Replace the preset “{old.stem}”?")
    undo = visit.site.undoing.offer("", presets.backup(name)) if old else ""
    visit.prepared.write({"preset": presets.save(name, chosen, form.system_prompt)})
    return Answer(note="The preset was saved.", undo=undo)


def delete_preset(visit: Visit, name: str, is_confirmed: bool) -> Answer:
    presets = visit.site.presets
    if presets.own_file(name) and not is_confirmed:
        return Answer(ask=f"Delete the preset “{name}”?")
    restore = presets.backup(name)
    presets.delete(name)
    return Answer(note="The preset was deleted.", undo=visit.site.undoing.offer("", restore))


def _apply(visit: Visit, preset: Preset, name: str | None) -> Answer:
    apply_preset(visit, preset, name)
    return Answer(note=" ".join(preset.notices))
