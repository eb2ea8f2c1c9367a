"""The routes. They are plain Starlette, and are mounted beside the page."""

from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from specgui.api import generating, managing
from specgui.api.transport import KeyNeededError, NotFoundError, as_json, refusal
from specgui.errors import SpecguiError
from specgui.serving.service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]


def routes(service: Service) -> list[Route]:
    def route(method: str, path: str, handler: Handler) -> Route:
        return Route(path, partial(_guarded, service, handler), methods=method.split())

    return [
        Route("/health", partial(_health, service)),
        route("GET", "/metrics", _metrics),
        route("POST", "/v1/chat/completions", partial(generating.complete, is_chat=True)),
        route("POST", "/v1/completions", partial(generating.complete, is_chat=False)),
        route("POST", "/v1/responses", generating.respond),
        route("POST", "/v1/messages", generating.message),
        route("POST", "/v1/messages/count_tokens", generating.count_tokens),
        route("POST", "/v1/token/encode", generating.encode),
        route("POST", "/v1/token/decode", generating.decode),
        route("GET", "/v1/models", managing.list_models),
        route("GET", "/v1/models/{name:path}", managing.describe_model),
        route("POST", "/v1/model/load", managing.load_model),
        route("POST", "/v1/model/unload", managing.unload_model),
        route("POST", "/v1/lora/load", managing.load_adapters),
        route("POST", "/v1/lora/unload", managing.unload_adapters),
        route("GET POST PUT PATCH DELETE", "/v1/{rest:path}", _unknown),
    ]


async def _guarded(service: Service, handler: Handler, request: Request) -> Response:
    try:
        if not request.state.caller.may_use_api:
            service.allowance.count(request.state.caller)
            raise KeyNeededError("This server needs its API key as a bearer token, or a login. Ask its owner.")
        return await handler(service, request)
    except ClientDisconnect:
        return Response(status_code=499)
    except SpecguiError as error:
        return refusal(error, request.url.path)


async def _health(service: Service, request: Request) -> Response:
    if service.host.current:
        return as_json({"status": "ok"})
    status = service.host.status
    idle = {"status": "error" if status.error else "unloaded"}
    return as_json({"status": "loading", "progress": status.fraction} if status.loading else idle, 503)


async def _metrics(service: Service, request: Request) -> Response:
    if not service.access.is_locked:
        request.state.caller.require_owner("read the metrics of a server with no key")
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def _unknown(service: Service, request: Request) -> Response:
    raise NotFoundError(f"There is no {request.method} {request.url.path[:100]} here.")
