"""Each kind of draft on the page, in Chromium."""

import pytest
from browsing import say
from draft_heads import Eagle
from playwright.sync_api import expect
from servers import Server
from tiny_models import copy_with, save_tokenizer

pytestmark = pytest.mark.slow


def test_the_selector_names_each_kind_of_draft_and_the_race_runs_with_it(visit, tiny, tmp_path):
    head = Eagle(tiny, eagle_aux_hidden_state_layer_ids=[0, 1]).save(tmp_path / "eagle")
    save_tokenizer(stranger := copy_with(tiny, tmp_path / "stranger"), corpus="quite other words were seen here " * 3)
    with Server(tmp_path, "--model", tiny, "--max-tokens", 16, "--draft-tokens", 3, "--threads", 1) as server:
        page = visit(server)
        expect(page.locator("#draft")).to_contain_text("lookup alone")
        say(page, "Hello")
        page.check("#race-draft input")
        for draft, kind, runs in ((head, "EAGLE-3 head", 2), (stranger, "another tokenizer", 3)):
            page.fill("#draft input", str(draft))
            page.press("#draft input", "Enter")
            expect(page.locator("#draft")).to_contain_text(kind, timeout=30_000)
            page.click("#race")
            expect(page.locator(".lane")).to_have_count(runs, timeout=30_000)
            expect(page.locator(".verdict")).to_contain_text("The texts are identical.")
            assert ("cannot write by itself" in page.text_content(".verdict")) == (draft == head)
