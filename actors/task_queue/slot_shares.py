"""What each flow has had of the slots, and which running tasks a waiting one may preempt.

A flow is charged a second for each slot that it holds for a second. Each slot also takes a deposit of one quantum, so
that a tenant does not take every free slot before its first second is up, and two tenants settle at their shares.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from callboard.engine.fair import FairShares, Flow
from callboard.engine.policy import QUANTUM_SECONDS, Job, Policy

# More than of other resources, because an urgent request that waits for a slot makes no progress at all.
_URGENT_SHARE = 0.9


@dataclass(slots=True)
class Tenure:
    """One task's time in its slots."""

    since: float
    is_protected: bool
    """It has just won them on its priority's credit, so even more urgent work waits."""
    is_fresh: bool
    """It has never been in a step, so it has nothing to lose."""
    in_quantum: bool = True


class SlotShares:
    def __init__(self, policy: Policy, now: float) -> None:
        self._policy = policy
        self._held = Counter[Flow]()
        self._charged_until = now
        self.fair = FairShares(QUANTUM_SECONDS, policy.weight, _URGENT_SHARE)

    def advance(self, now: float) -> None:
        seconds, self._charged_until = now - self._charged_until, now
        for flow, slots in self._held.items() if seconds and self.fair.waiting else ():
            self.fair.charge(flow, slots * seconds)

    def see_occupants(self, occupants: Sequence[Job | None]) -> None:
        before, self._held = self._held, Counter([flow_of(job) for job in occupants if job])
        for flow in {**before, **self._held}:
            if self._held[flow] != before[flow]:
                self.fair.set_deposit(flow, self._held[flow] * QUANTUM_SECONDS)

    def victims(self, waiting: Job, running: list[tuple[Job, Tenure]]) -> list[Job]:
        """The policy decides, but only more urgent work cuts a quantum short. So no policy can stop all progress."""
        flow = flow_of(waiting)
        waiting = replace(waiting, tenant_tokens=self.fair.tag(flow))
        victims = []
        for job, tenure in running:
            has_idled = tenure.is_fresh and self._charged_until - tenure.since >= QUANTUM_SECONDS
            is_outranked = waiting.priority < job.priority
            if not tenure.in_quantum or (not tenure.is_protected and (is_outranked or has_idled)):
                # Another tenant has to be a quantum ahead even without the slot, or the two would swap it back.
                margin = 0.0 if flow_of(job) == flow else 2 * QUANTUM_SECONDS / self.fair.weight(job.tenant)
                job = replace(job, tenant_tokens=self.fair.tag(flow_of(job)) - margin)
                if self._policy.preempts(waiting, job):
                    victims.append(job)
        return victims


def flow_of(job: Job) -> Flow:
    return Flow(job.priority, job.tenant)
