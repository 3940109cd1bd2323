"""The real SDKs, and a plain client, pointed at a real server."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import httpx
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from callboard import Engine, create_app
from tests.support.serving import serving

PATIENCE = 120
QUESTION = [{"role": "user", "content": "What is the capital of Italy?"}]
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER_TOOL = {"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}}
# Its assistant turns show reasoning, so that the engine looks for it in the output.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CALLS = "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'
    for city in ("Oslo", "Lima")
)
REASONED_CALLS = f"<think>Two cities.</think>I will look.{CALLS}"


@dataclass
class Clients:
    engine: Engine
    port: int
    http: httpx.AsyncClient
    openai: AsyncOpenAI
    anthropic: AsyncAnthropic

    async def post(self, path, **body):
        response = await self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def events(self, path, **body):
        response = await self.http.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return events_in(response.text)

    async def refusal(self, path, **body):
        response = await self.http.post(path, json=body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


def events_in(text):
    data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


@asynccontextmanager
async def clients_of(engine, **options):
    sdk = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE}
    async with (
        serving(engine, **options) as served,
        httpx.AsyncClient(base_url=served.url, timeout=PATIENCE, verify=False, trust_env=False) as http,
        AsyncOpenAI(base_url=f"{served.url}/v1", **sdk) as openai,
        AsyncAnthropic(base_url=served.url, **sdk) as anthropic,
    ):
        yield Clients(engine, served.port, http, openai, anthropic)


@asynccontextmanager
async def app_of(engine):
    """Plain requests to the app in process, which runs on asyncio and on trio."""
    transport = httpx.ASGITransport(create_app(engine))
    async with engine, httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        yield Clients(engine, 0, http, None, None)


def conforms(parsed):
    """The SDKs build their objects without checking them."""
    type(parsed).model_validate(parsed.to_dict(warnings=False))
    return parsed


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.005)
