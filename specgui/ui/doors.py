"""The ways in and out of the page: a login or the API key, and signing out."""

from string import Template

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from specgui.api.gate import PASS_COOKIE
from specgui.api.transport import KeyNeededError, refusal
from specgui.serving.access import Access
from specgui.serving.keyring import LOGIN_SECONDS
from specgui.system.files import shipped_folder
from specgui.ui.gradio_internals import STARTING_ROUTE

OPEN_PATHS = ("/health", "/metrics", STARTING_ROUTE)  # the API checks the caller for itself
NO_STORE = {"Cache-Control": "no-store"}


class Doors:
    """It stands behind the gate, which has named the caller. Gradio's own login would not outlast a restart."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        unlock, self._signed_out = (
            (shipped_folder("assets") / name).read_text("utf-8") for name in ("unlock.html", "signed-out.html")
        )
        self._unlock = Template(unlock).substitute(lock="login" if access.logins else "unlock")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._answer(Request(scope, receive)) if scope["type"] == "http" else None
        await (response or self._app)(scope, receive, send)

    async def _answer(self, request: Request) -> Response | None:
        """None lets it through."""
        access, path, caller = self._access, request.scope["path"].rstrip("/"), request.state.caller
        if path == "/logout":
            return self._sign_out(request)
        if not (access.logins or access.key_locks_page) or path in OPEN_PATHS or path.startswith("/v1/"):
            return None
        if request.method == "POST" and path == ("/login" if access.logins else "/unlock"):
            return await (self._log_in if access.logins else self._let_in)(request)
        if caller.login if access.logins else caller.has_credentials:
            return None
        if not path:
            return HTMLResponse(self._unlock, 401, NO_STORE)
        needed = "a login" if access.logins else "its API key, in the header x-api-key"
        return refusal(KeyNeededError(f"This server needs {needed}."))

    async def _log_in(self, request: Request) -> Response:
        """The form is the one that `gradio_client` sends."""
        async with request.form() as form:
            user, password = str(form.get("username", "")).strip(), str(form.get("password", ""))
        if not self._access.is_login(user, password):
            return refusal(KeyNeededError("That name or password is wrong. Try again, or ask the server's owner."))
        cookie = _cookie(request, self._access.login_cookie, self._access.tickets.begin(f"{user}:{password}"))
        return Response(status_code=204, headers={"Set-Cookie": cookie})

    async def _let_in(self, request: Request) -> Response:
        if not self._access.unlocks_page((await request.body()).decode(errors="replace")):
            return refusal(KeyNeededError("That is not this server's key. Ask its owner."))
        return Response(status_code=204, headers={"Set-Cookie": _cookie(request, PASS_COOKIE, self._access.page_pass)})

    def _sign_out(self, request: Request) -> Response:
        """The page that it gives clears what the browser holds, and then goes."""
        self._access.tickets.end(request.cookies.get(self._access.login_cookie, ""))
        response = HTMLResponse(self._signed_out, headers=NO_STORE)
        for name in (PASS_COOKIE, self._access.login_cookie):
            response.headers.append("Set-Cookie", _cookie(request, name, ""))
        return response


def _cookie(request: Request, name: str, value: str) -> str:
    """Over HTTPS it must also work in a Space's frame, on another site."""
    is_secure = request.headers.get("x-forwarded-proto", request.url.scheme).startswith("https")
    reach = "SameSite=None; Secure; Partitioned" if is_secure else "SameSite=Lax"
    return f"{name}={value}; Path=/; HttpOnly; Max-Age={LOGIN_SECONDS if value else 0}; {reach}"
