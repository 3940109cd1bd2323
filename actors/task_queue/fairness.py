"""Equal shares of tokens between tenants."""

from collections import Counter

from msgspec.structs import replace

from callboard.engine.heap import Heap, Rank
from callboard.engine.policy import Job, Policy


class Shares:
    """Counts each active tenant's tokens against a virtual clock, as fair queueing does.

    A tenant that starts to wait is boosted to the clock, so that being away earns it nothing. The clock moves
    with all service, so that a stream of new tenants cannot keep an old one waiting.
    """

    def __init__(self) -> None:
        self.tokens: dict[str, float] = {}
        self._tasks: Counter[str] = Counter()
        self._clock = 0.0

    def join(self, tenant: str, already_waiting: bool) -> None:
        self._tasks[tenant] += 1
        if not already_waiting:
            self.tokens[tenant] = max(self.tokens.get(tenant, 0.0), self._clock)

    def leave(self, tenant: str) -> None:
        self._tasks[tenant] -= 1
        if not self._tasks[tenant]:
            del self._tasks[tenant], self.tokens[tenant]

    def begin_quantum(self, tenant: str) -> None:
        self._clock = max(self._clock, self.tokens[tenant])

    def charge(self, tenant: str, tokens: int) -> None:
        if tenant in self.tokens:
            self.tokens[tenant] += tokens
            self._clock += tokens / len(self.tokens)


class FairLine:
    """Jobs in the policy's order. Only each tenant's first job is re-ranked when its share changes."""

    def __init__(self, policy: Policy, shares: Shares) -> None:
        self._policy = policy
        self._shares = shares
        self._jobs: dict[int, Job] = {}
        self._by_tenant: dict[str, Heap[int]] = {}
        self._tenants: Heap[str] = Heap()

    def __len__(self) -> int:
        return len(self._jobs)

    def has(self, tenant: str) -> bool:
        return tenant in self._by_tenant

    def add(self, job: Job) -> None:
        job = self._jobs[job.serial] = replace(job, tenant_tokens=0.0)
        self._by_tenant.setdefault(job.tenant, Heap()).set(job.serial, self._rank(job))
        self.refresh(job.tenant)

    def remove(self, serial: int) -> None:
        tenant = self._jobs.pop(serial).tenant
        self._by_tenant[tenant].discard(serial)
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
            self._tenants.discard(tenant)
        self.refresh(tenant)

    def refresh(self, tenant: str) -> None:
        if tenant in self._by_tenant:
            self._tenants.set(tenant, self._rank(self._first_of(tenant)))

    def first_rank(self) -> Rank:
        return self._tenants.first_rank()

    def first(self) -> Job:
        return self._first_of(self._tenants.first())

    def front(self, count: int, rival: Rank | None) -> list[Job]:
        """The first job, and up to `count` in all that would go before `rival` if each were served in turn."""
        front, tokens = [self.first()], self._shares.tokens
        while len(front) < count and len(self) > 1:
            tokens[front[-1].tenant] += front[-1].prompt_tokens
            self.remove(front[-1].serial)
            if rival and rival < self.first_rank():
                break
            front.append(self.first())
        for job in reversed(front):
            tokens[job.tenant] = job.tenant_tokens
            self.add(job)
        return front

    def _first_of(self, tenant: str) -> Job:
        job = self._jobs[self._by_tenant[tenant].first()]
        return replace(job, tenant_tokens=self._shares.tokens[tenant])

    def _rank(self, job: Job) -> Rank:
        return (self._policy.rank(job), job.serial)
