#!/usr/bin/env python3
"""Starts a server, keeps it busy from API clients and a browser, and prints its memory each minute.

It fails if a request does, if a slot stays in use, or if a reply is not the same when it is made again, alone and with
no speculation. Flags that this script does not know go to `specgui serve`. Pictures are sent if the model sees, and the
browser allows tool calls if there is an `--mcp` server.
"""

import argparse
import json
import random
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event

import psutil
from server import fetch, ready_server
from soak_api import ApiClient
from soak_page import PageClient, page_client

FOR_THE_PAGE = "--max-tokens=48", "--no-parallel-tool-calls"
REPLAYED = 40
IDLE = "specgui_replies_in_progress 0.0", "specgui_cache_slots_used 0.0"


def keep_busy(client: ApiClient | PageClient, seed: int, pause: float, over: Event) -> Counter[str]:
    chance, done = random.Random(f"kinds {seed}"), Counter[str]()
    while not over.wait(pause):
        client.do(kind := chance.choice(client.kinds))
        done[kind] += 1
    return done


def browse(url: str, sees: bool, has_tools: bool, pause: float, over: Event) -> Counter[str]:
    """Playwright must be used in the thread that started it."""
    with page_client(url, random.Random("page"), sees, has_tools) as client:
        return keep_busy(client, -1, pause, over) + Counter({"page: calls allowed": client.calls_allowed})


def print_memory(when: str, server: psutil.Process) -> None:
    memory = server.memory_info()
    size = (memory.rss - getattr(memory, "shared", 0)) / 1e6  # the system drops mapped files as it likes
    print(f"{when}: {size:.1f} MB, {server.num_threads()} threads", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--clients", type=int, default=4, help="of the API, beside the browser")
    parser.add_argument("--pause", type=float, default=1, help="seconds between a client's requests")
    (arguments, flags), over = parser.parse_known_args(), Event()
    has_tools = any(flag.partition("=")[0] == "--mcp" for flag in flags)
    with ready_server(*FOR_THE_PAGE, *flags) as (server, url, _), ThreadPoolExecutor(arguments.clients + 1) as pool:
        sees = "image" in json.loads(fetch(f"{url}/v1/models"))["data"][0]["input_modalities"]
        clients = [ApiClient(url, random.Random(seed), sees) for seed in range(arguments.clients)]
        work = [pool.submit(keep_busy, client, seed, arguments.pause, over) for seed, client in enumerate(clients)]
        work.append(pool.submit(browse, url, sees, has_tools, arguments.pause, over))
        try:
            for minute in range(1, arguments.minutes + 1):
                for failed in wait(work, 60, FIRST_EXCEPTION).done:
                    failed.result()
                print_memory(f"Minute {minute}", server)
        finally:
            over.set()
        print("Requests:", dict(sum((each.result() for each in work), Counter[str]())))
        answered = [each for client in clients for each in client.answered]
        for request, replies in (replayed := random.Random(0).sample(answered, min(REPLAYED, len(answered)))):
            assert clients[0].is_same_alone(request, replies), f"this reply differed under load: {request}"
        print(f"Made again alone: {len(replayed)} replies, all the same")
        assert set(IDLE) <= set(fetch(f"{url}/metrics").decode().splitlines()), "a reply still holds slots"
        print_memory("At rest", server)


if __name__ == "__main__":
    main()
