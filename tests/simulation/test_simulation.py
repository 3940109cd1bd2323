"""Random scenarios against the real scheduler. Replay a seed with `python -m tests.simulation --seed N`."""

import pytest
from msgspec.structs import replace

from callboard.actors.ingress.budget import Budget
from callboard.actors.ingress.preparation import PreparationQueue
from callboard.actors.result_queue.delivery import Delivery
from callboard.actors.task_dispatcher.placement import SlotTable
from callboard.actors.task_queue.backlog import Backlog
from callboard.engine.cache.pool import Pool
from callboard.engine.heap import Deadlines
from callboard.engine.messages import Settled, Tick
from callboard.engine.step import gate, stepper, suspects
from callboard.engine.step.batching import Batcher
from callboard.engine.step.gate import Gate
from callboard.engine.step.residency import Residency
from callboard.engine.step.roster import Roster
from callboard.engine.tasks import CacheKey, Task
from callboard.protocols.events import Finished, Usage
from tests.simulation import __main__ as command
from tests.simulation import machine
from tests.simulation.campaign import run_seeds
from tests.simulation.library import KINDS, Library
from tests.simulation.scripting import first_come
from tests.simulation.workload import scenario

# The last two are rare: a prompt waits for the prefix of one whose boost then ends, and tenants tie after a wave.
SEEDS = [*range(600), 62522, 132528]
SITUATIONS = {
    *(f"memory: {kind}" for kind in (*KINDS, "none")),
    *(f"cache hit: {kind}" for kind in (*KINDS, "salted")),
    *(f"library: {call}" for call in ("copy", "save", "restore", "failed copy")),
    *(f"abort: {cause}" for cause in ("all cancelled", "with survivors", "for an arrival")),
    *(
        f"{end}: {stage}"
        for end in ("cancelled", "timeout")
        for stage in ("queued", "in prefill", "generating")
    ),
    *(f"error: {cause}" for cause in ("in prefill", "generating", "writer", "poison")),
    *(f"cancel {when}" for when in ("when planned", "when decoded", "after a pause", "crosses the end")),
    *(f"paused for {cause}" for cause in ("cells", "urgent work", "a slow reader")),
    *(f"draft {fate}" for fate in ("accepted", "rejected", "lost")),
    *("cancel waits for the step", "the step was not published", "failed decode: innocents survive"),
    *("group in waves", "pinned group", "private group", "group requeued", "group ends partly early"),
    *("slots held back for a group", "aged", "resumed", "slow reader resumes", "fills the pool alone"),
    *("prompt scored", "no tokens wanted", "forced tokens", "streams beside a prompt"),
    *(f"{end}: in preparation" for end in ("cancelled", "timeout", "invalid_request", "too_large")),
    *("overloaded: at the door", "results outgrow the budget", "prepared in several quanta"),
    *("a prompt fails its request", "filled"),
    "held with others of its connection",
}


@pytest.fixture(scope="module")
def findings():
    return run_seeds(SEEDS)


def test_no_seed_breaks_a_rule(findings):
    assert findings.failures == {}


def test_seeds_reach_every_situation(findings):
    assert {name for name in SITUATIONS if not findings.reached[name]} == set()


def test_seed_replays_exactly(capsys):
    traces = []
    for _ in range(2):
        command.replay(11)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert traces[0].count(" decode ") == len(scenario(11).run().decodes) > 0


def nothing(*arguments):
    return None


def deliver_ends_twice(deliver):
    def planted(self, task, event):
        if isinstance(event, Finished) and task in self.routes:
            self.routes[task].mailbox.put(event)
        deliver(self, task, event)

    return planted


def leak_the_id(drop):
    return lambda self, seq: (drop(self, seq), self.free_ids.pop())


def prompts_stall_streams(plan):
    def planted(*arguments):
        parts = plan(*arguments)
        return [part for part in parts if part.sequence.state != "generating"] or parts

    return planted


def pause_loses_the_writer(pause):
    def planted(self, task):
        pause(self, task)
        for sequence in self.tasks[task].paused if task in self.tasks else ():
            sequence.writer = None

    return planted


def claim(trait):
    return lambda traits_of: lambda kind, **sizes: replace(traits_of(kind, **sizes), **{trait: True})


def chatter(handle):
    return lambda self, message: (handle(self, message), [self._to_queue(Tick()) for _ in range(300)])


def instead(replacement):
    return lambda original: replacement


PLANTED = {
    "a choice ends twice": ("terminal", Delivery, "_deliver", deliver_ends_twice),
    "open choices get no end": ("terminal", Delivery, "_end", instead(
        lambda self, end: end.task in self.routes and self._to_ingress(
            Settled(self.routes.pop(end.task).task.id, Usage(), end)))),
    "a slot is given away while taken": ("slots", SlotTable, "_launch", lambda original: (
        lambda self, *placed: (original(self, *placed), self.occupants.__setitem__(0, None)))),
    "a sequence id leaks": ("ids", Pool, "_drop", leak_the_id),
    "cells are not given back": ("cells", Pool, "_truncate", instead(
        lambda self, seq, length: self.tree.truncate(seq, length))),
    "nothing is evicted": ("library", Pool, "make_room", instead(nothing)),
    "recurrent state is aborted": ("output", machine, "traits_of", claim("abortable")),
    "a lost window is reused": ("output", Library, "can_resume", instead(
        lambda self, seq, length: not self.stateful or self.length(seq) == length)),
    "hybrid memory is copied in part": ("output", Library, "can_resume", lambda original: (
        lambda self, seq, length: self.kind == "hybrid" or original(self, seq, length))),
    "memory is trusted after a failure": ("cells", Residency, "lose_all", instead(nothing)),
    "a pause loses the sampler": ("output", Roster, "_pause", pause_loses_the_writer),
    "salts are ignored": ("salts", Task, "cache_key", instead(CacheKey(""))),
    "private cells are kept": ("leftovers", Pool, "forget", instead(nothing)),
    "a whole batch is blamed": ("innocents", suspects, "MAX_FAILURES_ALONE", instead(0)),
    "a prompt stalls the streams": ("streams", Batcher, "plan", prompts_stall_streams),
    "aborts are not rationed": ("survivors", stepper, "RunningRow", instead(
        lambda *fields: gate.RunningRow(*fields[:-1], False))),
    "an early cancel misses its step": ("cancel", Gate, "_overtaken", instead(nothing)),
    "an ending waits for the next step": ("endings", stepper, "MAX_EARLY_POSTS", instead(0)),
    "the flag is never raised": ("flag", Gate, "_abort", instead(nothing)),
    "the flag is raised on any model": ("flag", Gate, "_abort", instead(
        lambda self, outranked: self._backend.set_abort(True))),
    "the flag outlives its step": ("flag", Gate, "retire", lambda original: (
        lambda self: (setattr(self, "phase", "decoding"), original(self)))),
    "deadlines are ignored": ("deadline", Deadlines, "next", instead(None)),
    "a slow reader is never resumed": ("progress", Backlog, "_release", instead(nothing)),
    "slots are never freed": ("progress", SlotTable, "_free", instead(nothing)),
    "waves ignore tenants": ("shares", Backlog, "_end_waves", instead(nothing)),
    "workers go by arrival": ("urgency", PreparationQueue, "_next_in_order", instead(first_come)),
    "urgent work pauses nobody": ("urgency", SlotTable, "_plan", lambda original: (
        lambda *arguments: (plan := original(*arguments)) and not plan.victims and plan)),
    "prompts are not weighed": ("bytes", Budget, "reserve", instead(nothing)),
    "an actor floods another": ("inbox", SlotTable, "handle", chatter),
}  # fmt: skip


@pytest.mark.parametrize("bug", PLANTED)
def test_checkers_catch_a_planted_bug(bug, monkeypatch):
    rule, owner, name, plant = PLANTED[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    broken = (found for seed in range(1500) for found, _ in run_seeds([seed]).failures.values())
    assert rule in broken
