"""The replaceable part of scheduling: who goes first, and who gives way."""

import math
from collections.abc import Sequence

from msgspec import Struct

from .log import get_logger
from .user_calls import ends_the_program

log = get_logger(__name__)

# Work that is passed over for a whole period is boosted, for one quantum.
AGEING_PERIOD_SECONDS = 5.0
AGED_QUANTUM_SECONDS = 2.0


class Job(Struct, frozen=True, kw_only=True):
    """What a policy sees of one prompt and its choices. Times are on the `time.monotonic` clock."""

    serial: int
    """Grows with arrival."""
    priority: int
    """The request's priority, made more urgent for a quantum if it has been passed over for long."""
    tenant: str
    tenant_tokens: float
    """The service that the tenant has had, comparable between tenants."""
    arrival: float
    deadline: float | None
    prompt_tokens: int
    max_tokens: int
    choices: int


class Policy:
    """Orders by priority, then by tenant's share, then by arrival. Subclass it to change that.

    Both methods must be quick and depend on their arguments alone: they run on the event loop and on the
    decode thread, and a rank is kept until the job changes.
    """

    def rank(self, job: Job) -> tuple[float, ...]:
        """The lowest rank runs first. Ties go by arrival."""
        return (job.priority, job.tenant_tokens)

    def victim(self, candidates: Sequence[Job]) -> Job:
        """Picks the running job to pause when slots or cells run out."""
        return max(candidates, key=lambda job: (job.priority, job.serial))


class GuardedPolicy(Policy):
    """Falls back on the default wherever a user's policy fails, so that its bug stops no request."""

    def __init__(self, custom: Policy) -> None:
        self._custom = custom

    def rank(self, job: Job) -> tuple[float, ...]:
        try:
            rank = tuple(map(float, self._custom.rank(job)))
            if any(map(math.isnan, rank)):
                raise ValueError("NaN cannot be ordered")
            return rank
        except BaseException as error:
            if ends_the_program(error):
                raise
            log.exception("policy failed to rank", job=job.serial)
            return super().rank(job)

    def victim(self, candidates: Sequence[Job]) -> Job:
        try:
            return candidates[candidates.index(self._custom.victim(tuple(candidates)))]
        except BaseException as error:
            if ends_the_program(error):
                raise
            log.exception("policy failed to pick a victim")
            return super().victim(candidates)
