"""Measures the promises that only a real process can show: python -m tests.stress CASE

`urgent` times the first token of an urgent chat behind 2,400 prompts of low priority. Each other case fills the
default limits over HTTP in one costly way, and reports how far peak resident memory rose, the clients' included.
"""

import argparse
import asyncio
import json
import resource
import time
from collections import Counter
from random import Random

from callboard import Engine, Limits
from callboard.protocols import Complete
from callboard.testing import ScriptedEngine
from tests.conftest import CHAT_MODEL
from tests.soak import connection, send_http
from tests.support.serving import serving

HI = [{"role": "user", "content": "Hi"}]
WORDS = "the of and a to in is you that it he was for on are as with his they at be this from have".split()  # noqa: SIM905


def prose(size, seed):
    return " ".join(Random(seed).choices(WORDS, k=size // 3))[:size]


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


def long_prompts(number):
    return "/v1/completions", {"prompt": [f"{number} {each} " + "a" * 30_000 for each in range(8)]}


def token_ids(number):
    return "/v1/completions", {"prompt": [[257 + number % 2] * 30_000] * 8}


def heavy_messages(number):
    message = {"role": "user", "content": "a", "extra": [{"a": [number]} for _ in range(30_000)]}
    return "/v1/chat/completions", {"messages": [message]}


def constraints(number):
    return "/v1/completions", {"prompt": "a", "choice": [f"{number} label {each}" for each in range(10_000)]}


def scored_prompts(number):
    return "/v1/completions", {"prompt": "a" * 3000, "echo": True, "logprobs": 100, "n": 16, "max_tokens": 0}


def tokens_with_pieces(number):
    return "/tokenize", {"content": "\x7f" * 2**20, "with_pieces": True}


WAITING = {case.__name__: case for case in (long_prompts, token_ids, heavy_messages, constraints)}
RUNNING = {case.__name__: case for case in (scored_prompts, tokens_with_pieces)}


async def status_of(port, path, body):
    """Keeps neither the body nor the answer."""
    async with connection(port) as (reader, writer):
        send_http(writer, path, json.dumps(body).encode())
        del body
        status = int((await reader.readline()).split()[1])
        while await reader.read(2**20):
            pass
        return status


async def fill_the_queue(case, limits):
    """Adds requests that never get a token, until one is refused."""
    async with (
        ScriptedEngine("1", token_delay=3600, slots=1, limits=limits) as engine,
        serving(engine) as doors,
    ):
        calls = [asyncio.create_task(status_of(doors.port, "/v1/completions", {"prompt": "a"}))]
        while not calls[-1].done():
            waiting = engine.status().queue
            calls.append(asyncio.create_task(status_of(doors.port, *case(len(calls)))))
            while not calls[-1].done() and engine.status().queue <= waiting:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        for call in calls:
            call.cancel()
        return f"request {len(calls) - 1} got {calls[-1].result()}"


async def run_together(case, limits):
    async with ScriptedEngine("1", limits=limits) as engine, serving(engine) as doors:
        statuses = await asyncio.gather(*(status_of(doors.port, *case(number)) for number in range(4)))
        return f"four requests got {dict(Counter(statuses))}"


def peak_mib():
    """On Linux, which counts in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["urgent", *WAITING, *RUNNING])
    parser.add_argument("--max-held-bytes", type=int, default=Limits().max_held_bytes)
    options = parser.parse_args()
    name, limits = options.case, Limits(max_held_bytes=options.max_held_bytes)
    if name == "urgent":
        asyncio.run(urgent())
    else:
        before = peak_mib()
        outcome = asyncio.run(
            fill_the_queue(WAITING[name], limits) if name in WAITING else run_together(RUNNING[name], limits)
        )
        print(f"{name}: {peak_mib() - before} MiB more, and {outcome}, in {time.process_time():.0f} s of CPU")
