"""Pictures in Chromium."""

import re

import pytest
from browsing import MESSAGE, enter, press, reload, say, send, upload
from picture_files import KINDS, flag, saved
from playwright.sync_api import expect
from servers import Server, status_of

from specgui.text.picture_files import decode_picture

pytestmark = pytest.mark.slow

# As a browser's "Copy image" leaves the clipboard.
PASTE = """(box, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png"));
    clipboardData.setData("text/html", "<img>");
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


def test_pictures_wait_for_a_model_that_sees_and_then_open(visit, tiny, seer, tmp_path):
    (file := tmp_path / '<i>".heic').write_bytes(KINDS["HEIC"]())
    picture = decode_picture(file.read_bytes(), "a")
    with Server(tmp_path, "--model", tiny, "--draft", "none", "--max-tokens", 4, "--threads", 1) as server:
        page = visit(server)
        upload(page, "#attach", file)
        expect(page.locator(".blind")).to_contain_text(re.compile("cannot see pictures.*Load SmolVLM"))
        send(page, "What?")
        expect(page.locator("#alert")).to_contain_text("cannot see pictures")
        expect(page.locator(MESSAGE)).to_have_value("What?")

        enter(page, "#model", seer.model)
        expect(page.locator(".chip")).to_have_text(f"{file.name} · {seer.picture_tokens(picture)} tokens")
        expect(page.locator(".blind")).to_have_count(0)
        page.locator(MESSAGE).evaluate(PASTE, list(saved(flag().resize((900, 300)), "PNG")))
        say(page, "What?")
        reload(page)
        for thumbnail, width in zip(page.locator(".gallery img").all(), (96, 480), strict=True):
            expect(thumbnail).to_have_js_property("naturalWidth", width)
        press(page.locator(".gallery"), "Open image.png")
        expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 900)
        page.keyboard.press("Escape")
        expect(page.locator("dialog")).to_have_count(0)
        assert status_of(f"{server.url}/page/picture?digest={picture.digest}") == 403  # as another site's <img> asks
