"""Presets: YAML files that hold only what differs from the defaults."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from specgui.errors import InputError, SpecguiError
from specgui.settings import Settings
from specgui.store.yaml_files import LARGEST_YAML, read_yaml_mapping
from specgui.system.files import is_version, read_bytes, replacing, shipped_folder

FORMAT_VERSION = 2  # which added system_prompt to version 1
SUFFIXES = (".yaml", ".yml")

# text-generation-webui's presets: its names for our settings, the defaults in which it differs,
# and its settings that we lack.
WEBUI_NAMES = {
    "typical_p": "typical",
    "repetition_penalty_range": "penalty_range",
    "guidance_scale": "cfg_scale",
    "max_new_tokens": "max_tokens",
    "custom_stopping_strings": "stop",
}
WEBUI_DEFAULTS = {"temperature": 1.0, "top_p": 1.0}
# The rest of its defaults, so that a model's own do not show through.
WEBUI_NEUTRAL = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "penalty_range": 1024, "repetition_decay": 0}
WEBUI_ONLY = frozenset(
    """adaptive_decay adaptive_target auto_max_new_tokens custom_token_bans dynamic_temperature
    dynamic_temperature_low dynatemp dynatemp_exponent dynatemp_high dynatemp_low early_stopping
    encoder_repetition_penalty epsilon_cutoff eta_cutoff length_penalty min_length no_repeat_ngram_size
    num_beams penalty_alpha sampler_priority skip_special_tokens smoothing_curve smoothing_factor
    top_n_sigma truncation_length""".split()
)


@dataclass(frozen=True)
class Preset:
    settings: Settings
    notices: tuple[str, ...] = ()
    system_prompt: str = ""


def read_preset(path: Path) -> Preset:
    values, notices = read_yaml_mapping(path), list[str]()
    if "version" not in values:
        values, notices = _from_webui(values, path.name)
    elif not any(is_version(values["version"], version) for version in range(1, FORMAT_VERSION + 1)):
        raise SpecguiError(f"{path.name} is not in preset format 1 or {FORMAT_VERSION}. Upgrade specgui to read it.")
    values.pop("version", None)
    if not isinstance(system_prompt := values.pop("system_prompt", None) or "", str):
        raise SpecguiError(f"In {path.name}: system_prompt must be text. Put it in quotes.")
    try:
        return Preset(Settings.parse(Settings.tidied(values)), tuple(notices), system_prompt)
    except InputError as error:
        raise SpecguiError(f"In {path.name}: {error}") from error


def _from_webui(theirs: dict[str, Any], name: str) -> tuple[dict[str, Any], list[str]]:
    values = {
        WEBUI_NAMES.get(key, key): value for key, value in theirs.items() if key not in WEBUI_ONLY and value is not None
    }
    if "mirostat_mode" in values:
        values["mirostat"] = str(values.pop("mirostat_mode")).strip() not in ("0", "0.0")
    if str(values.pop("do_sample", True)).strip().lower() in ("false", "no", "0"):
        values["temperature"] = 0
    notices = []
    if lacking := sorted(theirs.keys() & WEBUI_ONLY):
        notices.append(f"{name} has settings that specgui lacks, which were left out: {', '.join(lacking)}.")
    if assumed := [key for key in WEBUI_DEFAULTS if key not in values]:
        notices.append(
            f"{name} has no `version: 1`, so it was read as text-generation-webui would, "
            f"with {' and '.join(assumed)} at 1."
        )
    return WEBUI_DEFAULTS | WEBUI_NEUTRAL | values, notices


class Presets:
    """The shipped presets, and the user's own, which hide shipped ones of the same name."""

    def __init__(self, data_folder: Path) -> None:
        self._folder = data_folder / "presets"

    def names(self) -> list[str]:
        return [path.stem for _, path in sorted(self._files().items())]

    def load(self, name: str) -> Preset:
        return read_preset(self._find(name))

    def faults(self) -> list[str]:
        faults = []
        for path in self._files().values():
            try:
                read_preset(path)
            except SpecguiError as error:
                faults.append(str(error))
        return faults

    def own_file(self, name: str) -> Path | None:
        """That of the user's preset by this name, if they have one."""
        path = self._files().get(name.strip().casefold())
        return path if path and path.parent == self._folder else None

    def backup(self, name: str) -> Callable[[], None]:
        """What puts the user's preset back as it is now."""
        path = self._find(name)
        content = read_bytes(path, LARGEST_YAML)
        return lambda: _write(path, content)

    def save(self, name: str, settings: Settings, system_prompt: str = "") -> str:
        """Keeps the values that were `given`. Returns the name as it will be listed."""
        name = name.strip()
        if not re.fullmatch(r"\w[\w ()+-]{0,59}", name) or re.fullmatch(r"(?i)con|prn|aux|nul|(com|lpt)\d", name):
            raise InputError(
                "A preset's name needs 1 to 60 letters, digits, spaces, brackets or dashes. Choose another."
            )
        path = self.own_file(name) or self._folder / f"{name}.yaml"
        # The oldest version that can hold it, so that it can be handed to someone with an earlier release.
        head = {"version": FORMAT_VERSION, "system_prompt": system_prompt} if system_prompt else {"version": 1}
        content = head | settings.model_dump(mode="json", exclude_unset=True)
        if len(text := yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()) > LARGEST_YAML:
            raise InputError(f"A preset holds {LARGEST_YAML:,} bytes at most. Shorten the system prompt.")
        _write(path, text)
        return path.stem

    def delete(self, name: str) -> None:
        path = self._find(name)
        if path.parent != self._folder:
            raise InputError(f"{path.stem} comes with specgui, and cannot be deleted.")
        try:
            path.unlink()
        except OSError as error:
            raise SpecguiError(f"Cannot delete {path}: {error.strerror}. Check the folder's permissions.") from error

    def _find(self, name: str) -> Path:
        if not (path := self._files().get(name.strip().casefold())):
            raise InputError(f"There is no preset named {name[:60]!r}. Choose from: {', '.join(self.names())}.")
        return path

    def _files(self) -> dict[str, Path]:
        paths = (path for folder in (shipped_folder("presets"), self._folder) for path in sorted(folder.glob("[!.]*")))
        return {path.stem.casefold(): path for path in paths if path.suffix.lower() in SUFFIXES}


def _write(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise SpecguiError(f"Cannot save {path}: {error.strerror}. Free some space, or use --data-dir.") from error
