"""Bugs to plant, each with the rule that must catch it.

They go in through seams: the actors' messages, what the backend says of itself, and the public methods of a part.
"""

from msgspec.structs import replace

from callboard.actors.ingress.budget import Budget
from callboard.actors.ingress.preparation import PreparationQueue
from callboard.engine.cache.pool import Pool
from callboard.engine.heap import Deadlines
from callboard.engine.messages import (
    Admit,
    CancelTasks,
    Ended,
    Release,
    Settled,
    StepReport,
    Tick,
)
from callboard.engine.policy import Policy
from callboard.engine.step import stepper, suspects
from callboard.engine.step.batching import Batcher
from callboard.engine.step.gate import Gate
from callboard.engine.step.residency import Residency
from callboard.engine.step.roster import Roster
from callboard.engine.tasks import CacheKey, Task

from . import machine
from .library import Library
from .requests import Writer
from .world import World


def wrapping(owner, name, change):
    """`change` gets the original, and then the arguments."""

    def plant(monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, **named: change(original, *arguments, **named))

    return plant


def replacing(owner, name, value=lambda *arguments: None):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def on_the_way(receiver, kind, change):
    """`change` gives the messages that arrive in place of one."""

    def send(original, world, sender, to, message):
        for each in change(message) if to == receiver and isinstance(message, kind) else [message]:
            original(world, sender, to, each)

    return wrapping(World, "send", send)


def by_arrival(original, queue, serial, request):
    original(queue, serial, request._replace(flow=request.flow._replace(priority=0, tenant="")))


def without_streams(plan, *arguments):
    parts = plan(*arguments)
    return [part for part in parts if part.sequence.state != "generating"] or parts


PLANTED = {
    "a task ends for no reason": ("terminal", on_the_way("ingress", Settled, lambda settled: [
        replace(settled, early_end=Ended(settled.task, "cancelled"))])),
    "deadlines are ignored": ("deadline", replacing(Deadlines, "next", None)),
    "a slot is given away while taken": ("slots", on_the_way("slots", Admit, lambda admit: [
        replace(admit, slots=(0,) * len(admit.slots))])),
    "a sequence id leaks": ("ids", wrapping(Pool, "release", lambda release, pool, *arguments: (
        release(pool, *arguments), pool.free_ids and pool.free_ids.pop()))),
    "cells are not given back": ("cells", replacing(Library, "truncate")),
    "nothing is evicted": ("library", replacing(Pool, "make_room")),
    "recurrent state is aborted": ("output", wrapping(machine, "traits_of", lambda traits_of, *kind, **sizes: (
        replace(traits_of(*kind, **sizes), abortable=True)))),
    "a lost window is reused": ("output", replacing(Library, "can_resume", lambda self, seq, length: (
        not self.stateful or self.length(seq) == length))),
    "hybrid memory is copied in part": ("output", wrapping(Library, "can_resume", lambda can, self, *place: (
        self.kind == "hybrid" or can(self, *place)))),
    "memory is trusted after a failure": ("cells", replacing(Residency, "lose_all")),
    "a pause loses the sampler": ("output", replacing(Writer, "pause", lambda writer: setattr(writer, "_written", 0))),
    "salts are ignored": ("salts", replacing(Task, "cache_key", CacheKey(""))),
    "private cells are kept": ("leftovers", replacing(Pool, "forget")),
    "a whole batch is blamed": ("innocents", replacing(suspects, "MAX_FAILURES_ALONE", 0)),
    "a prompt stalls the streams": ("streams", wrapping(Batcher, "plan", without_streams)),
    "aborts are not rationed": ("survivors", wrapping(Gate, "publish", lambda publish, gate, rows, seconds: (
        publish(gate, [row._replace(steps_lost=0) for row in rows], seconds)))),
    "a cancel does not reach the step": ("cancel", wrapping(Roster, "handle", lambda handle, roster, command: (
        isinstance(command, CancelTasks) or handle(roster, command)))),
    "an ending waits for the next step": ("endings", replacing(stepper, "MAX_EARLY_POSTS", 0)),
    "the flag is never raised": ("flag", replacing(Library, "set_abort")),
    "the flag outlives its step": ("flag", wrapping(Library, "set_abort", lambda set_abort, library, raised: (
        set_abort(library, True)))),
    "a slow reader is never resumed": ("progress", on_the_way("queue", Release, lambda release: [])),
    "slots are never freed": ("leftovers", on_the_way("dispatcher", StepReport, lambda report: [
        replace(report, freed=[])])),
    "workers go by arrival": ("urgency", wrapping(PreparationQueue, "add", by_arrival)),
    "urgent work pauses nobody": ("urgency", replacing(Policy, "preempts")),
    "prompts are not weighed": ("bytes", replacing(Budget, "reserve")),
    "an actor floods another": ("inbox", on_the_way("queue", object, lambda message: [message, *[Tick()] * 300])),
}  # fmt: skip
