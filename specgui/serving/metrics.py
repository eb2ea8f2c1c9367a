"""Prometheus metrics. Each server has a registry of its own."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from specgui.errors import SpecguiError
from specgui.events import Finished
from specgui.serving.host import ModelHost

COUNTED = {
    "prompt_tokens": "Prompt tokens, cached or not",
    "cached_tokens": "Prompt tokens that came from the cache",
    "completion_tokens": "Tokens written",
    "drafted": "Guesses checked",
    "accepted": "Guesses kept",
}


class Metrics:
    def __init__(self, host: ModelHost) -> None:
        self._host, self._registry = host, CollectorRegistry()
        ours = {"namespace": "specgui", "registry": self._registry}
        ProcessCollector(registry=self._registry)
        self._refusals = Counter("refusals", "Requests refused, by kind", ["kind"], **ours)  # type: ignore[arg-type]
        self._replies = Counter("replies", "Replies ended, by reason", ["reason"], **ours)  # type: ignore[arg-type]
        self._counters = {name: Counter(name, text, **ours) for name, text in COUNTED.items()}  # type: ignore[arg-type]
        self._wait = Histogram("time_to_first_token_seconds", "From request to first token", **ours)  # type: ignore[arg-type]
        speeds = (1, 2, 5, 10, 20, 50, 100, 200, 500)
        self._speed = Histogram("tokens_per_second", "Of each reply", buckets=speeds, **ours)  # type: ignore[arg-type]
        gauges = {
            "model_loaded": "1 if a model is ready",
            "replies_in_progress": "Running or waiting",
            "cache_slots": "Tokens that the KV cache can hold",
            "cache_slots_used": "Of those, held by replies in progress",
        }
        self._gauges = [Gauge(name, text, **ours) for name, text in gauges.items()]  # type: ignore[arg-type]

    def refuse(self, error: SpecguiError) -> None:
        self._refusals.labels(type(error).__name__.removesuffix("Error").lower()).inc()

    def record(self, end: Finished) -> None:
        self._replies.labels(end.reason).inc()
        for name, counter in self._counters.items():
            counter.inc(getattr(end.stats, name))
        if end.stats.completion_tokens > 1:
            self._wait.observe(end.stats.time_to_first_token)
            self._speed.observe(end.stats.tokens_per_second)

    def render(self) -> bytes:
        current = self._host.current
        load = current.occupancy() if current else (0, 0, 0)
        for gauge, value in zip(self._gauges, (current is not None, *load), strict=True):
            gauge.set(value)
        return generate_latest(self._registry)
