"""Conversations, their import and export, and attachments."""

import json
import sqlite3
from contextlib import closing

import pytest
from pypdf import PdfWriter
from support import ROOT, pdf_with

from specgui import SpecguiError
from specgui.store import exchange
from specgui.store.attachments import read_attachment
from specgui.store.conversations import SCHEMA_VERSION, Conversations

SAMPLES = ROOT / "tests/samples"
OPENAI = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q é"},
    {"role": "assistant", "content": [{"type": "text", "text": "A"}]},
]
SHAREGPT = {
    "id": 1,
    "conversations": [
        {"from": "system", "value": "S"},
        {"From": "Human", "Value": "Q é"},
        {"from": "gpt", "value": "A"},
    ],
}


def imported(tmp_path, text, encoding="utf-8"):
    (tmp_path / "chats.json").write_text(text, encoding, newline="\r\n")
    return exchange.read_import(tmp_path / "chats.json")


def whole(store, key):
    return store.get(key), store.messages(list(store.outline(key).parents))


def without_ids(exported):
    content = json.loads(exported)
    for number, key in enumerate([content["id"], *(message["id"] for message in content["messages"])]):
        exported = exported.replace(key, str(number))
    return json.loads(exported)


def test_export_then_import_gives_the_same_tree(tmp_path):
    store, original = Conversations(tmp_path), (SAMPLES / "conversation-1.json").read_text("utf-8")
    for _ in range(2):  # the second import must not collide with the first
        wholes = imported(tmp_path, original)
        store.create(wholes)
        assert without_ids(exchange.to_json(*whole(Conversations(tmp_path), wholes[0][0].id))) == without_ids(original)
    outline = store.outline(wholes[0][0].id)
    assert len(store.listing()) == 2 and any(len(outline.siblings(message)) > 1 for message in outline.parents)


def test_markdown_is_raw_text(tmp_path):
    (conversation,) = imported(tmp_path, json.dumps([{"role": "user", "content": "#include <iostream>\n  a && b"}]))
    assert "## User\n\n#include <iostream>\n  a && b\n" in exchange.to_markdown(*conversation)
    assert exchange.file_name('../a "b"\n', ".md") == "chat-a-b.md"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        (json.dumps(OPENAI, indent=2, ensure_ascii=False), 1),
        (json.dumps({"messages": OPENAI}), 1),
        ("\n".join(map(json.dumps, OPENAI)), 1),
        (json.dumps([SHAREGPT, SHAREGPT]), 2),
        (json.dumps(SHAREGPT) + "\n\n" + json.dumps({"messages": OPENAI}) + "\n", 2),
    ],
    ids=["list", "object", "a message a line", "sharegpt", "jsonl"],
)
def test_other_formats(tmp_path, text, count, encoding):
    read = [
        (c.system_prompt, c.title, [(m.role, m.content) for m in messages])
        for c, messages in imported(tmp_path, text, encoding)
    ]
    assert read == [("S", "Q é", [("user", "Q é"), ("assistant", "A")])] * count


def ours(change):
    content = json.loads((SAMPLES / "conversation-1.json").read_text("utf-8"))
    change(content)
    return json.dumps(content)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (lambda: "", "no conversation"),
        (lambda: "7", "not a conversation"),
        (lambda: "[" * 10**5, "not valid JSON"),
        (lambda: json.dumps(SHAREGPT) + '\n{"messages": [', "line 2"),
        (lambda: json.dumps(SHAREGPT) + '\n\n{"messages": [{"role": "tool"}]}', "line 3: message 1 needs a role"),
        (lambda: json.dumps([SHAREGPT, {"conversations": [{"from": "gpt"}]}]), "conversation 2: message 1 needs text"),
        (lambda: ours(lambda c: c.update(version=2)), "Upgrade"),
        (lambda: ours(lambda c: c.update(current="gone")), "`current`"),
        (lambda: ours(lambda c: c.update(settings={"top_p": 5})), "top_p cannot be 5"),
        (lambda: ours(lambda c: c["messages"][0].update(parent=c["messages"][1]["id"])), "message 1 needs"),
        (lambda: ours(lambda c: c["messages"][1]["marks"][0].update(origin='"><b>')), "message 2, marks.0.origin"),
    ],
)
def test_a_broken_import_names_the_place(tmp_path, text, place):
    with pytest.raises(SpecguiError, match=f"Nothing was imported.*chats.json.*{place}"):
        imported(tmp_path, text())


def test_a_failed_write_stores_nothing(tmp_path):
    store, wholes = Conversations(tmp_path), imported(tmp_path, json.dumps(SHAREGPT))
    with pytest.raises(SpecguiError):
        store.create(wholes * 2)
    assert store.listing() == []


def test_search_takes_text_as_text(tmp_path):
    store = Conversations(None)
    store.create(
        imported(
            tmp_path,
            "\n".join(json.dumps([{"role": "user", "content": text}]) for text in ("Straße \ud83d", "100% 'sure'")),
        )
    )
    assert [len(store.listing(words)) for words in ("", "STRASSE", "%", "_", "' OR 1=1 --")] == [2, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", ["newer", "garbage", "cut off", "foreign"])
def test_a_database_that_cannot_be_used_is_left_untouched(tmp_path, kind):
    path = tmp_path / "conversations.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            "CREATE TABLE other (x)" if kind == "foreign" else (SAMPLES / "conversations-1.sql").read_text("utf-8")
        )
        db.execute(f"PRAGMA user_version = {SCHEMA_VERSION + (kind == 'newer')}")
    if kind in ("garbage", "cut off"):
        path.write_bytes(b"not a database" * 99 if kind == "garbage" else path.read_bytes()[:9000])
    before = path.read_bytes()
    with pytest.raises(SpecguiError, match=("newer" if kind == "newer" else "damaged") + ".*left as it is"):
        Conversations(tmp_path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_attachment(tmp_path, encoding):
    (tmp_path / "a.py").write_text("if é:\n    pass\n", encoding, newline="\r\n")
    assert read_attachment(tmp_path / "a.py").text == "if é:\n    pass\n"


def test_pdfs(tmp_path):
    assert read_attachment(pdf_with(tmp_path / "a.pdf", "Tide tables")).text == "Tide tables"
    with pytest.raises(SpecguiError, match="scan.pdf has no text.*OCR"):
        read_attachment(pdf_with(tmp_path / "scan.pdf", ""))
    locked = PdfWriter(tmp_path / "a.pdf")
    locked.encrypt("secret")
    locked.write(tmp_path / "locked.pdf")
    with pytest.raises(SpecguiError, match="password"):
        read_attachment(tmp_path / "locked.pdf")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89PNG\0\0", "binary"),
        (b"caf\xe9", "Save it as UTF-8"),
        (b"", "no text"),
        (b"%PDF-1.4 junk", "as a PDF"),
        (b"x" * (11 << 20), "10 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_attachments_that_cannot_be_read(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SpecguiError, match=f"file .*{cause}"):
        read_attachment(tmp_path / "file")
