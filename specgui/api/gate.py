"""What every request passes first, Gradio's too: it learns who is calling, and refuses what nobody may ask."""

from collections.abc import Awaitable, Callable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import anyio
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specgui.api.responses import refusal
from specgui.errors import ForbiddenError, SpecguiError, TooLargeError
from specgui.serving.access import Caller, is_loopback
from specgui.serving.service import Service
from specgui.store.attachments import LARGEST_FILE
from specgui.store.exchange import LARGEST_IMPORT

LARGEST_BODY = 8 << 20
FORM_OVERHEAD = 64 << 10
PASS_COOKIE = "specgui-pass"
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
API_ROUTES, UPLOAD_ROUTE = ("/health", "/metrics", "/v1/*"), "/gradio_api/upload"
LoggedIn = Callable[[Request], Awaitable[str | None]]


class Gate:
    def __init__(
        self, app: ASGIApp, service: Service, logged_in: LoggedIn | None = None, routes: Sequence[str] = ()
    ) -> None:
        """Only the API's routes and these are let through, so one that a new Gradio adds is closed."""
        self._app, self._service, self._logged_in, self._routes = app, service, logged_in, (*API_ROUTES, *routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        # A login's cookie is sent with another site's requests too.
        is_cross_site = "origin" in request.headers and request.headers.get("sec-fetch-site", "").endswith("-site")
        user = await self._logged_in(request) if self._logged_in and not is_cross_site else None
        # A proxy may add its hop as a header of its own, after one that the client wrote.
        headers = {**request.headers, "x-forwarded-for": ",".join(request.headers.getlist("x-forwarded-for"))}
        peer, page_pass = request.client.host if request.client else "", request.cookies.get(PASS_COOKIE, "")
        caller = self._service.access.identify(headers, peer, user, "" if is_cross_site else page_pass)
        request.state.caller = caller
        try:
            limit = self._check(request, caller)
        except SpecguiError as error:
            await _drain(receive)
            return await refusal(error)(scope, receive, send)
        size, is_refused = 0, False

        async def limited() -> Message:
            """For a body whose length was not declared. The app then sees a client that has left."""
            nonlocal size, is_refused
            message = await receive()
            size += len(message.get("body", b""))
            if size > limit and not is_refused:
                is_refused = True
                await refusal(_too_large(limit))(scope, receive, send)
            return {"type": "http.disconnect"} if is_refused else message

        async def unless_refused(message: Message) -> None:
            if not is_refused:
                await send(message)

        try:
            return await self._app(scope, limited, unless_refused)
        except Exception:
            if not is_refused:
                raise

    def _check(self, request: Request, caller: Caller) -> int:
        """Returns the most bytes that the body may have."""
        if not self._service.access.is_public and not _is_same_site(request):
            raise ForbiddenError("This server answers only its own page at localhost. For other names, use --public.")
        is_proxied = any(name in request.headers for name in PROXY_HEADERS)
        if is_proxied and not (self._service.access.is_public or self._service.access.logins or caller.has_credentials):
            raise ForbiddenError("Behind a proxy, every caller would be the owner. Start the server with --public.")
        path = request.scope["path"].rstrip("/") or "/"
        if not any(fnmatchcase(path, route) for route in self._routes):
            raise ForbiddenError("This server does not serve that.")
        if request.method == "POST" and path in (UPLOAD_ROUTE, "/login", "/unlock"):
            self._service.allowance.count(caller)
        limit = LARGEST_BODY
        if path == UPLOAD_ROUTE:
            limit = (2 * LARGEST_IMPORT if caller.is_owner else LARGEST_FILE) + FORM_OVERHEAD
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise _too_large(limit)
        return limit


async def _drain(receive: Receive) -> None:
    """A client that is cut off while it is sending never reads the refusal. So it may go on for a moment."""
    with anyio.move_on_after(1):
        while (await receive()).get("more_body"):
            pass


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"The request is larger than the limit of {limit >> 20} MB. Send less.")


def _is_same_site(request: Request) -> bool:
    """Host is checked against DNS rebinding, and Origin against other pages."""
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "") and (origin is None or urlsplit(origin).netloc == host)
    except ValueError:
        return False
