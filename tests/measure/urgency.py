"""Measures how long an urgent request waits behind bulk preparation."""

import asyncio
import time

from callboard import Engine
from callboard.protocols import Complete
from tests.conftest import CHAT_MODEL

from .prose import prose

HI = [{"role": "user", "content": "Hi"}]


async def first_token_seconds(engine):
    started = time.monotonic()
    await engine.chat(HI, max_tokens=1, priority=-100, cache_prompt=False)
    return round(time.monotonic() - started, 3)


async def urgent():
    bulk = [[prose(4000, 200 * request + number) for number in range(200)] for request in range(12)]
    async with Engine(CHAT_MODEL) as engine:
        print("idle:", [await first_token_seconds(engine) for _ in range(3)])
        for delay in (0, 0.2, 0.5, 1, 2, 4):
            async with engine.connect() as channel:
                for number, prompts in enumerate(bulk):
                    await channel.send(Complete(id=str(number), prompt=prompts, max_tokens=1, priority=100))
                await asyncio.sleep(delay)
                prepared = engine.status().queue
                print(f"after {delay} s, with {prepared} prompts queued:", await first_token_seconds(engine))
            await asyncio.sleep(0.5)


if __name__ == "__main__":
    asyncio.run(urgent())
