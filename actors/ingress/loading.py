"""When the ingress has the model unloaded, and loaded again."""

from collections.abc import Callable

from callboard.engine.messages import Load, Unload
from callboard.protocols.events import ModelState

# A router sends nothing to a server that is unhealthy, so a load that has failed is also tried again unasked.
FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 60.0


class Loading:
    """The model is unloaded only while it has no task, so none ever outlives its model."""

    def __init__(
        self,
        idle_seconds: float | None,
        clock: Callable[[], float],
        to_slots: Callable[[Load | Unload], None],
    ) -> None:
        self._idle_seconds = idle_seconds
        self._clock = clock
        self._to_slots = to_slots
        self._retry_seconds = FIRST_RETRY_SECONDS
        self.state: ModelState = "unloaded"
        self.is_overdue = False
        self.failure: str | None = None
        """Why the latest load failed."""
        self.deadline: float | None = None
        """When to unload an idle model, or to try a failed load again."""

    def update(self, is_needed: bool, is_in_use: bool = False) -> None:
        """A model that is in use and not needed is unloaded on time all the same, once that work has stopped."""
        is_due = self.deadline is not None and self.deadline <= self._clock()
        if self.state == "unloaded" and (is_needed or is_due):
            self.state, self.deadline = "loading", None
            self._to_slots(Load())
        elif self.state == "loaded" and self._idle_seconds is not None:
            self.is_overdue = (is_due or self.is_overdue) and not is_needed
            if is_needed or self.is_overdue:
                self.deadline = None
            elif self.deadline is None:
                self.deadline = self._clock() + self._idle_seconds
            if self.is_overdue and not is_in_use:
                self.state, self.is_overdue = "unloaded", False
                self._to_slots(Unload())

    def see_success(self) -> None:
        self.state, self.failure, self._retry_seconds = "loaded", None, FIRST_RETRY_SECONDS

    def see_failure(self, reason: str) -> None:
        self.state, self.failure, self.deadline = "unloaded", reason, self._clock() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
