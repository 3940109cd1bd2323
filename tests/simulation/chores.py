"""The thread that does chores, one at a time."""


class ChoreWorker:
    def __init__(self, world):
        self._world = world
        self._busy = False
        world.stepper.chores.call_worker = self._begin

    def _begin(self):
        world = self._world
        if not self._busy and (chore := world.stepper.chores.take()):
            self._busy, seconds = True, world.calls[chore.sequence.parent.task.id].request.chore_seconds
            world.schedule(world.now + seconds, self._finish, chore, seconds)

    def _finish(self, chore, seconds):
        self._world.stepper.chores.finish(chore, seconds)
        self._world.wake()
        self._busy = False
        self._begin()
