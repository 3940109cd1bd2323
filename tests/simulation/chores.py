"""The threads that do chores."""

from .checks import require


class ChoreWorkers:
    def __init__(self, world):
        self._world = world
        self._running = []

    @property
    def open(self):
        return {} if self._world.config.kind == "none" else self._world.stepper.runner.chores.open

    def check(self):
        """A chore waits only for one that is as urgent, and a quick one for no costly one."""
        for chore in self.open.values():
            if chore.seconds is None and chore not in self._running:
                priority = chore.sequence.parent.task.priority
                ahead = [each for each in self._running if each.costly <= chore.costly]
                is_lifted = chore.priority < priority
                has_cause = is_lifted or any(each.priority <= priority for each in ahead)
                require(
                    has_cause, "urgency", f"task {chore.sequence.parent.task.id} waits for another's chore"
                )

    def submit(self, job):
        world, (chore, *_) = self._world, job.args
        self._running.append(chore)
        seconds = world.calls[chore.sequence.parent.task.id].request.chore_seconds
        world.schedule(world.now + seconds, lambda: (self._running.remove(chore), job()))
