#!/usr/bin/env python3
"""Measures what the page costs, in Chromium on this machine.

1. A reply's speed through the page, against the generator alone (through the API, unstreamed).
2. Streaming one recorded reply, with no model running: into a 200-turn conversation, and onto the end of a long reply,
   each against a new conversation.
3. Listing and searching 5,000 conversations.
"""

import json
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import psutil
from playwright.sync_api import Browser, Page, sync_playwright
from server import fetch, ready_server

from specgui.bench import prompts, runs
from specgui.store.conversations import Conversations
from specgui.store.records import Conversation, StoredMessage
from specgui.ui.chat import FEED_SECONDS, LENS_ALTERNATIVES

SETTINGS = {"temperature": 0, "max_tokens": 192, "cache_prompt": False}
FLAGS = ("--temperature=0", "--max-tokens=192", "--no-cache-prompt")
AT_LENGTH, COPIES = "Again, at length.", 30


def answer(url: str, chat: prompts.Chat, **changes: Any) -> bytes:
    return fetch(f"{url}/v1/chat/completions", {"messages": [chat[0].to_openai()]} | SETTINGS | changes)


@contextmanager
def replaying(models: bytes, stream: bytes, text: str, costs: list[float]) -> Iterator[str]:
    """The URL of a stand-in for a server, which gives this reply to any request.

    AT_LENGTH gets many copies of `text` before it. `costs` gains the CPU time that was used while the reply streamed.
    """
    start = {"choices": [{"index": 0, "delta": {"content": f"{text}\n\n" * COPIES}}]}

    class Replay(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n" + models)

        def do_POST(self) -> None:
            asked = self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            if AT_LENGTH.encode() in asked:
                self.wfile.write(f"data: {json.dumps(start)}\n\n".encode())
                time.sleep(3)
            busy = busy_seconds()
            for event in stream.split(b"\n\n"):
                time.sleep(FEED_SECONDS if b'"origin"' in event else 0)
                self.wfile.write(event + b"\n\n")
            costs.append(busy_seconds() - busy)

    with HTTPServer(("127.0.0.1", 0), Replay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def visit(browser: Browser, url: str) -> Page:
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.goto(url)
    page.wait_for_selector("#status .ready")
    return page


def send(page: Page, text: str) -> None:
    """Returns when the reply is on the page. It waits on changes, since polling would itself take CPU time."""
    page.fill("#message textarea", text)
    page.evaluate(
        """() => new Promise((done) => {
            const history = document.querySelector('#history');
            const latest = () => [...history.querySelectorAll('article:has(.figures)')].pop()?.dataset.key;
            const before = latest();
            new MutationObserver((_, observer) => {
                if (latest() && latest() !== before) done(observer.disconnect());
            }).observe(history, {childList: true, subtree: true, attributes: true});
            setTimeout(() => document.querySelector('#send').click(), 50);
        })"""
    )


def show(page: Page, title: str | None) -> None:
    page.click(f"#conversations a:text-is('{title}')" if title else "#new-chat")
    page.wait_for_timeout(1500)


def made_up(title: str, turns: int, answer: str) -> tuple[Conversation, list[StoredMessage]]:
    messages: list[StoredMessage] = []
    for turn in range(turns):
        messages.append(
            StoredMessage(role="user", content=f"Question {turn}?", parent=messages[-1].id if messages else None)
        )
        messages.append(StoredMessage(role="assistant", content=f"{answer} ({turn})", parent=messages[-1].id))
    return Conversation(title=title, current=messages[-1].id), messages


def busy_seconds() -> float:
    """CPU time of the server and the browser together."""
    return sum(
        sum(process.cpu_times()[:2]) for process in (psutil.Process(), *psutil.Process().children(recursive=True))
    )


def measure_speed(page: Page, url: str, store: Conversations) -> None:
    alone, shown = [], []
    send(page, runs.BURN_IN[0].text)
    show(page, None)
    for chat in prompts.read_chats(prompts.BUILT_IN):
        stats = json.loads(answer(url, chat))["stats"]
        alone.append((stats["completion_tokens"] - 1) / stats["tokens_per_second"])
        send(page, chat[0].text)
        conversation = store.get(store.listing()[0][0])
        assert conversation and conversation.current
        recipe = store.messages([conversation.current])[0].recipe
        assert recipe and recipe.figures
        shown.append((recipe.figures.completion_tokens - 1) / recipe.figures.tokens_per_second)
        show(page, None)
    print(f"Speed through the page, over the generator's alone: {sum(alone) / sum(shown):.2f}×")


def measure_long_chat(page: Page) -> None:
    costs: dict[str | None, list[tuple[float, float]]] = {None: [], "Long": []}
    for title in [None, "Long"] * 3:
        show(page, title)
        started, busy = time.perf_counter(), busy_seconds()
        send(page, "Again, please.")
        elapsed = time.perf_counter() - started
        page.wait_for_timeout(500)
        costs[title].append((elapsed, busy_seconds() - busy))
    for index, name in enumerate(("elapsed", "CPU")):
        new, long = (statistics.median(cost[index] for cost in costs[title]) for title in costs)
        print(f"Streaming into 200 turns, over a new chat, in {name} time: {long / new:.2f}×")


def measure_long_reply(page: Page, costs: list[float]) -> None:
    costs.clear()
    for text in ["Again, please.", AT_LENGTH] * 3:
        show(page, None)
        send(page, text)
    short, long = (statistics.median(costs[first::2]) for first in (0, 1))
    print(f"Updates to a reply {COPIES} times as long, in CPU time: {long / short:.2f}×")


def measure_list(store: Conversations) -> None:
    store.create(made_up(f"Chat {number}", 3, "An answer of ordinary length. " * 30) for number in range(5000))
    for doing, words in (("Listing", ""), ("Searching all the text of", "found nowhere")):
        started = time.perf_counter()
        store.listing(words)
        print(f"{doing} 5,000 conversations: {1e3 * (time.perf_counter() - started):.1f} ms")


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        chat = prompts.read_chats(prompts.BUILT_IN)[3]
        with ready_server(*FLAGS) as (_, url, folder), visit(browser, url) as page:
            measure_speed(page, url, Conversations(folder))
            detail = {"stream_interval": FEED_SECONDS, "top_logprobs": LENS_ALTERNATIVES, "token_details": True}
            recorded = fetch(f"{url}/v1/models"), answer(url, chat, max_tokens=400, stream=True, **detail)
            text = json.loads(answer(url, chat, max_tokens=400))["choices"][0]["message"]["content"]
        costs: list[float] = []
        with replaying(*recorded, text, costs) as remote, ready_server("--remote", remote) as (_, url, folder):
            (store := Conversations(folder)).create([made_up("Long", 200, text)])
            measure_long_chat(page := visit(browser, url))
            measure_long_reply(page, costs)
            measure_list(store)


if __name__ == "__main__":
    main()
