"""The ingress's workers, with a preparer whose prompts take the time and the memory that the workload says."""

from functools import partial
from types import SimpleNamespace

from callboard.actors.ingress.quantum import run_quantum
from callboard.engine.preparation import Cost
from callboard.engine.tasks import Task
from callboard.protocols.errors import InvalidRequestError

from .requests import Writer

_NEVER_AT_HAND = SimpleNamespace(find=lambda: None, make=lambda: None)


class Workers:
    """A quantum runs at once on a clock of its own, and its answer is sent when the world has caught up."""

    def __init__(self, world):
        self._world = world
        self._now = 0.0

    def send(self, quantum):
        world = self._world
        self._now = world.now
        prepared = run_quantum(quantum, lambda: self._now)
        world.promises.on_quantum(quantum.serial, self._now - world.now)
        world.schedule(self._now, world.send, "workers", "ingress", prepared)

    def prepare(self, request, arrival):
        batch = self._world.calls[int(request.id)].batch
        for call in batch:
            for seconds in call.request.preparation:
                self._now += seconds
                call.prepared_bytes += call.request.weight
                yield Cost(inputs=call.request.weight)
            if call.request.invalid:
                raise InvalidRequestError("the prompt is invalid")
        return [self._task(call, arrival) for call in batch]

    def _task(self, call, arrival):
        """It has its call's number and name, so that the checks can tell the prompts of a request apart."""
        world, request, name = self._world, call.request, str(call.id)
        new_writer = partial(Writer, request, name, logits=world.library.logits, breaks=request.breaks)
        return Task(
            id=call.id,
            request_id=name,
            arrival=arrival.time,
            deadline=None if request.timeout is None else arrival.time + request.timeout,
            new_writer=None if world.config.kind == "none" else new_writer,
            prerequisites=_NEVER_AT_HAND if request.deferral_seconds else None,
            **{
                option: getattr(request, option)
                for option in Task.__struct_fields__
                if hasattr(request, option)
            },
        )
