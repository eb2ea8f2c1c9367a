"""A chat's system prompt and settings. They are kept as they are typed, one by one, also before the chat has begun."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specgui.errors import InputError
from specgui.settings import INTERACTIVE, Described, Settings
from specgui.store.presets import Preset
from specgui.ui.visit import Visit

# What any preset replaces. It leaves the rest as it is, unless it names it.
SAMPLING_GROUPS, NOT_SAMPLING = ("Common", "Filters", "Penalties"), ("max_tokens", "seed")


@dataclass(frozen=True)
class Form:
    system_prompt: str
    chosen: dict[str, Any]  # as a conversation keeps them. The rest follow the model
    faulty: dict[str, str]  # what was typed and cannot be used
    defaults: Settings  # the page's, with the model's own

    @classmethod
    def of(cls, visit: Visit) -> "Form":
        current, prepared = visit.host.current, visit.prepared
        defaults = INTERACTIVE.over(current.defaults) if current else INTERACTIVE
        if conversation := visit.conversation:
            return cls(conversation.system_prompt, conversation.settings, prepared.under("faulty"), defaults)
        system_prompt, chosen = prepared.get("system_prompt"), json.loads(prepared.get("settings") or "{}")
        system_prompt = visit.site.system_prompt if system_prompt is None else system_prompt
        return cls(system_prompt, _flags(visit) | chosen, prepared.under("faulty"), defaults)

    @property
    def usable(self) -> Settings:
        """Without what is faulty."""
        return Settings.parse(self.chosen).over(self.defaults)

    @property
    def settings(self) -> Settings:
        for name, text in self.faulty.items():
            read_typed(name, text)
        return self.usable

    @property
    def without_tools(self) -> Settings:
        """For what is not a turn of the chat, and so can make no call."""
        return self.settings.changed(tool_choice="none")

    def under(self, preset: Preset) -> tuple[str, dict[str, Any]]:
        fields = Settings.describe()
        kept = {
            name: value
            for name, value in self.chosen.items()
            if fields[name].group not in SAMPLING_GROUPS or name in NOT_SAMPLING
        }
        return preset.system_prompt or self.system_prompt, kept | _as_json(preset.settings)

    def follows(self, preset: Preset) -> bool:
        system_prompt, chosen = self.under(preset)
        return system_prompt == self.system_prompt and not Settings.parse(chosen).over(self.defaults).beyond(
            self.usable
        )


def read_typed(name: str, text: str) -> dict[str, Any]:
    """Empty if the box is, which asks for the default."""
    is_empty = not text and Settings.describe()[name].kind != "array"
    return {} if is_empty else _as_json(Settings.parse(Settings.tidied({name: text})))


def as_typed(field: Described, value: Any) -> str:
    if value is None or (field.example and not value):
        return ""
    if isinstance(value, str):
        return value
    text = json.dumps(value, ensure_ascii=False)
    if field.kind == "number":
        return text.removesuffix(".0")
    return text[1:-1] if field.kind in ("array", "object") and not field.example else text


def type_setting(visit: Visit, name: str, text: str | None) -> None:
    """None goes back to where a new chat starts."""
    form, faulty = Form.of(visit), text
    with suppress(InputError):
        typed = read_typed(name, text) if text is not None else {k: v for k, v in _flags(visit).items() if k == name}
        choose(visit, form.system_prompt, {k: v for k, v in form.chosen.items() if k != name} | typed)
        faulty = None
    visit.prepared.write({f"faulty:{name}": faulty})


def apply_preset(visit: Visit, preset: Preset, name: str | None) -> None:
    with visit.transaction():
        form = Form.of(visit)
        system_prompt, chosen = form.under(preset)
        choose(visit, system_prompt, visit.service.allowance.within_limits(visit.caller, chosen))
        visit.prepared.write({"preset": name} | {f"faulty:{key}": None for key in preset.settings.given})


def choose(visit: Visit, system_prompt: str, chosen: Mapping[str, Any]) -> None:
    if visit.chat:
        visit.store.update(visit.chat, system_prompt=system_prompt, settings=chosen)
        return
    # Only what differs from the flags is kept, so that a start with other flags shows.
    flags, defaults = _flags(visit), Form.of(visit).defaults.model_dump(mode="json")
    whole = {name: defaults[name] for name in flags} | dict(chosen)
    own = {name: value for name, value in whole.items() if name not in flags or flags[name] != value}
    own_prompt = None if system_prompt == visit.site.system_prompt else system_prompt
    visit.prepared.write({"system_prompt": own_prompt, "settings": json.dumps(own), "is_set_up": "yes"})


def hand_on(visit: Visit) -> None:
    """A new chat starts with this one's settings, unless the user has set it up already."""
    with visit.transaction():
        if not (new := visit.to("")).prepared.get("is_set_up"):
            form = Form.of(visit)
            choose(new, form.system_prompt, form.chosen)
            new.prepared.write({"is_set_up": None, "preset": visit.prepared.get("preset")})


def _flags(visit: Visit) -> dict[str, Any]:
    return visit.service.allowance.within_limits(visit.caller, _as_json(visit.site.flags))


def _as_json(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True)
