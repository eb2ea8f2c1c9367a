"""Conversations, their import and export, and attachments."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, NameObject
from support import ROOT, in_latest_format, pdf_with, user

from specgui import SpecguiError
from specgui.bench.prompts import read_chats
from specgui.settings import Settings
from specgui.store import attachments, exchange
from specgui.store.attachments import read_attachment
from specgui.store.conversations import Conversations
from specgui.store.database import SCHEMA_VERSION
from specgui.system.files import read_json_object

SAMPLES = ROOT / "tests/samples"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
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


@pytest.mark.parametrize("version", range(1, exchange.FORMAT_VERSION + 1))
def test_export_then_import_gives_the_same_tree(tmp_path, version):
    store, original = Conversations(tmp_path), (SAMPLES / f"conversation-{version}.json").read_text("utf-8")
    upgraded = json.dumps(in_latest_format(json.loads(original)))
    for _ in range(2):  # the second import must not collide with the first
        wholes = imported(tmp_path, original)
        store.create(wholes)
        assert without_ids(exchange.to_json(*whole(Conversations(tmp_path), wholes[0][0].id))) == without_ids(upgraded)
    outline = store.outline(wholes[0][0].id)
    assert len(store.listing()) == 2 and any(len(outline.siblings(message)) > 1 for message in outline.parents)


def test_markdown_is_raw_text(tmp_path):
    (conversation,) = imported(tmp_path, json.dumps([{"role": "user", "content": "#include <iostream>\n  a && b"}]))
    assert "## User\n\n#include <iostream>\n  a && b\n" in exchange.to_markdown(*conversation)
    assert exchange.file_name('../a "b"\n', ".md") == "chat-a-b.md"


@pytest.mark.parametrize("encoding", ENCODINGS)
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


def from_import(tmp_path, entry):
    ((conversation, messages),) = imported(tmp_path, json.dumps(entry))
    return [("system", conversation.system_prompt), *((m.role, m.reasoning + m.content) for m in messages)]


def from_benchmark(tmp_path, entry):
    (tmp_path / "prompts.jsonl").write_text(json.dumps(entry))
    return [(message.role, message.reasoning + message.text) for message in read_chats(tmp_path / "prompts.jsonl")[0]]


@pytest.mark.parametrize(
    ("read", "chat"),
    [
        (from_import, {"conversations": [{"from": "human", "value": "Q"}]}),
        (from_import, {"messages": user("Q"), "tools": "[]", "images": []}),
        (from_benchmark, {"messages": user("Q")}),
        (from_benchmark, {"prompt": "Q"}),
        (from_benchmark, {"turns": ["Q"]}),
    ],
)
@pytest.mark.parametrize(
    "system",
    [
        {"system": "S\nT"},
        {"system_prompt": "S\nT", "system": None},
        {"systemPrompt": "S\nT"},
        {"System Message": "S\nT", "system": "S\nT"},
        {"system": [{"type": "text", "text": "S"}, {"type": "text", "text": "T"}]},
    ],
)
def test_a_system_prompt_beside_the_messages_is_kept(tmp_path, read, chat, system):
    assert read(tmp_path, chat | system) == [("system", "S\nT"), ("user", "Q")]


@pytest.mark.parametrize("read", [from_import, from_benchmark])
def test_names_and_reasoning_are_kept_and_a_repeated_system_prompt_is_not_doubled(tmp_path, read):
    messages = [OPENAI[0], user("Q")[0] | {"name": "Ann"}, OPENAI[2] | {"reasoning_content": "R"}]
    expected = [("system", "S"), ("user", "Ann: Q"), ("assistant", "RA")]
    assert read(tmp_path, {"system": "S", "messages": messages}) == expected


@pytest.mark.parametrize("read", [from_import, from_benchmark])
@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"system": [{"type": "image"}]}, "`system` needs to be text"),
        ({"system_prompt": 7}, "`system_prompt` needs to be text"),
        ({"tools": [{"type": "function"}]}, "Each tool needs a name"),
        ({"image": "cat.png"}, "it has `image`"),
        ({"messages": [*OPENAI[:2], OPENAI[2] | {"tool_calls": [{"id": "1"}]}]}, "message 3 must have .* a name"),
    ],
)
def test_what_the_model_cannot_be_given_is_refused_by_name(tmp_path, read, entry, cause):
    with pytest.raises(SpecguiError, match=cause):
        read(tmp_path, {"messages": user("Q")} | entry)


@pytest.mark.parametrize(
    "turns",
    [
        [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": '{"day": 2}'}}],
            },
            {"role": "tool", "tool_call_id": "a", "name": "tide", "content": "Six"},
        ],
        [
            {"role": "assistant", "function_call": {"name": "tide", "arguments": {"day": 2}}},
            {"role": "function", "content": "Six"},
        ],
        [
            {"from": "function_call", "value": '{"name": "tide", "arguments": {"day": 2}}'},
            {"from": "observation", "value": "Six"},
        ],
    ],
    ids=["OpenAI", "functions", "ShareGPT"],
)
def test_tools_calls_and_results_are_imported_and_exported(tmp_path, turns):
    (first,) = imported(tmp_path, json.dumps({"tools": '[{"name": "tide"}]', "messages": user("Q") + turns}))
    ((conversation, (_, reply, result)),) = imported(tmp_path, exchange.to_json(*first))
    assert list(Settings.parse(conversation.settings).functions) == ["tide"]
    assert [(call.id, call.name, call.arguments) for call in reply.tool_calls] == [
        (result.tool_call_id, "tide", '{"day": 2}')
    ]
    assert result.tool_call_id and 'with:\n\n    {"day": 2}\n\n## Tool\n\nSix' in exchange.to_markdown(*first)
    with pytest.raises(SpecguiError, match="with --tools"):
        from_benchmark(tmp_path, {"tools": [{"name": "tide"}], "prompt": "Q"})


def test_the_most_candidates_are_the_most_samples():
    Settings.parse({"n": exchange.MOST_CANDIDATES})
    with pytest.raises(SpecguiError):
        Settings.parse({"n": exchange.MOST_CANDIDATES + 1})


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
        (lambda: json.dumps(SHAREGPT) + '\n\n{"messages": [{"role": "judge"}]}', "line 3: message 1 needs a role"),
        (lambda: json.dumps([SHAREGPT, {"conversations": [{"from": "gpt"}]}]), "conversation 2: message 1 needs text"),
        (lambda: ours(lambda c: c.update(version=3)), "Upgrade"),
        (lambda: ours(lambda c: c.update(current="gone")), "`current`"),
        (lambda: ours(lambda c: c.update(candidates=[c["current"]] * 2)), "`candidates`.*once"),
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


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_text_attachment(tmp_path, encoding):
    (tmp_path / "a.py").write_text("if é:\n    pass\n", encoding, newline="\r\n")
    assert read_attachment(tmp_path / "a.py").text == "if é:\n    pass\n"


def attached(tmp_path, data):
    (tmp_path / "file.csv").write_bytes(data)
    return read_attachment(tmp_path / "file.csv").text


@pytest.mark.parametrize(
    "text",
    ["name;price\nMüller;3,50 €\n", "café", "naïve", "ÀÉÎ", "°±", "It’s “£5”", "Ærø", "x," * 200_000 + "é."],
    ids=lambda text: ascii(text[:12]),
)
def test_windows_1252_is_never_taken_for_another_script(tmp_path, text):
    assert attached(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("1,Москва", "cp1251"), ("1,Αθήνα", "cp1253"), ("1,北京市", "gbk"), ("1,こんにちは", "cp932")],
)
def test_another_scripts_code_page_is_refused_and_not_garbled(tmp_path, text, encoding):
    with pytest.raises(SpecguiError, match="save it as UTF-8"):
        attached(tmp_path, text.encode(encoding))


@pytest.mark.parametrize(
    "text",
    [
        "imię,miasto\nMałgorzata,Łódź\nPaweł,Kraków\n",
        "Objednávka byla odeslána ve středu. Děkujeme za nákup.",
        "Kérjük, ellenőrizze, hogy a csomag időben megérkezett-e.",
    ],
    ids=["pl", "cs", "hu"],
)
def test_nor_is_a_central_european_one_read_with_wrong_letters(tmp_path, text):
    with pytest.raises(SpecguiError, match="save it as UTF-8"):
        attached(tmp_path, text.encode("cp1250"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["name,price\nMüller,3\n", "Привет, мир\n", "这是一个简短的中文句子\n"])
def test_utf_16_needs_no_mark(tmp_path, text, encoding):
    assert attached(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    ["é", "\x1b[31mred\x1b[0m\n", "a\x01b\x01c", "GIF89a is a format", "~{ab~}", "+AGE-", "# coding: cp1252\né"]
    + ['<meta charset="utf-16"> e', "x" * 300_000 + "é"],
    ids=lambda text: ascii(text[:12]),
)
def test_utf_8_is_always_utf_8(tmp_path, text):
    assert attached(tmp_path, text.encode()) == text


def test_a_damaged_byte_in_a_models_file_is_not_read_as_a_code_page(tmp_path):
    (tmp_path / "config.json").write_bytes(b'{"eos_token": "\xef\xbd>"}')
    with pytest.raises(SpecguiError, match="config.json is not valid JSON"):
        read_json_object(tmp_path / "config.json")


def test_a_small_pdf_that_unpacks_to_endless_work_is_refused(tmp_path, monkeypatch):
    writer, drawing = PdfWriter(pdf_with(tmp_path / "a.pdf", "Tides")), DecodedStreamObject()
    drawing.set_data(b"BT () Tj ET " * 100_000)
    first, shared = writer.pages[0], writer._add_object(drawing.flate_encode())
    for _ in range(60):  # half a minute of work or more, and no text to show for it
        page = writer.add_blank_page()
        page[NameObject("/Contents")], page[NameObject("/Resources")] = shared, first.raw_get("/Resources")
    writer.write(tmp_path / "endless.pdf")
    monkeypatch.setattr(attachments, "LEAST_SECONDS", 0.5)
    with pytest.raises(SpecguiError, match="endless.pdf cannot be read as a PDF .it takes more than"):
        read_attachment(tmp_path / "endless.pdf")


def test_pdfs(tmp_path):
    assert read_attachment(pdf_with(tmp_path / "a.pdf", "Tide tables")).text == "Tide tables"
    with pytest.raises(SpecguiError, match="blank.pdf has no text"):
        read_attachment(pdf_with(tmp_path / "blank.pdf", ""))
    locked = PdfWriter(tmp_path / "a.pdf")
    locked.encrypt("secret")
    locked.write(tmp_path / "locked.pdf")
    with pytest.raises(SpecguiError, match="password"):
        read_attachment(tmp_path / "locked.pdf")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89PNG\0\0", "binary"),
        (gzip.compress(b"text", mtime=0), "binary"),
        (b"\xff\xd8\xff\xe0" + bytes(range(1, 256)), "as a picture"),
        (b"text, and then " * 99 + b"\0", "binary"),
        ("Größe und Maß".encode()[:-1], "save it as UTF-8"),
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
