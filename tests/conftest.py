import functools
import gc
import importlib.util
import logging
import os
import shutil
from contextlib import suppress

import pytest
import torch
from dialects import DIALECTS, with_template
from seeing_models import save_seeing
from tiny_models import save_llama, save_perturbed

import specgui
from specgui.backends.cpu import build, compiler, native
from specgui.cli.main import main
from specgui.speculation import costs
from specgui.store import exported_pictures

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
# Or each process that compiles would first spend a quarter of a minute on trying out the compiler.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
if not torch.cuda.is_available():  # Triton reads this as it is imported. With a GPU, Inductor needs the real thing
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        importlib.import_module("quick_interpreter")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core, and more threads would only spin
    os.environ["CPU_CORES"] = os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, pytestconfig):
    cache = tmp_path_factory.mktemp("cache")
    if "PYTEST_XDIST_WORKER" in os.environ:  # what one worker has quantized or compiled serves the others
        (cache := cache.parents[1] / "cache").mkdir(exist_ok=True)
    if hasattr(pytestconfig, "cache"):  # built kernels are named by their source, so they can be kept between runs
        with suppress(FileExistsError):
            (cache / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SPECGUI_") and name != "SPECGUI_CFLAGS"]:
            patch.delenv(name)
        patch.setenv("SPECGUI_CACHE_DIR", str(cache))
        patch.setenv("SPECGUI_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("SPECGUI_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session", autouse=True)
def kernels_checked_once():
    """Their check takes longer than the rest of a tiny model's load."""
    checked = functools.cache(lambda wanted, *environment: build.choose_library(wanted))

    def choose_library(wanted):
        return checked(wanted, *map(os.environ.get, ("CC", "SPECGUI_CFLAGS", "SPECGUI_CACHE_DIR")))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "choose_library", choose_library)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each unload collects garbage, which would walk through all that the oracles have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", params=compiler.PATHS)
def path(request):
    """Each kernel path."""
    if request.param not in build.runnable_paths():
        pytest.skip(f"this CPU cannot run the {request.param} kernels")
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tiny, tmp_path_factory):
    """Close enough to `tiny` to be right often, and far enough to be wrong often."""
    return save_perturbed(tiny, tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def generator(tiny, tiny_draft):
    with specgui.load(tiny, draft=tiny_draft, backend="cpu", context=256, cache_tokens=512, chunk_size=24) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """Its vocabulary has room for a dialect's special tokens."""
    return save_llama(tmp_path_factory.mktemp("roomy"), vocab_size=336, num_hidden_layers=1)


@pytest.fixture(scope="session")
def thinker(roomy, tmp_path_factory):
    """Its template has tools, and a switch for thinking."""
    folder = with_template(roomy, tmp_path_factory.mktemp("thinker"), DIALECTS["Hermes"].template)
    with specgui.load(folder, draft="none") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """It sees pictures."""
    with specgui.load(save_seeing(tmp_path_factory.mktemp("seer"), "SmolVLM"), draft="none", context=1024) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def torch_generator(tiny, tiny_draft):
    options = {"backend": "torch", "device": "cpu", "dtype": "float32", "context": 256, "chunk_size": 24}
    with specgui.load(tiny, draft=tiny_draft, **options) as loaded:
        yield loaded


@pytest.fixture
def untimed(monkeypatch):
    """For Triton's interpreter, whose passes would take long to time, and would show that no guess pays."""
    monkeypatch.setattr(costs, "_measure", lambda backend, report: ([1 + rows / 100 for rows in range(65)], 0, 0))


@pytest.fixture
def lasting_picture_worker(monkeypatch):
    """For a test of many imports, each of which would start a process."""
    monkeypatch.setattr(exported_pictures, "Workers", functools.cache(exported_pictures.Workers))


@pytest.fixture(params=["generator", "torch_generator"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run(capsys):
    """A command, in this process."""

    def run(*words):
        main(list(map(str, words)))
        return capsys.readouterr()

    yield run
    logging.getLogger("specgui").handlers.clear()


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a browser profile. Whatever the test does, nothing may come from elsewhere, or fail."""
    contexts, faults = [], []

    def visit(server, ready=True, strict=True, suffix="", **options):
        options = {
            "viewport": {"width": 1440, "height": 900},
            "permissions": ["clipboard-read", "clipboard-write"],
        } | options
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(30_000)
        page.on(
            "request",
            lambda request: request.url.startswith((server.url, "blob:", "data:")) or faults.append(request.url),
        )
        page.streams = streams = set()
        page.on("request", lambda request: "queue/data" in request.url and streams.add(request))
        for ending in ("requestfinished", "requestfailed"):
            page.on(ending, lambda request: streams.discard(request))
        if strict:
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error))
        page.goto(server.url + suffix)
        page.wait_for_selector(".welcome")
        if ready:
            page.wait_for_selector("#status .ready")
        return page

    yield visit
    found = list(faults)
    for context in contexts:
        context.close()
    assert not found
