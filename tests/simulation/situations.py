"""Which situations a finished run went through. Checks that pass mean little unless these are reached."""

from itertools import pairwise

from callboard.actors.ingress.quantum import Prepared
from callboard.engine.messages import (
    Admit,
    CancelTasks,
    Hold,
    Occupancy,
    Pause,
    Release,
    Reprioritise,
    StepReport,
    UpdateTasks,
)

from .library import POISON


def situations(world):
    found = {f"memory: {world.config.kind}"}
    found.update(f"library: {call}" for call, times in world.library.calls.items() if times)
    for describe in (_of_calls, _of_messages, _of_decodes, _of_steps):
        found.update(name for name, happened in describe(world) if happened)
    return found


def _of_calls(world):
    for call in world.calls.values():
        request, reasons = call.request, call.reasons
        whole, outcome = reasons <= {"stop", "length"}, call.batch[0].outcome
        if not call.settled:
            for reason in reasons:
                yield f"{reason}: in preparation", True
            if not reasons:
                yield f"{outcome.code}: {'in preparation' if call.batch[0].opened else 'at the door'}", True
            continue
        yield "results outgrow the budget", getattr(outcome, "code", None) == "overloaded"
        yield "a prompt fails its request", "error" in reasons and len(call.batch) > 1
        for reason in reasons - {"stop", "length"}:
            stage = "generating" if call.first_token_at else "in prefill" if call.computed else "queued"
            yield f"{reason}: {stage}", True
        yield "error: writer", "error" in reasons and request.breaks
        yield "error: poison", "error" in reasons and POISON in request.prompt
        yield "group ends partly early", not whole and reasons & {"stop", "length"}
        yield "cancel crosses the end", whole and call.cancelled_at is not None
        if whole:
            yield "group in waves", request.n > world.config.slots
            yield "named group", request.n > 1 and request.slot is not None
            yield "prompt scored", request.scores_prompt
            yield "no tokens wanted", not request.max_tokens and world.config.kind != "none"
            yield "private group", request.n > 1 and not request.cache_prompt
            yield "fills the pool alone", len(request.prompt) + request.max_tokens == world.config.cells
            yield f"cache hit: {world.config.kind}", call.settled.usage.cached_tokens
            yield "cache hit: salted", call.settled.usage.cached_tokens and request.cache_salt


def _of_messages(world):
    held, requeued = set(), set()
    for _, where, message in world.history:
        match where, message:
            case "note", str():
                yield message, True
            case "ingress", Prepared(outcome=None):
                yield "prepared in several quanta", True
            case "queue", Hold(task):
                held.add(task)
                yield "held with others of its connection", world.calls[task].request.shares_reader
            case "queue", Release():
                yield "slow reader resumes", True
            case "queue", Occupancy(report=StepReport(paused=paused)):
                requeued.update(requeue.task for requeue in paused)
                yield "group requeued", any(requeue.choices > 1 for requeue in paused)
            case "queue", CancelTasks(tasks):
                yield "cancel after a pause", tasks[0] in requeued
            case "slots", Pause(task):
                yield "paused for a slow reader" if task in held else "paused for urgent work", True
            case "slots", Reprioritise():
                yield "another priority in its slot", True
            case "queue", UpdateTasks(paused=True):
                yield "paused by its caller", True
            case "slots", Admit(task):
                yield "a slot on credit", message.on_credit
                yield "resumed", task.id in requeued


def _of_decodes(world):
    for decode in world.decodes:
        yield "filled", any(row.filler for row in decode.rows)
        gone = [_was_cancelled(call, decode.ended) for call in decode.calls]
        if decode.outcome == "aborted":
            cause = "all cancelled" if all(gone) else "with survivors" if any(gone) else "for an arrival"
            yield f"abort: {cause}", True
        elif decode.outcome == "failed":
            yield (
                "failed decode: innocents survive",
                any("error" not in call.reasons for call in decode.calls),
            )
        else:
            yield "cancel waits for the step", all(gone) and not world.library.traits.abortable


def _of_steps(world):
    pauses = sum(where == "slots" and isinstance(message, Pause) for _, where, message in world.history)
    yield "paused for cells", sum(step.pauses for step in world.steps) > pauses
    for step in world.steps:
        for part in step.parts:
            if part.kind == "generate" and part.tokens > 1:
                yield "draft accepted", part.accepted
                yield "draft rejected", step.outcome == "ok" and part.accepted < part.drafted
                yield "draft lost", part.drafted and step.outcome != "ok"
                yield "forced tokens", part.tokens - part.drafted > 1
        yield "streams beside a prompt", any(a.kind != b.kind for a, b in pairwise(step.parts))


def _was_cancelled(call, time):
    request = call.request
    expired = request.timeout is not None and request.at + request.timeout <= time
    return expired or (call.cancelled_at is not None and call.cancelled_at <= time)
