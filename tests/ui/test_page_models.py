"""Choosing, finding, loading and deleting models, in Chromium."""

import re

import pytest
from browsing import answer_dialog, choose, enter, press, wait_for_quiet
from draft_heads import Eagle
from mock_hub import files_of, mock_hub, padded
from playwright.sync_api import expect
from rewriting import save_gguf
from servers import Server, call
from tiny_models import copy_with, save_adapter, save_llama, save_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = (home := tmp_path_factory.mktemp("server")) / "models"
    save_llama(folder / "us/small", num_hidden_layers=1)
    save_tokenizer(save_llama(folder / "foreign", num_hidden_layers=1), corpus="quite other words were seen here " * 3)
    copy_with(tiny, folder / "broken", intermediate_size=96)
    gguf = save_gguf(tiny, folder / "tiny-F32.gguf").read_bytes()
    head = Eagle(tiny, eagle_aux_hidden_state_layer_ids=[0, 1]).save(folder / "eagle")
    copy_with(head, folder / "other", target_hidden_size=4096)
    repos = {f"us/{name}@main": files_of(tiny) for name in ("base", "base-Instruct")}
    repos |= {"us/large@main": padded(files_of(tiny), 60), "us/bee-GGUF@main": {"b-F32.gguf": gguf, "b-Q8_0.gguf": b""}}
    with (
        mock_hub(repos, home / "home") as hub,
        Server(home, "--model", tiny, "--models-dir", folder, "--threads", 1, env=hub.env) as running,
    ):
        running.hub = hub
        yield running


@pytest.fixture
def page(visit, server, tiny):
    page = visit(server)
    enter(page, "#model", tiny)
    expect(page.locator("#status .ready b")).to_have_text(tiny.name)
    return page


def test_a_selector_loads_what_was_typed_on_enter_and_nothing_on_leaving(page, tiny):
    loaded = page.locator("#status .ready b")
    enter(page, "#model", "us/base-Instruct")
    expect(loaded).to_have_text("base-Instruct")
    page.fill("#model input", "us/base")
    expect(page.locator("#model").get_by_role("option", name="us/base-Instruct")).to_be_visible()
    page.press("#model input", "Enter")
    expect(loaded).to_have_text("base")
    page.fill("#model input", "135")
    page.click("#message textarea")
    expect(page.locator("#model input")).to_have_value("us/base")
    wait_for_quiet(page)
    expect(page.locator("#status")).to_have_text("base draft: none")
    page.fill("#model input", "small")
    for key in ("ArrowDown", "Enter"):
        page.press("#model input", key)
    expect(loaded).to_have_text("small")
    expect(page.locator("#model input")).to_be_focused()
    choose(page, "#model", str(tiny))
    expect(loaded).to_have_text(tiny.name)


def test_drafts_are_listed_with_their_kind(page):
    page.click("#draft input")
    options = page.locator("#draft").get_by_role("option")
    usable = ("small (same tokenizer)", "foreign (another tokenizer)", "eagle (EAGLE-3 head)")
    for label in (*usable, "(cannot be read)", "(no smaller than the model)", "(a head for another model)"):
        expect(options.filter(has_text=label).first).to_be_visible()
    assert all(label in "".join(options.all_inner_texts()[3:6]) for label in usable)  # after auto, none and self


def test_the_models_tab(page, server, tiny, tmp_path):
    page.get_by_role("tab", name="Models").click()
    rows, status, actions = page.locator("#model-table .model"), page.locator("#status"), page.locator("#model-actions")
    expect(rows.filter(has_text="broken")).to_contain_text("do not fit their config")
    expect(rows.filter(has_text="tiny-F32")).to_contain_text(re.compile("GGUF F32.*GB, fits"))
    expect(rows.filter(has_text="eagle").get_by_role("button", name="Load")).to_have_count(0)
    expect(page.locator("#recommended .model", has_text="135M")).to_contain_text("GB to download · fits here")

    server.hub.flowing.clear()
    page.fill("#option-model textarea", "us/large")
    press(actions, "Download")
    expect(status).to_contain_text("Downloading us/large")
    press(status, "Cancel")
    expect(status).to_contain_text("Cancelled")
    server.hub.flowing.set()
    press(actions, "Download")
    expect(rows.filter(has_text="large")).to_contain_text("fits")
    page.fill("#option-model textarea", "")
    press(rows.filter(has_text="large"), "Options")
    expect(page.locator("#option-model textarea")).to_have_value("us/large")
    page.fill("#option-context input", "300")
    page.fill("#option-lora textarea", f"{save_adapter(tiny, tmp_path / 'adapter')}:0.5")
    page.fill("#option-chat_format textarea", "chatml")
    press(actions, "Load")
    expect(status).to_contain_text("large draft: none · LoRA: adapter:0.5")
    press(rows.filter(has_text="tiny-F32"), "Load")
    expect(status.locator(".ready")).to_have_text("tiny-F32.gguf draft: none")
    press(actions, "Unload")
    expect(status).to_contain_text("No model is loaded")
    press(rows.filter(has_text="large"), "Load")
    expect(status).to_contain_text("LoRA: adapter:0.5")
    assert call(f"{server.url}/v1/models")[1]["data"][0]["max_model_len"] == 300


def test_a_quant_is_found_loaded_and_deleted(page, server, tiny):
    page.get_by_role("tab", name="Models").click()
    found, here = page.locator("#hub .model"), page.locator("#model-table .model", has_text="bee-GGUF")
    assert not server.hub.searches
    enter(page, "#hub", "bee")
    press(found, "Choose a quant")
    expect(found).to_have_text([re.compile("Q8_0"), re.compile("F32.*GB to download")])
    press(found.last, "Load")
    expect(page.locator("#status .ready b")).to_have_text("bee-GGUF:F32")
    press(here, "Delete")
    expect(page.locator("#alert")).to_contain_text("is loaded")
    enter(page, "#model", tiny)
    expect(page.locator("#status .ready b")).to_have_text(tiny.name)
    press(here, "Delete")
    answer_dialog(page)
    expect(here).to_have_count(0)
    assert not list((server.folder / "home").rglob("b-F32.gguf"))
