"""The ways in and out of the page that Gradio's login lacks: the API key as a lock, and a whole signing out."""

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specgui.api.gate import PASS_COOKIE
from specgui.api.transport import KeyNeededError, refusal
from specgui.serving.access import Access
from specgui.system.files import shipped_folder
from specgui.ui.gradio_internals import STARTING_ROUTE

OPEN_PATHS = ("/health", "/metrics", STARTING_ROUTE)  # the API checks the key for itself
NO_STORE = {"Cache-Control": "no-store"}


class Doors:
    """It stands behind the gate, which has named the caller."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._unlock, self._signed_out = (
            (shipped_folder("assets") / name).read_text("utf-8") for name in ("unlock.html", "signed-out.html")
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        if path == "/logout":
            return await self._sign_out(request, send)
        if not self._access.key_locks_page or path in OPEN_PATHS or path.startswith("/v1/"):
            return await self._app(scope, receive, send)
        if path == "/unlock" and request.method == "POST":
            response = await self._let_in(request)
        elif request.state.caller.has_credentials:
            return await self._app(scope, receive, send)
        elif path == "/":
            response = HTMLResponse(self._unlock, 401, NO_STORE)
        else:
            response = refusal(KeyNeededError("This server needs its API key, in the header x-api-key."))
        return await response(scope, receive, send)

    async def _let_in(self, request: Request) -> Response:
        if not self._access.unlocks_page((await request.body()).decode(errors="replace")):
            return refusal(KeyNeededError("That is not this server's key. Ask its owner."))
        return Response(status_code=204, headers={"Set-Cookie": _pass_cookie(request, self._access.page_pass)})

    async def _sign_out(self, request: Request, send: Send) -> None:
        """Gradio ends the login. Its redirect gives way to a page that clears what the browser holds, and then goes."""
        response = HTMLResponse(self._signed_out, headers=NO_STORE | {"Set-Cookie": _pass_cookie(request, "")})

        async def keep_cookies(message: Message) -> None:
            if message["type"] == "http.response.start":
                for cookie in MutableHeaders(scope=message).getlist("set-cookie"):
                    response.headers.append("set-cookie", cookie)

        await self._app(request.scope, request.receive, keep_cookies)
        await response(request.scope, request.receive, send)


def _pass_cookie(request: Request, value: str) -> str:
    """Over HTTPS it must also work in a Space's frame, on another site."""
    is_secure = request.headers.get("x-forwarded-proto", request.url.scheme).startswith("https")
    reach = "SameSite=None; Secure; Partitioned" if is_secure else "SameSite=Lax"
    return f"{PASS_COOKIE}={value}; Path=/; HttpOnly; Max-Age={30 * 86400 if value else 0}; {reach}"
