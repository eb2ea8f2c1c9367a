#!/usr/bin/env python3
"""Starts a server, sends it mixed requests from several clients, and prints its memory each minute.

Flags that this script does not know go to `specgui serve`.
"""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import gradio_client
import openai
from server import ready_server

from specgui.bench import prompts

KINDS = ("whole", "stream", "hang up", "samples", "raw", "long", "refused", "tokens", "gradio")


def client(url: str, seed: int, deadline: float, pause: float) -> Counter[str]:
    chance, done, asked = random.Random(seed), Counter[str](), prompts.read_chats(prompts.BUILT_IN)
    api: Any = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    page = gradio_client.Client(url, verbose=False, analytics_enabled=False)
    while time.monotonic() < deadline:
        kind, text = chance.choice(KINDS), f"{chance.random()} {chance.choice(asked)[0].text}"
        request = {"model": "", "max_tokens": chance.randint(1, 48), "temperature": chance.choice([0, 0.8])}
        chat = request | {"messages": [{"role": "user", "content": text[:60] * 12 if kind == "long" else text}]}
        if kind in ("stream", "hang up"):
            with api.chat.completions.create(**chat, stream=True) as chunks:
                list(zip(range(3 if kind == "hang up" else 99), chunks, strict=False))
        elif kind == "raw":
            api.completions.create(**request, prompt=text, logprobs=2, extra_body={"dry_multiplier": 1})
        elif kind == "refused":
            with suppress(openai.BadRequestError):
                api.chat.completions.create(**chat, n=99)
        elif kind == "tokens":
            api.post("/token/encode", body={"text": text * 20}, cast_to=object)
        elif kind == "gradio":
            page.predict(text, settings={"max_tokens": 16}, api_name="/chat")
        else:
            api.chat.completions.create(**chat, n=3 if kind == "samples" else 1)
        done[kind] += 1
        time.sleep(pause)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pause", type=float, default=1, help="seconds between a client's requests")
    arguments, flags = parser.parse_known_args()
    with ready_server(*flags) as (server, url, _), ThreadPoolExecutor(4) as threads:
        started = time.monotonic()
        clients = [threads.submit(client, url, n, started + 60 * arguments.minutes, arguments.pause) for n in range(4)]
        while wait(clients, 60).not_done:
            minute, memory = (time.monotonic() - started) / 60, server.memory_info()
            size = (memory.rss - getattr(memory, "shared", 0)) / 1e6  # the system drops mapped files as it likes
            print(f"Minute {minute:.0f}: {size:.1f} MB, {server.num_threads()} threads", flush=True)
        print("Requests:", dict(sum((done.result() for done in clients), Counter[str]())))


if __name__ == "__main__":
    main()
