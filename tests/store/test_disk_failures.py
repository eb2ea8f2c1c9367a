"""A full disk, a read-only folder, a kill, and two servers at once lose nothing."""

import gc
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support import ROOT, ask
from tiny_models import copy_with

import specgui
from specgui import Settings, SpecguiError
from specgui.settings import ModelOptions
from specgui.store.conversations import Conversations
from specgui.store.model_options import RememberedOptions
from specgui.store.presets import Presets
from specgui.store.records import Conversation, StoredMessage

resource = pytest.importorskip("resource")


def chat(title, text="Hello"):
    return [(Conversation(title=title), [StoredMessage(role="user", content=text)])]


def fill(folder):
    Conversations(folder).create(chat("Kept"))
    Presets(folder).save("Mine", Settings(top_k=7))
    RememberedOptions(folder).set("us/model", ModelOptions(context=99))


def assert_nothing_lost(folder):
    store = Conversations(folder)
    assert [entry.title for entry in store.listing()] == ["Kept"]
    assert (
        Presets(folder).load("Mine").settings.top_k == 7 and RememberedOptions(folder).get("us/model")["context"] == 99
    )
    store.create(chat("Later"))


@contextmanager
def no_file_may_grow_past(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk(tmp_path):
    fill(tmp_path)
    store = Conversations(tmp_path)
    with no_file_may_grow_past(10):
        with pytest.raises(SpecguiError, match="could not be read or saved.*Check the disk"):
            store.create(chat("Lost", "x" * 10**6))
        with pytest.raises(SpecguiError, match="Free some space"):
            Presets(tmp_path).save("Mine", Settings(top_k=8))
        RememberedOptions(tmp_path).set("us/model", ModelOptions(context=100))
    assert_nothing_lost(tmp_path)


def test_a_read_only_data_folder():
    with tempfile.TemporaryDirectory() as name:
        folder, user = Path(name), os.geteuid()
        fill(folder)
        gc.collect()
        subprocess.run(["chmod", "-R", "a=rX", folder], check=True)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(SpecguiError, match="Check its permissions, or use --data-dir"):
                Conversations(folder)
            with pytest.raises(SpecguiError, match="Cannot save"):
                Presets(folder).save("Mine", Settings(top_k=8))
            RememberedOptions(folder).set("us/model", ModelOptions(context=100))
        finally:
            os.seteuid(user)
            subprocess.run(["chmod", "-R", "u+w", folder], check=True)
        assert_nothing_lost(folder)


@pytest.mark.slow
@pytest.mark.parametrize("during", ["weights._quantize", "weight_cache._checksum"])
def test_a_kill_while_quantizing_or_saving_the_result(tiny, generator, tmp_path, during):
    script = (
        "import os, sys, specgui; from specgui.backends.cpu import weight_cache, weights\n"
        f"{during} = lambda *_: os.kill(os.getpid(), 9); specgui.load(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, copy_with(tiny, tmp_path)], cwd=ROOT).returncode == -9
    with specgui.load(tmp_path) as loaded:
        assert ask(loaded).ids == ask(generator).ids


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_start_waits_for_a_server_that_is_making_the_database(tmp_path, lock):
    with closing(sqlite3.connect(tmp_path / "conversations.db", check_same_thread=False)) as other:
        other.execute(f"BEGIN {lock}")
        threading.Timer(0.3, other.rollback).start()
        assert Conversations(tmp_path).listing() == []


@pytest.mark.parametrize("statement", range(1, 7))
def test_another_server_may_make_the_database_at_any_point_of_a_start(tmp_path, monkeypatch, statement):
    with closing(sqlite3.connect(tmp_path / "conversations.db")) as empty:
        empty.execute("PRAGMA journal_mode = WAL")
    connect, seen, others = sqlite3.connect, [], []

    def interrupt(text):
        seen.append(text)
        if len(seen) == statement:
            monkeypatch.undo()
            others.append(Conversations(tmp_path))

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(interrupt)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    Conversations(tmp_path).create([(Conversation(title="Kept"), [])])
    assert [entry.title for entry in others[0].listing()] == ["Kept"]


@pytest.mark.slow
def test_two_servers_on_one_data_folder(tmp_path):
    script = """
import sys
from pathlib import Path
from specgui.settings import ModelOptions, Settings
from specgui.store import conversations, model_options, presets, records
folder, name = Path(sys.argv[1]), sys.argv[2]
print(flush=True), input()
store = conversations.Conversations(folder)
for n in range(50):
    store.create([(records.Conversation(title=f"{name} {n}"), [records.StoredMessage(role="user", content="Hi")])])
    presets.Presets(folder).save("Shared", Settings(top_k=n))
    model_options.RememberedOptions(folder).set(f"{name}/{n}", ModelOptions(context=99))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    servers = [subprocess.Popen([sys.executable, "-c", script, tmp_path, name], cwd=ROOT, **pipes) for name in "ab"]
    for server in servers:  # both meet the empty folder at once
        server.stdout.readline()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda server: server.communicate(b"\n"), servers))
    assert [server.returncode for server in servers] == [0, 0]
    assert (
        len(Conversations(tmp_path).listing(most=200)) == 100 and Presets(tmp_path).load("Shared").settings.top_k == 49
    )
    assert all(RememberedOptions(tmp_path).get(f"{name}/{n}") for name in "ab" for n in range(50))
