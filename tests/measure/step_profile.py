"""Measures what is inside a step."""

import asyncio
import time
from collections import Counter
from statistics import median

from callboard import Engine
from callboard.bench import texts
from callboard.engine.llama.samplers import LlamaSampler
from tests.conftest import CHAT_MODEL
from tests.support.probes import stepper_of, until

RUNS = 3
LOADS = {
    "1 stream": (1, 192, {}),
    "8 streams": (8, 96, {}),
    "64 streams": (64, 40, {}),
    "1 stream, top_p alone": (1, 192, {"top_k": 0, "min_p": 0}),
}


def timed(owner, name, seconds, calls):
    original = getattr(owner, name)

    def wrapper(*arguments):
        started = time.perf_counter()
        result = original(*arguments)
        seconds[name] += time.perf_counter() - started
        calls[name] += 1
        return result

    setattr(owner, name, wrapper)


async def profile_steps():
    seconds, calls = Counter(), Counter()

    async def read(engine, number, **options):
        prompt = texts.QUESTIONS[number % len(texts.QUESTIONS)]
        async with engine.stream(prompt=prompt, seed=number, ignore_eos=True, **options) as stream:
            await stream.reply()

    async def measure(engine, streams, tokens, options):
        readers = asyncio.gather(
            *(read(engine, each, max_tokens=tokens, **options) for each in range(streams))
        )
        await until(lambda: sum(slot.state == "generating" for slot in engine.status().slots) == streams)
        seconds.clear(), calls.clear()
        started = time.perf_counter()
        await readers
        wall, steps = time.perf_counter() - started, calls["_compute"]
        outside = 1 - (seconds["_compute"] + seconds["pick"]) / wall
        return (
            1e3 * wall / steps,
            1e3 * seconds["plan"] / steps,
            1e3 * seconds["pick"] / calls["pick"],
            100 * outside,
        )

    timed(LlamaSampler, "pick", seconds, calls)
    async with Engine(CHAT_MODEL, slots=64, ctx_size=8192, speculation=False) as engine:
        timed(stepper_of(engine).runner, "plan", seconds, calls)
        timed(stepper_of(engine).backend, "_compute", seconds, calls)
        print(f"{'':24}{'step ms':>12}{'plan ms':>12}{'sample ms':>12}{'outside %':>12}")
        for name, load in LOADS.items():
            runs = [await measure(engine, *load) for _ in range(RUNS)]
            print(f"{name:24}" + "".join(f"{median(column):12.3f}" for column in zip(*runs, strict=True)))


if __name__ == "__main__":
    asyncio.run(profile_steps())
