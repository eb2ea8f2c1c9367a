"""The page's own routes: its feed, what is typed, files in and out, and its scripts."""

import hashlib
import re
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

import anyio
from anyio.to_thread import run_sync
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from specgui import __version__
from specgui.api.transport import NotFoundError, as_json, refusal
from specgui.errors import ForbiddenError, InputError, SpecguiError
from specgui.serving.access import BROWSER_HEADER
from specgui.store.attachments import read_attachment
from specgui.system.files import shipped_folder
from specgui.text.messages import clean
from specgui.text.pictures import Picture
from specgui.ui import composer, feed, fields, listing, settings_panel
from specgui.ui.actions import MALFORMED, answer_to
from specgui.ui.tab import Tab
from specgui.ui.visit import Answer, Site, Visit

UNCACHED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class Edit(BaseModel):
    chat: str
    field: str
    text: str | None
    seen: int = 0


class Edits(BaseModel):
    edits: list[Edit] = Field(max_length=500)


class Upload(BaseModel):
    kind: str
    name: str = Field(max_length=255)
    id: str = Field(pattern=f"^{composer.ID.pattern}$")


class PageRoutes:
    def __init__(self, site: Site, layout: str) -> None:
        """A tab reloads when the scripts or the `layout` are no longer those that it has."""
        self._site, self._scripts = site, shipped_folder("assets") / "page"
        sources = [path.read_bytes() for path in sorted(self._scripts.iterdir())]
        self.build = hashlib.sha256(b"".join([__version__.encode(), layout.encode(), *sources])).hexdigest()[:16]

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/page/feed", self._for_page(self._feed)),
            Route("/page/export", self._for_page(self._export)),
            Route("/page/picture", self._for_page(self._picture)),
            Route("/page/keep", self._for_page(self._keep), methods=["POST"]),
            Route("/page/upload", self._for_page(self._upload), methods=["POST"]),
            Mount(f"/page/scripts/{self.build}", StaticFiles(directory=self._scripts)),
        ]

    def _for_page(
        self, respond: Callable[[Visit, Request], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                if BROWSER_HEADER not in request.headers:  # which no link, form or image on another site can send
                    raise ForbiddenError("Only the page can ask for this.")
                self._site.service.allowance.count_light(caller := request.state.caller)
                return await respond(Visit(self._site, caller, request.query_params.get("chat", "")), request)
            except (ValidationError, ClientDisconnect):
                return refusal(InputError(MALFORMED))
            except SpecguiError as error:
                return refusal(error)

        return endpoint

    async def _feed(self, visit: Visit, request: Request) -> Response:
        events = feed.follow(visit, Tab.model_validate(dict(request.query_params)), self.build)
        return StreamingResponse(events, media_type="text/event-stream", headers=UNCACHED)

    async def _keep(self, visit: Visit, request: Request) -> Response:
        """One that is refused does not hold up the others."""
        edits, faults = Edits.model_validate_json(await request.body()).edits, dict[int, str]()

        def keep() -> None:
            with visit.transaction():
                for index, edit in enumerate(edits):
                    try:
                        fields.keep(visit.to(edit.chat), edit.field, edit.text and clean(edit.text), edit.seen)
                    except InputError as error:
                        faults[index] = str(error)

        await run_sync(keep)
        return as_json({"revision": visit.announce(), "faults": faults})

    async def _upload(self, visit: Visit, request: Request) -> Response:
        upload = Upload.model_validate(dict(request.query_params))
        with tempfile.TemporaryDirectory() as folder:  # an account's export can have gigabytes of pictures
            path = Path(folder, re.sub(r"[^\w .()-]", "_", upload.name)[-60:].strip(". ") or "file")
            try:
                async with await anyio.open_file(path, "wb") as file:
                    async for chunk in request.stream():
                        await file.write(chunk)
            except OSError as error:
                raise SpecguiError(f"{path.name} cannot be received: {error.strerror}. Free some space.") from error
            answer = await run_sync(answer_to, self._site, visit.caller, partial(_take_in, visit, upload, path))
        return as_json(answer)

    async def _picture(self, visit: Visit, request: Request) -> Response:
        """Not for a browser to keep, since a deleted chat should leave nothing behind."""
        digest, is_thumbnail = request.query_params.get("digest", ""), request.query_params.get("size") == "thumbnail"
        if not is_thumbnail:
            visit.service.allowance.count(visit.caller)
        if not (data := await run_sync(visit.store.picture, digest, is_thumbnail, visit.unbegun.place)):
            raise NotFoundError("That picture has been deleted, or is not yours.")
        return Response(data, headers=UNCACHED, media_type=Picture(data).media_type)

    async def _export(self, visit: Visit, request: Request) -> Response:
        visit.service.allowance.count(visit.caller)
        name, text = await run_sync(listing.export, visit, request.query_params.get("kind", ""))
        headers = UNCACHED | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
        return StreamingResponse(text, media_type="application/octet-stream", headers=headers)


def _take_in(visit: Visit, upload: Upload, path: Path) -> Answer:
    if upload.kind == "file":
        composer.attach(visit, upload.id, read_attachment(path, upload.name))
        return Answer()
    return (listing.bring_in if upload.kind == "chats" else settings_panel.open_preset)(visit, path)
