"""Reading requests and writing responses, refusals and event streams."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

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
from specgui.events import Event
from specgui.shapes import Json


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


ANTHROPIC_KINDS = {  # by status
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    422: "invalid_request_error",
    429: "rate_limit_error",
}
NOTICE_HEADER = "X-Specgui-Notice"
LARGEST_BODY = 8 << 20  # apart from pictures
# A data URL, or Anthropic's `data`. One long string costs little to parse, unlike as many bytes of small values.
PICTURE = re.compile(rb'"data(?::|"\s{0,8}:\s{0,8}")[^"]{1000,}')


class Answer(ABC):
    """Builds the response to one request from its events: chunk by chunk, and whole."""

    @abstractmethod
    def add(self, event: Event) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening_chunks(self) -> list[Json]: ...

    @abstractmethod
    def chunks(self, event: Event) -> list[Json]:
        """For an event that has just been added."""

    @abstractmethod
    def closing_chunks(self) -> list[Json]: ...

    def failure_chunks(self, error: SpecguiError) -> list[Json]:
        return [describe_error(error)[1]]


def describe_error(error: SpecguiError) -> tuple[int, Json]:
    status, kind, code = next(entry for cause, entry in REFUSALS.items() if isinstance(error, cause))
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def as_anthropic_error(error: SpecguiError) -> Json:
    kind = ANTHROPIC_KINDS.get(describe_error(error)[0], "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def notice_headers(notices: Sequence[str]) -> dict[str, str]:
    """Notices are ASCII, with the user's text escaped."""
    return {NOTICE_HEADER: " ".join(notices)} if notices else {}


def refusal(error: SpecguiError, path: str = "") -> Response:
    status, content = describe_error(error)
    content = as_anthropic_error(error) if path.startswith("/v1/messages") else content
    return as_json(content, status, {"Retry-After": "5"} if status == 429 else None)


def as_json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # In ASCII, since a message may quote half a surrogate pair.
    return Response(json.dumps(content), status, headers, media_type="application/json")


async def read_body(request: Request) -> Json:
    data = await request.body()
    if len(data) > LARGEST_BODY and len(PICTURE.sub(b"", data)) > LARGEST_BODY:
        raise TooLargeError(
            f"Apart from pictures, the request is past the limit of {LARGEST_BODY >> 20} MB. Send less."
        )
    try:
        body = json.loads(data or b"{}")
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

    def __init__(
        self, contents: AsyncIterator[Json], on_end: Callable[[], None] = lambda: None, is_typed: bool = False
    ) -> None:
        """If it `is_typed`, each event is named by its content's `type`, and nothing marks the end."""
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_lines(contents, is_typed), media_type="text/event-stream", headers=headers)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()


async def _lines(contents: AsyncIterator[Json], is_typed: bool) -> AsyncIterator[str]:
    try:
        async for content in contents:
            yield (f"event: {content['type']}\n" if is_typed else "") + f"data: {json.dumps(content)}\n\n"
    except SpecguiError as error:
        yield f"data: {json.dumps(describe_error(error)[1])}\n\n"
    if not is_typed:
        yield "data: [DONE]\n\n"
