"""The part of scheduling that an application can steer: tenants' weights, order, and who gives way."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import Struct

from .fair import IDLE_PRIORITY
from .log import get_logger
from .user_calls import ends_the_program

log = get_logger(__name__)

T = TypeVar("T")

# A task that gets slots may advance for this long before an equal can take them.
QUANTUM_SECONDS = 0.5


class Job(Struct, frozen=True, kw_only=True):
    """What a policy sees of one prompt and its choices. Times are on the `time.monotonic` clock."""

    serial: int
    """Grows with arrival."""
    request_id: str = ""
    """As the caller gave it, so that an application can look up what it knows of the request."""
    priority: int
    tenant: str
    tenant_tokens: float = 0.0
    """What the tenant has had of the slots, for its weight. It is only for comparing two jobs of one priority, in
    `preempts`. In `rank`, which compares the jobs of one tenant, it is 0."""
    arrival: float
    deadline: float | None
    """When the request's `timeout` runs out."""
    prompt_tokens: int
    max_tokens: int
    choices: int
    generated_tokens: int = 0
    """Over all of its choices, up to half a second ago."""


class Policy:
    """Steers the scheduler. Subclass it, and override any of its methods.

    Priorities, and the shares of tenants within one, are the scheduler's. The methods must be quick, and give
    the same answer when they are asked again: they run on the event loop and on the engine's threads. If one raises,
    the default decides, and its first failure is logged.
    """

    def weight(self, tenant: str) -> float:
        """Tenants of one priority that compete get slots and prompt time in proportion to this."""
        return 1.0

    def rank(self, job: Job) -> tuple[float, ...]:
        """Orders one tenant's jobs of one priority, the lowest first. Ties go by arrival."""
        return (job.priority,)

    def preempts(self, waiting: Job, running: Job) -> bool:
        """Whether `waiting`, which is next and finds no room, may pause `running`.

        By default it may if it is more urgent, or is as urgent and its tenant is owed more. A job that has only just
        got its slot keeps it for half a second of progress, unless a more urgent one waits.
        """
        return (waiting.priority, waiting.tenant_tokens) < (running.priority, running.tenant_tokens)

    def victim(self, candidates: Sequence[Job]) -> Job:
        """Picks the job to pause: among those that `preempts` allows, or among all when the pool overflows."""
        return max(candidates, key=lambda job: (job.priority, job.tenant_tokens, job.serial))


class GuardedPolicy(Policy):
    """Falls back on the default wherever a user's policy fails, so that its bug stops no request."""

    def __init__(self, custom: Policy) -> None:
        self._custom = custom
        self._has_failed_to: set[str] = set()

    def weight(self, tenant: str) -> float:
        def ask(policy: Policy) -> float:
            if not 1e-6 <= (weight := float(policy.weight(tenant))) <= 1e6:
                raise ValueError(f"a weight must be from 1e-6 to 1e6, not {weight}")
            return weight

        return self._guarded(ask, "weigh a tenant")

    def rank(self, job: Job) -> tuple[float, ...]:
        def ask(policy: Policy) -> tuple[float, ...]:
            if any(map(math.isnan, rank := tuple(map(float, policy.rank(job))))):
                raise ValueError("NaN cannot be ordered")
            return rank

        # The application knows nothing of work ahead, which is cancelled and never has to be preempted.
        return super().rank(job) if job.priority == IDLE_PRIORITY else self._guarded(ask, "rank")

    def preempts(self, waiting: Job, running: Job) -> bool:
        return self._guarded(lambda policy: bool(policy.preempts(waiting, running)), "say who is preempted")

    def victim(self, candidates: Sequence[Job]) -> Job:
        def ask(policy: Policy) -> Job:
            return candidates[candidates.index(policy.victim(tuple(candidates)))]

        return self._guarded(ask, "pick a victim")

    def _guarded(self, ask: Callable[[Policy], T], purpose: str) -> T:
        try:
            return ask(self._custom)
        except BaseException as error:
            if ends_the_program(error):
                raise
            if purpose not in self._has_failed_to:
                self._has_failed_to.add(purpose)
                log.exception(f"policy failed to {purpose}")
            return ask(Policy())
