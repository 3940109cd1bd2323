"""What the manual promises of priority, fairness and memory, in its own seconds and shares.

Nothing here is imported from the scheduler, so a change to the scheduler cannot move a promise.
"""

from collections import Counter

from callboard.actors.ingress.admission import Submit
from callboard.actors.ingress.quantum import Prepared
from callboard.engine.messages import Admit, CancelTasks, Enqueue, Hold, Results, Route
from callboard.engine.policy import Policy
from callboard.protocols.events import Delta

from .checks import require
from .requests import LOGPROB_BYTES

URGENT_SHARE = 4 / 5
QUANTUM = 0.5
NEWCOMER_WAIT = 1.0
PREPARATION_QUANTUM = 0.02
MOST_WORKERS = 16
# Results may pass the limit on bytes by an eighth, and the reserves add a quarter. They are reported by the 64 KiB.
RESERVES, OVERDRAFT, UNREPORTED_BYTES = 1 / 4, 1 / 8, 64 * 1024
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
        self._prepared, self._held, self._admitted = set(), set(), set()
        self._queued = {}
        """Each call that is past the ingress, and since when."""
        self._last_change = self._longest_step = 0.0
        self._furthest = Counter()
        self._quanta = {}
        self._most_urgent, self._owed = None, 0.0
        self._rest_waited = 0.0
        self._curve = world.config.curve
        self._served_tenants = set()
        self._newcomer_waited = Counter()
        self._result_bytes = Counter()
        self._overdrawn_at = None
        self.run_seconds = 0.0
        """For how long steps stay with one adapter, whoever waits."""

    def on_admitted(self, call):
        self._by_serial[call.opened.serial] = call

    def on_quantum(self, serial, seconds):
        call = self._by_serial[serial]
        longest = max((step for each in call.batch for step in each.request.preparation), default=0)
        require(
            seconds <= PREPARATION_QUANTUM + longest + 1e-9, "urgency", f"call {call.id} keeps its worker"
        )
        self._in_quantum.add(call)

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
            case Admit(task) if receiver == "slots":
                self._admitted.add(task.id)
                self._quanta.pop(task.id, None)
            case Results(items):
                self._count_results([item for item in items if isinstance(item, tuple)])

    def after_ingress(self):
        unprepared = [
            call
            for call in self._submitted - self._in_quantum
            if not (call.id in self._prepared or call.opened.last_event)
        ]
        if not any(call.request.updates for call in (*unprepared, *self._in_quantum)):
            for call in unprepared:
                ahead = [each for each in self._in_quantum if each.priority <= call.priority]
                has_cause = ahead or len(self._in_quantum) >= MOST_WORKERS
                require(has_cause, "urgency", f"call {call.id} waits to be prepared behind less urgent work")
        held = sum(
            each.prepared_bytes
            for call in self._submitted - self._in_quantum
            for each in call.batch
            if call.opened.last_event is None
        )
        require(
            held <= (1 + RESERVES) * self._world.config.max_held_bytes, "bytes", f"prompts hold {held} bytes"
        )

    def on_send(self, message):
        if isinstance(message, Route):
            self._prepared.add(message.tasks[0].id)
        elif isinstance(message, CancelTasks):
            self._overdrawn_at = None

    def on_update(self):
        self._last_change = self._world.now

    def on_ended(self, call):
        self._queued.pop(call, None)
        self._last_change = self._world.now

    def on_read(self, call):
        self._submitted.discard(call)
        self._overdrawn_at = None
        for each in call.batch:
            del self._result_bytes[each.id]

    def after_decode(self, decode, sequences):
        seconds, repeated, tokens = decode.ended - decode.started, Counter(), Counter()
        self._longest_step = max(self._longest_step, seconds)
        self._served_tenants.update(call.request.tenant for call in decode.calls)
        if decode.outcome != "ok":
            return
        for call, sequence, row in zip(decode.calls, sequences, decode.rows, strict=True):
            end, place = min(row.start + len(row.tokens), len(sequence.tokens)), (call, sequence.number)
            repeated[call] += max(0, min(end, self._furthest[place]) - row.start)
            tokens[call] += end - row.start
            self._furthest[place] = max(end, self._furthest[place])
        # Time that goes to making up for a pause counts as less than nothing.
        progress = {call: seconds * (1 - 3 * repeated[call] / tokens[call]) for call in tokens}
        self._check_quanta(decode, seconds)
        # After a failed decode, each of its sequences is tried alone. Only the default policy promises an order.
        if type(self._world.config.policy) is Policy and not self._world.checker.is_suspect(sequences[0]):
            self._check_urgent_share(decode, seconds)
            self._check_the_rest_advances(decode, seconds)
            self._check_newcomer(decode, min(progress.values()))

    def after_encoding(self, call, seconds):
        self._served_tenants.add(call.request.tenant)
        self._longest_step = max(self._longest_step, seconds)
        self._rest_waited = 0.0
        if call.priority == self._most_urgent:
            self._owed = 0.0

    def _protected(self):
        return [task for task, running in self._world.stepper.roster.tasks.items() if running.is_protected]

    def _check_quanta(self, decode, seconds):
        """Work holds out against the more urgent for half a second of steps."""
        self._quanta = {task: self._quanta.get(task, QUANTUM) for task in self._protected()}
        for call in {call for call in decode.calls if call.id in self._quanta}:
            # Its next quantum may begin with no step in between.
            allowed = -QUANTUM - self._longest_step
            require(self._quanta[call.id] > allowed, "urgency", f"task {call.id} keeps its quantum")
            self._quanta[call.id] -= seconds

    def _check_urgent_share(self, decode, seconds):
        """Apart from those quanta, the most urgent priority is never more than a few steps short of four fifths."""
        most_urgent = min(
            call.priority
            for call in (*self._queued, *decode.calls)
            if not call.paused or call in decode.calls
        )
        if most_urgent != self._most_urgent:
            self._most_urgent, self._owed = most_urgent, 0.0
        urgent = [call for call in self._queued if call.priority == most_urgent]
        rows = [
            row for call, row in zip(decode.calls, decode.rows, strict=True) if call.priority == most_urgent
        ]
        own = seconds * self._cost(rows) / self._cost(decode.rows) if rows else 0.0
        self._owed = max(0.0, self._owed - own * (1 - URGENT_SHARE) / URGENT_SHARE)
        if urgent and all(self._is_passed_over(call, decode) for call in urgent) and not self._protected():
            self._owed += seconds - own
            require(
                self._owed <= self._slack, "urgency", f"priority {most_urgent} is {self._owed:.2f} s short"
            )

    def _check_the_rest_advances(self, decode, seconds):
        """Less urgent work that has cells gets a step before the most urgent has had a few dozen steps' worth."""
        residency = getattr(self._world.stepper.runner, "residency", None)
        ready = (
            [each for each in residency.runnable if each not in self._world.deferral_workers.open]
            if residency
            else []
        )
        waits = any(each.priority > self._most_urgent for each in ready)
        is_served = any(call.priority > self._most_urgent for call in decode.calls)
        self._rest_waited = self._rest_waited + seconds if waits and not is_served else 0.0
        require(self._rest_waited <= 10 * self._slack, "advance", "less urgent work does not advance")

    @property
    def _slack(self):
        return STEPS_TO_GIVE_WAY * self._longest_step + 2 * self.run_seconds + self._world.config.step_budget

    def _cost(self, rows):
        return self._curve(rows, self._world.config.efficient_batch)

    def _check_newcomer(self, decode, seconds):
        """A second tenant has a slot once the first has advanced for a second, and for twice what it had to make up."""
        unserved = [each for each in self._queued if each.request.tenant not in self._served_tenants]
        if len(self._served_tenants) > 1 or len(unserved) != 1:
            return
        (call,) = unserved
        is_plain = call.request.slot is None and call.request.n == 1 and call.id not in self._admitted
        are_equal = all(each.priority == call.priority for each in (*self._queued, *decode.calls))
        if is_plain and are_equal and self._is_passed_over(call, decode) and not self._protected():
            self._newcomer_waited[call] += seconds
            allowed = NEWCOMER_WAIT + STEPS_TO_GIVE_WAY * self._longest_step + self._in_flight
            require(
                self._newcomer_waited[call] <= allowed, "shares", f"task {call.id} waits for another tenant"
            )

    def _is_passed_over(self, call, decode):
        """Whether the scheduler has had time to hear of the call, which is neither held back nor already over."""
        opened, running = call.batch[0].opened, self._world.stepper.roster.tasks
        return (
            max(self._queued[call], self._last_change) + self._in_flight < decode.started
            and opened.cancelled_at is None
            and opened.failure is None
            and not (call.id in self._held or call.paused)
            and (call.id in running or call.id not in self._admitted)
            and not self._waits_for_another_thread(call)
        )

    def _waits_for_another_thread(self, call):
        """For the disk, or for a deferral. Other checks bound those waits."""
        stepper = self._world.stepper
        running = stepper.roster.tasks.get(call.id)
        followers = {} if self._world.config.kind == "none" else stepper.runner.residency.followers
        awaited = [followers.get(each, [each])[0] for each in running.in_slots] if running else []
        return any(each.state == "restoring" or each in self._world.deferral_workers.open for each in awaited)

    def _count_results(self, items):
        """Past the budget, growing results end a request as soon as the ingress can have heard of them."""
        world = self._world
        written = [(task, event) for task, event in items if isinstance(event, Delta) and event.logprobs]
        for task, delta in written:
            if task in world.delivery.routes:
                self._result_bytes[task] += LOGPROB_BYTES * len(delta.logprobs)
        unreported = UNREPORTED_BYTES * len(self._queued)
        allowed = (1 + RESERVES + OVERDRAFT) * world.config.max_held_bytes + unreported
        growing = [task for task, _ in written if task in world.delivery.routes]
        stopping = any(call.batch[0].opened.failure for call in self._queued)
        if stopping or self._result_bytes.total() <= allowed:
            self._overdrawn_at = None
        elif self._overdrawn_at is None:
            self._overdrawn_at = (world.now, self._result_bytes.total())
        elif growing:
            since, then = self._overdrawn_at
            late = world.now > since + self._in_flight and self._result_bytes.total() - then > 4 * unreported
            require(not late, "bytes", f"results hold {self._result_bytes.total()} bytes")
