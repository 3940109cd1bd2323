"""The scheduler's parts, wired as the engine wires them, on one thread and a fake clock.

The decode thread is the main loop. Wherever the real one takes time, the event loop's due work runs.
"""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from msgspec.structs import replace

from callboard.actors.result_queue.delivery import Delivery
from callboard.actors.task_dispatcher.placement import SlotTable
from callboard.actors.task_queue.backlog import Backlog
from callboard.engine.backend import Row
from callboard.engine.messages import CancelTasks, Enqueue, Placed, Results, Route, Tick
from callboard.engine.step.generating import GeneratingStepper
from callboard.engine.step.ngrams import NgramDrafter
from callboard.engine.step.pooling import PoolingStepper
from callboard.engine.step.stepper import StepperSettings
from callboard.engine.tasks import Task
from callboard.protocols.events import Accepted, Delta
from callboard.protocols.mailbox import FAR_BEHIND_TOKENS, Mailbox

from .checks import Checker, require
from .machine import Config, Machine
from .requests import Request, Writer

_EARLIER_TEXT = Delta(id="earlier", index=0, tokens=[0] * (FAR_BEHIND_TOKENS - 2))


@dataclass(slots=True, eq=False)
class Call:
    """What became of a request."""

    id: int
    request: Request
    mailbox: Mailbox | None = None
    reading: bool = True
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
    def reasons(self):
        return {event.finish_reason for event in self.finished.values()}

    @property
    def wait(self):
        return self.first_token_at - self.request.at


@dataclass(slots=True)
class Decode:
    rows: list
    calls: list
    started: float
    ended: float = 0.0
    outcome: str = "ok"


class World:
    def __init__(self, config=None, seed=0, **settings):
        self.config = config = config or Config(**settings)
        self.random = Random(seed)
        self.now = 0.0
        self.calls = {}
        self.decodes = []
        self.steps = []
        self.history = []
        """Every message, decode and step, as (time, where, what)."""
        self.inbox_sizes = Counter()
        self._agenda, self._order, self._last_due = [], count(), {}
        self._alarm = None
        self._outbox = []
        self._unread_commands = False
        self._build(config)
        self.checker = Checker(self)

    def _build(self, config):
        traits = replace(config.traits(), abortable=False) if config.gpu else config.traits()
        self.library = Machine(config, traits, self)
        settings = StepperSettings(
            slots=config.slots,
            policy=config.policy,
            step_budget=config.step_budget,
            host_cache_bytes=config.host_bytes,
        )
        if config.kind == "none":
            self.stepper = PoolingStepper(self.library, settings, self.clock)
        else:
            drafter = NgramDrafter() if config.speculation else None
            self.stepper = GeneratingStepper(self.library, settings, self.clock, drafter)
        self.stepper.costs.observe(
            1, 0, config.slowness * config.curve([Row(0, 0, [0], 1)], config.efficient_batch)
        )
        gate = self.stepper.gate
        gate.take, gate.publish = partial(self._take, gate.take), partial(self._publish, gate.publish)
        gate.retire = partial(self._retire, gate.retire)
        link = self._link
        self.backlog = Backlog(
            config.slots, config.policy, self.clock, link("queue", "dispatcher"), link("queue", "results")
        )
        self.table = SlotTable(
            config.slots, config.policy, link("dispatcher", "queue"), link("dispatcher", "slots")
        )
        self.delivery = Delivery(
            link("results", "results"), link("results", "queue"), link("results", "ingress")
        )
        self._handlers = {
            "ingress": self._gather,
            "queue": self._handle_in_queue,
            "dispatcher": self.table.handle,
            "slots": self._handle_in_slots,
            "results": self.delivery.handle,
        }

    def clock(self):
        return self.now

    def submit(self, prompt, then=None, **options):
        """`then` is called when the request has ended."""
        request = prompt if isinstance(prompt, Request) else Request(prompt, **{"at": self.now, **options})
        call = self.calls[len(self.calls) + 1] = Call(len(self.calls) + 1, request, then=then)
        self.schedule(request.at, self._arrive, call)
        return call

    def cancel(self, call):
        if call.cancelled_at is None and call.ended_at is None:
            call.cancelled_at = self.now
            self.send("ingress", "queue", CancelTasks([call.id]))

    def run(self, max_steps=20_000):
        """Runs until nothing is left to happen, and checks that nothing is left over."""
        for _ in range(max_steps):
            while not (self.stepper.busy or self._unread_commands):
                if not self._agenda:
                    self.checker.at_rest()
                    return self
                self.pass_time(self._agenda[0][0])
            posted = self.stepper.step()
            if posted.step:
                self.steps.append(posted.step)
                self.history.append((self.now, "step", posted.step))
            self.checker.after_step(posted, self._unread_commands)
            self._outbox.append(posted)
            if len(self._outbox) == 1:
                self.send("thread", "slots", None)
            self.pass_time(self.now)
        require(False, "progress", f"still busy after {max_steps} steps")

    def schedule(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def pass_time(self, end, until_aborted=False):
        agenda, library = self._agenda, self.library
        while not (until_aborted and library.flag):
            if not agenda or agenda[0][0] > end:
                self.now = max(self.now, end)
                return
            time, _, action, arguments = heapq.heappop(agenda)
            self.now = max(self.now, time)
            action(*arguments)

    def send(self, sender, receiver, message):
        # Only each sender's order is kept, except that a `Route` has to come before its task's results.
        line = receiver if receiver == "results" else (sender, receiver)
        due = max(self._last_due.get(line, 0.0), self.now + self.config.delay * self.random.random() ** 3)
        self._last_due[line] = due
        self.inbox_sizes[receiver] += 1
        self.checker.on_send(receiver, message)
        self.schedule(due, self._receive, receiver, message)

    def begin_decode(self, rows, seconds):
        seated = self.stepper.roster.seated
        decode = Decode(rows, [self.calls[seated[row.seq].parent.task.id] for row in rows], self.now)
        self.decodes.append(decode)
        self.history.append((self.now, "decode", decode))
        for call, row in zip(decode.calls, rows, strict=True):
            call.computed += len(row.tokens)
        self.checker.before_decode(decode)
        for call in self._due_to_cancel("decoding", decode.calls):
            self.schedule(self.now + seconds * self.random.random() ** 2, self.cancel, call)
        return decode

    def _link(self, sender, receiver):
        return partial(self.send, sender, receiver)

    def _receive(self, receiver, message):
        self.inbox_sizes[receiver] -= 1
        self.history.append((self.now, receiver, message))
        self._handlers[receiver](message)

    def _arrive(self, call):
        request, name = call.request, str(call.id)
        call.mailbox = self.calls[call.id - 1].mailbox if request.shares_reader else self._new_mailbox(call)
        new_writer = partial(Writer, request, name, logits=self.library.logits, breaks=request.breaks)
        task = Task(
            id=call.id,
            request_id=name,
            arrival=self.now,
            deadline=None if request.timeout is None else self.now + request.timeout,
            new_writer=None if self.config.kind == "none" else new_writer,
            **{option: getattr(request, option) for option in _TASK_OPTIONS},
        )
        self.checker.on_arrival(call)
        self.send(
            "ingress",
            "results",
            Route(Accepted(id=name, choices=task.n, prompt_tokens=len(task.prompt)), [task], call.mailbox),
        )
        self.send("ingress", "queue", Enqueue([task]))
        if request.cancel_after is not None:
            self.schedule(self.now + request.cancel_after, self.cancel, call)

    def _new_mailbox(self, reader):
        mailbox = Mailbox(lambda: reader.reading and self._read(reader))
        if reader.request.reader_away:
            reader.reading = False
            mailbox.put(_EARLIER_TEXT)
            self.schedule(self.now + reader.request.reader_away, self._read, reader)
        return mailbox

    def _read(self, reader):
        reader.reading = True
        while reader.mailbox:
            event = reader.mailbox.take()
            if event.id != _EARLIER_TEXT.id and not isinstance(event, Accepted):
                call = self.calls[int(event.id)]
                if call.first_token_at is None and isinstance(event, Delta):
                    call.first_token_at = self.now
                self.checker.on_event(call, event)

    def _gather(self, settled):
        call = self.calls[settled.task]
        self.checker.on_settled(call)
        call.settled, call.ended_at = settled, self.now
        if call.then:
            call.then()

    def _handle_in_queue(self, message):
        self.backlog.handle(message)
        if (
            isinstance(message, Placed)
            and message.free_slots
            and not message.tasks
            and (None, 1, False) in self.backlog._lines
        ):
            self.history.append((self.now, "note", "slots held back for a group"))
        deadline = self.backlog.next_deadline
        if deadline is not None and deadline != self._alarm:
            self._alarm = deadline
            self.schedule(deadline, self._ring)

    def _ring(self):
        if self._alarm is not None and self._alarm <= self.now:
            self._alarm = None
            self._handle_in_queue(Tick())

    def _handle_in_slots(self, command):
        if command:
            self._unread_commands = True
            self.stepper.gate.post(command)
            self.checker.on_command(command)
            return
        posted, self._outbox = self._outbox, []
        for each in posted:
            if each.report:
                self.send("slots", "dispatcher", each.report)
        if items := [item for each in posted for item in each.results.items]:
            self.send("slots", "results", Results(items))

    def _take(self, take):
        self._unread_commands = False
        return take()

    def _publish(self, publish, members, *arguments):
        self._linger("planned", [self.calls[member.task] for member in members])
        published = publish(members, *arguments)
        if not published:
            self.history.append((self.now, "note", "the step was not published"))
        return published

    def _retire(self, retire):
        self.checker.after_decode()
        calls = self.decodes[-1].calls
        self._linger("decoded", calls)
        for call in set(calls):
            call.steps += 1
        retire()

    def _linger(self, point, calls):
        """Holds the decode thread here until a cancel that is aimed at this point has reached the gate."""
        for call in self._due_to_cancel(point, calls):
            self.history.append((self.now, "note", f"cancel when {point}"))
            self.cancel(call)
            self.pass_time(self.now + 3 * self.config.delay)

    def _due_to_cancel(self, point, calls):
        return [call for call in calls if call.request.cancel_at == (point, call.steps)]


_TASK_OPTIONS = [name for name in Request.__slots__ if name in Task.__struct_fields__]
