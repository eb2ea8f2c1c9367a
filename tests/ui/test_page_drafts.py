"""Each kind of draft on the page, in Chromium."""

import pytest
from browsing import REPLIES, enter, press, say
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
        for draft, kind, can_run_alone in ((head, "EAGLE-3 head", False), (stranger, "another tokenizer", True)):
            enter(page, "#draft", draft)
            expect(page.locator("#draft .help")).to_contain_text(kind)
            press(page.locator(REPLIES), "Race")
            expect(page.locator(".verdict")).to_contain_text("The texts are identical.")
            expect(page.get_by_role("button", name="Race the draft alone")).to_have_count(int(can_run_alone))
            if can_run_alone:
                press(page, "Race the draft alone")
            expect(page.locator(".lane")).to_have_count(2 + can_run_alone)
            press(page.locator(".race"), "Close")
