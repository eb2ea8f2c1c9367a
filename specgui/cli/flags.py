"""Flags made from the schema. A flag wins over SPECGUI_* variables, and those over the config file."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from specgui.errors import InputError, SpecguiError
from specgui.settings import Described, ModelOptions, S, Schema, ServerOptions, Settings

TITLES: dict[type[Schema], str] = {ModelOptions: "model", ServerOptions: "server", Settings: "generation"}
LOCKS = ("auth", "api_key")  # one that is named but empty was meant to lock the server, and must not leave it open


def add_flags(parser: argparse.ArgumentParser, *schemas: type[Schema]) -> None:
    parser.add_argument("--config", metavar="FILE.yaml", help="Read any of the flags below from this file.")
    if Settings in schemas:
        parser.add_argument("--preset", metavar="NAME", help="Start from this preset: a name or a YAML file.")
    for schema in schemas:
        add_group(parser, TITLES[schema], schema.describe().values())


def add_group(parser: argparse.ArgumentParser, title: str, fields: Iterable[Described]) -> None:
    group = parser.add_argument_group(title)
    for field in fields:
        extra: dict[str, Any] = {"metavar": "|".join(field.choices) or field.name.split("_")[-1].upper()}
        if field.kind == "boolean":
            extra = {"action": argparse.BooleanOptionalAction}
        elif field.kind == "array":
            extra["action"] = "append"
        text = field.help.replace("%", "%%")
        if field.kind == "array":
            text += " Can be repeated."
        elif field.default:
            text += f" Default: {field.default}."
        group.add_argument(f"--{field.name.replace('_', '-')}", help=text, default=None, **extra)


def read_flags(arguments: argparse.Namespace, schema: type[S], base: S | None = None) -> S:
    values, fields = base.given if base else {}, schema.describe()
    config = arguments.config or os.environ.get("SPECGUI_CONFIG")
    variables = {name: os.environ.get(f"SPECGUI_{name.upper()}") for name in fields}
    layers = {
        f"In {config}: ": _read_config(Path(config).expanduser()) if config else {},
        "In a SPECGUI_* variable: ": {name: value or None for name, value in variables.items() if value is not None},
        "": {name: value for name, value in vars(arguments).items() if value is not None},
    }
    for place, layer in layers.items():
        named = {name: value for name, value in layer.items() if name in fields}
        try:
            _refuse_empty_locks(named)
            given = schema.tidied(named)
            schema.parse(given)
        except InputError as error:
            raise SpecguiError(f"{place}{error}") from error
        values |= given
    return schema.parse(values)


def _refuse_empty_locks(values: dict[str, Any]) -> None:
    for name in LOCKS:
        if name in values and not str(values[name] if values[name] is not None else "").strip():
            raise InputError(f"{name} is empty. Give it a value, in quotes; or remove it, to leave the server open.")


def read_settings(arguments: argparse.Namespace, defaults: Settings | None = None) -> Settings:
    """A preset's system prompt goes into `arguments`, unless they have one."""
    if not arguments.preset:
        return read_flags(arguments, Settings, defaults)
    import logging

    from specgui.store.presets import Presets, read_preset
    from specgui.system.files import data_folder

    file = Path(arguments.preset).expanduser()
    presets = Presets(data_folder(read_flags(arguments, ServerOptions).data_dir))
    preset = read_preset(file) if file.suffix.lower() in (".yaml", ".yml") else presets.load(arguments.preset)
    for notice in preset.notices:
        logging.getLogger(__name__).warning("%s", notice)
    arguments.system_prompt = getattr(arguments, "system_prompt", "") or preset.system_prompt
    return read_flags(arguments, Settings, preset.settings)


def _read_config(path: Path) -> dict[str, Any]:
    import difflib

    from specgui.store.yaml_files import read_yaml_mapping
    from specgui.system.files import is_version

    values = read_yaml_mapping(path, LOCKS)
    if not is_version(values.pop("version", 1), 1):
        raise SpecguiError(f"{path.name} is from a newer specgui. Upgrade to read it.")
    known = [name for schema in TITLES for name in schema.describe()]
    for name in values.keys() - set(known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {close[0]}?" if close else "`specgui serve --help` lists the names."
        raise SpecguiError(f"In {path}: {name!r} is not a setting. {hint}")
    return values
