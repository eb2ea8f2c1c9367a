"""A generator in front of an OpenAI-compatible server."""

import hashlib
import logging
import queue
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Event, Thread
from typing import Any

from specgui.engine.reply import Tenant
from specgui.errors import BusyError, ContextError, InputError, NotReadyError, SpecguiError
from specgui.runtime.generator import Generator
from specgui.runtime.pacing import EventQueue, Events, paced
from specgui.serving.remote_stream import Stream
from specgui.settings import SHAPING_A_PROMPT, Settings
from specgui.shapes import TOOL_MODES, Json, schema_in
from specgui.text.messages import Message, Messages, read_messages
from specgui.text.pictures import Picture

STANDARD = """temperature top_p max_tokens seed n stop presence_penalty frequency_penalty reasoning_effort
    response_format tools tool_choice parallel_tool_calls""".split()
LOCAL = ("stream_interval", "logprobs", "top_logprobs")
_COMMON = {name: name for name in ("top_k", "min_p", "repetition_penalty", "chat_template_kwargs")} | {
    "ban_eos_token": "ignore_eos"
}
# Our settings under each kind of server's own names, by the `owned_by` of its models.
DIALECTS = {
    "vllm": _COMMON
    | {"reasoning_budget": "thinking_token_budget", "regex": "regex", "choice": "choice", "grammar": "grammar"},
    "sglang": _COMMON | {"regex": "regex", "grammar": "ebnf"},
    "llamacpp": _COMMON
    | {"repetition_penalty": "repeat_penalty", "reasoning_budget": "thinking_budget_tokens", "grammar": "grammar"},
}
# The field in which each kind of server takes the name that keeps one caller's cached prompts from another's.
CACHE_KEY_FIELDS = {"specgui": "prompt_cache_key", "vllm": "cache_salt", "sglang": "cache_salt"}
UNLIMITED_BY_NULL, LONG_COMPLETION = ("specgui", "vllm", "llamacpp"), 1024
NOT_OURS = "The remote server is not specgui"


class Remote:
    """Its address and key stay in here: messages go to browsers, and name neither."""

    def __init__(self, url: str, key: str | None, timeout: float, is_shared: bool = False) -> None:
        """`is_shared` says that this server has several callers, whom the remote one sees as one."""
        import openai

        self.is_shared = is_shared
        base = url.rstrip("/")
        self._key, self._timeout = key, timeout
        self.known: list[str] = []  # its models, when last asked
        # A key is always given, or the client would send the one in OPENAI_API_KEY.
        self.client = openai.OpenAI(
            base_url=base if base.endswith("/v1") else f"{base}/v1",
            api_key=key or "none",
            timeout=timeout,
            max_retries=0,
        )
        logging.getLogger("openai").setLevel(logging.WARNING)

    def open(self, name: str | None) -> "RemoteGenerator":
        with self.explained():
            models = {model.id: model.to_dict() for model in self.client.models.list()}
        self.known = list(models)
        if not models or (name and name not in models):
            raise SpecguiError(
                f"The remote server has no model {name or 'loaded'}. It has: {', '.join(models) or 'none'}."
            )
        return RemoteGenerator(self, models[name or self.known[0]])

    @contextmanager
    def explained(self) -> Iterator[None]:
        import openai

        try:
            yield
        except SpecguiError:
            raise
        except openai.APIError as error:
            said = str(error.body.get("message", "") if isinstance(error.body, dict) else error.body or "")
            said = (said.replace(self._key, "…") if self._key else said)[:300]
            status = getattr(error, "status_code", None)
            if isinstance(error, openai.APITimeoutError):
                raise self._timed_out() from None
            if isinstance(error, openai.APIConnectionError):
                raise NotReadyError("The remote server cannot be reached, or hung up. Check that it is up.") from None
            if status in (401, 403):
                raise NotReadyError("The remote server refused the key. The owner can check --remote-key.") from None
            if status == 429:
                raise BusyError("The remote server is busy (429). Try again in a moment.") from None
            if getattr(error, "code", None) == "context_length_exceeded":
                raise ContextError(said) from None
            kind = InputError if status in (400, 413, 422) else NotReadyError
            raise kind(f"The remote server said: {said or status}") from None
        except Exception as error:  # from the HTTP library in mid-stream, or an answer of another shape
            if "Timeout" in type(error).__name__:
                raise self._timed_out() from None
            raise NotReadyError(
                f"The remote server's answer was cut short or unreadable ({type(error).__name__})."
            ) from None

    def _timed_out(self) -> NotReadyError:
        return NotReadyError(
            f"The remote server sent nothing for {self._timeout:g} s. Try again, or raise --remote-timeout."
        )


class RemoteGenerator(Generator):
    device = "remote"

    def __init__(self, remote: Remote, listed: Json) -> None:
        self._remote, self._closed, kind = remote, Event(), str(listed.get("owned_by"))
        self._is_specgui = self.shows_tokens = kind == "specgui"
        self.model = listed["id"]
        self.draft = listed.get("draft") if self._is_specgui else None
        self.context = int(listed.get("max_model_len") or 0)
        self.description = f"remote: {listed.get('description') if self._is_specgui else kind}"
        self._names = {name: name for name in (Settings.describe() if self._is_specgui else STANDARD)}
        self._names |= DIALECTS.get(kind, {})
        self.defaults = Settings.parse(listed.get("defaults") or {}) if self._is_specgui else Settings()
        self.thinks_by_default = listed.get("thinks_by_default") if self._is_specgui else kind in DIALECTS or None
        self._kind, self._salt = kind, secrets.token_bytes()
        self._token_names: dict[int, str] = {}
        self._picture_tokens: dict[tuple[int, int], int] = {}  # by size
        if self._is_specgui and "image" not in listed.get("input_modalities", ()):
            self.why_blind = f"{self.model} cannot see pictures. Load a model that can on the remote server."

    def lacks(self, setting: str) -> bool:
        return setting not in self._names and setting not in LOCAL

    def check(self, settings: Settings) -> None:
        if lacking := [name for name in settings.formats if self.lacks(name)]:
            raise InputError(f"The remote server cannot enforce {lacking[0]}. Leave it out, or use response_format.")

    def encode(
        self,
        given: str | Messages,
        settings: Settings | None = None,
        *,
        bos: bool = False,
        special_tokens: bool = False,
    ) -> list[int]:
        body: Json = {"text": given, "add_bos_token": bos, "encode_special_tokens": special_tokens}
        if not isinstance(given, str):
            body["text"] = [message.to_openai() for message in read_messages(given)]
            body |= (settings or Settings()).model_dump(include=set(SHAPING_A_PROMPT))
        answer = self._post("/token/encode", body)
        self._token_names.update(zip(answer["tokens"], answer["pieces"], strict=True))
        return answer["tokens"]

    def picture_tokens(self, picture: Picture) -> int | None:
        if self.why_blind or not self._is_specgui:
            return None
        if picture.size not in self._picture_tokens:
            with_it, without = (len(self.encode([Message("user", parts)])) for parts in ((picture, "?"), ("?",)))
            self._picture_tokens[picture.size] = with_it - without
        return self._picture_tokens[picture.size]

    def token_names(self, tokens: Sequence[int]) -> list[str]:
        """Of tokens that `encode` has given."""
        return [self._token_names[token] for token in tokens]

    def decode(self, tokens: Iterable[int], *, special_tokens: bool = True) -> str:
        return self._post("/token/decode", {"tokens": [*tokens], "decode_special_tokens": special_tokens})["text"]

    def close(self) -> None:
        self._closed.set()

    def _post(self, path: str, body: Json) -> Any:
        if not self._is_specgui:
            raise InputError(f"{NOT_OURS}, so its tokens cannot be shown.")
        with self._remote.explained():
            return self._remote.client.post(path, body=body, cast_to=object)

    def _generate(self, given: Any, is_chat: bool, settings: Settings, cancel: Event | None, tenant: Tenant) -> Events:
        body = self._fields(settings, is_chat)
        request: Json = {"messages": self._messages(given, body)} if is_chat else {"prompt": given}
        is_kept_apart = self._kind in CACHE_KEY_FIELDS
        if is_kept_apart:
            body[CACHE_KEY_FIELDS[self._kind]] = hashlib.sha256(self._salt + tenant.cache_key.encode()).hexdigest()
        elif self._kind == "llamacpp" and self._remote.is_shared:
            body["cache_prompt"] = False
        # A server without truncation refuses a chat that is too long, so there is nothing to warn of.
        left_out = [
            name for name in settings.model_dump(exclude_defaults=True, exclude={"truncation"}) if self.lacks(name)
        ]
        notices = (f"The remote server has no {', '.join(left_out)}, so that was left out.",) if left_out else ()
        events: EventQueue = queue.SimpleQueue()
        tells_cached = is_kept_apart or not self._remote.is_shared
        closed, stream = Event(), Stream(settings, events, notices, self.context, tells_cached)
        request |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, "extra_body": body}
        signals, client = [self._closed, closed, *([cancel] if cancel else [])], self._remote.client
        create: Any = (client.chat.completions if is_chat else client.completions).create

        def start() -> None:
            reader = Thread(
                target=stream.read, args=(partial(create, **request), self._remote.explained()), daemon=True
            )
            reader.start()
            Thread(target=stream.stop_on, args=(signals, reader), daemon=True).start()

        return paced(start, events, settings, closed)

    def _fields(self, settings: Settings, is_chat: bool) -> Json:
        """The settings, under the server's own names."""
        self.check(settings)
        values = settings.over(self.defaults).model_dump(mode="json")
        # Defaults are sent too, since the server's own differ; but an empty value is safer left out.
        unsent = set() if settings.functions or settings.tools else {"tool_choice", "parallel_tool_calls"}
        unsent |= {"reasoning_effort"} if settings.reasoning_effort == "auto" else set()
        sent = {name: value for name, value in values.items() if name not in unsent and value not in (None, [], {}, "")}
        if self._is_specgui:
            return sent | {"token_details": True}
        if sent.get("tool_choice", "auto") not in TOOL_MODES:  # llama.cpp takes no name, but one tool leaves no choice
            tools = [tool for tool in sent["tools"] if tool["function"]["name"] in settings.functions]
            sent |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        if (shape := settings.response_format) and shape != {"type": "json_object"} and "json_schema" not in shape:
            sent["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema_in(shape)},
            }
        if self._kind in DIALECTS and "reasoning_effort" in sent:  # older releases know only the template's switch
            switch = {"enable_thinking": settings.reasoning_effort != "none"}
            sent["chat_template_kwargs"] = switch | settings.chat_template_kwargs
        body = {theirs: sent[ours] for ours, theirs in self._names.items() if ours in sent}
        if self._kind == "vllm" and (formats := {n: body.pop(n) for n in ("regex", "choice", "grammar") if n in body}):
            body["structured_outputs"] = formats
        if body.get("top_k") == 0:
            body["top_k"] = -1  # their word for no limit
        if not is_chat and not settings.max_tokens:  # left out, it would be 16
            body["max_tokens"] = None if self._kind in UNLIMITED_BY_NULL else LONG_COMPLETION
        return body

    def _messages(self, given: Messages, body: Json) -> list[Json]:
        """It adds to the `body` what a server needs to go on with a reply."""
        read = read_messages(given)
        if read[-1].is_begun and not read[-1].is_continued:
            read.pop()
        elif read[-1].is_continued and self._kind in ("vllm", "sglang"):
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        # A server that we do not know may refuse a field that OpenAI lacks.
        keeps_reasoning = self._is_specgui or self._kind in DIALECTS
        return [(message if keeps_reasoning else replace(message, reasoning="")).to_openai() for message in read]
