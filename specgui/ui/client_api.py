"""The endpoint for `gradio_client`. It keeps nothing."""

import threading
from collections.abc import Iterator
from contextlib import closing

import gradio as gr

from specgui.errors import ForbiddenError, SpecguiError
from specgui.events import Text
from specgui.serving.service import Service
from specgui.settings import Settings

CHUNK_SECONDS = 0.3  # each costs Gradio tens of milliseconds


def add_client_api(service: Service) -> None:
    def chat(
        message: str,
        history: list[dict] | None = None,
        settings: dict | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> Iterator[str]:
        """Streams the reply to a message. `history` has earlier OpenAI-style messages; `settings` any of specgui's."""
        caller, cancel, text = request.state.caller, threading.Event(), ""
        try:
            if not caller.may_use_api:
                raise ForbiddenError("This server needs its API key, in the header x-api-key.")
            if not isinstance(history or [], list) or not isinstance(settings or {}, dict):
                raise SpecguiError("history must be a list of messages, and settings a mapping.")
            chosen = Settings.parse({"stream_interval": CHUNK_SECONDS} | (settings or {}) | {"n": 1})
            messages = [*(history or []), {"role": "user", "content": message}]
            with closing(service.generate(caller, messages, chosen, cancel)) as events:
                for event in events:
                    text += event.text if isinstance(event, Text) else ""
                    yield text
        except SpecguiError as error:
            raise gr.Error(str(error), print_exception=False) from None
        finally:
            cancel.set()

    gr.api(chat, api_name="chat", concurrency_limit=None)
