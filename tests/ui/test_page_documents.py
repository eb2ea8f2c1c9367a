"""Long documents in Chromium."""

import re

import pytest
from browsing import press, recipes, say, settled, upload
from documents import with_scans
from playwright.sync_api import expect
from servers import Server
from tiny_models import save_llama

from benchmarks.handbook import write_pdf

pytestmark = pytest.mark.slow


def test_a_long_pdf_is_given_as_passages_and_then_whole(visit, tmp_path):
    pages = ["Boats leave early. " * 10] * 9
    pages[5] = "The keeper is <b>Ingrid</b>."
    file = with_scans(tmp_path / "<i>.pdf", write_pdf(tmp_path / "typed.pdf", pages), 2)
    model = save_llama(tmp_path / "model", max_position_embeddings=4096, num_hidden_layers=1)
    flags = "--model", model, "--draft", "none", "--context", 768, "--max-tokens", 4, "--threads", 1
    with Server(tmp_path, *flags) as server:
        page = visit(server)
        upload(page, "#attach", file)
        expect(page.locator(".chip")).to_contain_text(re.compile("<i>.pdf.*will get passages.*page 2 is a scan"))
        expect(page.locator("#files button", has_text="Read it all")).to_be_visible()
        say(page, "Who is the keeper?")
        reply = settled(page, 1)
        expect(reply.locator(".given")).to_contain_text(re.compile("<i>.pdf.*does not fit.*did not read the rest"))
        reply.locator(".given summary").click()
        expect(reply.get_by_text("page 7 The keeper is <b>Ingrid</b>.")).to_be_visible()

        press(reply, "Read it all")
        expect(page.locator("#chat .branches")).to_have_text("2 / 2")
        expect(settled(page, 1).locator(".given")).to_have_text(
            re.compile("^The model did not read the scanned page 2")
        )
        first, second = (recipe["figures"] for recipe in recipes(server))
        assert first["prompt_tokens"] < first["context"] == 768 < second["prompt_tokens"] < second["context"]
