"""GGUF files, against llama.cpp, and against transformers over the gguf package's dequantized weights."""

import base64
import importlib.util
import random
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from rewriting import interleaved, quantized, save_gguf
from scipy.special import log_softmax
from servers import call, llama_server
from support import FLOAT32, IDS, ask, backend_for, logits_of, mean_divergence, relative_error, user
from tiny_models import FAMILIES, expected_logits, oracle, save_llama, smollm_folder

import specgui
from specgui import SpecguiError
from specgui.backends.cpu.layout import Precision, lay_out, total_size
from specgui.model.formats.stored import recognise
from specgui.model.weights import SHIFTED, weights_of

EIGHT_BIT_KL = 0.01
CONVERTED = ["Llama 3.1", "Llama with biases", "Mixtral", "Qwen 3", "Gemma", "Gemma 2", "Gemma 3", "SmolLM3", "Granite"]
CONVERTED += ["Qwen 3 MoE", "Qwen 3.5", "Qwen 3.5 MoE", "Gemma 4 E", "Gemma 4 MoE", "gpt-oss", "LFM2", "Ministral 3"]
AS_CONVERTED = {name: FAMILIES[name] for name in CONVERTED}
AS_CONVERTED |= {"Qwen 2": {"family": "qwen2"}, "Phi-3": {"family": "phi3", "pad_token_id": 0}}
PARTS = [
    "Hello",
    " world",
    "\n\n",
    "  ",
    "\t",
    "1234567",
    " don't",
    "I'LL",
    "é",
    "遐",
    "हिन्दी",
    "🦙",
    "x=1;",
    "\r\n",
    " Ünï",
    "...",
    "1. ",
]
TEXTS = ["a\n\n1. b", " leading", *("".join(random.Random(seed).choices(PARTS, k=12)) for seed in range(40))]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256, so that llama-quantize uses true K types."""
    folder = save_llama(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)
    return save_gguf(folder, folder / "wide.gguf")


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return save_gguf(smollm_folder(), tmp_path_factory.mktemp("smollm") / "smollm.gguf")


def dequantized(file):
    return oracle(file.parent, gguf_file=file.name)


def assert_llama_cpps_ids(file):
    with llama_server(file) as url, specgui.load(file, draft="none", context=256) as generator:
        for text in TEXTS:
            expected = call(f"{url}/tokenize", {"content": text, "add_special": True, "parse_special": False})[1]
            assert generator.encode(text, bos=True) == expected["tokens"], repr(text)
        return generator.encode(user("Hi"))


@pytest.mark.parametrize("family", [*AS_CONVERTED, "Qwen 4 MoE"])  # which packaged builds of llama.cpp lack
def test_each_family_gives_its_originals_logits(tmp_path, family):
    file = save_gguf(save_llama(tmp_path, **(FAMILIES | AS_CONVERTED)[family]), tmp_path / "model.gguf")
    assert np.abs(logits_of(backend_for(file, **FLOAT32), IDS) - expected_logits(tmp_path, IDS)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", AS_CONVERTED)
def test_llama_cpp_reads_each_family_as_we_do(tmp_path, family):
    file = save_gguf(save_llama(tmp_path, **AS_CONVERTED[family]), tmp_path / "model.gguf")
    ours = log_softmax(logits_of(backend_for(file, **FLOAT32), IDS)[-1])
    with llama_server(file) as url:
        # Forced to a letter, since the server reports nothing for half a character.
        request = {"prompt": IDS, "n_predict": 1, "n_probs": 10, "logit_bias": [[70, 100]]}
        theirs = call(f"{url}/completion", request)[1]["completion_probabilities"][0]["top_logprobs"]
    assert len(theirs) == 10 and max(abs(ours[entry["id"]] - entry["logprob"]) for entry in theirs) < 0.05


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_quantized_weights_go_into_the_kernels_as_they_are(wide, kind):
    file = quantized(wide, kind)
    stored = recognise(file)
    source = stored.open(config := stored.read_config())
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for part, name in (
        ("model.layers.1.mlp.down_proj", "blk.1.ffn_down"),
        ("model.layers.0.mlp.up_proj", "blk.0.ffn_up"),
    ):
        ((levels, scales),), tensor = source.read_packed(f"{part}.weight"), theirs[f"{name}.weight"]
        if source.packing(f"{part}.weight") & SHIFTED:
            ours = levels.reshape(*scales.shape[:2], -1) * scales[..., :1] + scales[..., 1:]
        else:
            ours = levels.reshape(*scales.shape, -1) * scales[..., None]
        assert np.abs(ours.reshape(levels.shape) - gguf.dequantize(tensor.data, tensor.tensor_type)).max() < 1e-6
    size = total_size(lay_out(weights_of(config), Precision(), source))
    assert size < (1.25 if "Q5" in kind else 1.11) * file.stat().st_size and not source.notices
    expected = expected_logits(dequantized(file), IDS)
    assert relative_error(logits_of(backend_for(file, backend="cpu"), IDS), expected) < 0.04
    assert relative_error(logits_of(backend_for(file, **FLOAT32), IDS), expected) < 0.05


@pytest.mark.parametrize("kind", ["Q3_K_M", "IQ4_XS"])
def test_other_types_are_widened_with_a_notice(wide, kind):
    file = quantized(wide, kind)
    assert relative_error(logits_of(backend_for(file), IDS), expected_logits(dequantized(file), IDS)) < 0.04
    with specgui.load(file) as generator:
        assert "widened to 8 bits" in generator.notices[0]


@pytest.mark.slow
def test_smollm2_is_within_the_8_bit_bound_of_a_float_pass(smollm):
    question, exact = "Explain why the sky is blue.", oracle(smollm_folder())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    with specgui.load(smollm_folder(), draft="none", context=256) as generator:
        prompt, reply = generator.encode(user(question)), ask(generator, question, max_tokens=100, ban_eos_token=True)
        for kind in ("Q8_0", "Q4_0", "Q4_K_M", "Q6_K"):
            file = quantized(smollm, kind)
            # By hand, since transformers takes many seconds to open a real vocabulary.
            tensors = recognise(file).gguf.tensors
            for name, weight in exact.named_parameters():
                stored = tensors[names.get_name(name, (".weight",))]
                values = gguf.dequantize(stored.raw(), gguf.GGMLQuantizationType[stored.kind]).reshape(weight.shape)
                weight.data[interleaved(name, torch.arange(len(weight)), 64)] = torch.from_numpy(values)
            actual, expected = (
                logits_of(backend_for(file), prompt + reply.ids),
                expected_logits(exact, prompt + reply.ids),
            )
            assert mean_divergence(actual[len(prompt) :], expected[len(prompt) :]) < EIGHT_BIT_KL, kind
        assert assert_llama_cpps_ids(file) == generator.encode(user("Hi"))


def installed(package, file):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0], file)


def add_sentencepiece(writer):
    model = sentencepiece.SentencePieceProcessor(str(installed("mistral_common", "data/tokenizer.model.v1")))
    tokens, kinds = range(model.vocab_size()), gguf.TokenType
    tests = {kinds.UNKNOWN: model.is_unknown, kinds.CONTROL: model.is_control, kinds.BYTE: model.is_byte}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(token) for token in tokens])
    writer.add_token_scores([model.get_score(token) for token in tokens])
    writer.add_token_types([next((kind for kind, test in tests.items() if test(t)), kinds.NORMAL) for t in tokens])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def add_as_gemma4(writer):
    """Its spellings are SentencePiece's, and its merges are listed."""
    add_sentencepiece(writer)
    ranks = {token: rank for rank, token in enumerate(writer.kv_data[0]["tokenizer.ggml.tokens"].value)}
    writer.add_tokenizer_model("gemma4")
    writer.add_token_merges(merges_of(ranks))
    writer.add_add_space_prefix(False)


def merges_of(ranks):
    cuts = ((rank, word[:at], word[at:]) for word, rank in ranks.items() for at in range(1, len(word)))
    ordered = sorted((rank, ranks[a], ranks[b], f"{a} {b}") for rank, a, b in cuts if a in ranks and b in ranks)
    return [merge for *_, merge in ordered]


def add_llama3(writer, split="llama-bpe"):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    lines = installed("llama_models", "llama3/tokenizer.model").read_text().splitlines()
    letters = bytes_to_unicode()
    words = ["".join(letters[byte] for byte in base64.b64decode(line.split()[0])) for line in lines]
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list([*words, *(f"<|{named.get(n, f'reserved_{n}')}|>" for n in range(256))])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * 256)
    writer.add_token_merges(merges_of({word: rank for rank, word in enumerate(words)}))
    writer.add_bos_token_id(128000)
    writer.add_eos_token_id(128009)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("add_vocabulary", "size", "opening"),
    [
        (add_sentencepiece, 32000, [1, 733, 16289]),
        (add_as_gemma4, 32000, [1, 28792, 16289]),
        (add_llama3, 128256, [128000, 128006, 882]),
        (partial(add_llama3, split="qwen35"), 128256, [128000, 128006, 882]),
    ],
    ids=["SentencePiece", "Gemma 4's way", "Llama 3", "Qwen 3.5's splits"],
)
def test_other_vocabularies_give_llama_cpps_ids(tmp_path, add_vocabulary, size, opening):
    folder = save_llama(tmp_path, vocab_size=size, tie_word_embeddings=True)
    assert assert_llama_cpps_ids(save_gguf(folder, tmp_path / "model.gguf", add_vocabulary))[:3] == opening


def test_a_split_file_and_a_choice_among_several(tiny, generator, tmp_path):
    save_gguf(tiny, tmp_path / "tiny-F32.gguf", split_max_tensors=8)
    save_gguf(tiny, tmp_path / "tiny-F16.GGUF")
    with pytest.raises(SpecguiError, match="Say which GGUF file is meant.* F16, F32"):
        specgui.load(tmp_path)
    with specgui.load(f"{tmp_path}:f32") as loaded:
        assert ask(loaded).ids == ask(generator).ids
    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(SpecguiError, match="00002-of-00003.gguf is missing"):
        specgui.load(f"{tmp_path}:f32")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut off or damaged"),
        (lambda data: data[:500], "cut off or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"tjgg" + data[4:], "not a GGUF file"),
        (lambda data: data.replace(b"llama", b"mamba"), "'mamba' is not built in"),
        (lambda data: data.replace(b"gpt-2", b"gpt-9"), "splits text by 'gpt-9'.*--tokenizer"),
    ],
)
def test_a_bad_file_says_what_is_wrong(wide, tmp_path, damage, cause):
    (tmp_path / "bad.gguf").write_bytes(damage(wide.read_bytes()))
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(tmp_path / "bad.gguf")
