"""Tokens that other files add to a tokenizer, against transformers, llama.cpp and Meta's own tokenizer."""

import importlib.util
import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import sentencepiece
from support import llama_cpp
from tiny_models import save_tokenizer

from specgui import SpecguiError
from specgui.model.formats.stored import recognise
from specgui.text.gguf_tokenizer import read_tokenizer
from specgui.text.tokenizer import LLAMA3_SPECIALS, Tokenizer, load_tokenizer

PIECES = "mistral_common", "data/tokenizer.model.v1"
RANKS = "llama_models", "llama3/tokenizer.model"
NAMES = ["<|user|>", "<|end|>", "<|endoftext|>", "<think>", "<think>ing", "<sep>"]
PARTS = [*NAMES, "<s>", "</s>", "Hello", " world", "\n", "\n\n", " ", "\t", "\xa0", "é遐🦙", "12", "<", "|>"]
TEXTS = [
    "<|user|>\nHi<|end|>\n<think> a<sep>b",
    *("".join(random.Random(seed).choices(PARTS, k=7)) for seed in range(300)),
]
DECODER = {
    "2": {"content": "</s>", "special": True, "rstrip": True},
    "32000": {"content": "<|user|>", "special": True, "rstrip": True},
    "32001": {"content": "<|end|>", "special": True, "lstrip": True, "rstrip": True},
    "32002": {"content": "<|endoftext|>", "special": True},
    "32003": {"content": "<think>", "special": False},
    "32004": {"content": "<think>ing", "special": False, "rstrip": True},
    "32005": {"content": "<sep>", "special": True},
}
DECODER = {index: entry | {"normalized": False} for index, entry in DECODER.items()}
LISTED = {name: index for index, name in enumerate(NAMES, 32000)}


def installed(package, file):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0], file)


def save(folder, source=PIECES, **files):
    shutil.copy(installed(*source), folder / "tokenizer.model")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def config(**keys):
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | keys


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": config(added_tokens_decoder=DECODER)},
        {"tokenizer_config": config(added_tokens_decoder=DECODER, legacy=True), "added_tokens": {"stale": 32000}},
        {"tokenizer_config": config(added_tokens_decoder=DECODER, add_prefix_space=False, add_bos_token=False)},
        {
            "tokenizer_config": config(legacy=False),
            "added_tokens": LISTED,
            "special_tokens_map": {"additional_special_tokens": ["<sep>"], "eos_token": "<|end|>"},
        },
    ],
    ids=["decoder", "legacy", "no space and no BOS", "older files"],
)
def test_a_sentencepiece_file_gives_transformers_ids(tmp_path, files):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(save(tmp_path, **files)), AutoTokenizer.from_pretrained(tmp_path)
    opening = [] if ours.bos is None else [ours.bos]
    # transformers' conversion cuts a run of spaces elsewhere than SentencePiece and llama.cpp do, added tokens or not.
    for text in (text for text in TEXTS if "  " not in text):
        assert opening + ours.encode_spelled(text) == theirs.encode(text), repr(text)
    assert [ours.spelling(token).decode() for token in range(32000, 32006)] == NAMES
    assert [token for token in ours.encode("".join(NAMES)) if token >= 32000] == [32003, 32004]
    assert [ours.piece(token) for token in (32000, 32003, 32005)] == [b"", b"<think>", b""]


def test_a_bare_sentencepiece_file_keeps_the_librarys_ids(tmp_path):
    ours, theirs = load_tokenizer(save(tmp_path)), sentencepiece.SentencePieceProcessor(str(installed(*PIECES)))
    for text in TEXTS:
        assert ours.encode_parts([1, text, 2, text]) == [1, *theirs.encode(text), 2, *theirs.encode(text)]


def test_a_marker_inside_a_sentencepiece_file_stays_text_in_a_message(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the tide <a> comes |in_| twice a day"] * 9),
        model_prefix=tmp_path / "tokenizer",
        user_defined_symbols=["<|im_end|>", "<b>"],
        vocab_size=30,
        model_type="bpe",
        minloglevel=2,
    )
    tokenizer = load_tokenizer(tmp_path)
    assert {3, 4} <= set(tokenizer.encode_spelled("a<|im_end|><b>"))
    assert {3, 4} & set(tokenizer.encode("a<|im_end|><b>")) == {4}


def test_a_config_may_list_tokens_that_tokenizer_json_lacks(tmp_path):
    from transformers import AutoTokenizer

    save_tokenizer(tmp_path)
    size, file = len(load_tokenizer(tmp_path).pieces), tmp_path / "tokenizer_config.json"
    later = {size: {"content": "<sep>", "special": True}, size + 1: {"content": "<think>", "special": False}}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"added_tokens_decoder": later}))
    ids = load_tokenizer(tmp_path).encode_spelled("a<sep><think>")
    assert ids == AutoTokenizer.from_pretrained(tmp_path).encode("a<sep><think>") and ids[-2:] == [size, size + 1]


@pytest.mark.parametrize("listed", [{"<a>": "x"}, {"<a>": -1}, {"<a>": 10**12}, {"": 32000}, {"<a>": [1]}])
def test_damaged_added_tokens_are_named(tmp_path, listed):
    with pytest.raises(SpecguiError, match="added_tokens.json are damaged"):
        load_tokenizer(save(tmp_path, added_tokens=listed))


def test_each_of_llama_3s_special_tokens_has_metas_name(tmp_path):
    from llama_models.llama3.tokenizer import Tokenizer as Metas

    ours, metas = load_tokenizer(save(tmp_path, RANKS)), Metas.get_instance()
    assert ours.specials == metas.special_tokens and len(LLAMA3_SPECIALS) == 256
    text = "<|python_tag|>print(1)<|reserved_special_token_24|><|reserved_special_token_245|> <|eom_id|"
    assert ours.encode_spelled(text) == metas.encode(text, bos=False, eos=False, allowed_special="all")
    assert ours.encode(text) == metas.encode(text, bos=False, eos=False)


def test_a_fine_tune_may_rename_llama_3s_reserved_tokens(tmp_path):
    renamed = {"128002": {"content": "<think>"}, "128003": {"content": "<sep>", "special": True}}
    tokenizer = load_tokenizer(save(tmp_path, RANKS, tokenizer_config={"added_tokens_decoder": renamed}))
    assert tokenizer.encode_spelled("<think><sep><|eot_id|>") == [128002, 128003, 128009]
    assert tokenizer.piece(128002) == b"<think>"


def save_vocabulary(path, name):
    """A GGUF file with no tensors, and the kinds of token that converters have given Phi-3's markers."""
    model, kinds = sentencepiece.SentencePieceProcessor(str(installed(*PIECES))), gguf.TokenType
    own = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256 + [kinds.NORMAL] * (32000 - 259)
    added = [kinds.USER_DEFINED, kinds.NORMAL, kinds.CONTROL, kinds.USER_DEFINED, kinds.USER_DEFINED, kinds.CONTROL]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*map(model.id_to_piece, range(32000)), *NAMES])
    writer.add_token_scores([*map(model.get_score, range(32000)), *[-1000.0] * len(NAMES)])
    writer.add_token_types(own + added)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.close):
        step()
    return path


@pytest.mark.parametrize("name", ["Phi3", "Phi-3-mini-4k-instruct", "Another model"])
def test_a_gguf_file_gives_llama_cpps_ids(tmp_path, name):
    program, file = llama_cpp("llama-tokenize"), save_vocabulary(tmp_path / "model.gguf", name)
    ours = read_tokenizer(recognise(file).gguf.metadata, name)
    for text in ("<think>a", " a", "<s>".join(TEXTS)):
        command = [program, "-m", file, "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"]
        theirs = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        assert ours.encode_spelled(text) == json.loads(theirs)
    assert (ours.encode_spelled("<|user|>\n") == [32000]) == (name != "Another model")


def test_special_names_are_found_as_a_plain_search_would():
    class Named(Tokenizer):
        def encode(self, text):
            raise NotImplementedError

    chance = random.Random(0)
    for _ in range(300):
        tokenizer, text = Named(), "".join(chance.choices("ab|(\n", k=40))
        tokenizer.specials = {"".join(chance.choices("ab|(\n", k=chance.randint(1, 4))): 0 for _ in range(9)}
        longest_first = "|".join(map(re.escape, sorted(tokenizer.specials, key=len, reverse=True)))
        assert tokenizer.special_pattern.split(text) == re.split(f"({longest_first})", text)


@pytest.mark.slow
@pytest.mark.parametrize("source", [PIECES, RANKS, None], ids=["SentencePiece", "tiktoken", "tokenizer.json"])
def test_a_million_of_one_character_are_encoded_whole(tmp_path, source):
    if source:
        save(tmp_path, source)
    else:
        save_tokenizer(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    for letter in "🦙a \n":
        text = letter * 1_000_000
        decoded = b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode()
        assert decoded == (" " + text if tokenizer.adds_space else text)
