"""The threads that do deferrals."""

from .checks import require


class DeferralWorkers:
    def __init__(self, world):
        self._world = world
        self._running = []

    @property
    def open(self):
        return {} if self._world.config.kind == "none" else self._world.stepper.runner.deferrals.open

    def check(self):
        """A deferral waits only for those of its own priority: a costly one, its tenant's, or four."""
        for deferral in self.open.values():
            if deferral.seconds is None and deferral not in self._running:
                equals = [each for each in self._running if each.flow.priority == deferral.flow.priority]
                is_behind = any(
                    each.costly if deferral.costly else each.flow == deferral.flow and not each.costly
                    for each in equals
                )
                has_cause = is_behind or len(equals) >= 4 or len(self._running) >= 8
                require(
                    has_cause,
                    "urgency",
                    f"task {deferral.sequence.parent.task.id} waits for another's deferral",
                )

    def submit(self, job):
        world, (deferral, *_) = self._world, job.args
        self._running.append(deferral)
        seconds = world.calls[deferral.sequence.parent.task.id].request.deferral_seconds
        world.schedule(world.now + seconds, lambda: (self._running.remove(deferral), job()))
