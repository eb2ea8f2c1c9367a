"""All that relies on parts of Gradio that it does not document. So its minor version is pinned, and whoever raises
the pin reads this file against the new source."""

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.route_utils import CustomCORSMiddleware
from gradio_client.utils import is_file_obj, traverse
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

# Gradio calls this on itself as it starts.
STARTING_ROUTE = "/gradio_api/startup-events"
# Those of its routes that the page and its clients use. With the rest closed, no file on this machine can be served.
OPEN_ROUTES = f"""/ /config /theme.css /favicon.ico /manifest.json /robots.txt /assets/* /static/* /svelte/*
    /gradio_api/info /gradio_api/openapi.json /gradio_api/app_id /gradio_api/cancel /gradio_api/reset
    /gradio_api/queue/* /gradio_api/heartbeat/* /gradio_api/call/* /gradio_api/run/* /gradio_api/api/*
    {STARTING_ROUTE}""".split()


class Page(gr.Blocks):
    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *others: Any, **options: Any) -> Any:
        """Gradio would download any URL that a request gives as a file, whatever its size."""
        traverse(inputs, _refuse_file, is_file_obj)
        return await super().preprocess_data(block_fn, inputs, *others, **options)

    @property
    def layout_in_brief(self) -> str:
        """The browser and the server name components and events by number."""
        return repr([(key, type(block).__name__, block.elem_id) for key, block in self.blocks.items()])

    def calm_queue(self) -> None:
        """Left alone, it polls a thousand times a second, which stalls the kernels' threads.

        It also keeps a record of each event for a monitoring page that is closed here, and sums them up after each.
        """
        self._queue.sleep_when_free, self._queue.progress_update_sleep_when_free = 0.025, 0.25
        self._queue.ANALYTICS_MAX_EVENTS = 0

    def leave_origins_to_gate(self, is_ours: Callable[[Request], bool]) -> None:
        """After launching. Gradio answers a browser's preflight before the gate sees it, by rules of its own."""
        outer: Any = self.app.middleware_stack
        while not isinstance(theirs := outer.app, CustomCORSMiddleware):
            outer = theirs

        async def choose(scope: Scope, receive: Receive, send: Send) -> None:
            await (theirs.app if scope["type"] == "http" and is_ours(Request(scope)) else theirs)(scope, receive, send)

        outer.app = choose

    def serve_own_scripts(self) -> None:
        """After launching. A share link stays open, but the page's scripts do not come from Gradio's CDN."""
        self.share = False


def _refuse_file(file: dict[str, Any]) -> None:
    raise gr.Error("No file can be named here. Send its text.", print_exception=False)


def sent_with(event: gr.EventData) -> dict[str, Any]:
    return event._data if isinstance(event._data, dict) else {}


def katex_files() -> list[str]:
    """The script and the style sheet of the KaTeX that comes with Gradio, as this server serves them."""
    assets = Path(gr.__file__).parent / "templates/frontend/assets"
    return [f"assets/{next(assets.glob(f'katex-*.{kind}')).name}" for kind in ("js", "css")]


def ignore_dropped_loops() -> None:
    """Gradio makes event loops and drops them unclosed. Collecting one can print a traceback that means nothing."""
    usual = sys.unraisablehook
    sys.unraisablehook = lambda fault: None if fault.object is asyncio.BaseEventLoop.__del__ else usual(fault)
