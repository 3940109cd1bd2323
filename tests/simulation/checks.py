"""What must hold whatever the workload. Each rule has a name, which a violation carries."""

import math
from collections import Counter

from callboard.actors.supervisor import MESSAGES_PER_PROMPT
from callboard.engine.messages import Admit, CancelTasks, Offer
from callboard.engine.step.stepper import MAX_EARLY_POSTS
from callboard.protocols.errors import OverloadedError
from callboard.protocols.events import Delta, Finished

from .library import POISON, digest_of
from .requests import cold_run

# The engine allows far more. A message may be on its way for a few steps here, and each step sends one.
OTHER_MESSAGES = 8


class Violation(BaseException):
    """The scheduler's own `except Exception` must not swallow it."""

    def __init__(self, rule, detail):
        super().__init__(rule, detail)
        self.rule = rule


def require(condition, rule, detail):
    if not condition:
        raise Violation(rule, detail)


class Checker:
    def __init__(self, world):
        self._world = world
        self._library = world.library
        self._open = self._most_open = 0
        self._expected, self._received = {}, {}
        self._cancelled = set()
        self._steps_lost = Counter()
        self._arrival_priority = math.inf
        """The most urgent that has come since the last decode began."""
        self._failures_alone = Counter()
        self._owners = {}
        self._decode = None
        self._passes_without_a_step = 0

    def on_arrival(self, call):
        self._open += 1
        self._most_open = max(self._most_open, self._open)

    def on_send(self, receiver, message):
        world = self._world
        bound = MESSAGES_PER_PROMPT * self._most_open + OTHER_MESSAGES
        require(world.inbox_sizes[receiver] <= bound, "inbox", receiver)
        if isinstance(message, Offer):
            for candidate in [candidate for line in message.lines for candidate in line]:
                deadline = candidate.task.deadline
                require(deadline is None or world.now < deadline, "deadline", "an expired task was offered")

    def on_command(self, command):
        if isinstance(command, Admit):
            pinned = command.task.slot
            require(pinned is None or pinned in command.slots, "slots", "a task missed its pinned slot")
            self._arrival_priority = min(self._arrival_priority, command.job.priority)
        elif isinstance(command, CancelTasks):
            self._cancelled.update(command.tasks)
        library, decode = self._library, self._decode
        if not library.traits.abortable:
            require(not library.flag, "flag", "raised where an abort is not safe")
        elif decode and all(call.id in self._cancelled for call in decode.calls):
            require(library.flag, "flag", "left down for a wholly cancelled batch")

    def before_decode(self, decode):
        self._decode, self._arrival_priority, library = decode, math.inf, self._library
        require(not library.flag, "flag", "left up from an earlier step")
        is_flooded = self._passes_without_a_step >= MAX_EARLY_POSTS
        require(
            is_flooded or not self._world.stepper.roster.results.has_endings,
            "endings",
            "one waits for a decode",
        )
        cell = len(library.origins)
        for call, row in zip(decode.calls, decode.rows, strict=True):
            require(call.id not in self._cancelled, "cancel", f"cancelled task {call.id} is decoded")
            deferral = self._world.stepper.roster.in_slots[row.seq] in self._world.deferral_workers.open
            require(
                not deferral, "deferrals", f"task {call.id} is decoded while another thread has its writer"
            )
            if row.start:
                owner = self._owners[library.origins[library.sequences[row.seq].cells[-1]]]
                require(owner == _audience(call), "salts", f"task {call.id} continues the cells of {owner}")
            self._owners.update(dict.fromkeys(range(cell, cell + len(row.tokens)), _audience(call)))
            cell += len(row.tokens)
        self._check_streams(decode, cell - len(library.origins))

    def after_decode(self):
        require(not self._library.refusal, "library", self._library.refusal)
        decode, self._decode = self._decode, None
        members = {call.id for call in decode.calls}
        if decode.outcome == "aborted":
            priorities = {
                call.id: math.inf if call.request.updates else call.request.priority for call in decode.calls
            }
            self._steps_lost.update(members - self._cancelled)
            for task in members - self._cancelled:
                lost, outranked = self._steps_lost[task], self._arrival_priority < priorities[task]
                require(lost <= 1 + outranked, "survivors", f"task {task} lost {lost} steps in a row")
        else:
            for task in members:
                del self._steps_lost[task]
        if decode.outcome == "failed" and len(decode.rows) == 1:
            self._failures_alone[decode.calls[0].id] += 1

    def after_step(self, posted, unread_commands):
        stepper = self._world.stepper
        require(not self._library.refusal, "library", self._library.refusal)
        self._passes_without_a_step = 0 if posted.step else self._passes_without_a_step + 1
        did_something = posted.step or posted.results.items
        require(did_something or unread_commands or not stepper.busy, "progress", "the thread spins")
        in_slots = stepper.roster.in_slots
        by_group = [sequence for group in stepper.roster.tasks.values() for sequence in group.in_slots]
        require(
            len(by_group) == len(in_slots) and all(in_slots.get(each.slot) is each for each in by_group),
            "slots",
            "a slot has two holders, or a holder has no slot",
        )
        if self._library.kind == "none":
            require(not self._library.sequences, "cells", "a pooled input was kept")
        else:
            self._check_memory(stepper.runner.memory, in_slots, posted.cache)

    def on_event(self, call, event):
        require(event.index not in call.finished, "terminal", f"task {call.id} got {event} after its end")
        require(0 <= event.index < call.request.n, "terminal", f"task {call.id} has no choice {event.index}")
        key = (call.id, event.index)
        if isinstance(event, Delta):
            text, tokens = self._received.get(key, ("", []))
            text, tokens = self._received[key] = text + event.text, tokens + event.tokens
            cold_text, cold_tokens, _ = self._cold(call, event.index)
            same = cold_text.startswith(text) and cold_tokens[: len(tokens)] == tokens
            require(same, "output", f"choice {key} differs from a cold run")
        elif isinstance(event, Finished):
            call.finished[event.index] = event
            self._check_ending(call, event)
        else:
            require(event.cached <= event.processed <= event.total, "output", event)

    def on_ended(self, call):
        self._open -= 1

    def at_rest(self):
        world = self._world
        for call in world.calls.values():
            self._check_outcome(call)
        admission = world.admission
        held = {
            "requests": admission.requests or admission.to_prepare.waiting or admission.to_prepare.running,
            "prompts": admission.prompts.held,
            "prepared": len(admission.to_prepare._prepared),
            "bytes": admission.budget.held or admission.next_deadline,
            "entries": world.backlog.tasks or world.backlog.waiting or world.backlog.paused,
            "deadlines": world.backlog.next_deadline,
            "slots": any(world.table.occupants),
            "groups": world.stepper.roster.tasks,
            "deferrals": world.deferral_workers.open,
            "streams": world.delivery.routes or world.delivery.held,
            "phase": world.stepper.gate.phase != "idle",
            "cells": self._library.used(range(world.config.slots)),
            "private cells": any(
                isinstance(self._owners[self._library.origins[held.cells[-1]]], int)
                for held in self._library.sequences.values()
            ),
        }
        require(not any(held.values()), "leftovers", [name for name, value in held.items() if value])

    def _check_outcome(self, call):
        outcome, config = call.batch[0].outcome, self._world.config
        require(outcome, "progress", f"task {call.id} never ended")
        code = getattr(outcome, "code", None)
        if not (call.finished or call.settled):
            invalid = code == "invalid_request" and any(each.request.invalid for each in call.batch)
            crowded = code in ("overloaded", "too_large") and (
                config.max_queue < 100 or config.max_held_bytes < 2**24
            )
            require(invalid or crowded, "innocents", f"task {call.id} was refused: {outcome}")
            return
        require(len(call.finished) == call.request.n, "terminal", f"task {call.id} has open choices")
        early = call.reasons - {"stop", "length"}
        require(code or early <= {"cancelled"}, "terminal", f"task {call.id} is done, though {early}")
        if call.settled:
            end = call.settled.early_end
            require(early == ({end.reason} if end else set()), "terminal", f"task {call.id}: {early}, {end}")

    def _check_streams(self, decode, tokens):
        """The streams of one priority step together, and no prompt of theirs holds them up."""
        in_slots = self._world.stepper.roster.in_slots
        outputs = {row.seq: row.outputs for row in decode.rows}
        if len(outputs) == 1 and self.is_suspect(in_slots[decode.rows[0].seq]):
            return
        # Only forced tokens that overflow the batch put off a stream's next logits.
        least = int(tokens < self._library.traits.max_batch - len(in_slots))
        served = {in_slots[slot].priority for slot in outputs}
        for slot, sequence in in_slots.items():
            if (
                self._is_due(sequence)
                and sequence.priority in served
                and outputs.get(slot, -1) < (1 if sequence.gap == 1 else least)
            ):
                raise Violation("streams", f"the stream in slot {slot} gets no token")

    def is_suspect(self, sequence):
        return sequence in self._world.stepper.runner._suspects._suspicions

    def _is_due(self, sequence):
        return sequence.state == "generating" and sequence not in self._world.deferral_workers.open

    def _check_memory(self, memory, in_slots, status):
        library, slots = self._library, range(self._world.config.slots)
        ids = sorted([*slots, *memory.idle, *memory.free_ids])
        require(ids == list(range(library.traits.sequence_ids)), "ids", ids)
        lengths = {seq: len(held.cells) for seq, held in library.sequences.items()}
        believed = {seq: memory.tree.length(seq) for seq in memory.idle}
        believed.update({slot: each.computed for slot, each in in_slots.items() if each.computed})
        require(lengths == believed, "cells", (lengths, believed))
        counted = library.used(slots), library.used()
        require(counted == (status.active, status.active + status.cached), "cells", (counted, status))
        require(status.host_bytes <= self._world.config.host_bytes, "cells", status)

    def _cold(self, call, index):
        if (call.id, index) not in self._expected:
            self._expected[call.id, index] = cold_run(call.request, index)
        return self._expected[call.id, index]

    def _check_ending(self, call, event):
        request, reason, key = call.request, event.finish_reason, (call.id, event.index)
        if reason == "cancelled":
            require(call.cancelled_at is not None, "innocents", f"nobody cancelled task {call.id}")
        elif reason == "timeout":
            limits = (request.timeout, request.first_token_timeout)
            due = any(each is not None and self._world.now >= request.at + each for each in limits)
            require(due, "innocents", f"task {call.id} expired early")
        elif reason == "error":
            guilty = request.breaks or POISON in request.prompt or self._failures_alone[call.id] >= 2
            # The ingress fails a request for its size, or for another of its prompts, which was judged here first.
            failure = call.batch[0].opened.failure
            guilty = guilty or isinstance(failure, OverloadedError) or (failure and len(call.batch) > 1)
            require(guilty, "innocents", f"task {call.id} failed through no fault of its own")
        elif self._library.kind == "none":
            require(event.embedding == [digest_of(request.prompt) % 2**32], "output", f"embedding of {key}")
        else:
            text, tokens = self._received.get(key, ("", []))
            cut_short = reason == "length" and request.max_generation_time is not None
            whole = (text, tokens, reason) == self._cold(call, event.index)
            require(whole or cut_short or request.breaks, "output", f"choice {key} is incomplete")
            require(request.breaks or event.usage.completion_tokens == len(tokens), "output", event.usage)


def _audience(call):
    """Who may share this request's cells."""
    return call.request.cache_salt if call.request.cache_prompt else call.id
