"""A quota for each tenant and a span for each request: python examples/quota_and_tracing.py [MODEL] [PORT]

Needs `pip install opentelemetry-sdk`. It serves the HTTP API, and prints two tenants' keys and then the spans.
"""

import asyncio
import secrets
import sys
import time
from collections import Counter
from contextlib import suppress

import uvicorn
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from callboard import Engine, Hooks, OverloadedError, create_app
from callboard.protocols import Detokenize, Failed, Tokenize


class Metered(Hooks):
    """Tokens are charged when a request ends, so requests that run together can overdraw."""

    def __init__(self, tracer: trace.Tracer, tokens_an_hour: int = 10_000) -> None:
        self.tracer, self.allowance = tracer, tokens_an_hour
        self.spent, self.renewal = Counter(), 0.0
        self.spans = {}

    def on_request(self, request):
        if isinstance(request, Tokenize | Detokenize):  # These are free.
            return None
        tenant = request.tenant
        if time.monotonic() >= self.renewal:
            self.spent, self.renewal = Counter(), time.monotonic() + 3600
        if (left := self.allowance - self.spent[tenant]) <= 0:
            raise OverloadedError(f"{tenant} has used up this hour's {self.allowance} tokens")
        if hasattr(request, "max_tokens"):
            most = max(1, left // max(1, request.n))
            if request.max_tokens is None or request.max_tokens > most:
                request = replace(request, max_tokens=most)
        # Not by `request.id`, which callers choose and may repeat.
        self.spans[id(request)] = self.tracer.start_span(
            type(request).__name__.lower(), attributes={"tenant": tenant, "request.id": request.id}
        )
        return request

    def on_end(self, request, outcome):
        if span := self.spans.pop(id(request), None):
            self.spent[request.tenant] += outcome.usage.prompt_tokens + outcome.usage.completion_tokens
            span.set_attribute("gen_ai.usage.input_tokens", outcome.usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", outcome.usage.completion_tokens)
            if isinstance(outcome, Failed):
                span.set_status(trace.StatusCode.ERROR, outcome.code)
            span.end()


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", port: str = "8000") -> None:
    provider = TracerProvider()
    # This one exports from a thread, so the hooks stay quick.
    provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))
    tenants = {secrets.token_urlsafe(): name for name in ("red", "blue")}
    for key, name in tenants.items():
        print(f"The key of {name} is {key}", flush=True)
    async with Engine(model, hooks=Metered(provider.get_tracer("callboard")), progress=True) as engine:
        app = create_app(engine, authenticate=tenants.get)
        await uvicorn.Server(uvicorn.Config(app, port=int(port), access_log=False)).serve()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:3]))
