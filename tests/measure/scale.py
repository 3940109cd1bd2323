"""Measures what scheduling costs in real time: planning a step, and dispatching a task from a long queue."""

import time
from collections import deque
from random import Random
from statistics import fmean, median

from callboard.actors.task_dispatcher.placement import SlotTable
from callboard.actors.task_queue.backlog import Backlog
from callboard.engine.messages import Enqueue, Resize, Service, StepReport
from callboard.engine.policy import Policy
from callboard.engine.tasks import Task
from tests.simulation.scripting import text
from tests.simulation.world import World

SLOTS = 64
DISPATCHES = 1000
QUEUES = {
    "1 tenant": lambda random, serial: {},
    "8 tenants": lambda random, serial: {"tenant": str(serial % 8)},
    "a tenant each": lambda random, serial: {"tenant": str(serial)},
    "priorities and deadlines": lambda random, serial: {"priority": serial // 500, "deadline": 1e9 - serial},
    "pinned slots": lambda random, serial: {"slot": random.randrange(SLOTS)},
    "pinned groups": lambda random, serial: {"slot": random.randrange(SLOTS), "n": random.randint(1, 8)},
}


def planning_seconds(prompts, max_tokens, **config):
    """The time to plan each step in which every slot is taken."""
    world, times = World(slots=SLOTS, cache_ids=56, speculation=True, **config), []
    stepper, plan = world.stepper, world.stepper.runner.plan

    def timed_plan():
        started = time.thread_time()
        parts = plan()
        if len(stepper.roster.in_slots) == SLOTS:
            times.append(time.thread_time() - started)
        return parts

    stepper.runner.plan = timed_plan
    # The checks would empty the processor's caches between steps far more than a real step's Python does.
    world.checker.after_step = lambda posted, unread_commands: None
    random = Random(0)
    for prompt in prompts:
        world.submit(prompt, max_tokens=random.randint(max_tokens // 2, max_tokens))
    world.run(100_000)
    return times


def dispatch_seconds(queued, options):
    """The mean time for one task to end, one to be placed and one to arrive, with `queued` tasks waiting."""
    random, inboxes, running, now = Random(0), deque(), deque(), 0.0
    backlog = Backlog(Policy(), lambda: now, lambda sent: inboxes.append((table, sent)), print)
    table = SlotTable(Policy(), lambda sent: inboxes.append((backlog, sent)), running.append)

    def deliver(receiver, message):
        inboxes.append((receiver, message))
        while inboxes:
            receiver, message = inboxes.popleft()
            receiver.handle(message)

    tasks = [
        Task(id=serial, request_id="", prompt=[0] * 32, arrival=0.0, **options(random, serial))
        for serial in range(SLOTS + queued + DISPATCHES)
    ]
    deliver(backlog, Resize(SLOTS))
    deliver(backlog, Enqueue(tasks[:-DISPATCHES]))
    started = time.thread_time()
    for task in tasks[-DISPATCHES:]:
        now += 0.01
        admit = running.popleft()
        job = admit.job
        freed = [(job.serial, slot) for slot in admit.slots]
        deliver(table, StepReport(freed, [], [job.serial], {job.serial: Service(64, False)}))
        deliver(backlog, Enqueue([task]))
    return (time.thread_time() - started) / DISPATCHES


def main():
    shared = text(1000)
    steps = {
        "streams": planning_seconds([text(32) for _ in range(SLOTS)], 400, cells=32768),
        "streams come and go": planning_seconds([text(32) for _ in range(400)], 64, cells=8192),
        "one system prompt": planning_seconds([shared + text(32) for _ in range(300)], 64, cells=16384),
        "a full pool": planning_seconds([text(200) for _ in range(200)], 64, cells=8192),
    }
    print(f"Planning a step with {SLOTS} running, in ms{'median':>12}{'mean':>8}{'p99':>8}")
    for name, times in steps.items():
        figures = median(times), fmean(times), sorted(times)[len(times) * 99 // 100]
        print(f"  {name:44}" + "".join(f"{1000 * figure:8.3f}" for figure in figures))
    print(f"A dispatch, in ms, by tasks queued{'1,000':>20}{'10,000':>8}")
    for name, options in QUEUES.items():
        print(f"  {name:44}" + "".join(f"{1000 * dispatch_seconds(n, options):8.3f}" for n in (1000, 10_000)))


if __name__ == "__main__":
    main()
