"""Reads a remote server's streamed completion into events."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from threading import Event, Lock, Thread
from typing import Any

from specgui.errors import NotReadyError, SpecguiError
from specgui.events import Alternative, CallDelta, Finished, FinishReason, Progress, Stats, Text, Token
from specgui.runtime.pacing import EventQueue
from specgui.settings import Settings
from specgui.shapes import Json
from specgui.text.messages import new_call_id


class Stream:
    def __init__(
        self, settings: Settings, events: EventQueue, notices: tuple[str, ...], context: int, tells_cached: bool
    ) -> None:
        self._tells_cached = tells_cached
        self._settings, self._events, self._notices, self._context = settings, events, notices, context
        self._started = self._first = self._last = time.perf_counter()
        self._reasons: dict[int, FinishReason] = {}
        self._counts = [0] * settings.n
        self._calls: list[dict[object, int]] = [{} for _ in range(settings.n)]  # our index for each of theirs
        self._stops: dict[int, str] = {}
        self._figures: Json = {}
        self._lock, self._is_over = Lock(), False

    def read(self, start: Callable[[], Any], explained: AbstractContextManager[None]) -> None:
        try:
            with explained, start() as chunks:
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
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            calls = tuple(self._call(sample, entry) for entry in delta.get("tool_calls") or ())
            if text or tokens or reasoning or calls:
                self._last = time.perf_counter()
                self._first = self._first if any(self._counts) else self._last
                self._counts[sample] += len(tokens) or 1
                self._events.put(Text(sample=sample, text=text, tokens=tokens, reasoning=reasoning, calls=calls))
            if reason := choice.get("finish_reason"):
                self._reasons[sample] = (
                    "length" if reason == "length" else "tool_calls" if self._calls[sample] else "stop"
                )
                if isinstance(choice.get("stop_reason"), str):
                    self._stops[sample] = choice["stop_reason"]

    def _call(self, sample: int, entry: Json) -> CallDelta:
        """Some servers repeat a call's name in each delta, or give no index."""
        function, begun = entry.get("function") or {}, self._calls[sample]
        key = entry.get("index", entry.get("id") or next(reversed(begun), 0))
        arguments = function.get("arguments") or ""
        if key in begun:
            return CallDelta(index=begun[key], arguments=arguments)
        begun[key], own_id = len(begun), entry.get("id") or new_call_id()
        return CallDelta(index=begun[key], id=own_id, name=function["name"], arguments=arguments)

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
            reason, stats, stop = self._reasons.get(sample, "cancelled"), self._stats(sample), self._stops.get(sample)
            self._events.put(Finished(sample=sample, reason=reason, stats=stats, notices=notices, stop=stop))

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
            "reasoning_tokens": (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
            "accepted_lengths": {},
            "context": self._context,
            "seed": self._settings.seed or 0,
        }
        theirs = self._figures.get("stats", {})
        if "accepted_lengths" in theirs:  # other servers have a `stats` too
            values |= {name: theirs[name] for name in names if name in theirs} | {"completion_tokens": count}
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
