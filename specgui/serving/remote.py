"""A generator in front of an OpenAI-compatible server."""

import hashlib
import logging
import queue
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from threading import Event, Lock, Thread
from typing import Any

from specgui.engine.reply import Tenant
from specgui.errors import BusyError, ContextError, InputError, NotReadyError, SpecguiError
from specgui.events import Alternative, Finished, FinishReason, Progress, Stats, Text, Token
from specgui.runtime.generator import Generator
from specgui.runtime.pacing import EventQueue, Events, paced
from specgui.settings import SHAPING_A_PROMPT, Settings
from specgui.text.messages import Messages, read_messages

Json = dict[str, Any]

STANDARD = ("temperature", "top_p", "max_tokens", "seed", "n", "stop", "presence_penalty", "frequency_penalty")
LOCAL = ("stream_interval", "logprobs", "top_logprobs")
_COMMON = {name: name for name in ("top_k", "min_p", "repetition_penalty")} | {"ban_eos_token": "ignore_eos"}
# Our settings under each kind of server's own names, by the `owned_by` of its models.
DIALECTS = {"vllm": _COMMON, "sglang": _COMMON, "llamacpp": _COMMON | {"repetition_penalty": "repeat_penalty"}}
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
        self._is_specgui = kind == "specgui"
        self.model = listed["id"]
        self.draft = listed.get("draft") if self._is_specgui else None
        self.context = int(listed.get("max_model_len") or 0)
        self.description = f"remote: {listed.get('description') if self._is_specgui else kind}"
        self._names = {name: name for name in (Settings.describe() if self._is_specgui else STANDARD)}
        self._names |= DIALECTS.get(kind, {})
        self.defaults = Settings.parse(listed.get("defaults") or {}) if self._is_specgui else Settings()
        self._kind, self._salt = kind, secrets.token_bytes()
        self._token_names: dict[int, str] = {}

    def lacks(self, setting: str) -> bool:
        return setting not in self._names and setting not in LOCAL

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
        request: Json = {"prompt": given}
        if is_chat:
            read = [message.to_openai() for message in read_messages(given)]
            request = {"messages": read if read[-1]["content"] else read[:-1]}
        values = settings.over(self.defaults).model_dump(mode="json")
        # A server without truncation refuses a chat that is too long, so there is nothing to warn of.
        changed = settings.model_dump(exclude_defaults=True, exclude={"truncation"})
        # Defaults are sent too, since the server's own differ; but an empty value is safer left out.
        body = {theirs: values[ours] for ours, theirs in self._names.items() if values[ours] not in (None, [], {})}
        if self._is_specgui:
            body["token_details"] = True
        elif body.get("top_k") == 0:
            body["top_k"] = -1  # their word for no limit
        if not is_chat and not settings.max_tokens:  # left out, it would be 16
            body["max_tokens"] = None if self._kind in UNLIMITED_BY_NULL else LONG_COMPLETION
        is_kept_apart = self._kind in CACHE_KEY_FIELDS
        if is_kept_apart:
            body[CACHE_KEY_FIELDS[self._kind]] = hashlib.sha256(self._salt + tenant.cache_key.encode()).hexdigest()
        elif self._kind == "llamacpp" and self._remote.is_shared:
            body["cache_prompt"] = False
        left_out = [name for name in changed if self.lacks(name)]
        notices = (f"The remote server has no {', '.join(left_out)}, so that was left out.",) if left_out else ()
        events: EventQueue = queue.SimpleQueue()
        tells_cached = is_kept_apart or not self._remote.is_shared
        closed, stream = Event(), _Stream(settings, events, notices, self.context, tells_cached)
        request |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        signals = [self._closed, closed, *([cancel] if cancel else [])]

        def start() -> None:
            reader = Thread(target=stream.read, args=(self._remote, request | {"extra_body": body}), daemon=True)
            reader.start()
            Thread(target=stream.stop_on, args=(signals, reader), daemon=True).start()

        return paced(start, events, settings, closed)


class _Stream:
    """Turns one response's chunks into events."""

    def __init__(
        self, settings: Settings, events: EventQueue, notices: tuple[str, ...], context: int, tells_cached: bool
    ) -> None:
        self._tells_cached = tells_cached
        self._settings, self._events, self._notices, self._context = settings, events, notices, context
        self._started = self._first = self._last = time.perf_counter()
        self._reasons: dict[int, FinishReason] = {}
        self._counts = [0] * settings.n
        self._figures: Json = {}
        self._lock, self._is_over = Lock(), False

    def read(self, remote: Remote, request: Json) -> None:
        create: Any = (remote.client.chat.completions if "messages" in request else remote.client.completions).create
        try:
            with remote.explained(), create(**request) as chunks:
                for chunk in chunks:
                    with self._lock:
                        if self._is_over:
                            return  # which hangs up, and so stops the server
                        self._add(chunk.to_dict(warnings=False))
            if len(self._reasons) < self._settings.n:
                raise NotReadyError("The remote server's stream was cut short. What arrived is kept; try Continue.")
        except SpecguiError as error:
            self._end(error)
        self._end(None)

    def stop_on(self, signals: Sequence[Event], reader: Thread) -> None:
        """Stop must work while the reader waits on a silent server."""
        while reader.is_alive() and not any(signal.is_set() for signal in signals):
            reader.join(0.05)
        self._end(None)

    def _add(self, chunk: Json) -> None:
        self._figures |= {key: chunk[key] for key in ("usage", "stats") if chunk.get(key)}
        if progress := chunk.get("progress"):
            self._events.put(Progress(**progress))
        for choice in chunk.get("choices") or ():
            sample, delta = range(self._settings.n)[choice.get("index", 0)], choice.get("delta") or {}
            text = delta.get("content") or choice.get("text") or ""
            tokens = tuple(map(_token, choice.get("tokens", ())))
            if text or tokens:
                self._last = time.perf_counter()
                self._first = self._first if any(self._counts) else self._last
                self._counts[sample] += len(tokens) or 1
                self._events.put(Text(sample=sample, text=text, tokens=tokens))
            if reason := choice.get("finish_reason"):
                self._reasons[sample] = "length" if reason == "length" else "stop"

    def _end(self, error: SpecguiError | None) -> None:
        with self._lock:
            if self._is_over:
                return
            self._is_over = True
        if error:
            self._events.put(error)
            return
        notices = (*self._notices, *self._figures.get("stats", {}).get("notices", ()))
        for sample in range(self._settings.n):
            reason = self._reasons.get(sample, "cancelled")
            self._events.put(Finished(sample=sample, reason=reason, stats=self._stats(sample), notices=notices))

    def _stats(self, sample: int) -> Stats:
        """specgui's own figures, or else what the usage and our clock give."""
        usage, names = self._figures.get("usage", {}), [field.name for field in fields(Stats)]
        count = (usage.get("completion_tokens") if self._settings.n == 1 else None) or self._counts[sample]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") if self._tells_cached else 0
        values: Json = dict.fromkeys(names, 0) | {
            "prompt_tokens": usage.get("prompt_tokens") or 0,
            "cached_tokens": cached or 0,
            "completion_tokens": count,
            "time_to_first_token": self._first - self._started,
            "tokens_per_second": (count - 1) / (self._last - self._first) if self._last > self._first else 0,
            "accepted_lengths": {},
            "context": self._context,
            "seed": self._settings.seed or 0,
        }
        with suppress(KeyError):
            values |= {name: self._figures["stats"][name] for name in names} | {"completion_tokens": count}
        values["accepted_lengths"] = {int(length): n for length, n in values["accepted_lengths"].items()}
        return Stats(**values)


def _token(entry: Json) -> Token:
    others = (
        Alternative(id=a["id"], piece=bytes(a["bytes"]), logprob=a["logprob"], spelling=bytes(a["spelling"]))
        for a in entry["alternatives"]
    )
    return Token(
        id=entry["id"],
        piece=bytes(entry["bytes"]),
        origin=entry["origin"],
        rejected=None if entry["rejected"] is None else bytes(entry["rejected"]),
        logprob=entry["logprob"],
        alternatives=tuple(others),
        spelling=bytes(entry["spelling"]),
    )
