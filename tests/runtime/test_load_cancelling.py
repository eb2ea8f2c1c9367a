"""Cancel stops a load at any step, and the model that was serving serves on."""

import pytest
from support import FLOAT32, ask, measure_afresh

import specgui
from specgui.backends.cpu.backend import CpuBackend
from specgui.errors import CancelledError
from specgui.model import catalog, hub
from specgui.serving.host import ModelHost
from specgui.settings import ModelOptions
from specgui.system.progress import MEASURING


def cancelling_at(step, after=0):
    seen = []

    def report(activity, fraction):
        seen.extend([activity] if activity.startswith(step) else [])
        if len(seen) > after:
            raise CancelledError("Cancelled.")

    return report


@pytest.mark.parametrize("draft", ["auto", "us/draft"])
def test_cancelling_a_drafts_download_leaves_the_working_model_alone(tiny, monkeypatch, draft):
    host, find_model = ModelHost(ModelOptions(model=str(tiny), draft="none")), hub.find_model

    def downloading(name, report):
        if name == "us/draft":
            host.cancel()
            report("Downloading us/draft", 0.5)
        return find_model(name, report)

    host.start_first().join()
    monkeypatch.setattr(catalog, "drafts_for", lambda *model: ["us/draft"])
    monkeypatch.setattr(hub, "find_model", downloading)
    with host.generator() as working:
        host.start_loading(host.options.changed(draft=draft)).join()
        assert host.status.error == "Cancelled." and host.current is working and ask(working).ids


@pytest.mark.parametrize("after", [0, 2, 8, 30])
def test_measuring_stops_at_once_and_frees_both_models(tiny, tiny_draft, monkeypatch, after):
    measure_afresh(monkeypatch)
    closed, close = [], CpuBackend.close
    monkeypatch.setattr(CpuBackend, "close", lambda backend: closed.append(close(backend)))
    with pytest.raises(CancelledError):
        specgui.load(tiny, draft=tiny_draft, on_progress=cancelling_at(MEASURING, after))
    assert len(closed) == 2


def test_a_cancel_is_not_taken_for_a_failure_to_compile(tiny):
    with pytest.raises(CancelledError):
        specgui.load(tiny, compile=True, on_progress=cancelling_at("Compiling"), **FLOAT32)
