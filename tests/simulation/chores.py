"""The threads that do chores."""

from .checks import require


class ChoreWorkers:
    def __init__(self, world):
        self._world, self._chores = world, world.stepper.chores
        self._running = []
        self._chores.call_worker = self._begin

    def check(self):
        """A chore waits only for one that is as urgent, and a quick one for no costly one."""
        for chore in self._chores.open.values():
            if chore.seconds is None and chore not in self._running:
                priority = chore.sequence.parent.task.priority
                ahead = [each for each in self._running if each.costly <= chore.costly]
                is_lifted = chore.priority < priority
                has_cause = is_lifted or any(each.priority <= priority for each in ahead)
                require(
                    has_cause, "urgency", f"task {chore.sequence.parent.task.id} waits for another's chore"
                )

    def _begin(self):
        world = self._world
        if chore := self._chores.take():
            self._running.append(chore)
            seconds = world.calls[chore.sequence.parent.task.id].request.chore_seconds
            world.schedule(world.now + seconds, self._finish, chore, seconds)

    def _finish(self, chore, seconds):
        self._running.remove(chore)
        self._chores.finish(chore, seconds)
        self._world.wake()
        self._begin()
