"""Measures an urgent stream beside less urgent work that is costly, as a constraint's masks can be."""

import asyncio
import time
from itertools import pairwise

from callboard import Engine
from callboard.protocols import Complete
from tests.conftest import CHAT_MODEL

from .prose import prose

NESTED = 'root ::= item+\nitem ::= word | "(" root ")"\nword ::= [a-zA-Z ,.]+'
AMBIGUOUS = 'root ::= item+\nitem ::= word " "? | "(" root ")"\nword ::= [a-zA-Z ,.]+'
BACKTRACKING = {"const": "a" * 27 + "!", "not": {"pattern": "^(a|aa)+$"}}
OPENING = "It was a dark night and"
COSTLY = {
    "unconstrained choices": {"prompt": OPENING, "n": 7, "min_tokens": 1000},
    "a nested repeat": {"prompt": OPENING, "n": 7, "min_tokens": 1000, "grammar": NESTED},
    "an ambiguous grammar": {"prompt": OPENING, "n": 7, "min_tokens": 1000, "grammar": AMBIGUOUS},
    "long prompts": {"prompt": [prose(4000, seed) for seed in range(200)], "max_tokens": 1},
    "slow final checks": {"prompt": [OPENING] * 200, "json_schema": BACKTRACKING},
}


async def gaps_of_a_stream(engine):
    async with engine.stream(
        prompt="Once upon a time", max_tokens=200, ignore_eos=True, priority=-1
    ) as stream:
        times = [time.monotonic() async for _ in stream]
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    return f"{200 / (times[-1] - times[0]):.0f} tokens a second, worst gap {gaps[-1]:.2f} s"


async def read_all(channel):
    async for _ in channel:
        pass


async def masks():
    async with Engine(CHAT_MODEL) as engine:
        print("alone:", await gaps_of_a_stream(engine))
        for name, options in COSTLY.items():
            async with engine.connect() as channel:
                await channel.send(Complete(id="costly", priority=10, **options))
                # Or it would be paused for its reader.
                reading = asyncio.create_task(read_all(channel))
                await asyncio.sleep(8)
                written = max(slot.generated_tokens for slot in engine.status().slots)
                print(f"beside {name}, {written} tokens into it:", await gaps_of_a_stream(engine))
            await reading


if __name__ == "__main__":
    asyncio.run(masks())
