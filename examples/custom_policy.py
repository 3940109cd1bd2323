"""Shortest job first, as a custom policy: python examples/custom_policy.py [MODEL]"""

import asyncio
import sys
from collections.abc import Sequence

from callboard import Engine, Job, Policy

TOKENS_PER_SECOND_WAITED = 50


def size(job: Job) -> int:
    return job.prompt_tokens + job.choices * job.max_tokens


class ShortestFirst(Policy):
    def rank(self, job: Job) -> tuple[float, ...]:
        # A later arrival counts as a longer job, so a long one cannot be overtaken for ever.
        return (job.priority, size(job) + TOKENS_PER_SECOND_WAITED * job.arrival)

    def victim(self, candidates: Sequence[Job]) -> Job:
        return max(candidates, key=lambda job: (job.priority, size(job)))


async def main(*model: str) -> None:
    async with Engine(*model, slots=1, policy=ShortestFirst()) as engine:

        async def write(tokens: int) -> None:
            await engine.complete("Once upon a time", max_tokens=tokens, ignore_eos=True)
            print(f"finished {tokens} tokens")

        async with engine.stream(prompt="The others queue behind me.", max_tokens=32, ignore_eos=True):
            await asyncio.gather(write(48), write(24), write(4))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
