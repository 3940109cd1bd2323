"""One engine's Prometheus metrics. Gauges read the status snapshot, so a scrape never waits for a decode."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from callboard.protocols.events import Status, Step, Usage

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Gauges(Collector):
    def __init__(self, status: Callable[[], Status], held_bytes: Callable[[], int]) -> None:
        self._status = status
        self._held_bytes = held_bytes

    def collect(self) -> Iterable[GaugeMetricFamily]:
        status = self._status()
        cache, running = status.cache, len({slot.job for slot in status.slots if not slot.ahead} - {None})
        for name, meaning, value in (
            # These three have vLLM's names, which llm-d scrapes by default.
            ("vllm:num_requests_waiting", "Prompts without a slot", status.queue),
            ("vllm:num_requests_running", "Prompts with a slot", running),
            (
                "vllm:kv_cache_usage_perc",
                "Share of the pool that cannot be evicted",
                cache.active / (cache.cells or 1),
            ),
            ("callboard_requests_paused", "Waiting prompts that once had a slot", status.paused),
            ("callboard_kv_cells", "Cells in the pool", cache.cells),
            ("callboard_kv_cells_cached", "Cells that can be evicted", cache.cached),
            ("callboard_host_cache_bytes", "Saved sequences in host memory", cache.host_bytes),
            ("callboard_disk_cache_bytes", "Saved sequences on disk", cache.disk_bytes),
            ("callboard_held_bytes", "Open requests and unread results", self._held_bytes()),
            ("callboard_threads", "Compute threads in use", status.threads),
        ):
            yield GaugeMetricFamily(name, meaning, value=value)


class Metrics:
    def __init__(self, status: Callable[[], Status], held_bytes: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        registry.register(_Gauges(status, held_bytes))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"callboard_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"callboard_{name}_seconds", meaning, buckets=_BUCKETS, registry=registry)

        self._requests = counter(
            "requests", "Requests that have ended, by `outcome`: done, cancelled or an error code", "outcome"
        )
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that have ended")
        self._cached_tokens = counter("cached_tokens", "Of those, tokens that came from the cache")
        self._completion_tokens = counter("completion_tokens", "Generated tokens of requests that have ended")
        self._drafted = counter("drafted_tokens", "Guessed tokens that were verified")
        self._accepted = counter("accepted_tokens", "Guessed tokens that were right")
        self._ahead = counter("ahead_tokens", "Prompt tokens that were computed ahead")
        self._ahead_used = counter("ahead_used_tokens", "Of those, tokens that a request then used")
        self._pauses = counter("pauses", "Times that running work gave up its slots or cells")
        self._aborts = counter("aborts", "Decodes that were aborted")
        self._failures = counter("decode_failures", "Decodes that failed")
        self._first_token = histogram("time_to_first_token", "From arrival to the first token")
        self._inter_token = histogram("inter_token", "Between a stream's steps")
        self._step = histogram("step", "One decode")
        self._cancel = histogram("cancel_latency", "From a cancel to the request's last event")
        self._last_served: dict[int, tuple[int, float]] = {}

    def count_request(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def observe_cancel(self, seconds: float) -> None:
        self._cancel.observe(seconds)

    def observe_task(self, usage: Usage) -> None:
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._completion_tokens.inc(usage.completion_tokens)

    def observe_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def observe_step(self, step: Step) -> None:
        self._step.observe(step.seconds)
        if step.pauses:
            self._pauses.inc(step.pauses)
        if step.ahead_tokens_used:
            self._ahead_used.inc(step.ahead_tokens_used)
        if step.outcome != "ok":
            (self._aborts if step.outcome == "aborted" else self._failures).inc()
            return
        ended = step.started + step.seconds
        for part in step.parts:
            job, before = self._last_served.get(part.slot, (None, 0.0))
            self._last_served[part.slot] = (part.job, ended)
            if part.kind == "generate" and job == part.job:
                self._inter_token.observe(ended - before)
            if part.ahead:
                self._ahead.inc(part.tokens)
            if part.drafted:
                self._drafted.inc(part.drafted)
                self._accepted.inc(part.accepted)
