"""What loading refuses, what it says, and what it keeps."""

import gc
import json
import os
import shutil
import weakref
from functools import partial

import psutil
import pytest
from support import ask, config_of, engine_of, user
from tiny_models import CHATML, SMOLLM, copy_with, save_llama, save_tokenizer

import specgui
from specgui import SpecguiError
from specgui.backends.cpu import weight_cache
from specgui.backends.cpu.factory import CpuFactory
from specgui.backends.factory import WORKING_MEMORY
from specgui.model import catalog
from specgui.runtime.loading import Loader
from specgui.serving.access import Caller
from specgui.serving.host import ModelHost
from specgui.serving.service import Service
from specgui.settings import ModelOptions, ServerOptions
from specgui.store.model_options import RememberedOptions
from specgui.system import machine
from specgui.system.progress import report_nothing


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


DAMAGE = {
    "cut off or damaged": lambda folder: truncate(folder / "model.safetensors"),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "model.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": lambda folder: truncate(folder / "config.json"),
    "no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "not a tokenizer": lambda folder: truncate(folder / "tokenizer.json"),
}
CONFIGS = {
    "architecture 'gpt2' is not built in. Try --backend transformers": {"model_type": "gpt2"},
    "quantized with HQQ": {"quantization_config": {"quant_method": "hqq"}},
    "q_proj.bias is missing": {"attention_bias": True},
    "type 'spiral'": {"rope_parameters": {"rope_type": "spiral"}},
    "do not fit their config": {"intermediate_size": 96},
    "layers.2.* is missing": {"num_hidden_layers": 3},
    "hidden_size is -1": {"hidden_size": -1},
    "divide among": {"num_key_value_heads": 3},
    "model's own tokenizer": {"vocab_size": 100},
    "Too little memory": {"intermediate_size": 2**24, "num_hidden_layers": 1000},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder(tiny, tmp_path, cause):
    DAMAGE[cause](copy_with(tiny, tmp_path))
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(tmp_path)


@pytest.mark.parametrize("cause", CONFIGS)
def test_a_config_that_cannot_run(tiny, tmp_path, cause):
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(copy_with(tiny, tmp_path, **CONFIGS[cause]))


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save_llama(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(SpecguiError, match=f"{shard.name} is missing"):
        specgui.load(tmp_path)


def test_a_config_as_people_save_it(tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text()) | {"hidden_size": "64"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert config_of(tmp_path) == config_of(tiny)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "cpu", "quantize": "none"}, "--quantize none needs the torch back end"),
        ({"backend": "cpu", "compile": True}, "--compile needs the torch back end"),
        ({"device": "cuda:63"}, "no cuda:63 device"),
        ({"device": "tpu"}, "device cannot be 'tpu'"),
        ({"device": "cpu", "attention": "efficient"}, "no efficient attention kernel"),
        ({"backend": "torch", "quantize": "int6"}, "only on the CPU kernels"),
        ({"context": 512, "cache_tokens": 100}, "at least the context"),
        ({"chat_format": "llama3"}, "needs the token"),
        ({"chat_format": "alpaca"}, "is not a chat format"),
        ({"experts_per_token": 2}, "has no experts"),
        ({"contxt": 5}, "Did you mean context"),
        ({"draft": "./nowhere"}, "not a model folder"),
        ({"profile": "no/such/folder/trace.json"}, "Cannot write a trace"),
    ],
    ids=str,
)
def test_options_that_cannot_apply(tiny, options, cause):
    with pytest.raises(SpecguiError, match=cause):
        specgui.load(tiny, **options)


def test_too_little_memory_is_found_before_any_is_taken(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10**8)
    monkeypatch.setattr(CpuFactory, "build", None)
    with pytest.raises(SpecguiError, match=r"needs about 0.3 GB, and 0.1 GB is free. Lower --context"):
        specgui.load(tiny, backend="cpu")


def test_a_gpu_gets_the_largest_default_that_fits():
    chosen = [catalog.gpu_default(int(gigabytes * 1e9), 2) for gigabytes in (80, 16, 4)]
    assert ["8B" in chosen[0], "3B" in chosen[1], chosen[2]] == [True, True, catalog.CPU_DEFAULT]


def test_a_model_with_no_chat_format_points_to_the_notebook(tiny, tmp_path):
    save_tokenizer(copy_with(tiny, tmp_path), template=None)
    with specgui.load(tmp_path, backend="cpu") as generator:
        assert "Notebook" in generator.notices[0] and "Notebook" in ask(generator).end.notices[0]


def test_add_bos_token(tiny, tmp_path):
    import tokenizers

    save_tokenizer(copy_with(tiny, tmp_path), template="<|endoftext|>{{ messages[0].content }}")
    file = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    file.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    file.save(str(tmp_path / "tokenizer.json"))
    with specgui.load(tmp_path, backend="cpu") as generator:
        for adds in (True, False):
            settings = specgui.Settings(add_bos_token=adds, max_tokens=1)
            assert generator.encode([{"role": "user", "content": "x"}], settings).count(0) == adds
            assert list(generator.complete("x", settings))[-1].stats.prompt_tokens == 1 + adds


def test_quantized_weights_are_cached_checked_and_renewed(tiny, tmp_path, monkeypatch):
    folder, cache = copy_with(tiny, tmp_path / "model"), tmp_path / "weights"
    monkeypatch.setattr(weight_cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(weight_cache, "PIECE_BYTES", 10_000)

    def flip_a_bit(share, path):
        content = bytearray(path.read_bytes())
        content[int(share * len(content))] ^= 1
        path.write_bytes(content)

    def load():
        activities = set()
        with specgui.load(
            folder, backend="cpu", on_progress=lambda text, _: activities.add(text.split(":")[0])
        ) as generator:
            return "Quantizing" in activities, ask(generator).ids

    quantized, reply = load()
    (file,) = cache.glob("*.bin")
    assert quantized and load() == (False, reply)
    flips = [partial(flip_a_bit, share) for share in (0, 0.5, 0.99)]
    for damage in (truncate, lambda path: path.write_bytes(bytes(path.stat().st_size)), *flips):
        damage(file)
        assert load() == (True, reply)
    shutil.copy(save_llama(tmp_path / "other", seed=5) / "model.safetensors", folder)

    def full_disk(memory):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(weight_cache, "_checksum", full_disk)
        assert load()[1] != reply
    assert set(cache.glob("*.bin")) == {file} and not list(cache.glob(".*partial"))
    os.utime(file, (0, 0))
    assert load()[0] and not file.exists()  # long unused, it made way


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_dropped_generator_frees_its_model(tiny, backend):
    generator = specgui.load(tiny, backend=backend, device="cpu")
    ask(generator)
    target = weakref.ref(engine_of(generator).target)
    del generator
    gc.collect()
    assert target() is None


def test_a_failed_load_leaves_the_previous_model_serving(tiny, tiny_draft, monkeypatch):
    host, real = ModelHost(ModelOptions(model=str(tiny), backend="cpu")), CpuFactory.build
    host.start_loading(host.options).join()
    first = host.generator()
    host.start_loading(host.options.changed(model="./nowhere")).join()
    assert host.generator() is first and "not a model folder" in host.status.error

    def build(self, model, report):
        if model.stored.folder == tiny_draft:
            raise MemoryError
        return real(self, model, report)

    monkeypatch.setattr(CpuFactory, "build", build)
    host.start_loading(host.options.changed(model=str(tiny_draft))).join()
    assert host.generator().model == str(tiny) and ask(host.generator()).ids and "Out of memory" in host.status.error
    host.close()


def test_a_tokenizer_kept_elsewhere(tiny, generator, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (copy_with(tiny, tmp_path) / name).unlink()
    with specgui.load(tmp_path, tokenizer=tiny) as loaded:
        assert ask(loaded).ids == ask(generator).ids


@pytest.mark.parametrize("wanted", ["chatml", "file"])
def test_a_chosen_chat_format(tiny, tmp_path, wanted):
    save_tokenizer(copy_with(tiny, tmp_path), template="{{ messages[0].content }}")
    (tmp_path / "My.JINJA").write_text(CHATML, "utf-8-sig", newline="\r\n")
    with specgui.load(tmp_path, chat_format=wanted.replace("file", str(tmp_path / "My.JINJA"))) as loaded:
        assert loaded.decode(loaded.encode(user("Hi"))) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_a_swap_ends_replies_cleanly_and_remembers_each_models_options(tiny, tiny_draft, tmp_path):
    def start():
        return Service(ModelHost(ModelOptions(), remembered=RememberedOptions(tmp_path)), ServerOptions())

    service, owner = start(), Caller(is_owner=True)
    service.load(owner, str(tiny), {"context": 128, "quantize": "int4"}).join()
    events = service.host.generator().chat(
        user("Hi"), specgui.Settings(max_tokens=10**6, ban_eos_token=True, truncation="auto")
    )
    next(events)
    service.load(owner, str(tiny_draft), {}).join()
    assert list(events)[-1].reason == "cancelled" and service.host.generator().context == 2048
    service.host.close()
    service = start()
    service.load(owner, str(tiny), {}).join()
    assert service.host.generator().context == 128 and "int4" in service.host.generator().description
    service.host.close()


@pytest.mark.slow
def test_ten_loads_and_unloads_leave_memory_flat():
    host, sizes = ModelHost(ModelOptions(model=SMOLLM, draft="none", context=512)), []
    for _ in range(10):
        host.start_loading(host.options).join()
        assert ask(host.generator(), max_tokens=4).ids
        model_size = host.loader.memory
        host.start_unloading().join()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < 0.1 * model_size


@pytest.mark.parametrize(
    ("backend", "formats"), [("cpu", ["int8", "int6", "int4"]), ("torch", ["none", "int8", "int4"])]
)
def test_auto_takes_the_most_precise_format_that_fits(tmp_path, monkeypatch, backend, formats):
    options = ModelOptions(
        model=str(save_llama(tmp_path, hidden_size=256, intermediate_size=512)),
        backend=backend,
        context=64,
        cache_tokens=64,
        draft="none",
    )
    needs = [Loader(options.changed(quantize=name), report_nothing).memory + WORKING_MEMORY for name in formats]
    for name, needed in zip(formats, needs, strict=True):
        monkeypatch.setattr(machine, "available_memory", lambda needed=needed: needed)
        loader = Loader(options, report_nothing)
        assert loader.factory.quantization(loader.models[0]) == name and bool(loader.notices) == (name != formats[0])
    with pytest.raises(SpecguiError, match="Too little memory"):
        Loader(options.changed(quantize="int8"), report_nothing)
    monkeypatch.setattr(machine, "available_memory", lambda: needs[-1] - 1)
    with pytest.raises(SpecguiError, match="Too little memory"):
        Loader(options, report_nothing)
