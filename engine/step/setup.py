"""What the parts of a step have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ..backend import Backend, CoreLock
from ..costs import StepCosts
from ..policy import Policy
from ..settings import Settings
from ..threads import ThreadPool
from .gate import Gate
from .times import StepTimes


@dataclass(kw_only=True)
class StepSetup:
    backend: Backend
    slots: int
    policy: Policy
    times: StepTimes
    clock: Callable[[], float]
    submit: Callable[[Callable[[], None]], None]
    """Runs a function on another thread."""
    core_lock: CoreLock

    def __post_init__(self) -> None:
        self.costs = StepCosts(self.backend.traits)
        self.gate = Gate(self.backend, self.times.arrival, self.clock)

    @classmethod
    def of(
        cls,
        settings: Settings,
        backend: Backend,
        slots: int,
        workers: ThreadPool,
        core_lock: CoreLock,
        clock: Callable[[], float],
    ) -> Self:
        return cls(
            backend=backend,
            slots=slots,
            policy=settings.scheduling_policy(),
            times=StepTimes.of(settings.step_budget),
            clock=clock,
            submit=workers.submit,
            core_lock=core_lock,
        )
