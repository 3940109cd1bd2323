"""Earliest deadline first, with weighted tenants: python examples/custom_policy.py [MODEL]"""

import asyncio
import math
import sys
import time

from callboard import Engine, Job, Policy

STORY = "Once upon a time"


class EarliestDeadline(Policy):
    """Tenants share the engine by weight, and each spends its share on whichever of its requests is due first."""

    def __init__(self, weights: dict[str, float]) -> None:
        self._weights = weights
        self.due: dict[str, float] = {}
        """By request id, set before the request is sent. Unlike a `timeout`, a missed one does not end the request."""

    def weight(self, tenant: str) -> float:
        return self._weights.get(tenant, 1)

    def rank(self, job: Job) -> tuple[float, ...]:
        return (self.due.get(job.request_id, job.deadline or math.inf),)

    def preempts(self, waiting: Job, running: Job) -> bool:
        if (waiting.priority, waiting.tenant) == (running.priority, running.tenant):
            return self.rank(waiting) < self.rank(running)
        # No deadline takes another tenant's share.
        return super().preempts(waiting, running)


async def main(*model: str) -> None:
    policy = EarliestDeadline({"paid": 3, "free": 1})
    async with Engine(*model, slots=1, policy=policy) as engine:

        async def write(name: str, due_in: float) -> None:
            policy.due[name] = time.monotonic() + due_in
            try:
                await engine.complete(STORY, max_tokens=16, ignore_eos=True, tenant="paid", request_id=name)
            finally:
                del policy.due[name]
            print(f"finished the {name}")

        print("A report has the only slot when two requests arrive that are due sooner.")
        async with engine.stream(prompt="The report:", ignore_eos=True, tenant="paid", timeout=600) as report:
            await anext(report)
            await asyncio.gather(write("summary", due_in=60), write("reply", due_in=5))
            report.cancel()
            print(f"the report was paused for {(await report.reply()).usage.paused_seconds:.1f} s")

        print("Two tenants each want the slot all the time.")
        written = {"paid": 0, "free": 0}

        async def keep_writing(tenant: str) -> None:
            while sum(written.values()) < 640:
                reply = await engine.complete(STORY, max_tokens=8, ignore_eos=True, tenant=tenant)
                written[tenant] += reply.usage.completion_tokens

        await asyncio.gather(*(keep_writing(tenant) for tenant in [*written] * 2))
        print(f"paid got {written['paid']} tokens, and free got {written['free']}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
