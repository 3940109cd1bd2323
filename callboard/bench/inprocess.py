"""How an engine and its host treat each other. Run as `python -m callboard.bench.inprocess NAME MODEL`."""

import asyncio
import json
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import callboard

from .session import Metrics
from .stats import percentile
from .texts import PROSE

Timer = Callable[[str, int], Awaitable[float]]
_TICK = 0.005


@contextmanager
def _busy_thread() -> Iterator[None]:
    running = True

    def spin() -> None:
        while running:
            sum(number * number for number in range(100))

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


async def busy_host(timed: Timer) -> Metrics:
    before = await timed("Rivers run to the sea because", 48)
    with _busy_thread():
        busy = await timed("Bread rises in the oven because", 48)
    alone = (before + await timed("Stars shine in the night because", 48)) / 2
    return {"busy-host": busy / alone, "busy-host.alone": alone, "busy-host.busy": busy}


async def loop_lag(timed: Timer) -> Metrics:
    lags = []
    prefill = asyncio.ensure_future(timed(" ".join(PROSE.split()[:800]), 1))
    while not prefill.done():
        due = perf_counter() + _TICK
        await asyncio.sleep(_TICK)
        lags.append(perf_counter() - due)
    return {"loop-lag": percentile(lags, 99), "loop-lag.worst": max(lags), "loop-lag.prefill": await prefill}


async def _measure(name: str, model: str) -> Metrics:
    async with callboard.Engine(model, threads=1, speculation=False) as engine:

        async def timed(prompt: str, max_tokens: int) -> float:
            started = perf_counter()
            await engine.complete(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
            return perf_counter() - started

        await timed("Hello", 4)
        return await {"busy-host": busy_host, "loop-lag": loop_lag}[name](timed)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_measure(*sys.argv[1:]))))
