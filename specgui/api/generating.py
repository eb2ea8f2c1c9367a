"""The routes that generate, and those that show tokens."""

import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from specgui.api import anthropic_messages, openai_responses
from specgui.api.anthropic_messages import MessageAnswer
from specgui.api.blocks import BlockAnswer
from specgui.api.fields import Asked, read_request
from specgui.api.openai_responses import ResponseAnswer
from specgui.api.transport import Answer, EventStream, as_json, notice_headers, read_body, switch
from specgui.api.wire import Completion
from specgui.errors import InputError, SpecguiError, TooLargeError
from specgui.events import Event, Finished
from specgui.runtime.generator import Generator
from specgui.runtime.pacing import Events
from specgui.serving.service import Service
from specgui.settings import SHAPING_A_PROMPT, Settings
from specgui.shapes import Json
from specgui.text.picture_parts import with_pictures_blank
from specgui.text.prompts import require_known

LONGEST_TEXT = 1_000_000  # characters to encode, or tokens to decode
MESSAGE_LENGTH = 32  # what a message counts for, in characters, apart from its text


async def complete(service: Service, request: Request, is_chat: bool) -> Response:
    asked = read_request(await read_body(request), is_chat)

    def completion(generator: Generator) -> Answer:
        echoes = [_as_text(prompt, generator) if asked.echoes else "" for prompt in asked.prompts]
        return Completion(generator.model, asked.settings, is_chat, asked.with_details, asked.with_usage, echoes)

    return await _answer(service, request, asked, completion)


async def respond(service: Service, request: Request) -> Response:
    asked = read_request(openai_responses.as_chat(await read_body(request)), is_chat=True)
    return await _answer(service, request, asked, lambda generator: ResponseAnswer(generator.model, asked.settings))


async def message(service: Service, request: Request) -> Response:
    asked = read_request(anthropic_messages.as_chat(await read_body(request)), is_chat=True)
    return await _answer(service, request, asked, lambda generator: MessageAnswer(generator.model))


async def count_tokens(service: Service, request: Request) -> Response:
    asked = read_request(anthropic_messages.as_chat(await read_body(request)), is_chat=True)
    service.allowance.count(request.state.caller)
    _require_short(_length_of_messages(asked.prompts[0]))
    generator, tenant = service.host.generator(), request.state.caller.tenant(asked.cache_key)

    def count() -> int:
        return len(generator.encode(generator.read_pictures(asked.prompts[0], tenant=tenant), asked.settings))

    return as_json({"input_tokens": await anyio.to_thread.run_sync(count)}, headers=notice_headers(asked.notices))


async def _answer(
    service: Service, request: Request, asked: Asked, answer_for: Callable[[Generator], Answer]
) -> Response:
    caller, cancel, headers = request.state.caller, threading.Event(), notice_headers(asked.notices)

    def start() -> tuple[Answer, Events]:
        generator = service.generator_named(caller, asked.model)
        given = asked.settings, cancel, asked.is_chat, generator, asked.cache_key
        every = [service.generate(caller, prompt, *given) for prompt in asked.prompts]  # which checks each
        return answer_for(generator), _in_turn(every, asked, cancel)

    with ExitStack() as ending:
        ending.callback(cancel.set)
        # It may wait for a model to load, and must not hold one of the page's threads meanwhile.
        answer, started = await anyio.to_thread.run_sync(start, limiter=anyio.CapacityLimiter(1))
        events = _Awaited(started, cancel)
        ending.callback(events.stop)
        await events.begin()  # only then is it known to have a place, and a refusal needs its own status
        if asked.streams:
            stream = EventStream(_chunks(answer, events), ending.pop_all().close, isinstance(answer, BlockAnswer))
            stream.headers.update(headers)
            return stream
        async for event in events:
            answer.add(event)
            if await request.is_disconnected():
                raise ClientDisconnect
    return as_json(answer.whole(), headers=headers)


def _in_turn(every: Sequence[Events], asked: Asked, cancel: threading.Event) -> Events:
    """One prompt after another, so that a request never has more than its `n` replies at once."""
    for index, events in enumerate(every):
        with closing(events):
            for event in () if cancel.is_set() else events:
                if isinstance(event, Finished):
                    event = replace(event, notices=asked.notices + event.notices)
                yield replace(event, sample=index * asked.settings.n + event.sample) if index else event


def _as_text(prompt: str | list[int], generator: Generator) -> str:
    return prompt if isinstance(prompt, str) else generator.decode(prompt)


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
        read = given if isinstance(given, str) else generator.read_pictures(given, tenant=request.state.caller.tenant())
        tokens = generator.encode(read, settings, bos=bos, special_tokens=specials)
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
    values = (value for each in with_pictures_blank(messages) if isinstance(each, dict) for value in each.values())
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


async def _chunks(answer: Answer, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
    for chunk in answer.opening_chunks():
        yield chunk
    try:
        async for event in events:
            answer.add(event)
            for chunk in answer.chunks(event):
                yield chunk
        last = answer.closing_chunks()
    except SpecguiError as error:
        last = answer.failure_chunks(error)
    for chunk in last:
        yield chunk
