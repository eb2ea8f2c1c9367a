"""Reading requests and writing responses, refusals and event streams."""

import json
from collections.abc import AsyncIterator, Callable

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from specgui.api.wire import Json
from specgui.errors import (
    BusyError,
    ContextError,
    ForbiddenError,
    InputError,
    NotReadyError,
    OverLimitError,
    SpecguiError,
    TooLargeError,
)


class KeyNeededError(InputError):
    pass


class NotFoundError(InputError):
    pass


REFUSALS: dict[type[SpecguiError], tuple[int, str, str | None]] = {  # the most specific first
    KeyNeededError: (401, "invalid_request_error", "invalid_api_key"),
    ForbiddenError: (403, "permission_error", None),
    NotFoundError: (404, "invalid_request_error", "not_found"),
    TooLargeError: (413, "invalid_request_error", "request_too_large"),
    OverLimitError: (422, "invalid_request_error", "over_limit"),
    ContextError: (400, "invalid_request_error", "context_length_exceeded"),
    InputError: (400, "invalid_request_error", None),
    BusyError: (429, "rate_limit_error", "rate_limit_exceeded"),
    NotReadyError: (503, "server_error", None),
    SpecguiError: (500, "server_error", None),
}


def describe_error(error: SpecguiError) -> tuple[int, Json]:
    status, kind, code = next(entry for cause, entry in REFUSALS.items() if isinstance(error, cause))
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def refusal(error: SpecguiError) -> Response:
    status, content = describe_error(error)
    return as_json(content, status, {"Retry-After": "5"} if status == 429 else None)


def as_json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # In ASCII, since a message may quote half a surrogate pair.
    return Response(json.dumps(content), status, headers, media_type="application/json")


async def read_body(request: Request) -> Json:
    try:
        body = json.loads(await request.body() or b"{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise InputError("The request must be a JSON object.")
    return body


def switch(body: Json, name: str, default: bool) -> bool:
    if not isinstance(value := default if body.get(name) is None else body[name], bool):
        raise InputError(f"{name} must be true or false.")
    return value


class EventStream(StreamingResponse):
    """Calls `on_end` however the response ends: Starlette does not close an abandoned iterator."""

    def __init__(self, contents: AsyncIterator[Json], on_end: Callable[[], None] = lambda: None) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_lines(contents), media_type="text/event-stream", headers=headers)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()


async def _lines(contents: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for content in contents:
            yield f"data: {json.dumps(content)}\n\n"
    except SpecguiError as error:
        yield f"data: {json.dumps(describe_error(error)[1])}\n\n"
    yield "data: [DONE]\n\n"
