"""Adds up what a request used."""

from collections.abc import Iterable

from callboard.protocols.events import Usage


def total_usage(parts: Iterable[Usage]) -> Usage:
    """Adds up parts that ran side by side."""
    total = Usage()
    for part in parts:
        total = Usage(
            prompt_tokens=total.prompt_tokens + part.prompt_tokens,
            completion_tokens=total.completion_tokens + part.completion_tokens,
            cached_tokens=total.cached_tokens + part.cached_tokens,
            reasoning_tokens=total.reasoning_tokens + part.reasoning_tokens,
            queue_seconds=max(total.queue_seconds, part.queue_seconds),
            prompt_seconds=max(total.prompt_seconds, part.prompt_seconds),
            paused_seconds=max(total.paused_seconds, part.paused_seconds),
            generation_seconds=max(total.generation_seconds, part.generation_seconds),
            cache_miss=total.cache_miss or part.cache_miss,
        )
    return total
