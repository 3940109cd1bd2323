"""llama-server's `timings` and `prompt_progress`, which it adds to its own dialect and to OpenAI's."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..events import Delta, Progress, Usage
from ..requests import JsonObject
from .fields import Body, RequestBuilder


def timings(usage: Usage) -> JsonObject:
    return {
        "cache_n": usage.cached_tokens,
        **_rates("prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds),
        **_rates("predicted", usage.completion_tokens, usage.generation_seconds),
        "paused_ms": usage.paused_seconds * 1000,
        "cache_miss": usage.cache_miss and usage.cache_miss.to_dict(),
    }


def _rates(name: str, tokens: int, seconds: float) -> JsonObject:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


class Stopwatch:
    """The figures that a stream shows before its end. The engine's come later, so these are timed here."""

    def __init__(self, body: Body, builder: RequestBuilder[Any], clock: Callable[[], float]) -> None:
        self.shows_progress = body.flag("return_progress")
        self.shows_timings = body.flag("timings_per_token")
        self._clock = clock
        self._started = clock()
        self._prompts: dict[int, Progress] = {}
        self._first_tokens: dict[int, float] = {}
        self._generated: Counter[int] = Counter()
        if body.flag("stream") and (self.shows_progress or self.shows_timings):
            builder.set("progress", True)
        self._n: int = builder.values.get("n", 1)

    def progress(self, progress: Progress) -> JsonObject:
        if not self._prompts:
            self._started = self._clock()
        self._prompts[progress.index // self._n] = progress
        return {
            "total": progress.total,
            "cache": progress.cached,
            "processed": progress.processed,
            "time_ms": round((self._clock() - self._started) * 1000),
        }

    def timings_after(self, delta: Delta) -> JsonObject:
        now, prompt = self._clock(), self._prompts.get(delta.index // self._n)
        first = self._first_tokens.setdefault(delta.index, now)
        self._generated[delta.index] += len(delta.tokens)
        usage = Usage(
            prompt_tokens=prompt.total if prompt else 0,
            cached_tokens=prompt.cached if prompt else 0,
            completion_tokens=self._generated[delta.index],
            prompt_seconds=first - self._started,
            generation_seconds=now - first,
        )
        return timings(usage)
