"""The scheduler's parts, wired as the engine wires them, on one thread and a fake clock.

The decode thread is the main loop. Wherever the real one takes time, the event loop's due work runs.
"""

import heapq
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random

from msgspec.structs import replace

from callboard.actors.ingress.admission import Admission
from callboard.actors.result_queue.delivery import Delivery
from callboard.actors.task_dispatcher.placement import SlotTable
from callboard.actors.task_queue.backlog import Backlog
from callboard.engine.backend import CoreLock, Row
from callboard.engine.messages import Placed, Resize, Results, Settled, Tick
from callboard.engine.step.generating import GeneratingRunner
from callboard.engine.step.ngrams import NgramDrafter
from callboard.engine.step.pooling import PoolingRunner
from callboard.engine.step.setup import StepSetup
from callboard.engine.step.stepper import Stepper
from callboard.engine.step.times import StepTimes
from callboard.protocols.limits import Limits

from .callers import Call, Callers
from .checks import Checker, require
from .deferrals import DeferralWorkers
from .machine import Config, Machine
from .preparing import Workers
from .promises import Promises
from .requests import Request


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
        self._alarm = self._ingress_alarm = None
        self._outbox = []
        self._unread_commands = False
        self.callers = Callers(self)
        self.promises = Promises(self)
        self.deferral_workers = DeferralWorkers(self)
        self._build(config)
        self.checker = Checker(self)
        self.backlog.handle(Resize(config.slots))

    def _new_library(self, config, traits):
        return Machine(config, traits, self)

    def _new_runner(self, setup, **parts):
        drafter = NgramDrafter() if self.config.speculation else None
        return GeneratingRunner(setup, self.config.host_bytes, drafter, **parts)

    def _build(self, config):
        traits = replace(config.traits(), abortable=False) if config.gpu else config.traits()
        self.library = self._new_library(config, traits)
        setup = StepSetup(
            backend=self.library,
            slots=config.slots,
            policy=config.policy,
            times=StepTimes.of(config.step_budget),
            clock=self.clock,
            submit=self.deferral_workers.submit,
            core_lock=CoreLock(),
        )
        setup.gate.wake = self.wake
        self.stepper = Stepper(
            setup, PoolingRunner(setup) if config.kind == "none" else self._new_runner(setup)
        )
        self.stepper.costs.observe(
            1, 0, config.slowness * config.curve([Row(0, 0, [0], 1)], config.efficient_batch)
        )
        gate = self.stepper.gate
        gate.take, gate.publish = partial(self._take, gate.take), partial(self._publish, gate.publish)
        gate.retire = partial(self._retire, gate.retire)
        link = self._link
        workers = Workers(self)
        self.admission = Admission(
            Limits(max_queue=config.max_queue, max_held_bytes=config.max_held_bytes),
            config.policy.weight,
            self.clock,
            self.callers,
            link("ingress", "ingress"),
            workers.send,
            link("ingress", "queue"),
            link("ingress", "results"),
        )
        self.admission.use(workers)
        self.backlog = Backlog(
            config.policy, self.clock, link("queue", "dispatcher"), link("queue", "results")
        )
        self.table = SlotTable(config.policy, link("dispatcher", "queue"), link("dispatcher", "slots"))
        self.delivery = Delivery(
            link("results", "results"), link("results", "queue"), link("results", "ingress")
        )
        self._handlers = {
            "ingress": self._handle_in_ingress,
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
        if request.joins_batch:
            call.batch = self.calls[call.id - 1].batch
        else:
            self.schedule(request.at, self.callers.arrive, call)
        call.batch.append(call)
        return call

    def cancel(self, call):
        if call.cancelled_at is None and call.ended_at is None and (opened := call.batch[0].opened):
            for each in call.batch:
                each.cancelled_at = self.now
            self.admission.cancel(opened)

    def update(self, call, priority=None, paused=None):
        if (opened := call.batch[0].opened) and not opened.last_event:
            self.admission.update(opened, priority, paused)
            self.promises.on_update()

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
            self.deferral_workers.check()
            self._outbox.append(posted)
            if len(self._outbox) == 1:
                self.send("thread", "slots", None)
            self.pass_time(self.now)
        require(False, "progress", f"still busy after {max_steps} steps")

    def schedule(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def wake(self, after=0.0):
        if after:
            self.schedule(self.now + after, self.wake)
        else:
            self._unread_commands = True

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
        self.promises.on_send(message)
        self.schedule(due, self._receive, receiver, message)

    def begin_decode(self, rows, seconds):
        in_slots = self.stepper.roster.in_slots
        decode = Decode(rows, [self.calls[in_slots[row.seq].parent.task.id] for row in rows], self.now)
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
        self.promises.before_message(receiver, message)
        self._handlers[receiver](message)

    def _handle_in_ingress(self, message):
        self.admission.handle(message)
        self.promises.after_ingress()
        if (deadline := self.admission.next_deadline) is not None and deadline != self._ingress_alarm:
            self._ingress_alarm = deadline
            self.schedule(deadline, self._ring_in_ingress)
        if isinstance(message, Settled):
            self.callers.on_settled(message)

    def _ring_in_ingress(self):
        self._ingress_alarm = None
        self._handle_in_ingress(Tick())

    def _handle_in_queue(self, message):
        self.backlog.handle(message)
        if (
            isinstance(message, Placed)
            and None in message.occupants
            and not message.tasks
            and (None, 1) in self.backlog._lines._lines_of_shape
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
        in_slots = self.stepper.roster.in_slots
        self.promises.after_decode(self.decodes[-1], [in_slots[row.seq] for row in self.decodes[-1].rows])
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
            self.pass_time(self.now + 4 * self.config.delay)

    def _due_to_cancel(self, point, calls):
        return [call for call in calls if call.request.cancel_at == (point, call.steps)]
