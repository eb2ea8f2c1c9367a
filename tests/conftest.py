import os

import pytest
from tiny_models import save_llama, save_perturbed

import specgui

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SPECGUI_") and name != "SPECGUI_CFLAGS"]:
            patch.delenv(name)
        patch.setenv("SPECGUI_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SPECGUI_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("SPECGUI_DEVICE", "cpu")
        yield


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
def torch_generator(tiny, tiny_draft):
    options = {"backend": "torch", "device": "cpu", "dtype": "float32", "context": 256, "chunk_size": 24}
    with specgui.load(tiny, draft=tiny_draft, **options) as loaded:
        yield loaded


@pytest.fixture(params=["generator", "torch_generator"])
def either(request):
    return request.getfixturevalue(request.param)
