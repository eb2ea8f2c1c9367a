"""The routes that generate, and those that show tokens."""

import threading
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import ExitStack
from functools import partial

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from specgui.api.responses import EventStream, as_json, read_body, switch
from specgui.api.wire import Completion, Json, read_cache_key, read_prompt, read_settings
from specgui.errors import InputError, TooLargeError
from specgui.events import Event
from specgui.runtime.pacing import Events
from specgui.serving.service import Service
from specgui.settings import SHAPING_A_PROMPT, Settings
from specgui.text.prompts import require_known

LONGEST_TEXT = 1_000_000  # characters to encode, or tokens to decode
MESSAGE_LENGTH = 32  # what a message counts for, in characters, apart from its text


async def answer(service: Service, request: Request, is_chat: bool) -> Response:
    body, caller, cancel = await read_body(request), request.state.caller, threading.Event()
    settings, generator = read_settings(body, is_chat), service.host.generator()
    completion = Completion(generator.model, settings, is_chat, switch(body, "token_details", False))
    streams, options = switch(body, "stream", False), body.get("stream_options")
    with_usage = isinstance(options, dict) and switch(options, "include_usage", False)
    given, cache_key = read_prompt(body, is_chat), read_cache_key(body)
    start = partial(service.generate, caller, given, settings, cancel, is_chat, generator, cache_key)
    with ExitStack() as ending:
        ending.callback(cancel.set)
        events = _Awaited(await anyio.to_thread.run_sync(start), cancel)
        ending.callback(events.stop)
        await events.begin()  # only then is it known to have a place, and a refusal needs its own status
        if streams:
            return EventStream(_chunks(completion, events, with_usage), ending.pop_all().close)
        async for event in events:
            completion.add(event)
            if await request.is_disconnected():
                raise ClientDisconnect
    return as_json(completion.whole())


async def encode(service: Service, request: Request) -> Response:
    body, generator = await read_body(request), service.host.generator()
    service.allowance.count(request.state.caller)
    given, bos = body.get("text"), switch(body, "add_bos_token", True)
    if not isinstance(given, (str, list)):
        raise InputError("text must be a string, or a list of messages.")
    _require_short(len(given) if isinstance(given, str) else _length_of_messages(given))
    shaping = {name: body[name] for name in SHAPING_A_PROMPT if name in body}
    settings, specials = Settings.parse(shaping | {"add_bos_token": bos}), switch(body, "encode_special_tokens", True)

    def work() -> Response:
        tokens = generator.encode(given, settings, bos=bos, special_tokens=specials)
        return as_json({"tokens": tokens, "length": len(tokens), "pieces": generator.token_names(tokens)})

    return await anyio.to_thread.run_sync(work)


async def decode(service: Service, request: Request) -> Response:
    body, generator = await read_body(request), service.host.generator()
    service.allowance.count(request.state.caller)
    tokens, specials = body.get("tokens"), switch(body, "decode_special_tokens", True)
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise InputError("tokens must be a list of whole numbers.")
    _require_short(len(tokens))
    if generator.vocabulary:  # a remote server checks for itself
        require_known(tokens, generator.vocabulary)
    return as_json({"text": await anyio.to_thread.run_sync(partial(generator.decode, tokens, special_tokens=specials))})


def _length_of_messages(messages: list[object]) -> int:
    values = (value for message in messages if isinstance(message, dict) for value in message.values())
    return MESSAGE_LENGTH * len(messages) + sum(len(str(value)) for value in values)


def _require_short(length: int) -> None:
    if length > LONGEST_TEXT:
        raise TooLargeError(f"The limit is {LONGEST_TEXT:,} characters or tokens. Send it in parts.")


class _Awaited:
    """Events for the event loop. Each request has a thread: those that wait must not use up the page's pool."""

    def __init__(self, events: Events, cancel: threading.Event) -> None:
        self._events, self._cancel = events, cancel
        self._limiter, self._turn = anyio.CapacityLimiter(1), threading.Lock()

    async def begin(self) -> None:
        self._first = await self._next()

    async def __aiter__(self) -> AsyncIterator[Event]:
        event = self._first
        while event:
            yield event
            event = await self._next()

    async def _next(self) -> Event | None:
        return await anyio.to_thread.run_sync(self._step, abandon_on_cancel=True, limiter=self._limiter)

    def stop(self) -> None:
        """Closing can block, and the garbage collector would do it late, on any thread."""
        self._cancel.set()
        threading.Thread(target=self._close, daemon=True).start()

    def _step(self) -> Event | None:
        with self._turn:
            return next(self._events, None)

    def _close(self) -> None:
        with self._turn:  # an abandoned step may still be running
            self._events.close()


async def _chunks(completion: Completion, events: AsyncIterable[Event], with_usage: bool) -> AsyncIterator[Json]:
    usage = {"usage": None} if with_usage else {}
    for opening in completion.opening_chunks():
        yield usage | opening
    async for event in events:
        completion.add(event)
        if chunk := completion.chunk(event):
            yield usage | chunk
    if with_usage:
        yield completion.usage_chunk()
