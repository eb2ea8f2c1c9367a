"""Carries a view to its tab, around Gradio, for which each redraw costs tens of milliseconds.

The first event holds all of it, so a tab resumes by opening its feed again. Later ones hold what has changed.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import anyio

from specgui.serving.changes import Follower
from specgui.ui.elements import Parts
from specgui.ui.tab import Tab
from specgui.ui.view import View
from specgui.ui.visit import Visit

LOOK_SECONDS, LOADING_SECONDS = 1.0, 0.3  # between looks at what is not announced
PULSE_SECONDS = 5  # the browser takes a longer silence for a lost server
BURST_SECONDS = 0.02  # several samples arrive together, and one drawing serves them all


def difference(old: Parts, new: Parts) -> dict[str, Any]:
    """For each part that has changed: how many of its items stay, and those that follow."""
    changes = {}
    for name, items in new.items():
        if (before := old.get(name)) != items:
            kept = _common_start(before or (), items)
            changes[name] = [kept, *items[kept:]]
    return changes


async def follow(visit: Visit, tab: Tab, build: str) -> AsyncIterator[str]:
    """Server-sent events."""
    service, loop, woken = visit.service, asyncio.get_running_loop(), asyncio.Event()
    follower, view = Follower(visit.caller.names, lambda: loop.call_soon_threadsafe(woken.set)), View(visit, tab)
    shown: Parts = {}
    revision, unannounced, last_sent = 0, object(), 0.0

    def catch_up() -> dict[str, Any]:
        nonlocal shown, revision, unannounced
        if (state := view.unannounced()) == unannounced and not follower.is_stale:
            changes = difference(shown, progress := view.draw_progress())
            shown |= progress
            return changes
        follower.is_stale, revision, unannounced = False, service.changes.revision, state
        old, shown = shown, view.draw()
        return difference(old, shown) | dict.fromkeys(old.keys() - shown.keys())

    with service.changes.following(follower):
        while not service.changes.is_closed:
            for job in service.jobs.of(follower.visitors):
                job.watched = time.monotonic()
            woken.clear()
            before, changes = revision, await anyio.to_thread.run_sync(catch_up)
            if changes or revision != before or time.monotonic() - last_sent > PULSE_SECONDS:
                yield f"data: {json.dumps({'build': build, 'revision': revision, 'parts': changes})}\n\n"
                last_sent = time.monotonic()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(woken.wait(), LOADING_SECONDS if service.host.status.loading else LOOK_SECONDS)
            await asyncio.sleep(0 if follower.is_stale else BURST_SECONDS)


def _common_start(old: Sequence[str], new: Sequence[str]) -> int:
    return next((index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
