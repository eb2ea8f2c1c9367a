"""The routes. They are plain Starlette, and are mounted beside the page."""

import json
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from specgui.api.wire import Completion, Json, error_body, read_settings
from specgui.errors import InputError, NotReadyError, SpecguiError
from specgui.events import Event
from specgui.generator import Events
from specgui.host import ModelHost

LARGEST_BODY = 8 << 20


class TooLargeError(InputError):
    pass


def routes(host: ModelHost) -> list[Route]:
    async def health(request: Request) -> Response:
        status = host.status
        if host.current:
            return JSONResponse({"status": "ok"})
        state = {"status": "loading", "progress": status.fraction} if status.loading else {"status": "error"}
        return JSONResponse(state, 503)

    async def models(request: Request) -> Response:
        loaded = [host.current.model] if host.current else []
        entries = [{"id": name, "object": "model", "created": 0, "owned_by": "specgui"} for name in loaded]
        return JSONResponse({"object": "list", "data": entries})

    return [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/chat/completions", partial(_answer, host, True), methods=["POST"]),
        Route("/v1/completions", partial(_answer, host, False), methods=["POST"]),
    ]


async def _answer(host: ModelHost, is_chat: bool, request: Request) -> Response:
    cancel = threading.Event()
    try:
        body = await _read_body(request)
        settings, generator = read_settings(body, is_chat), host.generator()
        given = body.get("messages" if is_chat else "prompt")
        if not isinstance(given, list if is_chat else str):
            raise InputError("messages must be a list of messages." if is_chat else "prompt must be one string.")
        start = generator.chat if is_chat else generator.complete
        events = _awaited(await anyio.to_thread.run_sync(partial(start, given, settings, cancel=cancel)), cancel)  # type: ignore[arg-type]
        completion = Completion(generator.model, settings, is_chat)
        if body.get("stream"):
            options = body.get("stream_options")
            with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return _EventStream(_chunks(completion, events, with_usage), cancel, headers)
        async with aclosing(events):
            async for event in events:
                completion.add(event)
                if await request.is_disconnected():
                    raise ClientDisconnect
        return Response(json.dumps(completion.whole()), media_type="application/json")
    except ClientDisconnect:
        return Response(status_code=499)
    except SpecguiError as error:
        status, content = _refusal(error)
        return Response(json.dumps(content), status, media_type="application/json")


def _refusal(error: SpecguiError) -> tuple[int, Json]:
    if isinstance(error, InputError):
        return 413 if isinstance(error, TooLargeError) else 400, error_body(str(error), "invalid_request_error")
    return 503 if isinstance(error, NotReadyError) else 500, error_body(str(error), "server_error")


async def _read_body(request: Request) -> Json:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > LARGEST_BODY:
            raise TooLargeError(f"The request is larger than the limit of {LARGEST_BODY:,} bytes. Send less.")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise InputError("The request must be a JSON object.")
    return body


async def _awaited(events: Events, cancel: threading.Event) -> AsyncGenerator[Event, None]:
    # A thread of its own: requests that wait their turn must not use up the pool that the page needs.
    limiter = anyio.CapacityLimiter(1)
    try:
        while event := await anyio.to_thread.run_sync(next, events, None, abandon_on_cancel=True, limiter=limiter):
            yield event
    finally:
        cancel.set()


async def _chunks(completion: Completion, events: AsyncIterator[Event], with_usage: bool) -> AsyncIterator[str]:
    def line(content: Json) -> str:
        return f"data: {json.dumps(content)}\n\n"

    for opening in completion.opening_chunks():
        yield line(opening)
    try:
        async for event in events:
            completion.add(event)
            if chunk := completion.chunk(event):
                yield line(chunk)
        if with_usage:
            yield line(completion.usage_chunk())
    except SpecguiError as error:
        yield line(_refusal(error)[1])
    yield "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    """Stops the reply however the response ends: Starlette does not close an abandoned iterator."""

    def __init__(self, lines: AsyncIterator[str], cancel: threading.Event, headers: dict[str, str]) -> None:
        super().__init__(lines, media_type="text/event-stream", headers=headers)
        self._cancel = cancel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._cancel.set()
