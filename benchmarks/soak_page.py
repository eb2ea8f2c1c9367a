"""A browser for soak.py. It begins a chat, and then starts one more of the page's jobs."""

import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, sync_playwright
from soak_api import picture

KINDS = ("regenerate", "continue", "race", "stop", "reload", "notebook", "delete")
PATIENCE_MS = 300_000  # a reply may wait behind all the other clients'
QUIET = "body[data-settled]:not([data-busy], [data-writing])"


class PageClient:
    def __init__(self, page: Page, chance: random.Random, sees: bool, has_tools: bool) -> None:
        kinds = KINDS + ("picture",) * sees + ("tool",) * has_tools
        self.kinds = tuple(f"page: {kind}" for kind in kinds)
        self.calls_allowed = 0
        self._page, self._chance = page, chance

    def do(self, kind: str) -> None:
        page, kind = self._page, kind.removeprefix("page: ")
        if kind == "notebook":
            self._continue_text()
        else:
            self._send(kind)
            if kind == "stop":
                page.press("#message textarea", "Escape")
            elif kind == "reload":
                page.reload()
            page.wait_for_selector(QUIET)
            self.calls_allowed += self._press("allow")
            if kind in ("regenerate", "continue"):
                self._press(kind)
            elif kind == "race" and self._press(kind):
                assert "The texts are identical." in (verdict := page.text_content(".verdict") or ""), verdict
            elif kind == "delete":
                page.locator("#conversations .entry:has([aria-current]) [data-action=delete]").dispatch_event("click")
        assert not (faults := page.locator(".alert:visible, .toast.fault:visible").all_inner_texts()), faults

    def _send(self, kind: str) -> None:
        page = self._page
        page.click("#new-chat")
        page.wait_for_selector("#chat article", state="detached")
        if (folded := page.locator(".sidebar button.label-wrap:not(.open)", has_text="Tools")).count():
            folded.click()
        page.fill("#setting-tool_choice :is(input, textarea)", "required" if kind == "tool" else "auto")
        if kind == "picture":
            with page.expect_file_chooser() as chooser:
                page.click("#attach")
            chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": picture(self._chance)})
        page.fill("#message textarea", f"What is the weather in Paris, on day {self._chance.randrange(1000)}?")
        page.press("#message textarea", "Enter")
        page.wait_for_selector("#chat article.assistant")

    def _press(self, action: str) -> bool:
        """Whether the chat offered it."""
        if not (buttons := self._page.locator(f"#chat [data-action={action}]")).count():
            return False
        buttons.last.click()
        self._page.wait_for_timeout(200)
        self._page.wait_for_selector(QUIET)
        return True

    def _continue_text(self) -> None:
        page = self._page
        page.get_by_role("tab", name="Notebook").click()
        page.fill("#notebook textarea", f"{self._chance.randrange(1000)}, ")
        page.click("#notebook-go")
        page.wait_for_timeout(200)
        page.wait_for_selector(QUIET)
        page.get_by_role("tab", name="Chat").click()


@contextmanager
def page_client(url: str, chance: random.Random, sees: bool, has_tools: bool) -> Iterator[PageClient]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        page.goto(url)
        page.wait_for_selector("#status .ready")
        yield PageClient(page, chance, sees, has_tools)
