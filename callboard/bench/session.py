"""The requests that workloads make of one server."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Self

from . import texts
from .client import BenchError, Client, RefusedError, Trace
from .prompts import Prompts, Token, words

Metrics = dict[str, float]


async def together(requests: Iterable[Coroutine[Any, Any, Trace]]) -> list[Trace]:
    """Like `gather`, but one failure cancels the rest, so that none runs on into the next workload."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(request) for request in requests]
    return [task.result() for task in tasks]


def throughput(traces: list[Trace]) -> float:
    """Tokens generated a second, from the first request's start to the last one's end."""
    return sum(trace.tokens for trace in traces) / span(traces)


def span(traces: list[Trace]) -> float:
    return max(trace.ended for trace in traces) - min(trace.started for trace in traces)


@dataclass
class Session:
    """`resident_mb` is there for a server that the benchmark started. Such a one must count exactly."""

    client: Client
    model: str
    prompts: Prompts
    tokenizes: bool
    resident_mb: Callable[[], float] | None

    @classmethod
    async def open(
        cls, client: Client, model: str | None, seed: int, resident_mb: Callable[[], float] | None = None
    ) -> Self:
        model = model or await _first_model(client)
        try:
            text, tokenizes = await _tokenize(client, model, texts.PROSE), True
        except RefusedError:
            if resident_mb:
                raise
            text, tokenizes = words(texts.PROSE), False
        return cls(client, model, Prompts(text, seed), tokenizes, resident_mb)

    async def tokenize(self, text: str) -> list[Token]:
        return await _tokenize(self.client, self.model, text) if self.tokenizes else [text]

    async def complete(
        self, prompt: int | list[Token], max_tokens: int, trace: Trace | None = None, **options: Any
    ) -> Trace:
        """Greedy and of a fixed length. A number stands for a new prompt of that many tokens."""
        tokens = self.prompts.take(prompt) if isinstance(prompt, int) else prompt
        body = {
            "model": self.model,
            "prompt": tokens if self.tokenizes else "".join(map(str, tokens)),
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        trace = await self.client.stream("/v1/completions", body | options, trace or Trace())
        counted = (trace.usage.prompt_tokens, trace.usage.completion_tokens) if trace.usage else None
        if self.resident_mb and counted != (len(tokens), max_tokens):
            raise RefusedError(f"asked for {(len(tokens), max_tokens)} tokens in and out, and got {counted}")
        return trace

    async def chat(
        self, request: str, max_tokens: int, schema: dict[str, Any] | None = None, **options: Any
    ) -> Trace:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": request}],
            "max_tokens": max_tokens,
            "temperature": 0,
            # The template opens every chat alike, and these workloads are not about shared prefixes.
            "cache_prompt": False,
        }
        if schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        return await self.client.stream("/v1/chat/completions", body | options, Trace())

    async def answer(self, messages: list[dict[str, str]], max_tokens: int, **options: Any) -> Trace:
        """A conversation's next turn, of a fixed length."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        return await self.client.stream("/v1/chat/completions", body | options, Trace())

    async def warm_up(self) -> None:
        await together(self.complete(16, 4) for _ in range(2))

    async def settle(self) -> None:
        """Waits out abandoned requests. One more then takes on any tidying that the server left for later."""
        while await self._busy():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self.complete(2, 1)

    async def _busy(self) -> bool:
        try:
            slots = await self.client.json("/slots")
        except RefusedError:
            return False
        return isinstance(slots, list) and any(isinstance(s, dict) and s.get("is_processing") for s in slots)


async def _first_model(client: Client) -> str:
    listing = await client.json("/v1/models")
    try:
        return str(listing["data"][0]["id"])
    except (LookupError, TypeError):
        raise BenchError("/v1/models names no model: pass --model") from None


async def _tokenize(client: Client, model: str, text: str) -> list[Token]:
    # llama-server reads `content`, and vLLM the rest.
    body = {"content": text, "prompt": text, "model": model, "add_special_tokens": False}
    answer = await client.json("/tokenize", body)
    if not isinstance(answer, dict) or not isinstance(answer.get("tokens"), list):
        raise RefusedError("/tokenize gave no tokens")
    return list(answer["tokens"])
