#!/usr/bin/env python3
"""Measures what the page costs, in Chromium on this machine.

1. A reply's speed through the page, against the generator alone (as `specgui generate` runs it).
2. Streaming one recorded reply into a 200-turn conversation, against a new one, with no model running.
3. Listing and searching 5,000 conversations.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from launching import free_port
from playwright.sync_api import Page, sync_playwright

from specgui import Finished, Generator, Settings
from specgui.bench import prompts, runs
from specgui.serving.host import ModelHost
from specgui.serving.service import Service
from specgui.settings import ModelOptions, ServerOptions
from specgui.store.conversations import Conversations
from specgui.store.records import Conversation, Message
from specgui.ui.chat import FEED_SECONDS
from specgui.ui.launch import launch

SETTINGS = Settings(temperature=0, max_tokens=192, cache_prompt=False)


def send(page: Page, text: str) -> None:
    """Returns when the reply is on the page. It waits on changes, since polling would itself take CPU time."""
    page.fill("#message textarea", text)
    page.evaluate(
        """() => new Promise((done) => {
            const history = document.querySelector('#history');
            const latest = () => [...history.querySelectorAll('article:has(.figures)')].pop()?.dataset.id;
            const before = latest();
            new MutationObserver((_, observer) => {
                if (latest() && latest() !== before) done(observer.disconnect());
            }).observe(history, {childList: true, subtree: true, attributes: true});
            setTimeout(() => document.querySelector('#send').click(), 50);
        })"""
    )


def show(page: Page, title: str | None) -> None:
    page.click(f"#conversations button:text-is('{title}')" if title else "#new-chat")
    page.wait_for_timeout(1500)


def made_up(title: str, turns: int, answer: str) -> tuple[Conversation, list[Message]]:
    messages: list[Message] = []
    for turn in range(turns):
        messages.append(Message(role="user", content=f"Question {turn}?", parent=messages[-1].id if messages else None))
        messages.append(Message(role="assistant", content=f"{answer} ({turn})", parent=messages[-1].id))
    return Conversation(title=title, current=messages[-1].id), messages


def busy_seconds() -> float:
    """CPU time of the server and the browser together."""
    return sum(
        sum(process.cpu_times()[:2]) for process in (psutil.Process(), *psutil.Process().children(recursive=True))
    )


def measure_speed(page: Page, host: ModelHost, store: Conversations) -> None:
    alone, shown, generator = [], [], host.generator()
    assert isinstance(generator, Generator)
    for chat in prompts.read_chats(prompts.BUILT_IN):
        alone.append(runs.timed(generator, chat, SETTINGS).decode_seconds)
        send(page, chat[0]["content"])
        conversation = store.get(store.listing()[0][0])
        assert conversation and conversation.current
        recipe = store.messages([conversation.current])[0].recipe
        assert recipe and recipe.figures
        shown.append((recipe.figures.completion_tokens - 1) / recipe.figures.tokens_per_second)
        show(page, None)
    print(f"Through the page: {sum(alone) / sum(shown):.3f}x the generator's speed", flush=True)


def measure_long_chat(page: Page, host: ModelHost, store: Conversations) -> None:
    chat, generator = prompts.read_chats(prompts.BUILT_IN)[3], host.generator()
    recorded = list(
        generator.chat(chat, SETTINGS.changed(max_tokens=400, stream_interval=FEED_SECONDS, top_logprobs=3))
    )

    def replay(*_: Any, **__: Any) -> Iterator[Any]:
        for event in recorded:
            time.sleep(0 if isinstance(event, Finished) else FEED_SECONDS)
            yield event

    vars(generator)["chat"] = replay
    store.create([made_up("Long", 200, "".join(getattr(event, "text", "") for event in recorded))])
    page.reload()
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
        print(f"200 turns against none, {name} time: {long / new:.2f}x ({long:.2f} s against {new:.2f} s)", flush=True)


def measure_list(store: Conversations) -> None:
    store.create(made_up(f"Chat {number}", 3, "An answer of ordinary length. " * 30) for number in range(5000))
    for words in ("", "found nowhere"):
        started = time.perf_counter()
        store.listing(words)
        print(f"Listing 5,000 conversations, searching for {words!r}: {1e3 * (time.perf_counter() - started):.1f} ms")


def main() -> None:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        host = ModelHost(ModelOptions())
        launch(Service(host, ServerOptions(port=port, data_dir=folder)), SETTINGS)
        host.start_loading(host.options).join()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, store = browser.new_page(viewport={"width": 1440, "height": 900}), Conversations(Path(folder))
        page.goto(f"http://127.0.0.1:{port}")
        page.wait_for_selector("#status .ready")
        send(page, runs.BURN_IN[0]["content"])
        show(page, None)
        measure_speed(page, host, store)
        measure_long_chat(page, host, store)
        measure_list(store)


if __name__ == "__main__":
    main()
