"""Carries a growing reply to its tab, around Gradio, for which each redraw costs tens of milliseconds."""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


class Feed:
    """Only the latest HTML is kept, so a slow reader skips redraws. Its name is the key to it."""

    def __init__(self) -> None:
        self.name = secrets.token_urlsafe(24)
        self._html: str | None = ""  # None once it has ended
        self._wake: Callable[[], object] | None = None

    @property
    def is_followed(self) -> bool:
        return self._wake is not None

    def holding(self, html: str) -> str:
        """For Gradio to draw. page.js then follows the feed."""
        return f'<div data-feed="{self.name}">{html}</div>'

    def publish(self, html: str | None) -> None:
        self._html = html
        if wake := self._wake:
            with suppress(RuntimeError):  # the server's loop has closed
                wake()

    async def changes(self) -> AsyncIterator[str]:
        """Server-sent events: how much of the last HTML to keep, in JavaScript's units, and what follows."""
        loop, changed, sent = asyncio.get_running_loop(), asyncio.Event(), ""
        self._wake = lambda: loop.call_soon_threadsafe(changed.set)
        try:
            while (html := self._html) is not None:
                if html != sent:
                    kept, sent = os.path.commonprefix([sent, html]), html
                    units = len(kept.encode("utf-16-le", "surrogatepass")) // 2
                    yield f"data: {json.dumps([units, html[len(kept) :]])}\n\n"
                await changed.wait()
                changed.clear()
        finally:
            self._wake = None


class Feeds:
    def __init__(self) -> None:
        self._open: dict[str, Feed] = {}
        self.route = Route("/page/feeds/{name}", self._follow)

    @contextmanager
    def opening(self) -> Iterator[Feed]:
        feed = Feed()
        self._open[feed.name] = feed
        try:
            yield feed
        finally:
            self._open.pop(feed.name, None)
            feed.publish(None)

    async def _follow(self, request: Request) -> Response:
        if not (feed := self._open.pop(request.path_params["name"], None)):  # it has ended, or has its reader
            return Response(status_code=204)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(feed.changes(), media_type="text/event-stream", headers=headers)
