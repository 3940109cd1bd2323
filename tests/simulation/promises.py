"""The promises of priority, fairness and bounded memory. Each is judged from messages and decodes alone."""

from collections import Counter, defaultdict
from heapq import nsmallest

from callboard.actors.ingress.admission import Submit
from callboard.actors.ingress.budget import HEADROOM
from callboard.actors.ingress.preparation import MAX_WORKERS, WORKERS_PER_TENANT
from callboard.actors.ingress.quantum import QUANTUM_SECONDS, Prepared
from callboard.actors.result_queue.delivery import REPORT_BYTES
from callboard.engine.messages import Admit, CancelTasks, Enqueue, Hold, Reprioritise, Results, Route
from callboard.engine.policy import AGED_QUANTUM_SECONDS, AGEING_PERIOD_SECONDS, Policy
from callboard.engine.step.batching import PATIENCE
from callboard.protocols.events import Delta

from .checks import require
from .requests import LOGPROB_BYTES

# The messages between an arrival and the decode thread, when a pause has to come first.
HOPS = 12
# An arrival may come just after a step was planned, and a pause takes effect in the step after it is read.
STEPS_TO_GIVE_WAY = 3


class Promises:
    def __init__(self, world):
        self._world = world
        self._in_flight = HOPS * world.config.delay
        self._by_serial = {}
        self._submitted, self._in_quantum = set(), set()
        self._prepared, self._held, self._priorities = set(), set(), {}
        self._quanta_passed = defaultdict(Counter)
        self._queued = {}
        """Each call that is past the ingress, and since when."""
        self._steps_passed, self._boosted_seconds = Counter(), Counter()
        self._last_ending = 0.0
        self._choices_passed = defaultdict(set)
        self._served_tenants = set()
        self._result_bytes = Counter()
        self._overdrawn_at = None
        self._seconds_passed = Counter()
        self._boosted_at = {}
        self.run_seconds = 0.0
        """For how long steps stay with one adapter, whoever waits."""

    def on_admitted(self, call):
        self._by_serial[call.opened.serial] = call

    def on_quantum(self, serial, seconds):
        call = self._by_serial[serial]
        longest = max((step for each in call.batch for step in each.request.preparation), default=0)
        require(seconds <= QUANTUM_SECONDS + longest + 1e-9, "urgency", f"call {call.id} keeps its worker")
        self._in_quantum.add(call)
        self._check_rotation(call)

    def before_message(self, receiver, message):
        match message:
            case Submit(serial):
                self._submitted.add(self._by_serial[serial])
            case Prepared(serial):
                self._in_quantum.remove(self._by_serial[serial])
            case Enqueue(tasks):
                self._queued.update({self._world.calls[task.id]: self._world.now for task in tasks})
            case Hold(task):
                self._held.add(task)
            case Admit(task, job) if receiver == "slots":
                self._priorities[task.id] = job.priority
            case Reprioritise(task, priority) if receiver == "slots":
                self._priorities[task] = priority
                if not self._is_boosted(call := self._world.calls[task]):
                    del self._boosted_seconds[call]
            case Results(items):
                self._count_results([item for item in items if isinstance(item, tuple)])

    def after_ingress(self):
        for call in self._unprepared():
            ahead = [each for each in self._in_quantum if each.request.priority <= call.request.priority]
            has_cause = len(ahead) >= WORKERS_PER_TENANT or len(self._in_quantum) >= MAX_WORKERS
            require(has_cause, "urgency", f"call {call.id} waits to be prepared behind less urgent work")
        held = sum(
            each.prepared_bytes
            for call in self._submitted - self._in_quantum
            for each in call.batch
            if call.opened.last_event is None
        )
        require(held <= self._world.config.max_held_bytes, "bytes", f"prompts hold {held} bytes")

    def on_send(self, message):
        if isinstance(message, Route):
            self._prepared.add(message.tasks[0].id)
        elif isinstance(message, CancelTasks):
            self._overdrawn_at = None

    def on_ended(self, call):
        self._queued.pop(call, None)
        self._last_ending = self._world.now

    def on_read(self, call):
        self._submitted.discard(call)
        self._overdrawn_at = None
        for each in call.batch:
            del self._result_bytes[each.id]

    def after_decode(self, decode, sequences):
        """Only the default policy promises an order."""
        self._served_tenants.update(call.request.tenant for call in decode.calls)
        if self._world.checker.is_suspect(sequences[0]):
            # After a failed decode, each of its sequences is tried alone to find the guilty one.
            return
        if type(self._world.config.policy) is Policy and decode.outcome == "ok":
            self._check_urgency(decode)
            self._check_shares(decode, sequences)

    def after_encoding(self, call):
        self._served_tenants.add(call.request.tenant)
        del self._steps_passed[call], self._seconds_passed[call]

    def _unprepared(self):
        return [
            call
            for call in self._submitted - self._in_quantum
            if not (call.id in self._prepared or call.opened.last_event)
        ]

    def _check_rotation(self, call):
        """A tenant that waits for a worker is passed once by each other tenant, and once more by the oldest."""
        priority, tenant = call.request.priority, call.request.tenant
        if any(_priority(each) < priority for each in (*self._unprepared(), *self._in_quantum)):
            # Behind more urgent work, quanta go to the oldest request, whoever's it is.
            return
        waiting = {each.request.tenant for each in self._unprepared() if each.request.priority == priority}
        waiting -= {each.request.tenant for each in self._in_quantum}
        for standing in list(self._quanta_passed):
            if standing[0] == priority and standing[1] not in waiting:
                del self._quanta_passed[standing]
        for other in waiting:
            passed = self._quanta_passed[priority, other]
            passed[tenant] += 1
            require(passed[tenant] <= 2, "shares", f"tenant {tenant!r} keeps the workers from {other!r}")

    def _is_boosted(self, call):
        return self._priorities[call.id] < call.request.priority

    def _is_passed_over(self, call, decode):
        """Whether the scheduler has had time to hear of the call, which is neither held back nor already over."""
        opened, running = call.batch[0].opened, self._world.stepper.roster.tasks
        return (
            call in self._queued
            and max(self._queued[call], self._last_ending) + self._in_flight < decode.started
            and call not in decode.calls
            and opened.cancelled_at is None
            and opened.failure is None
            and call.id not in self._held
            and (call.id in running or call.id not in self._priorities)
            and not self._waits_for_another_thread(call)
        )

    def _waits_for_another_thread(self, call):
        """For the disk, or for a deferral. Other checks bound those waits."""
        stepper = self._world.stepper
        running = stepper.roster.tasks.get(call.id)
        followers = {} if self._world.config.kind == "none" else stepper.runner.residency.followers
        awaited = [followers.get(each, [each])[0] for each in running.in_slots] if running else []
        return any(each.state == "restoring" or each in self._world.deferral_workers.open for each in awaited)

    def _starved_task_awaits_cells(self, now):
        """It may not take them from others, so it keeps its slot until they come free or nothing passes it."""
        waiting = [
            self._world.calls[sequence.parent.task.id]
            for sequence in self._world.stepper.roster.in_slots.values()
            if sequence.state == "waiting"
        ]
        self._boosted_at = {
            call: self._boosted_at.get(call, now) for call in waiting if self._is_boosted(call)
        }
        return any(now - since < 2 * AGEING_PERIOD_SECONDS for since in self._boosted_at.values())

    def _check_urgency(self, decode):
        """The most urgent call of all sits out few steps, except for the quantum of one that has starved."""
        entitled = self._starved_task_awaits_cells(decode.started)
        for call in set(decode.calls):
            if self._is_boosted(call) and decode.started - call.request.at >= AGEING_PERIOD_SECONDS:
                entitled |= self._boosted_seconds[call] < 2 * AGED_QUANTUM_SECONDS + self._in_flight
                if call.first_token_at is not None:
                    self._boosted_seconds[call] += decode.ended - decode.started
            else:
                del self._boosted_seconds[call]
        for call in decode.calls:
            del self._steps_passed[call], self._seconds_passed[call]
        call, *rivals = nsmallest(2, {*self._queued, *decode.calls}, key=_priority)
        if (
            rivals
            and _priority(call) < _priority(rivals[0])
            and not entitled
            and self._is_passed_over(call, decode)
        ):
            self._steps_passed[call] += self._seconds_passed[call] >= self.run_seconds
            self._seconds_passed[call] += decode.ended - decode.started
            passed = self._steps_passed[call]
            require(passed <= STEPS_TO_GIVE_WAY, "urgency", f"task {call.id} waits behind less urgent work")

    def _check_shares(self, decode, sequences):
        """The first call of a second tenant waits for the first tenant's current wave, and at most two more."""
        if len(self._served_tenants) > 1:
            return
        unserved = [each for each in self._queued if each.request.tenant not in self._served_tenants]
        if (
            len(unserved) == 1
            and (call := unserved[0]).request.slot is None
            and self._is_passed_over(call, decode)
        ):
            passed = self._choices_passed[call]
            passed.update(
                (each.id, sequence.number)
                for each, sequence in zip(decode.calls, sequences, strict=True)
                if _priority(each) == _priority(call) and not self._is_boosted(each)
            )
            # Once it has a slot, a long prompt lets short ones go first for some steps.
            waves = 3 + PATIENCE * (call.id in self._priorities)
            fair = len(passed) <= waves * self._world.config.slots
            require(fair, "shares", f"task {call.id} waits for {len(passed)} choices of another tenant")

    def _count_results(self, items):
        """Past the budget, growing results end a request as soon as the ingress can have heard of them."""
        world = self._world
        written = [(task, event) for task, event in items if isinstance(event, Delta) and event.logprobs]
        for task, delta in written:
            if task in world.delivery.routes:
                self._result_bytes[task] += LOGPROB_BYTES * len(delta.logprobs)
        allowed = HEADROOM * world.config.max_held_bytes + REPORT_BYTES * len(self._queued)
        growing = [task for task, _ in written if task in world.delivery.routes]
        stopping = any(call.batch[0].opened.failure for call in self._queued)
        if stopping or self._result_bytes.total() <= allowed:
            self._overdrawn_at = None
        elif self._overdrawn_at is None:
            self._overdrawn_at = (world.now, self._result_bytes.total())
        elif growing:
            since, then = self._overdrawn_at
            grown = self._result_bytes.total() - then
            late = world.now > since + self._in_flight and grown > 4 * REPORT_BYTES * len(self._queued)
            require(not late, "bytes", f"results hold {self._result_bytes.total()} bytes")


def _priority(call):
    return call.request.priority
