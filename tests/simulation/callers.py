"""The callers: they send requests through the ingress, read their events, and keep what became of them."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from callboard.actors.ingress.admission import Sender
from callboard.engine.tasks import Callbacks
from callboard.protocols.events import Accepted, Delta, Done, Failed, Finished
from callboard.protocols.mailbox import FAR_BEHIND_TOKENS, Mailbox
from callboard.protocols.requests import Complete

from .checks import require
from .requests import Request

_EARLIER_TEXT = Delta(id="earlier", index=0, tokens=[0] * (FAR_BEHIND_TOKENS - 2))


@dataclass(slots=True, eq=False)
class Call:
    """What became of one prompt."""

    id: int
    request: Request
    batch: list = field(default_factory=list)
    """The calls that are sent as one request. The first has its `opened` and its `outcome`."""
    opened: object = None
    outcome: Done | Failed | None = None
    mailbox: Mailbox | None = None
    reading: bool = True
    prepared_bytes: int = 0
    cancelled_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    settled: object = None
    finished: dict = field(default_factory=dict)
    computed: int = 0
    """The tokens that were decoded for it, kept or not."""
    steps: int = 0
    then: object = None

    @property
    def priority(self):
        return opened.priority if (opened := self.batch[0].opened) else self.request.priority

    @property
    def paused(self):
        return self.batch[0].opened.paused

    @property
    def reasons(self):
        return {event.finish_reason for event in self.finished.values()}

    @property
    def wait(self):
        return self.first_token_at - self.request.at


class Callers:
    def __init__(self, world):
        self._world = world
        self._told = set()

    def arrive(self, first):
        world, request = self._world, first.request
        mailbox = world.calls[first.id - 1].mailbox if request.shares_reader else self._new_mailbox(first)
        for call in first.batch:
            call.mailbox = mailbox
            world.checker.on_arrival(call)
            if call.request.cancel_after is not None:
                world.schedule(world.now + call.request.cancel_after, world.cancel, call)
        for after, *change in request.updates:
            world.schedule(world.now + after, world.update, first, *change)
        names = ("n", "priority", "tenant", "timeout", "first_token_timeout")
        options = {name: getattr(request, name) for name in names}
        message = Complete(id=str(first.id), prompt=[""] * len(first.batch), **options)
        answer = world.admission.admit(message, Callbacks(), Sender(mailbox, lambda id: None))
        if isinstance(answer, Failed):
            mailbox.put(answer)
        else:
            first.opened = answer
            world.promises.on_admitted(first)

    def on_settled(self, settled):
        call = self._world.calls[settled.task]
        require(call.settled is None, "terminal", f"task {call.id} settled twice")
        call.settled = settled
        self._end(call)

    def task_began(self, seconds):
        pass

    def task_ended(self, usage):
        pass

    def request_ended(self, request, event, cancelled_at):
        require(request.id not in self._told, "terminal", f"the hooks hear twice of the end of {request.id}")
        self._told.add(request.id)
        for call in self._world.calls[int(request.id)].batch:
            self._end(call)

    def _end(self, call):
        if call.ended_at is None:
            call.ended_at = self._world.now
            self._world.checker.on_ended(call)
            self._world.promises.on_ended(call)
            if call.then:
                self._world.schedule(call.ended_at, call.then)

    def _new_mailbox(self, reader):
        mailbox = Mailbox(lambda: reader.reading and self._read(reader))
        if reader.request.reader_away:
            reader.reading = False
            mailbox.put(_EARLIER_TEXT)
            self._world.schedule(self._world.now + reader.request.reader_away, self._read, reader)
        return mailbox

    def _read(self, reader):
        reader.reading = True
        while reader.mailbox:
            event = reader.mailbox.take()
            if event.id != _EARLIER_TEXT.id and not isinstance(event, Accepted):
                self._see(self._world.calls[int(event.id)], event)

    def _see(self, call, event):
        world = self._world
        require(call.batch[0].outcome is None, "terminal", f"call {call.id} got {event} after its last event")
        if isinstance(event, Done | Failed):
            call.outcome = event
            if call.opened:
                world.admission.release(call.opened)
                world.promises.on_read(call)
            return
        if isinstance(event, Finished) and call is call.batch[0]:
            # A request that ends in the ingress numbers its choices across all of its prompts.
            prompt, index = divmod(event.index, call.request.n)
            call, event = call.batch[prompt], replace(event, index=index)
        if call.first_token_at is None and isinstance(event, Delta):
            call.first_token_at = world.now
        world.checker.on_event(call, event)
