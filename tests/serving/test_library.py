"""Finding models on the hub, and removing them from the disk."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from mock_hub import files_of, mock_hub
from quantized_files import save_quantized
from rewriting import save_gguf
from support import IDS, backend_for, logits_of
from tiny_models import copy_with

import specgui
from specgui import SpecguiError
from specgui.backends.cpu import factory, weight_cache
from specgui.model import catalog, hub_process
from specgui.model.weights import weights_of
from specgui.runtime.loading import Loader
from specgui.serving.host import ModelHost, Status
from specgui.serving.library import Library
from specgui.settings import ModelOptions
from specgui.system import machine
from specgui.system.progress import report_nothing

GB = 10**9


@pytest.fixture
def repos():
    return {}


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    """Its cache is reached through a link, as one on another disk is."""
    (tmp_path / "disk").mkdir()
    (home := tmp_path / "home").symlink_to(tmp_path / "disk")
    with mock_hub(repos, home) as running:
        for name, value in (running.env | {"HF_HUB_DISABLE_XET": "0"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", running.env["HF_ENDPOINT"])
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(weight_cache, "cache_folder", lambda: tmp_path / "ours")
        monkeypatch.setattr(machine, "available_memory", lambda: 7 * GB)
        yield running


@pytest.fixture
def host():
    host = ModelHost(ModelOptions(device="cpu"))
    host.status = Status(loading=False)
    yield host
    host.close()


@pytest.fixture
def library(hub, host, tmp_path):
    (tmp_path / "own").mkdir()
    return Library(host, str(tmp_path / "own"))


@pytest.fixture
def put(hub, tmp_path):
    """Lays files in the cache as a download does, and gives their snapshot."""

    def put(repo, files, revision="main"):
        home, commit = tmp_path / "home" / f"models--{repo.replace('/', '--')}", digest(revision.encode())
        for folder in ("refs", "blobs", f"snapshots/{commit}"):
            (home / folder).mkdir(parents=True, exist_ok=True)
        (home / "refs" / revision).write_text(commit)
        for name, data in files.items():
            (home / "blobs" / digest(data)).write_bytes(data)
            (entry := home / "snapshots" / commit / name).parent.mkdir(exist_ok=True)
            entry.symlink_to("../" * (2 + name.count("/")) + f"blobs/{digest(data)}")
        return home / "snapshots" / commit

    return put


def digest(data):
    return hashlib.sha1(data).hexdigest()


def used_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def quantize(name, **options):
    specgui.load(name, backend="cpu", draft="none", **options).close()


def test_recommendations_need_neither_the_network_nor_kernels(library, hub, put, tiny, monkeypatch):
    monkeypatch.setattr(factory, "Kernels", None)
    put(catalog.CPU_DEFAULT, files_of(tiny))
    put(catalog.SMOLLM3, {"config.json": (tiny / "config.json").read_bytes()})
    offers = library.recommended()
    assert [offer.name for offer in offers if offer.is_here] == [catalog.CPU_DEFAULT]
    assert [offer.name for offer in offers if not offer.fits] == [catalog.LLAMA_8B] and not hub.asked.is_set()
    at_four_bits = Library(ModelHost(ModelOptions(device="cpu", quantize="int4")), None)
    assert all(offer.fits for offer in at_four_bits.recommended())


def test_recommended_shapes_agree_with_their_downloads():
    for model in catalog.RECOMMENDED:
        assert 2 * sum(weight.size for weight in weights_of(model.shape)) == pytest.approx(model.size, rel=0.01)


def test_a_search_tells_what_stands_in_the_way_and_passes_on_no_strange_text(library, hub, repos, put, tiny):
    def floats(count):
        return {"safetensors": {"parameters": {"BF16": count}, "total": count}}

    repos |= {"us/cat@main": files_of(tiny), "us/cat-GGUF@main": {"cat-Q8_0.gguf": b""}, "us/dog@main": {}}
    put("us/cat", files_of(tiny))
    hub.listed = {
        "us/cat": {"downloads": 12_345} | floats(GB),
        "us/gated-cat": {"downloads": 9} | floats(70 * GB),
        "us/cat-GGUF": {"downloads": 8},
        "us/new-cat": {"downloads": 7, "config": {"model_type": "mamba"}} | floats(GB),
        "us/cat-AWQ": {"downloads": 2, "config": {"quantization_config": {"quant_method": "awq"}}},
        "us/cat-HQQ": {"downloads": 1, "config": {"quantization_config": {"quant_method": "hqq"}}},
        "us/odd-cat": {"downloads": "<b>", "config": {"model_type": "\x1b[2J<i>"}, "gguf": 3, "tags": None},
        "us/cat\x1b[2J": {},
        "../cat": {},
        "us/cat:Q4": {},
    }
    found = [
        (o.name, o.about.replace(" in the last month", ""), *list(vars(o).values())[2:])
        for o in library.search(" cat\n")
    ]
    assert found == [
        ("us/cat", "12,345 downloads", 2 * GB, True, True, False),
        ("us/gated-cat", "9 downloads; gated, so it needs HF_TOKEN", 140 * GB, False, False, False),
        ("us/cat-GGUF", "8 downloads", 0, None, False, True),
        ("us/new-cat", "7 downloads; its family (mamba) is not built in", 2 * GB, None, False, False),
        ("us/cat-AWQ", "2 downloads", 0, None, False, False),
        ("us/cat-HQQ", "1 download; quantized in a way that cannot be read", 0, None, False, False),
        ("us/odd-cat", "0 downloads; its family is not built in", 0, None, False, False),
    ]
    (query,) = hub.searches
    assert [query[key] for key in ("pipeline_tag", "sort", "limit")] == [["text-generation"], ["downloads"], ["20"]]


def test_a_search_has_a_time_limit_and_needs_words(library, hub, monkeypatch):
    with pytest.raises(SpecguiError, match="Give a few words"):
        library.search(" ")
    hub.answering.clear()
    monkeypatch.setattr(hub_process, "LISTING_SECONDS", 0.1)
    with pytest.raises(SpecguiError, match="did not answer in"):
        library.search("cat")


@pytest.mark.slow
def test_failed_listings_name_their_cause(library, hub, repos, tiny, monkeypatch):
    repos["us/plain@main"] = files_of(tiny)
    for name, cause in {"us/plain": "has no GGUF models", "us/none": "No model named", "us/gated": "is gated"}.items():
        with pytest.raises(SpecguiError, match=cause):
            library.quants(name)
    for status, cause in {403: "refused to search", 429: "too many requests", 200: "no list of models"}.items():
        hub.failing, hub.listed = {} if status == 200 else {"/api/models": status}, {"us/cat": {"safetensors": 1}}
        with pytest.raises(SpecguiError, match=cause):
            library.search("cat")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecguiError, match="Cannot reach Hugging Face to search"):
        library.search("cat")


def test_quants_are_listed_by_size_as_they_would_be_loaded(library, hub, repos, put):
    hub.sizes = {
        "Q8_0/m-Q8_0-00001-of-00002.gguf": 5 * GB,
        "Q8_0/m-Q8_0-00002-of-00002.gguf": 4 * GB,
        "m-Q4_K_M.gguf": 5 * GB,
        "m-UD-IQ2_M.gguf": 3 * GB,
        "m-Q1_0.gguf": GB,
        "m-Q4_0_4_4.gguf": 4 * GB,
        "a-F16.gguf": 10 * GB,
        "b-F16.gguf": 16 * GB,
    }
    unwanted = ["mmproj-Q8_0.gguf", "imatrix.gguf", "m-Q6_K-00001-of-00002.gguf", "\x1b[2J.gguf", "README.md"]
    repos["us/m@main"] = dict.fromkeys([*hub.sizes, *unwanted], b"")
    put("us/m", {"m-Q4_K_M.gguf": b"1", "Q8_0/m-Q8_0-00001-of-00002.gguf": b"2"})
    assert [(o.name, o.size // GB, o.fits, o.is_here, o.about[:16]) for o in library.quants("hf.co/us/m")] == [
        ("us/m:Q1_0", 1, None, False, "a type that cann"),
        ("us/m:UD-IQ2_M", 3, False, False, "a small download"),
        ("us/m:Q4_0_4_4", 4, None, False, "a type that cann"),
        ("us/m:Q4_K_M", 5, True, True, "the usual choice"),
        ("us/m:Q8_0", 9, False, False, "as good as the o"),
        ("us/m:a-F16.gguf", 10, True, False, "not quantized"),
        ("us/m:b-F16.gguf", 16, False, False, "not quantized"),
    ]
    assert not hub.fetched


def test_a_download_goes_with_its_revisions_and_copies_and_nothing_else(library, put, tiny, tiny_draft, tmp_path):
    put("us/tiny", files_of(tiny))
    put("us/tiny", files_of(tiny_draft), "v2")
    put("us/twin", files_of(tiny))  # at the same commit, as a duplicated repository is
    quantize("us/twin")
    twins = used_in(tmp_path / "ours")
    quantize("us/tiny")
    quantize("us/tiny@v2", quantize="int4")
    assert [(entry.copies, entry.is_downloaded) for entry in library.entries()] == [(twins, True)] * 2 and twins
    before, foreseen = used_in(tmp_path / "ours") + used_in(tmp_path / "disk"), library.freed_by("us/tiny")
    assert library.remove("us/tiny") == foreseen == before - twins - used_in(tmp_path / "disk")
    assert [(entry.name, entry.fault) for entry in library.entries()] == [("us/twin", None)]
    assert used_in(tmp_path / "ours") == twins and not library.others()


def test_a_quant_goes_alone_and_the_last_takes_the_repository(library, put):
    parts = {"Q8_0/m-Q8_0-00001-of-00002.gguf": b"first", "Q8_0/m-Q8_0-00002-of-00002.gguf": b"shared"}
    folder = put("us/m", parts | {"m-Q4_0.gguf": b"shared", "config.json": b"{}"})
    put("us/m", {"Q8_0/m-Q8_0-00001-of-00002.gguf": b"older"}, "v2")
    assert library.remove("us/m:Q8_0") == len(b"first" + b"older")
    assert (folder / "m-Q4_0.gguf").read_bytes() == b"shared" and not list(folder.parent.glob("*/Q8_0/*"))
    library.remove("us/m:Q4_0")
    assert not folder.parents[1].exists()


def test_heads_and_unfinished_downloads_can_be_removed(library, put, tmp_path):
    head = json.dumps({"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 8}).encode()
    put("us/head", {"config.json": head, "model.safetensors": b"weights"})
    put("us/half", {"config.json": b"{}"})
    put("us/split", {"m-Q8_0-00001-of-00002.gguf": b"first"})
    put("us/branch", {"config.json": b"{}"}, "v2")
    (put("us/killed", {}).parents[1] / "blobs/a.incomplete").write_bytes(b"some")
    another_programs = put("us/pictures", {"model_index.json": b"{}"})
    others = {entry.name: bool(entry.head_folder) for entry in library.others()}
    assert others == {"us/head": True, "us/half": False, "us/split:Q8_0": False, "us/branch": False, "us/killed": False}
    assert not library.entries() and all(list(map(library.remove, others)))
    assert list((tmp_path / "home").iterdir()) == [another_programs.parents[1]]


def test_files_of_ones_own_stay_and_only_their_copies_go(library, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "own/mine")
    quantize(folder)
    (entry,) = library.entries()
    assert not entry.is_downloaded and library.remove(entry.name) == entry.copies > 0
    assert files_of(folder) == files_of(tiny) and library.entries()[0].copies == used_in(tmp_path / "ours") == 0


def test_no_name_or_link_reaches_outside_the_caches(library, put, tiny, tmp_path):
    outside = shutil.copytree(tiny, tmp_path / "outside")
    folder = put("us/m", {"m-Q4_0.gguf": b"kept"})
    (folder / "m-Q8_0.gguf").symlink_to(outside / "model.safetensors")
    (folder / "more").symlink_to(outside)
    moved = put("us/moved", files_of(tiny)).parents[1]
    moved.symlink_to(moved.rename(tmp_path / "elsewhere"))
    for name in ("", ".", "us", "us/m", "us/m/../..", "us/m:../../x", str(outside), str(folder), "us/m:Q8_0\0"):
        with pytest.raises(SpecguiError, match="is not among the models on disk"):
            library.remove(name)
    with pytest.raises(SpecguiError, match="is a link"):
        library.remove("us/moved")
    assert library.remove("us/m:Q8_0") == 0 and library.remove("us/m:Q4_0") and not folder.exists()
    assert files_of(outside) == files_of(tiny) and [entry.name for entry in library.entries()] == ["us/moved"]


def test_what_is_in_use_is_kept(library, host, put, tiny, tiny_draft):
    snapshot = put("us/tiny", files_of(tiny))
    put("us/draft", files_of(tiny_draft))
    put("us/idle", files_of(tiny))
    host.start_loading(ModelOptions(model=str(snapshot), draft="us/draft", backend="cpu")).join()
    for name, cause in {"us/tiny": "is loaded. Unload it", "us/draft": "is the loaded model's draft"}.items():
        with pytest.raises(SpecguiError, match=cause):
            library.remove(name)
    assert library.remove("us/idle")
    host.close()
    host.status = Status(loading=True)
    with pytest.raises(SpecguiError, match="Wait for it, or cancel it"):
        library.remove("us/tiny")
    assert len(library.entries()) == 2


def test_a_removal_that_fails_says_so(library, put, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    put("us/half", {"config.json": b"{}"})
    with monkeypatch.context() as patch, pytest.raises(SpecguiError, match="Cannot remove all of us/half"):
        patch.setattr(shutil, "rmtree", refuse)
        library.remove("us/half")


def test_the_command_lists_safely_and_asks_before_it_removes(run, put, tiny, tmp_path, monkeypatch):
    def answering(text):
        monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: text is not None, readline=lambda: text))

    folder = put("us/tiny", files_of(tiny))
    put("us/odd", {"\x1b[2J\x9b.gguf": b"damaged"})
    shutil.copytree(tiny, tmp_path / "own/mine")
    (tmp_path / "config.yaml").write_text(f"models_dir: {tmp_path / 'own'}")
    listed = run("models", "--config", tmp_path / "config.yaml").out
    assert all(text in listed for text in ("own/mine", "us/tiny", "us/odd:?[2J?.gguf", catalog.SMOLLM3))
    assert listed.replace("\n", "").isprintable()
    assert "your own" in run("models", "--models-dir", tmp_path / "own", "remove", tmp_path / "own/mine").out
    for answer, outcome in {None: "Add --yes", "\n": "Nothing was deleted"}.items():
        answering(answer)
        with pytest.raises(SystemExit, match=outcome):
            run("models", "remove", "us/tiny")
    assert folder.exists()
    answering("y\n")
    assert "That freed" in run("models", "remove", "us/tiny").out and not folder.exists()


@pytest.mark.slow
def test_from_a_search_to_a_removal_by_command(run, hub, repos, tiny, tmp_path):
    repos["us/tiny-GGUF@main"] = {"tiny-Q8_0.gguf": save_gguf(tiny, tmp_path / "tiny.gguf").read_bytes()}
    repos["us/xet@main"], repos["us/odd@main"] = files_of(tiny), {"\x1b[2J.gguf": b"", "b.gguf": b""}
    assert "us/tiny-GGUF" in run("models", "search", "tiny", "gguf").out
    quant = run("models", "quants", "us/tiny-GGUF").out.splitlines()[1].split()[0]
    for name in (quant, "us/xet"):
        run("models", "pull", name)
        quantize(name)
        run("models", "remove", name, "--yes")
    weighty = [path for path in tmp_path.glob("[do]*/**/*") if path.is_file() and path.stat().st_size > 1000]
    assert not [path for path in weighty if "xet" not in path.parts]  # Xet keeps its own logs
    with pytest.raises(SystemExit, match=r"There are: \?\[2J"):
        run("models", "pull", "us/odd")


def test_quantized_checkpoints_are_listed_with_their_format_and_memory(library, roomy, tmp_path):
    own, kinds = tmp_path / "own", ["W4A16", "FP8", "GPTQ", "AWQ", "MLX, 6 bits", "EXL2, mixed"]
    folders = [save_quantized(roomy, own / kind, kind) for kind in kinds]
    copy_with(roomy, own / "other", quantization_config={"quant_method": "awq", "version": "gemv"})
    (own / "model.pte").write_bytes(b"program")
    entries = {entry.name: entry for entry in library.entries()}
    labels = ["compressed-tensors 4-bit", "FP8", "GPTQ 4-bit", "AWQ 4-bit", "MLX 6-bit", "EXL2 4.65-bit"]
    assert [entries[str(quantized)].format for quantized, _ in folders] == labels
    for quantized, floats in folders:
        loader = Loader(
            ModelOptions(model=str(quantized), device="cpu", draft="none", cache_tokens=2048), report_nothing
        )
        factors = 4 * (64 + 64 + 64 + 160) if "FP8" in quantized.parts else 0  # one for each input of a fitted matrix
        assert loader.memory == entries[str(quantized)].needed <= entries[str(floats)].needed + factors
    assert "gemv layout" in entries[str(own / "other")].fault and entries[str(own / "model.pte")].format == "ExecuTorch"


@pytest.mark.slow
def test_a_quantized_download_is_ordered_once_its_weights_have_come(hub, repos, roomy, tmp_path):
    folder, _ = save_quantized(roomy, tmp_path, "GPTQ, reordered")
    settings = json.dumps(json.loads((folder / "config.json").read_text())["quantization_config"]).encode()
    as_early_ones = {"config.json": (roomy / "config.json").read_bytes(), "quantize_config.json": settings}
    repos["us/cat-GPTQ@main"] = files_of(folder) | as_early_ones
    fetched, local = (backend_for(name, backend="cpu") for name in ("us/cat-GPTQ", folder))
    assert fetched.config.input_orders and (logits_of(fetched, IDS[:9]) == logits_of(local, IDS[:9])).all()
