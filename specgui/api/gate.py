"""What every request passes first, Gradio's too: it learns who is calling, and refuses what nobody may ask."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import anyio
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specgui.api.transport import LARGEST_BODY, NOTICE_HEADER, refusal
from specgui.errors import ForbiddenError, SpecguiError, TooLargeError
from specgui.serving.access import Caller, is_loopback
from specgui.serving.service import Service
from specgui.store.attachments import LARGEST_FILE

LARGEST_CHAT, LARGEST_VISITORS_CHAT = 128 << 20, 32 << 20  # a client sends all of its pictures with each turn
LARGEST_ARCHIVE = 4 << 30  # an account's export is mostly pictures, which are not unpacked
PASS_COOKIE = "specgui-pass"
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
API_ROUTES, UPLOAD_ROUTE = ("/health", "/metrics", "/v1/*"), "/page/upload"
CHAT_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/v1/token/encode")


class Gate:
    def __init__(self, app: ASGIApp, service: Service, routes: Sequence[str] = ()) -> None:
        """Only the API's routes and these are let through, so one that a new Gradio adds is closed."""
        self._app, self._service, self._routes = app, service, (*API_ROUTES, *routes)
        self._for_other_origins = CORSMiddleware(
            self._admit,
            service.access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[NOTICE_HEADER, "Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        return await (self._for_other_origins if self._is_invited(Request(scope)) else self._admit)(
            scope, receive, send
        )

    def _is_invited(self, request: Request) -> bool:
        """A page of another origin gets the API, and not the routes behind which the owner's conversations lie."""
        is_api = any(fnmatchcase(request.scope["path"], route) for route in API_ROUTES)
        return is_api and request.headers.get("origin") in self._service.access.origins and self._is_our_host(request)

    def _is_our_host(self, request: Request) -> bool:
        """Against DNS rebinding."""
        try:
            name = urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname or ""
        except ValueError:
            return False
        return self._service.access.is_public or is_loopback(name) or name in self._service.access.hosts

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        # A login's cookie is sent with another site's requests too.
        is_cross_site = "origin" in request.headers and request.headers.get("sec-fetch-site", "").endswith("-site")
        access, cookies = self._service.access, {} if is_cross_site else request.cookies
        user = access.tickets.user_of(cookies.get(access.login_cookie, ""))
        # A proxy may add its hop as a header of its own, after one that the client wrote.
        headers = {**request.headers, "x-forwarded-for": ",".join(request.headers.getlist("x-forwarded-for"))}
        peer = request.client.host if request.client else ""
        caller = access.identify(headers, peer, user, cookies.get(PASS_COOKIE, ""))
        request.state.caller = caller
        try:
            limit = self._check(request, caller)
        except SpecguiError as error:
            await _drain(receive)
            return await refusal(error, scope["path"])(scope, receive, send)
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
        if not self._is_our_host(request):
            raise ForbiddenError(
                "This server answers only at localhost. For other names, use --allow-host or --public."
            )
        if not (self._service.access.is_public or _is_own_page(request) or self._is_invited(request)):
            raise ForbiddenError(
                "This server answers only its own page. To let another use the API, use --allow-origin."
            )
        is_proxied = any(name in request.headers for name in PROXY_HEADERS)
        if is_proxied and not (self._service.access.is_public or self._service.access.logins or caller.has_credentials):
            raise ForbiddenError("Behind a proxy, every caller would be the owner. Start the server with --public.")
        path = request.scope["path"].rstrip("/") or "/"
        if not any(fnmatchcase(path, route) for route in self._routes):
            raise ForbiddenError("This server does not serve that.")
        if request.method == "POST" and path in (UPLOAD_ROUTE, "/login", "/unlock"):
            self._service.allowance.count(caller)
        limit = largest_upload(caller) if path == UPLOAD_ROUTE else LARGEST_BODY
        if path in CHAT_ROUTES:
            limit = LARGEST_CHAT if caller.is_owner else LARGEST_VISITORS_CHAT
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise _too_large(limit)
        return limit


def largest_upload(caller: Caller) -> int:
    return LARGEST_ARCHIVE if caller.is_owner else LARGEST_FILE


async def _drain(receive: Receive) -> None:
    """A client that is cut off while it is sending never reads the refusal. So it may go on for a moment."""
    with anyio.move_on_after(1):
        while (await receive()).get("more_body"):
            pass


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"The request is larger than the limit of {limit >> 20} MB. Send less.")


def _is_own_page(request: Request) -> bool:
    """Or no page at all."""
    host = request.headers.get("host", "localhost")
    return request.headers.get("origin") in (None, f"http://{host}", f"https://{host}")
