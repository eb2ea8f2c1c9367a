"""What a release promises: its names keep working, and its files keep opening."""

import argparse
import dataclasses
import inspect
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import ROOT, in_latest_format
from ui.visits import offline_visit

import specgui
from specgui import events
from specgui.api.routes import routes
from specgui.backends.package import read_manifest
from specgui.cli.flags import read_flags
from specgui.cli.main import build_parser
from specgui.settings import ModelOptions, ServerOptions
from specgui.store import conversations, database, exchange
from specgui.store.album import Album
from specgui.store.model_options import RememberedOptions
from specgui.store.presets import read_preset
from specgui.ui import composer
from specgui.ui.tab import Tab
from specgui.ui.view import View

SAMPLES = ROOT / "tests/samples"


def public_names(generator):
    """A line for each thing that has names, with those names."""
    names = {"specgui": specgui.__all__, "Generator": [name for name in dir(generator) if name[0] != "_"]}
    methods = {f"Generator.{name}": getattr(generator, name) for name in names["Generator"]}
    for name, function in ({"load": specgui.load} | methods).items():
        if callable(function):
            parameters = inspect.signature(function).parameters.values()
            names[f"{name}()"] = [str(p.replace(annotation=p.empty, default=p.empty)) for p in parameters]
    for kind in filter(dataclasses.is_dataclass, vars(events).values()):
        names[kind.__name__] = [field.name for field in dataclasses.fields(kind)]
    for schema in (specgui.Settings, ModelOptions, ServerOptions):
        names[schema.__name__] = list(schema.describe())
        names |= {f"{schema.__name__}.{name}": f.choices for name, f in schema.describe().items() if f.choices}
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        flags = {action.dest: (action.option_strings or [action.metavar])[0] for action in parser._actions}
        schemas = [s for s in (ModelOptions, ServerOptions, specgui.Settings) if s.describe().keys() <= flags.keys()]
        own = [flag for name, flag in flags.items() if not any(name in schema.describe() for schema in schemas)]
        names[f"specgui {command}"] = own + [schema.__name__ for schema in schemas]
    names |= {route.path: sorted(route.methods - {"HEAD"}) for route in routes(None)}
    return [f"{name}: {' '.join(listed)}".strip() for name, listed in names.items()]


def test_the_public_names_are_as_pinned(generator):
    """A name may be added to the file. None may be changed or taken out."""
    assert public_names(generator) == (SAMPLES / "public-names.txt").read_text().splitlines()


def opened(folder, version):
    with closing(sqlite3.connect(folder / "conversations.db")) as db:
        db.executescript((SAMPLES / f"conversations-{version}.sql").read_text("utf-8"))
    return conversations.Conversations(folder)


@pytest.mark.parametrize("version", range(1, database.SCHEMA_VERSION + 1))
def test_a_database_of_each_version_opens_whole(tmp_path, version):
    store = opened(tmp_path, version)
    ((key, *_),) = store.listing()
    sample = SAMPLES / f"conversation-{('1', '1', '2', '2-pictures')[version - 1]}.json"
    messages = Album(store.database, key).filled(store.messages(list(store.outline(key).parents)))
    exported = exchange.to_json(store.get(key), messages)
    assert json.loads(exported) == in_latest_format(json.loads(sample.read_text("utf-8")))
    assert [entry.title for entry in store.of("a visitor").listing()] == ["Theirs"] * (version > 1)


def test_what_was_prepared_opens(tmp_path):
    store, visit = opened(tmp_path, 3), offline_visit(tmp_path)
    visit.site.conversations = store
    visit = visit.to(store.listing()[0].id)
    parts, (waiting,) = View(visit, Tab()).draw(), composer.queue_of(visit).items()
    assert (parts["=message"], parts["=notebook"]) == (["And in Bergen?"], ["Once upon a time"])
    assert composer.message_from(visit, *waiting).attachments[0].text == "Bees"


def test_the_other_formats_open(tmp_path):
    assert read_preset(SAMPLES / "preset-1.yaml").settings.logit_bias == {7: -2}
    assert read_preset(SAMPLES / "preset-2.yaml").system_prompt == "Answer in verse.\nKeep it short."
    assert exchange.read_import(SAMPLES / "conversation-1.json")[0][0].title == "When?"
    arguments = build_parser().parse_args(["serve", "--config", str(SAMPLES / "config-1.yaml")])
    assert (read_flags(arguments, ModelOptions).context, read_flags(arguments, ServerOptions).port) == (2048, 7861)
    for name in ("model-options", "specgui-export"):
        shutil.copy(SAMPLES / f"{name}-1.json", tmp_path / f"{name}.json")
    assert RememberedOptions(tmp_path).get("owner/model")["lora"] == ["owner/adapter:0.5"]
    assert read_manifest(tmp_path).dtype == "float32"
