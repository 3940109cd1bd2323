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
        """A deferral waits only for one that is as urgent, and a quick one for no costly one."""
        for deferral in self.open.values():
            if deferral.seconds is None and deferral not in self._running:
                priority = deferral.sequence.parent.task.priority
                ahead = [each for each in self._running if each.costly <= deferral.costly]
                is_boosted = deferral.priority < priority
                has_cause = is_boosted or any(each.priority <= priority for each in ahead)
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
