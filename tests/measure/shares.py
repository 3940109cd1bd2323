"""Measures the scheduling rule on a real model, in process: python -m tests.measure.shares [MODEL] [CASE ...]"""

import asyncio
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from itertools import count
from statistics import median

from callboard import Engine, Policy
from tests.conftest import CHAT_MODEL, EMBEDDING_MODEL

from .prose import prose

PACED_TOKENS = 400
WEIGHED_SECONDS = 36
SEEDS = count()
ENDLESS = {"prompt": "Once upon a time", "ignore_eos": True, "max_tokens": 900, "cache_prompt": False}


class ThreeToOne(Policy):
    def weight(self, tenant):
        return 3 if tenant == "heavy" else 1


@asynccontextmanager
async def repeating(*calls):
    async def repeat(call):
        while True:
            await call()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(call)) for call in calls]
        yield
        for task in tasks:
            task.cancel()


def writing(engine, done, key, **options):
    async def call():
        async with engine.stream(**ENDLESS | options) as stream:
            async for delta in stream:
                done[key] += len(delta.tokens)

    return call


def reading(engine, done, key, characters, **options):
    async def call():
        processed = 0

        def see(progress):
            nonlocal processed
            done[key] += progress.processed - processed
            processed = progress.processed

        prompt = prose(characters, next(SEEDS))
        async with engine.stream(prompt=prompt, max_tokens=0, on_progress=see, **options) as stream:
            await stream.reply()

    return call


async def pace(engine):
    """Tokens a second, from the first. Every run has the same length, since a token costs more the deeper it is."""
    async with engine.stream(**ENDLESS | {"max_tokens": PACED_TOKENS}) as stream:
        await anext(stream)
        started, tokens = time.monotonic(), 0
        async for delta in stream:
            tokens += len(delta.tokens)
        return tokens / (time.monotonic() - started)


async def kept(engine, done, *calls):
    """In three pairs, since the machine's own speed drifts."""
    ratios, meanwhile = [], Counter()
    for _ in range(3):
        alone = await pace(engine)
        async with repeating(*calls):
            await asyncio.sleep(1)
            done.clear()
            ratios.append(await pace(engine) / alone)
            meanwhile += done
    return f"keeps {median(ratios):.2f} of its speed, and the others did {dict(meanwhile)}"


async def streams(engine, done):
    return await kept(engine, done, *[writing(engine, done, "tokens", priority=10)] * 7)


async def tenants(engine, done):
    calls = [writing(engine, done, "tokens", priority=10, tenant=str(each)) for each in range(100)]
    return await kept(engine, done, *calls)


async def priorities(engine, done):
    calls = [writing(engine, done, 1 + each % 3, priority=1 + each % 3) for each in range(7)]
    return await kept(engine, done, *calls)


async def prompt(engine, done):
    return await kept(engine, done, reading(engine, done, "prompt tokens", 12_000, priority=10))


async def second_engine(engine, done, priority=10):
    async with Engine(EMBEDDING_MODEL) as other:

        async def embed():
            await other.embed([prose(200, next(SEEDS)) for _ in range(32)], priority=priority)
            done["texts"] += 32

        return await kept(engine, done, embed, embed)


async def equal_engine(engine, done):
    return await second_engine(engine, done, priority=0)


async def by_weight(done, calls):
    async with repeating(*calls):
        await asyncio.sleep(2)
        done.clear()
        await asyncio.sleep(WEIGHED_SECONDS)
    return f"weights of 3 to 1 got {done['heavy']} to {done['light']} tokens"


async def slots(engine, done):
    calls = [writing(engine, done, each, tenant=each, max_tokens=40) for each in ["heavy", "light"] * 10]
    return await by_weight(done, calls)


async def prompt_time(engine, done):
    calls = [reading(engine, done, each, 1200, tenant=each) for each in ["heavy", "light"] * 3]
    return await by_weight(done, calls)


async def newcomer(engine, done):
    async def wait(tenant):
        started = time.monotonic()
        await engine.complete("Hello", max_tokens=1, tenant=tenant)
        return round(time.monotonic() - started, 2)

    async with repeating(*[writing(engine, done, "tokens", tenant="holder")] * 16):
        waits = [await asyncio.sleep(1.3) or await wait(str(each)) for each in range(6)]
    return f"first tokens after {waits} s"


CASES = [streams, tenants, priorities, prompt, second_engine, equal_engine, slots, prompt_time, newcomer]


async def main(model=CHAT_MODEL, *names):
    # Text that ignores its end tends to loop, and speculation would guess that perfectly.
    async with Engine(model, ctx_size=8192, speculation=False, policy=ThreeToOne()) as engine:
        for case in CASES:
            if case.__name__ in names or not names:
                print(f"{case.__name__}: {await case(engine, Counter())}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
