"""What a request or a queue costs at a usual size and at ten times that, from the call to the last event."""

import gc
import time
import tracemalloc

from callboard import Engine
from callboard.protocols import Chat, Complete, Done, Failed, Tokenize
from callboard.testing import ScriptedEngine

from .cases import run_cases
from .prose import prose

ONE_TOKEN = {"max_tokens": 1, "cache_prompt": False}


def queue(size, **varied):
    return [
        (
            Complete,
            {
                "prompt": prose(100, number),
                **ONE_TOKEN,
                **{name: kind(number) for name, kind in varied.items()},
            },
        )
        for number in range(size)
    ]


def complete(**fields):
    return [(Complete, {"prompt": "a", **ONE_TOKEN, **fields})]


def chat(**fields):
    return [(Chat, {"messages": [{"role": "user", "content": "a"}], **ONE_TOKEN, **fields})]


def turns(count):
    return [
        {"role": ("user", "assistant")[number % 2], "content": prose(40, number)}
        for number in range(count + 1)
    ]


def tool(number):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters}}


# The usual size, and the requests for a size.
CASES = {
    "queued_requests": (400, queue),
    "tenants": (400, lambda size: queue(size, tenant=str)),
    "priorities": (400, lambda size: queue(size, priority=lambda number: -number)),
    "pinned_requests": (400, lambda size: queue(size, id_slot=lambda number: number % 8)),
    "prompts": (200, lambda size: complete(prompt=[prose(100, number) for number in range(size)])),
    "choices": (12, lambda size: complete(n=size, max_tokens=16, ignore_eos=True)),
    "prompt_length": (3000, lambda size: complete(prompt=prose(size, 0))),
    "answer_length": (2000, lambda size: complete(max_tokens=size, ignore_eos=True)),
    "scored_tokens": (1000, lambda size: complete(prompt=prose(size, 0), echo=True, logprobs=10)),
    "messages": (40, lambda size: chat(messages=turns(size))),
    "dropped_messages": (2000, lambda size: chat(messages=turns(size), truncate=True)),
    "tools": (12, lambda size: chat(tools=[tool(number) for number in range(size)])),
    "labels": (
        1000,
        lambda size: complete(choice=[f"a{time.monotonic()}", *(f"a {each}" for each in range(size))]),
    ),
    "text_to_tokenise": (100_000, lambda size: [(Tokenize, {"input": prose(size, 0)})]),
}


async def run(engine, requests):
    async with engine.connect() as channel:
        for number, (kind, fields) in enumerate(requests):
            await channel.send(kind(id=str(number), **fields))
        events, left = [], len(requests)
        while left:
            events.append(event := await channel.receive())
            assert not isinstance(event, Failed), event
            left -= isinstance(event, Done)


async def seconds(engine, requests):
    gc.collect()
    started = time.process_time()
    await run(engine, requests)
    return time.process_time() - started


async def peak_bytes(engine, requests):
    gc.collect()
    tracemalloc.start()
    await run(engine, requests)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


async def measure(name, model):
    usual, requests_for = CASES[name]
    async with Engine(model, threads=1) if model else ScriptedEngine("a") as engine:
        sizes = usual, 10 * usual
        rounds = [[await seconds(engine, requests_for(size)) for size in sizes] for _ in range(3)]
        short, long = map(min, zip(*rounds, strict=True))
        small, large = [await peak_bytes(engine, requests_for(size)) for size in sizes]
    print(
        f"{name}, {usual} to {10 * usual}: {long / short:.1f} times the CPU time, {long:.2f} s;",
        f"{large / small:.1f} times the memory, {large / 2**20:.1f} MiB",
        flush=True,
    )


if __name__ == "__main__":
    run_cases(measure, CASES, __doc__)
