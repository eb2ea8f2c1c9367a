"""Other programs' exports, and the export of all chats."""

import html
import io
import json
import random
import time
import zipfile
from datetime import datetime

import pytest
from support import ROOT

from specgui import SpecguiError
from specgui.store import exchange
from specgui.store.conversations import Conversations
from specgui.store.importers.tree import NO_RESULT
from specgui.store.records import Attachment, Outline

THEN, PICTURE = 1_700_000_000, "[A picture was left out]"
UNREADABLE = "[Something that could not be read was left out]"


def node(parent, role, content, at=None, name=None, to="all", **notes):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    message = {"author": {"role": role, "name": name}, "content": content, "recipient": to, "metadata": notes}
    return {"parent": parent, "message": message | {"create_time": at and THEN + at}}


def parts(*given):
    return {"content_type": "multimodal_text", "parts": list(given)}


def chatgpt():
    mapping = {
        "root": {"parent": None, "message": None},
        "blank": node("root", "system", "", is_visually_hidden_from_conversation=True),
        "custom": node(
            "blank",
            "user",
            {"content_type": "user_editable_context", "user_profile": "", "user_instructions": "Wrapped: Be brief"},
            is_visually_hidden_from_conversation=True,
            user_context_message_data={"about_user_message": "I sail", "about_model_message": "Be brief"},
        ),
        "q": node(
            "custom",
            "user",
            parts({"content_type": "image_asset_pointer"}, "When is high tide?"),
            1,
            attachments=[{"name": "bay.png", "mime_type": "image/png"}, {"name": "tides.pdf"}],
        ),
        "memory": node("q", "assistant", {"content_type": "model_editable_context", "model_set_context": "Sails"}),
        "again": node("memory", "assistant", "At seven.", 9),
        "hm": node("memory", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "Add up"}]}, 2),
        "recap": node("hm", "assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"}, 3),
        "code": node("recap", "assistant", {"content_type": "code", "text": "2 + 4"}, 4, to="python"),
        "ran": node("code", "tool", {"content_type": "execution_output", "text": "6"}, 5, name="python"),
        "a": node(
            "ran",
            "assistant",
            "\ue203At six é.\ue204 \ue200cite\ue202turn0search1\ue201",
            6,
            content_references=[
                {"matched_text": "\ue200cite\ue202turn0search1\ue201", "alt": "([T](https://t.test))"},
                {"matched_text": " ", "alt": ""},
            ],
        ),
    }
    return {"title": "Tides", "create_time": THEN, "update_time": THEN + 9, "mapping": mapping, "current_node": "a"}


def fold(kind, body="", **given):
    attributes = "".join(f' {key}="{html.escape(value)}"' for key, value in given.items())
    return f'<details type="{kind}" done="true"{attributes}>\n<summary>Done</summary>\n{body}\n</details>\n'


OUTPUT = [
    {"type": "reasoning", "summary": None, "content": [{"type": "output_text", "text": "a < b\n\nso"}]},
    {"type": "function_call", "call_id": "x", "name": "tide", "arguments": '{"day": 2}'},
    {"type": "function_call_output", "call_id": "x", "output": [{"type": "input_text", "text": "6"}]},
    {"type": "message", "content": [{"type": "output_text", "text": "At six."}]},
]
CALL = {"name": "tide", "arguments": json.dumps('{"day": 2}')}
FOLDED = fold("reasoning", "&gt; a &lt; b\n&gt; \n&gt; so") + fold("tool_calls", result='"6"', **CALL) + "At six."
WITH_A_CALL = ['assistant: (a < b\n\nso) tide{"day": 2}', "tool: 6", "assistant: At six."]


def open_webui():
    files = [
        {"type": "image", "url": "data:image/png;base64,AAAA"},
        {"type": "file", "name": "tides.txt", "file": {"data": {"content": "Six é"}}},
        {"type": "file", "name": "map.pdf", "file": {"data": {"status": "completed"}}},
    ]
    messages = {
        "q": {"parentId": None, "role": "user", "content": "When?", "files": files, "timestamp": THEN + 1},
        "a": {"parentId": "q", "role": "assistant", "content": FOLDED, "timestamp": THEN + 2},
        "b": {"parentId": "q", "role": "assistant", "content": "", "output": OUTPUT, "timestamp": THEN + 3},
    }
    chat = {"title": "Tides", "params": {"system": "Be brief", "top_k": 3}, "timestamp": THEN * 1000}
    chat |= {"history": {"messages": messages, "currentId": "a"}, "messages": [messages["q"], messages["a"]]}
    return {"title": "Tides", "chat": chat, "created_at": THEN, "updated_at": THEN + 9}


def textgen():
    files = [{"name": "bay.png", "type": "image"}, {"name": "tides.txt", "type": "text/plain", "content": "Six é"}]
    call = {"id": "x", "function": {"name": "tide", "arguments": '{"day": 2}'}}
    steps = [{"tool_calls": [call]}, {"role": "tool", "content": "6", "tool_call_id": "x"}]
    versions = [{"content": "<think>Hm</think>At", "timestamp": "Mar 05, 2025 14:08"}]
    versions += [{"content": "At seven.", "timestamp": "Mar 05, 2025 14:09", "tool_sequence": steps}]
    rows = [["<|BEGIN-VISIBLE-CHAT|>", "Ahoy"], ["When & where?", "<think>Hm</think>\n\nAt six."], ["Thanks", ""]]
    notes = {"user_1": {"timestamp": "Mar 05, 2025 14:07", "attachments": files}, "assistant_0": {"timestamp": ""}}
    notes["assistant_1"] = {"versions": versions, "current_version_index": 0}
    return {"internal": rows, "visible": [[html.escape(text) for text in row] for row in rows], "metadata": notes}


def imported(tmp_path, content, name="history.json", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return exchange.read_import(tmp_path / name, **options)


def spelled(message):
    calls = [call.name + call.arguments for call in message.tool_calls]
    said = [message.reasoning and f"({message.reasoning})", message.content, *calls]
    return " ".join(filter(None, [f"{message.role}:", *said]))


def branches(whole):
    """The branch that is showing, and then the others."""
    conversation, messages = whole
    outline, by_id = Outline({m.id: m.parent for m in messages}), {m.id: m for m in messages}
    ends = [conversation.current, *(key for key in by_id if not outline.children(key) and key != conversation.current)]
    return [[spelled(by_id[key]) for key in outline.path_to(end)] for end in ends]


def test_chatgpt(tmp_path):
    (whole,) = imported(tmp_path, [chatgpt()], notices=(notices := []))
    asked = f"user: [The file tides.pdf was left out]\n\n{PICTURE}\n\nWhen is high tide?"
    answered = ['assistant: (Add up) python{"input": "2 + 4"}', "tool: 6", "assistant: At six é. ([T](https://t.test))"]
    assert branches(whole) == [[asked, *answered], [asked, "assistant: At seven."]]
    chat, messages = whole
    assert (chat.title, chat.system_prompt) == ("Tides", "I sail\n\nBe brief")
    assert [each - THEN for each in (chat.created, chat.updated)] == [0, 9]
    assert [message.created - THEN for message in messages] == [1, 2, 9, 5, 6]
    assert [notice.split()[:3] for notice in notices] == [
        ["In", "“Tides”,", what] for what in ("pictures", "files", "context")
    ]


def after_a_question(*nodes):
    mapping = {str(number): each | {"parent": str(number - 1)} for number, each in enumerate(nodes, 1)}
    return {"mapping": {"0": node(None, "user", "Q")} | mapping, "title": None}


def reply(content, **notes):
    return node(None, "assistant", content, **notes)


def result(content, name="web", **notes):
    return node(None, "tool", content, name=name, **notes)


@pytest.mark.parametrize(
    ("nodes", "expected", "notice"),
    [
        ([result("Hm", "a8km123"), reply("A")], ["assistant: (Hm) A"], None),
        ([reply('In \ue200entity\ue202["city","Brest","port"]\ue201')], ["assistant: In Brest"], None),
        ([reply("\ue200url\ue202T\ue202https://t.test\ue201")], ["assistant: [T](https://t.test)"], None),
        ([reply("A\ue200cite\ue202turn0news2\ue201【3†source】【kept】")], ["assistant: A【kept】"], "citations"),
        (
            [reply("A【3†source】", citations=[{"start_ix": 1, "metadata": {"title": "T", "url": "https://t.test"}}])],
            ["assistant: A ([T](https://t.test))"],
            None,
        ),
        ([reply("\ue200i\ue202turn0image1\ue201")], [f"assistant: {PICTURE}"], "pictures"),
        (
            [reply(parts({"content_type": "audio_transcription", "text": "A"}, {"content_type": "audio_asset"}))],
            ["assistant: A\n\n[A recording was left out]"],
            "sound",
        ),
        ([reply({"content_type": "hologram", "frames": [1]})], [f"assistant: {UNREADABLE}"], "shape"),
        ([reply({"parts": "A"})], [f"assistant: {UNREADABLE}"], "shape"),
        ([reply("{}", to="bio")], ["assistant: bio{}", f"tool: {NO_RESULT}"], None),
        (
            [result({"content_type": "tether_quote", "title": "a.txt", "text": "Six"}, "files"), result("More")],
            ["assistant: files{}", "tool: a.txt\n\nSix\n\nMore"],
            None,
        ),
        (
            [reply("plot()", to="python"), result("", aggregate_result={"messages": [{"message_type": "image"}]})],
            ['assistant: python{"input": "plot()"}', f"tool: {PICTURE}"],
            "pictures",
        ),
    ],
)
def test_chatgpts_kinds_of_message(tmp_path, nodes, expected, notice):
    (whole,) = imported(tmp_path, after_a_question(*nodes), notices=(notices := []))
    assert branches(whole) == [["user: Q", *expected]] and whole[0].title == "Q"
    assert [notice in each for each in notices] == ([True] if notice else [])


def test_open_webui(tmp_path):
    (whole,) = imported(tmp_path, [open_webui()], notices=(notices := []))
    assert branches(whole) == [[f"user: {PICTURE}\n\n[The file map.pdf was left out]\n\nWhen?", *WITH_A_CALL]] * 2
    chat, messages = whole
    assert (chat.title, chat.system_prompt, chat.created, chat.updated) == ("Tides", "Be brief", THEN, THEN + 9)
    assert next(message.created for message in messages if message.id == chat.current) == THEN + 2
    assert messages[0].attachments == [Attachment(name="tides.txt", text="Six é")]
    assert len(notices) == 3 and "settings" in notices[2]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"content": fold("reasoning", "> a < b\n> &lt;") + "A"}, ["assistant: (a < b\n&lt;) A"]),
        ({"content": '<details type="reasoning" done="false">\n> Hm'}, ["assistant: (Hm)"]),
        ({"content": fold("tool_calls", "&quot;6&quot;", **CALL)}, ['assistant: tide{"day": 2}', "tool: 6"]),
        (
            {"content": fold("code_interpreter", "2 + 4", output='{"stdout": "6"}')},
            ['assistant: code_interpreter{"input": "2 + 4"}', 'tool: {"stdout": "6"}'],
        ),
        ({"content": FOLDED, "output": OUTPUT}, WITH_A_CALL),
        ({"content": "At six.", "output": OUTPUT}, WITH_A_CALL),
        ({"content": "Edited", "output": OUTPUT}, [*WITH_A_CALL[:2], "assistant: Edited"]),
        ({"content": "See ![it](data:image/png;base64,AAAA)"}, [f"assistant: See {PICTURE}"]),
        ({"content": "", "error": {"content": "No model"}}, ["assistant: [The reply failed: No model]"]),
        ({"content": "<details>Mine</details>"}, ["assistant: <details>Mine</details>"]),
    ],
)
def test_open_webuis_kinds_of_reply_in_a_chat_with_no_tree(tmp_path, message, expected):
    chat = {"system": "S", "messages": [{"role": "user", "content": "Q"}, {"role": "assistant"} | message]}
    (whole,) = imported(tmp_path, [{"chat": chat}])
    assert branches(whole) == [["user: Q", *expected]] and whole[0].system_prompt == "S"


def test_an_open_webui_chat_with_no_record_around_it(tmp_path):
    (bare,), (recorded,) = imported(tmp_path, [open_webui()["chat"]]), imported(tmp_path, [open_webui()])
    assert branches(bare) == branches(recorded) and (bare[0].title, bare[0].created) == ("Tides", THEN)


def test_textgen(tmp_path):
    (whole,) = imported(tmp_path, textgen(), "Tides.json", notices=(notices := []))
    asked = ["assistant: Ahoy", f"user: {PICTURE}\n\nWhen & where?"]
    assert branches(whole) == [
        [*asked, "assistant: (Hm) At six.", "user: Thanks"],
        [*asked, 'assistant: tide{"day": 2}', "tool: 6", "assistant: At seven."],
    ]
    chat, messages = whole
    assert chat.title == "Tides" and len(notices) == 1 and messages[1].attachments[0].text == "Six é"
    assert [chat.created, chat.updated] == [datetime(2025, 3, 5, 14, minute).timestamp() for minute in (7, 9)]


@pytest.mark.parametrize(
    "text",
    [
        "Hm\n</think>\n\nA",
        "<seed:think>Hm</seed:think>A",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>A",
    ],
)
def test_textgens_older_shape_and_other_models_thoughts(tmp_path, text):
    (whole,) = imported(tmp_path, {"data": [["Q", text]], "data_visible": [["q", "a"]]}, "20230701-10-00-00.json")
    assert branches(whole) == [["user: Q", "assistant: (Hm) A"]] and whole[0].title == "Q"


@pytest.mark.parametrize(("index", "shown"), [(0.0, "A, continued"), ("0", "A"), (None, "A")])
def test_no_version_is_lost_however_the_one_that_is_showing_is_named(tmp_path, index, shown):
    notes = {"versions": [{"content": "A"}, {"content": "B"}], "current_version_index": index}
    (whole,) = imported(tmp_path, {"internal": [["", shown]], "metadata": {"assistant_0": notes}})
    assert branches(whole) == [[f"assistant: {shown}"], ["assistant: B"]]


def test_an_empty_chat_is_counted_and_stops_no_other(tmp_path):
    empty = {"title": "New Chat", "chat": {"history": {"messages": {}, "currentId": None}, "messages": []}}
    assert len(imported(tmp_path, [empty, chatgpt(), empty], notices=(notices := []))) == 1
    assert notices[-1] == "In 2 chats, such as “New Chat”, there were no messages, so nothing was added."
    with pytest.raises(SpecguiError, match="holds no conversation"):
        imported(tmp_path, [empty])


@pytest.mark.parametrize(
    ("parents", "expected", "is_broken"),
    [
        ({"a": "gone", "b": "a"}, ["ab"], False),
        ({"a": None, "b": "gone", "c": "b"}, ["a", "bc"], True),
        ({"a": "a"}, ["a"], True),
        ({"c": "b", "a": "b", "b": "a"}, ["abc"], True),
    ],
)
def test_cycles_and_missing_parents_lose_no_message(tmp_path, parents, expected, is_broken):
    mapping = {key: node(parent, "user", key) for key, parent in parents.items()}
    (whole,) = imported(tmp_path, {"mapping": mapping, "current_node": "gone"}, notices=(notices := []))
    assert sorted("".join(turn[-1] for turn in branch) for branch in branches(whole)) == expected
    assert ["lost their place" in notice for notice in notices] == [True] * is_broken


def test_time_and_size_stay_in_step_with_the_file(tmp_path):
    many, long, mark = 20_000, "x" * 100_000, "\ue200cite\ue201"
    deep = {str(n): node(str(n - 1), ("user", "assistant")[n % 2], "a") for n in reversed(range(many))}
    wide = {"hm": node(None, "tool", long, name="a8km123")} | {str(n): node("hm", "assistant", "a") for n in range(99)}
    cited = after_a_question(reply(mark * 99 + "【" * 10**5, content_references=[{"matched_text": mark, "alt": long}]))
    folds = {"chat": {"messages": [{"role": "assistant", "content": '<details type="reasoning" a="\n![' * many}]}}
    began = time.process_time()
    wholes = imported(tmp_path, [{"mapping": deep}, {"mapping": wide}, cited, folds])
    assert time.process_time() - began < 15 and len(branches(wholes[0])[0]) == many
    assert all(sum(len(m.content + m.reasoning) for m in messages) < 3 * len(long) for _, messages in wholes[1:3])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([chatgpt(), {"mapping": [1]}], "conversation 2: `mapping` needs to be an object. Export it again"),
        ({"chat": {"history": {"messages": "x"}}}, "`history.messages` needs to be an object"),
        ({"internal": [["Q", "A"], ["Q"]]}, "row 2 of `internal` needs to be a question and a reply"),
        ({"email": "x"}, "not a conversation.*ChatGPT"),
    ],
)
def test_a_broken_export_names_the_place(tmp_path, content, cause):
    with pytest.raises(SpecguiError, match=f"Nothing was imported. history.json.*{cause}"):
        imported(tmp_path, content)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            content = content if isinstance(content, bytes) else json.dumps(content)
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return data.getvalue()


SHARDS = {f"conversations-00{number}.json": [chatgpt() | {"title": str(number)}] for number in (1, 0)}
SHARD_SIZE = len(json.dumps(SHARDS["conversations-000.json"]))
NESTED = "User Online Activity/Conversations__1-chatgpt-0001.zip"


@pytest.mark.parametrize(
    "files",
    [
        SHARDS | {"shared_conversations.json": [{"id": 1}], "a.png": random.Random(0).randbytes(99_999)},
        {"export/conversations.json": sum(reversed(SHARDS.values()), []), "__MACOSX/._conversations.json": b"\0"},
        {NESTED: zipped(SHARDS)},
    ],
    ids=["in parts, beside a large picture", "zipped again", "nested"],
)
def test_chatgpts_zip(tmp_path, files):
    assert [chat.title for chat, _ in imported(tmp_path, zipped(files), "a.zip", limit=3 * SHARD_SIZE)] == ["0", "1"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (zipped(SHARDS), "unpacks to more than the limit.*Unzip it"),
        (zipped({NESTED: zipped(SHARDS)}), "unpacks to more than the limit"),
        (zipped(SHARDS, zipfile.ZIP_BZIP2), "unusual compression"),
        (zipped(SHARDS)[:-30], "damaged.*Download it again"),
        (zipped({"user.json": {}}), "no conversations.json"),
        (zipped({"conversations-000.json": b"[{"}), "a.zip, conversations-000.json is not valid JSON"),
        (b" " * 2 * SHARD_SIZE, "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_unpacked_or_is_past_the_limit(tmp_path, data, cause):
    with pytest.raises(SpecguiError, match=cause):
        imported(tmp_path, data, "a.zip", limit=2 * SHARD_SIZE - 1)


def numbered(whole):
    text = exchange.to_json(*whole)
    for number, record in enumerate([whole[0], *whole[1]]):
        text = text.replace(record.id, str(number))
    return text


def test_an_export_of_all_chats_imports_again_whole(tmp_path):
    ours = json.loads((ROOT / "tests/samples/conversation-2.json").read_text("utf-8"))
    odd = {"messages": [{"role": "user", "content": "a\u2028b\x85c\r\n\0\x7f😀"}]}
    blank = ours | {"messages": [], "current": None, "candidates": []}
    wholes = imported(tmp_path, [ours, chatgpt(), open_webui(), textgen(), odd, blank])
    lines = "".join(exchange.to_json(*whole) for whole in wholes)
    again = imported(tmp_path, lines.encode(), "all.jsonl", notices=(notices := []))
    assert lines.count("\n") == 6 and list(map(numbered, again)) == list(map(numbered, wholes)) and not notices


ODD = [None, True, -1, 10**400, float("nan"), "", "\ud800\0", [], [[None]], {}, {"": {}}, "\ue200entity\ue202["]
ODD += [fold("tool_calls", name='"\\ud800"', arguments='"\\ud800"', result='"\\ud800"'), "Feb 31, 0000 99:99"]


def damaged(good, chance):
    if isinstance(good, bytes):
        data = bytearray(good)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])
        return bytes(data)
    slots = [(top := [json.loads(json.dumps(good))], 0)]
    for holder, key in slots:
        if isinstance(value := holder[key], dict | list):
            slots += [(value, inner) for inner in (value if isinstance(value, dict) else range(len(value)))]
    # A value from elsewhere in the file is what makes cycles, and messages of the wrong kind.
    others = [json.dumps(holder[key]) for holder, key in slots]
    for holder, key in chance.sample(slots, chance.randint(1, 6)):
        holder[key] = chance.choice([chance.choice(ODD), json.loads(chance.choice(others))])
    return top[0]


@pytest.mark.parametrize("make", [chatgpt, open_webui, textgen, lambda: zipped({NESTED: zipped(SHARDS)} | SHARDS)])
def test_a_damaged_export_is_refused_or_is_one_that_the_store_accepts(tmp_path, lasting_picture_worker, make):
    good, store, refused = make(), Conversations(None), 0
    for seed in range(200):
        try:
            wholes = imported(tmp_path, damaged(good, random.Random(seed)))
        except SpecguiError:
            refused += 1
            continue
        store.create(wholes)
        for whole in wholes:
            assert whole[0].current and exchange.to_markdown(*whole).encode()
            calls = [call.id for message in whole[1] for call in message.whole_calls]
            assert sorted(calls) == sorted(message.tool_call_id for message in whole[1] if message.role == "tool")
            assert numbered(imported(tmp_path, exchange.to_json(*whole).encode())[0]) == numbered(whole)
    assert 0 < refused < 200
