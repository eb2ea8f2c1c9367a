"""The routes that list, load and unload models and adapters. Slow ones can stream their progress."""

import threading
from collections.abc import AsyncIterator

import anyio
from starlette.requests import Request
from starlette.responses import Response

from specgui.api.transport import EventStream, NotFoundError, as_json, read_body, switch
from specgui.errors import InputError
from specgui.serving.service import Service
from specgui.shapes import Json


async def list_models(service: Service, request: Request) -> Response:
    return as_json({"object": "list", "data": await _listed(service, request)})


async def describe_model(service: Service, request: Request) -> Response:
    for model in await _listed(service, request):
        if model["id"] == request.path_params["name"]:
            return as_json(model)
    raise NotFoundError("There is no such model here. GET /v1/models lists them.")


async def load_model(service: Service, request: Request) -> Response:
    request.state.caller.require_owner("load models through the API")
    body = await read_body(request)
    if not isinstance(body.get("model"), str):
        raise InputError("model must name a folder, a GGUF file or a Hugging Face id.")
    changes = {name: value for name, value in body.items() if name not in ("model", "stream")}
    streams = switch(body, "stream", False)
    return await _follow(service, service.load(request.state.caller, body["model"], changes), streams)


async def unload_model(service: Service, request: Request) -> Response:
    request.state.caller.require_owner("unload the model")
    streams = switch(await read_body(request), "stream", False)
    return await _follow(service, service.host.start_unloading(), streams)


async def load_adapters(service: Service, request: Request) -> Response:
    request.state.caller.require_owner("load adapters")
    body = await read_body(request)
    if not body.get("lora"):
        raise InputError("lora must list the adapters to use, each as NAME or NAME:SCALE.")
    return await _set_adapters(service, request, body["lora"], switch(body, "stream", False))


async def unload_adapters(service: Service, request: Request) -> Response:
    request.state.caller.require_owner("unload adapters")
    return await _set_adapters(service, request, [], switch(await read_body(request), "stream", False))


async def _set_adapters(service: Service, request: Request, entries: object, streams: bool) -> Response:
    service.host.generator()
    if service.host.options.changed(lora=entries) == service.host.options:
        return as_json(_done(service))
    return await _follow(service, service.load(request.state.caller, None, {"lora": entries}), streams)


async def _follow(service: Service, job: threading.Thread, streams: bool) -> Response:
    async def progress() -> AsyncIterator[Json]:
        shown = None
        while job.is_alive():
            if (status := service.host.status).loading and status != shown:
                shown = status
                yield {"status": "working", "activity": status.activity, "progress": status.fraction}
            await anyio.sleep(0.05)
        if error := service.host.status.error:
            raise InputError(error)
        yield _done(service)

    return EventStream(progress()) if streams else as_json([step async for step in progress()][-1])


def _done(service: Service) -> Json:
    return {"status": "done", "model": next(iter(_loaded(service)), None)}


async def _listed(service: Service, request: Request) -> list[Json]:
    """The loaded one first, which is what a client takes by default."""
    names, loaded = await anyio.to_thread.run_sync(service.models_to_name, request.state.caller), _loaded(service)
    return loaded + [_entry(name) for name in names if all(name != model["id"] for model in loaded)]


def _entry(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "specgui", "loaded": False}


def _loaded(service: Service) -> list[Json]:
    if not (model := service.host.current):
        return []
    ours: Json = {"draft": model.draft, "lora": model.adapters, "description": model.description}
    ours["defaults"] = model.defaults.given
    # max_model_len is vLLM's name for the context, which clients look for.
    ours["max_model_len"] = model.context
    ours["input_modalities"] = ["text"] if model.why_blind else ["text", "image"]
    return [_entry(model.model) | ours | {"loaded": True, "thinks_by_default": model.thinks_by_default}]
