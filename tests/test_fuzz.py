"""Seeded mutations of good input. Each is read, or refused with a sentence: nothing else is raised.

FUZZ_ROUNDS and FUZZ_SEED make a longer hunt.
"""

import json
import os
import random
import re
import shutil
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dialects import DIALECTS, with_template
from documents import WRITERS, unzipped, zipped
from picture_files import KINDS, data_url
from quantized_files import save_quantized
from rewriting import save_gguf, save_gpt_fast_int4, save_meta
from safetensors.torch import load_file, save_file
from support import ROOT, logits_of, pdf_with, user
from tiny_models import FAMILIES, save_adapter, save_llama
from ui.replies import joined
from ui.visits import offline_visit

import specgui
from specgui import SpecguiError
from specgui.api import anthropic_messages, openai_responses
from specgui.api.fields import read_request
from specgui.bench.prompts import read_chats
from specgui.cli.flags import read_flags
from specgui.cli.main import build_parser
from specgui.model.hub import find_local
from specgui.model.weights import SHIFTED, bits_of, weights_of
from specgui.retrieval.passages import split
from specgui.retrieval.ranking import ranked
from specgui.runtime.loading import Loader
from specgui.serving.access import Access
from specgui.settings import ModelOptions, ServerOptions, Settings
from specgui.store import attachments
from specgui.store.attachments import read_attachment
from specgui.store.exchange import read_import
from specgui.store.model_options import RememberedOptions
from specgui.store.presets import read_preset
from specgui.system.progress import report_nothing
from specgui.system.workers import Workers
from specgui.text.messages import Message, read_messages
from specgui.text.picture_parts import picture_part, with_pictures_read
from specgui.text.picture_reader import PictureReader
from specgui.ui.markup import Markup
from specgui.ui.tab import Tab
from specgui.ui.view import View

MARKUP = Markup()
SAMPLES = ROOT / "tests/samples"
ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", 60)), os.environ.get("FUZZ_SEED", "")
ODD_VALUES = [None, True, 0, -1, 1, 3, 0.5, 2**31, 10**30, 1e308, -1e308, float("nan"), float("inf"), "", "x", "7"]
ODD_VALUES += ["\ud800", "\0", [], [[]], [None], [1, "a"], {}, {"": {}}, {"role": 1}]
ODD_BYTES = [b"\0", b"\xff" * 8, b"\x01", b"\n", b"[", b"{", b'"', b": ", b"- ", b"!!", b"&a ", b"1e999", b"$$", b"\\"]


def mutated_bytes(data, chance, reach=None):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, new = (
            chance.randrange(min(reach or len(data), len(data)) + 1),
            chance.choice([*ODD_BYTES, chance.randbytes(1)]),
        )
        data[at : at + (len(new) if reach else chance.choice([0, 1, 9]))] = new
    return bytes(data)


def mutated_value(value, chance):
    if not (isinstance(value, (dict, list)) and value) or chance.random() < 0.05:
        return chance.choice(ODD_VALUES)
    value = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated_value(value[key], chance)
    return value


def mutated_tensor(tensor, chance):
    """Or None, to leave it out."""
    raw = tensor.flatten().view(torch.uint8).numpy().tobytes()
    damaged = bytearray(mutated_bytes(raw, chance, len(raw))[: len(raw)])
    whole = torch.atleast_1d(tensor)
    others = [whole[:-1], whole[:0], whole[0], whole[None], whole.flatten(), whole.transpose(0, -1), whole[..., ::2]]
    others += [tensor.float(), whole.view(torch.uint8), tensor.float().long(), tensor.float().bool()]
    others += [torch.frombuffer(damaged, dtype=tensor.dtype).view(tensor.shape)] * 6
    return chance.choice([None, *(other.contiguous() for other in others)])


def hunt(make, read):
    refused = 0
    for round_ in range(ROUNDS):
        case = make(random.Random(f"{SEED}{round_}"))
        try:
            read(case)
        except SpecguiError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"Round {round_}: {repr(case)[:1500]}") from error
    return refused


def hunt_in_file(path, read, reach=None):
    good = path.read_bytes()
    read()

    def make(chance):
        by_value = path.suffix in (".json", ".jsonl") and chance.random() < 0.8
        return (
            json.dumps(mutated_value(json.loads(good), chance)).encode()
            if by_value
            else mutated_bytes(good, chance, reach)
        )

    return hunt(make, lambda data: (path.write_bytes(data), read()))


def import_and_show(path):
    visit, wholes = offline_visit(path.parent, MARKUP), read_import(path)
    visit.store.create(wholes)
    conversation, messages = wholes[0]
    for lens in ("", "".join(message.id for message in messages)):
        View(visit.to(conversation.id), Tab(chat=conversation.id, lens=lens)).draw()


def read_config(path):
    arguments = PARSER.parse_args(["serve", "--config", str(path)])
    for schema in (ModelOptions, ServerOptions, Settings):
        read_flags(arguments, schema)


PARSER = build_parser()


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ("preset-1.yaml", read_preset),
        ("config-1.yaml", read_config),
        *((f"conversation-{version}.json", import_and_show) for version in (1, 2)),
    ],
)
def test_files_that_users_write(tmp_path, sample, read):
    path = shutil.copy(SAMPLES / sample, tmp_path / sample)
    assert hunt_in_file(path, lambda: read(path))


@pytest.fixture
def lasting_workers(monkeypatch):
    """A process for each round would take a minute."""
    workers = cache(lambda reader: Workers(reader, most=1, patience=0))
    monkeypatch.setattr(attachments, "Worker", lambda job: SimpleNamespace(run=workers(job).run, close=lambda: None))


def read_and_search(path):
    file = read_attachment(path)
    assert list(ranked([(file.name, split(file, 40))], file.text, [])[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_documents(tmp_path, lasting_workers, kind):
    path = WRITERS[kind](tmp_path / f"a.{kind}")
    if kind == "html":
        assert hunt_in_file(path, lambda: read_and_search(path)) < ROUNDS
        return
    parts = {name: data for name, data in unzipped(path).items() if not re.search("style|theme|Layout|thumb", name)}

    def make(chance):
        """Mostly inside a part, since the archive's checksums would stop any other change at the door."""
        name = chance.choice(list(parts))
        inside = parts | {name: mutated_bytes(parts[name], chance)}
        return zipped(inside) if chance.random() < 0.8 else mutated_bytes(zipped(parts), chance)

    assert 0 < hunt(make, lambda data: (path.write_bytes(data), read_and_search(path))) < ROUNDS


@pytest.mark.slow
def test_pictures():
    reader = PictureReader()

    def read(data):
        """What passes is decoded again in the server, and read again from an export."""
        image = (picture := reader.read(data, "A picture")).image()
        assert image.mode == "RGB" and image.tobytes() and not image.getexif()
        assert reader.read(picture.data, "A picture") == picture

    for make in KINDS.values():
        assert hunt(partial(mutated_bytes, make()), read)


@pytest.mark.slow
def test_pictures_in_requests_and_exports(tmp_path, lasting_picture_worker):
    reader, url = PictureReader(), data_url(KINDS["PNG"]())
    source = {"type": "base64", "data": url.partition(",")[2]}
    for as_chat, body in {
        dict: {"messages": user([picture_part(url)])},
        openai_responses.as_chat: {"input": user([{"type": "input_image", "image_url": url}])},
        anthropic_messages.as_chat: {"messages": user([{"type": "image", "source": source}])},
    }.items():

        def read(request, as_chat=as_chat):
            asked = read_request(as_chat(request if isinstance(request, dict) else {}), is_chat=True)
            return read_messages(with_pictures_read(asked.prompts[0], reader.read))

        assert read(body)[0].pictures and hunt(partial(mutated_value, body), read)
    path = shutil.copy(SAMPLES / "conversation-2-pictures.json", tmp_path / "chat.json")
    assert hunt_in_file(path, lambda: import_and_show(path))


def test_other_files_that_users_bring(tmp_path, lasting_workers):
    chats, paper = tmp_path / "chats.jsonl", pdf_with(tmp_path / "a.pdf", "Tides")
    chat = {"system": [{"text": "S"}], "messages": [{"role": "user", "name": "N", "content": [{"text": "Hi"}]}]}
    for read in (read_chats, import_and_show):
        chats.write_text(json.dumps(chat | {"turns": ["a"]}))
        assert hunt_in_file(chats, lambda read=read: read(chats))
    assert hunt_in_file(paper, lambda: read_and_search(paper))
    remembered = shutil.copy(SAMPLES / "model-options-1.json", tmp_path / "model-options.json")
    assert not hunt_in_file(remembered, lambda: RememberedOptions(tmp_path).get("owner/model"))


def run_a_pass(model, **options):
    """As far as C, so that the sanitizers see whatever shape a file gets past the checks."""
    loader = Loader(ModelOptions(model=str(model), backend="cpu", context=64, **options), report_nothing)
    ids = loader.chat_format.encode([Message.of("user", "Hello")])
    logits_of(
        loader.build_backends()[0], [token for token in ids if token < loader.target.config.vocabulary][:40] or [0]
    )


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.slow
def test_a_models_own_files(tmp_path, file):
    save_llama(tmp_path, **FAMILIES["Gemma 2"])
    assert hunt_in_file(tmp_path / file, lambda: run_a_pass(tmp_path), reach=2000 * ("model" in file))


@pytest.mark.parametrize("family", ["Qwen 4 MoE", "Gemma 4 E", "gpt-oss", "LFM3"])
@pytest.mark.slow
def test_configs_that_describe_each_layer(tmp_path, family):
    save_llama(tmp_path, **FAMILIES[family])
    assert hunt_in_file(tmp_path / "config.json", lambda: run_a_pass(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["W4A16, shifted and reordered", "FP8 in blocks", "GPTQ, reordered", "AWQ", "MLX, 6 bits", "EXL2, mixed"]
)
def test_quantized_checkpoints(roomy, tmp_path, kind):
    """Their settings, and then one tensor's shape, type or values."""
    folder, _ = save_quantized(roomy, tmp_path, kind)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    key = next(key for key in config if key.startswith("quantization"))

    def make(chance):
        if chance.random() < 0.4:
            return config | {key: mutated_value(config[key], chance)}, {}
        name = chance.choice([name for name in tensors if "_proj" in name])
        return config, {name: mutated_tensor(tensors[name], chance)}

    def read(case):
        (folder / "config.json").write_text(json.dumps(case[0]))
        save_file({name: t for name, t in (tensors | case[1]).items() if t is not None}, folder / "model.safetensors")
        read_every_weight(folder)

    assert 0 < hunt(make, read) < ROUNDS


@pytest.mark.slow
def test_gpt_fasts_int4(roomy, tmp_path):
    tensors = torch.load(file := save_gpt_fast_int4(roomy, tmp_path))

    def make(chance):
        name = chance.choice([name for name in tensors if "norm" not in name])
        return {name: mutated_tensor(tensors[name], chance)}

    def read(change):
        torch.save({name: tensor for name, tensor in (tensors | change).items() if tensor is not None}, file)
        read_every_weight(file)

    assert 0 < hunt(make, read) < ROUNDS


def read_every_weight(model):
    """What a reader gives must have the very shapes that the kernels will take it to have."""
    stored = find_local(str(model))
    source = stored.open(config := stored.read_config())
    for weight in weights_of(config):
        assert source.read(weight).shape == weight.shape
        for part, shape in (each for each in weight.parts.items() if source.packing(each[0])):
            levels, scales = map(np.concatenate, zip(*source.read_packed(part), strict=True))
            packing = source.packing(part)
            assert levels.shape == shape and scales.shape == (shape[0], shape[1] // 32, 2 if packing & SHIFTED else 1)
            assert -(2 ** bits_of(packing)) <= 2 * int(levels.min()) <= 2 * int(levels.max()) < 2 ** bits_of(packing)
            assert np.isfinite(scales).all()


@pytest.mark.slow
def test_gguf_headers(tiny, tmp_path):
    file = save_gguf(tiny, tmp_path / "model.gguf")
    assert hunt_in_file(file, lambda: run_a_pass(file), reach=file.read_bytes().rindex(b".weight") + 40)


@pytest.mark.slow
def test_params_and_adapter_configs(tiny, tmp_path):
    meta, adapter = save_meta(tiny, tmp_path / "meta", 1), save_adapter(tiny, tmp_path / "adapter")
    assert hunt_in_file(meta / "params.json", lambda: run_a_pass(meta))
    assert hunt_in_file(adapter / "adapter_config.json", lambda: run_a_pass(tiny, lora=[str(adapter)]))


def answer(generator, request, is_chat=True):
    if isinstance(request, dict):
        asked, start = read_request(request, is_chat), generator.chat if is_chat else generator.complete
        try:
            for prompt in asked.prompts:
                list(start(prompt, asked.settings.changed(max_tokens=2, stream_interval=0)))
        except SpecguiError as error:
            assert "Generation failed" not in str(error) and "could not be compiled" not in str(error)
            raise


@pytest.mark.parametrize("is_chat", [True, False])
def test_requests(generator, is_chat):
    body = Settings(max_tokens=2, stop=["a"], logit_bias={1: 1}, stop_token_ids=[3]).model_dump(mode="json")
    given = (
        {"messages": [{"role": "system", "content": [{"text": "a"}]}, *user("Hi")]} if is_chat else {"prompt": [5, 6]}
    )
    read = partial(answer, generator, is_chat=is_chat)
    assert hunt(lambda chance: (value if isinstance(value := mutated_value(body, chance), dict) else {}) | given, read)
    assert hunt(lambda chance: mutated_value(given, chance), read)


SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"enum": [1]}, "maxItems": 2}},
    "required": ["a"],
}
SHAPES = {
    dict: {
        "messages": [
            *user("Hi"),
            {"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": "{}"}]},
            {"role": "tool", "content": "x"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]}},
        "structured_outputs": {"json": SCHEMA},
    },
    openai_responses.as_chat: {
        "input": [
            {"role": "user", "content": [{"text": "Hi"}]},
            {"type": "reasoning", "summary": [{"text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "x"},
        ],
        "tools": [{"name": "f", "parameters": SCHEMA}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    anthropic_messages.as_chat: {
        "system": [{"text": "S"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "name": "f", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": [{"text": "x"}]}, {"text": "Hi"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["Qwen's XML", "Gemma 4"])
def test_requests_with_tools_in_each_shape(roomy, tmp_path, dialect):
    folder = with_template(roomy, tmp_path, DIALECTS[dialect].template, DIALECTS[dialect].specials)
    with specgui.load(folder, draft="none") as generator:
        for as_chat, body in SHAPES.items():
            answer(generator, as_chat(body))

            def read(request, as_chat=as_chat):
                answer(generator, as_chat(request) if isinstance(request, dict) else None)

            assert hunt(partial(mutated_value, body), read)


def test_names_headers_and_markdown():
    def text_like(good):
        return lambda chance: mutated_bytes(good, chance).decode("latin-1")

    assert hunt(text_like(b"hf.co/owner/model@v1:Q4_K_M"), find_local)
    access = Access(ServerOptions(auth=["me:a"], api_key="key", public=True))
    names = ("authorization", "x-forwarded-for", "x-specgui-owner", "x-specgui-browser")

    def identify(value):
        assert not access.identify(dict.fromkeys(names, value), "", None).is_owner

    def render(text):
        assert not re.search(r"<(script|img)|<a href=\"javascript", joined(MARKUP.blocks(text)))

    hunt(text_like(b"Basic eW91OmI=, 1.2.3.4"), identify)
    hunt(text_like(b"<think>$\\frac{a}{<img>}$ [a](javascript:x) \\[x\\]\n```py\n<script>\n```\n|a|\n|-|\n"), render)
