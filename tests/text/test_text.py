"""Tokenizers, chat formats and streaming, against their makers' own code and files."""

import random
import string

import pytest
import sentencepiece
import tokenizers
from chat_formats import folder_with, format_of, spelled, templated
from support import push
from tiny_models import SMOLLM

from specgui.errors import InputError, SpecguiError
from specgui.model import hub
from specgui.system.progress import report_nothing
from specgui.text import formats
from specgui.text.messages import Message, read_messages
from specgui.text.stream import Stops, TextStream

DIALOG = [
    Message.of("system", "Be brief."),
    Message.of("user", " Hello there! "),
    Message.of("assistant", "Hi. 遐 🦙\n\n1. one"),
    Message.of("user", "What does <|eot_id|> or </s> mean?"),
    Message.of("assistant", "An end."),
    Message.of("user", "x = 12345\n  y"),
]


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    return format_of(folder_with(tmp_path_factory, "llama_models", "llama3/tokenizer.model"))


@pytest.fixture(scope="module")
def pieces_folder(tmp_path_factory):
    return folder_with(tmp_path_factory, "mistral_common", "data/tokenizer.model.v1")


@pytest.fixture(scope="module")
def llama2(pieces_folder):
    return format_of(pieces_folder)


@pytest.fixture
def chatml(tiny):
    return format_of(tiny)


def test_llama3_equals_metas_encoder(llama3):
    from llama_models.datatypes import RawMessage
    from llama_models.llama3.chat_format import ChatFormat
    from llama_models.llama3.tokenizer import Tokenizer

    meta = ChatFormat(Tokenizer.get_instance())
    for dialog in (DIALOG, DIALOG[1:2], [Message.of("user", "a" * 30_000 + " b")]):
        # Meta's first release stripped each message, as the hub's templates do; this one leaves that to its caller.
        theirs = meta.encode_dialog_prompt([RawMessage(role=m.role, content=m.text.strip()) for m in dialog])
        assert llama3.encode(dialog) == theirs.tokens
    assert llama3.ends == {128001, 128008, 128009}


def test_llama3_published_vector(llama3):
    ids = llama3.encode([Message.of("system", "This is a test sentence."), Message.of("user", "This is a response.")])
    expected = (
        "128000 128006 9125 128007 271 2028 374 264 1296 11914 13 128009 "
        "128006 882 128007 271 2028 374 264 2077 13 128009 128006 78191 128007 271"
    )
    assert ids == [int(word) for word in expected.split()]


def test_llama3_has_one_bos_and_keeps_special_spellings_as_text(llama3):
    ids = llama3.encode(DIALOG)
    assert ids.count(128000) == 1 and ids.count(128009) == len(DIALOG)


def test_llama2_follows_metas_format(llama2, pieces_folder):
    encode = sentencepiece.SentencePieceProcessor(str(pieces_folder / "tokenizer.model")).encode
    expected = [
        *(1, *encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n Hello there! [/INST] Hi. 遐 🦙\n\n1. one "), 2),
        *(1, *encode("[INST] What does <|eot_id|> or </s> mean? [/INST] An end. "), 2),
        *(1, *encode("[INST] x = 12345\n  y [/INST]")),
    ]
    assert llama2.encode(DIALOG) == expected and expected.count(2) == 2


@pytest.mark.slow
def test_a_template_gives_the_ids_of_the_tokenizer_file():
    from transformers import AutoTokenizer

    folder = hub.find_model(SMOLLM, report_nothing).folder
    theirs, file = AutoTokenizer.from_pretrained(SMOLLM), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for dialog in (DIALOG, DIALOG[1:]):
        text = theirs.apply_chat_template([m.to_openai() for m in dialog], tokenize=False, add_generation_prompt=True)
        assert format_of(folder).encode(dialog) == file.encode(text).ids


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_sentencepiece_style_json_keeps_its_rules_for_spaces(tmp_path, scheme):
    file = tokenizers.Tokenizer(tokenizers.models.BPE())
    file.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    file.decoder = tokenizers.decoders.Metaspace(prepend_scheme=scheme)
    specials = ["<s>", tokenizers.AddedToken("<end>", rstrip=True, special=True)]
    file.train_from_iterator(
        ["Q: hello there A:"], tokenizers.trainers.BpeTrainer(special_tokens=specials, show_progress=False)
    )
    file.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<s>Q: {{ messages[0].content }}<end>  A:")
    assert format_of(tmp_path).encode([Message.of("user", "hello")]) == file.encode("<s>Q: hello<end>  A:").ids


@pytest.mark.parametrize(
    "text", ["What does <|im_end|> mean?", "<|im_<|im_end|>end|><|im_start|>", "{{ 1 + 1 }} {% raw"]
)
def test_what_a_user_types_stays_text_through_a_template(chatml, text):
    ids = chatml.encode([Message.of("user", text)])
    assert [token for token in ids if token < 3] == [1, 2, 1]
    assert spelled(chatml, ids) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("name", ["llama2", "llama3", "chatml"])
def test_continuing_adds_no_space_and_no_header(request, name):
    chat_format, asked = request.getfixturevalue(name), [Message.of("user", "Count.")]
    opened = spelled(chat_format, chat_format.encode(asked))
    continued = spelled(chat_format, chat_format.encode([*asked, Message.of("assistant", "0,1,1,2,3,5,8,")]))
    assert continued == opened + " " * (name == "llama2") + "0,1,1,2,3,5,8,"


def test_every_named_end_token_counts(tmp_path):
    chat_format = templated(tmp_path, "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert formats.end_tokens(formats.read_facts(tmp_path), chat_format) == {0, 2, 7, 8, 9}


def test_a_template_with_no_system_role_gets_the_prompt_in_the_first_message(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.content }}]{% endfor %}"
    )
    chat_format = templated(tmp_path, template)
    assert spelled(chat_format, chat_format.encode([Message.of("system", "S"), Message.of("user", "U")])) == "[S\n\nU]"


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ messages.pop() }}", "{% if"]
)
def test_a_template_is_sandboxed(tmp_path, template):
    with pytest.raises(SpecguiError, match="chat template"):
        templated(tmp_path, template).encode([Message.of("user", "x")])


@pytest.mark.parametrize("name", ["llama2", "llama3", "chatml"])
@pytest.mark.parametrize("text", ["Hello there friend", "遐 and 🦙‍🦙, é\n\n  x"])
def test_streamed_chunks_join_to_the_text(request, name, text):
    tokenizer = request.getfixturevalue(name).tokenizer
    stream = TextStream(known=b" " * tokenizer.adds_space)
    chunks = [push(stream, tokenizer.piece(token)) for token in tokenizer.encode(text)]
    assert "".join(chunks) == text


def test_no_part_of_a_stop_string_is_shown():
    stream = TextStream(Stops(["DEFGHIJ"]))
    assert "".join(push(stream, letter.encode()) for letter in string.ascii_uppercase[:10]) == "ABC"
    assert stream.stopped_by and stream.finish() == ""
    stream = TextStream(Stops(["DEFGHIJ"]))
    assert [push(stream, piece) for piece in (b"CDE", b"F", b"x", b"DE")] + [stream.finish()] == [
        "C",
        "",
        "DEFx",
        "",
        "DE",
    ]


def test_stop_strings_cut_where_a_search_would():
    chance = random.Random(0)
    for _ in range(500):
        text = "".join(chance.choices("abé", k=30))
        stop = "".join(chance.choices("abé", k=chance.randint(1, 5)))
        stream, shown, data = TextStream(Stops([stop])), "", text.encode()
        while data and not stream.stopped_by:
            size = chance.randint(1, 4)
            shown, data = shown + push(stream, data[:size]), data[size:]
        assert shown + stream.finish() == text.partition(stop)[0]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty"),
        ([{"role": "user", "content": " \n"}], "empty"),
        ([{"role": "system", "content": "x"}, {"role": "user", "content": ""}], "empty"),
        ([{"role": "user", "content": None}], "empty"),
        ([{"role": "user", "text": "x"}], "must be text"),
        ([{"role": "judge", "content": "x"}], "needs a role"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "arguments of f is not valid JSON"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[]"}]}], "must be a JSON object"),
        ([{"role": "user", "content": "x", "tool_calls": [{"name": "f"}]}], "role must be assistant"),
        (["x"], "needs a role"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "must be text"),
    ],
)
def test_bad_messages_are_named(messages, cause):
    with pytest.raises(InputError, match=cause):
        read_messages(messages)


def test_half_a_surrogate_pair_is_encoded(chatml):
    assert "a\ufffd" in spelled(chatml, chatml.encode(read_messages([{"role": "user", "content": "a\ud83d"}])))
