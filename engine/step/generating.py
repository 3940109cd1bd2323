"""The steps of a model that writes text."""

from collections.abc import Callable

from callboard.protocols.events import CacheStatus, FinishReason, Progress

from ..backend import Backend
from ..cache.disk.tier import Store
from ..cache.pool import Pool
from ..messages import Posted
from ..tasks import Task, Writer
from .batching import Batcher, Part
from .residency import Residency
from .sequence import Sequence
from .speculation import Drafter, Speculator
from .stepper import Stepper, StepperSettings


class GeneratingStepper(Stepper):
    def __init__(
        self,
        backend: Backend,
        settings: StepperSettings,
        clock: Callable[[], float],
        drafter: Drafter | None = None,
        store: Store | None = None,
    ) -> None:
        super().__init__(backend, settings, clock)
        traits = backend.traits
        self.memory = Pool(
            backend, settings.slots, settings.host_cache_bytes, self.costs, clock, store, self.gate.wake
        )
        self._speculator = Speculator(drafter, traits, self.costs) if drafter and traits.rewinds else None
        on_detach = self._speculator.forget if self._speculator else lambda slot: None
        self.residency = Residency(self.memory, traits, settings.policy, on_detach)
        self._batcher = Batcher(traits, self.costs, settings.step_budget)
        self._stalled = False
        # Choices that have written their last token, and keep their slots until they are checked.
        self._complete: list[Sequence] = []

    @property
    def busy(self) -> bool:
        """While all wait for the disk or for chores, the thread sleeps until the gate is woken."""
        return super().busy and not self._stalled

    def step(self) -> Posted:
        # What they waited for may have come, so this step needs its turn on the cores.
        self._stalled = False
        posted = super().step()
        self.turn.leave_cores("chores", self.chores.cores_needed)
        return posted

    def _catch_up(self) -> None:
        if self.chores.open:
            self._collect_chores()
        if self._complete:
            self._finish_checked()

    def _plan(self) -> list[Part]:
        residency = self.residency
        for sequence in residency.settle(self.roster.seated.values()):
            self._begin(sequence)
        # Callers are told of one kind of pause, whether slots or cells ran out.
        self.roster.pauses += residency.detachments
        residency.detachments = 0
        ready = residency.runnable
        if self.chores.open:
            ready = [sequence for sequence in ready if sequence not in self.chores.open]
        self._stalled = bool(residency.attached) and not ready
        return self._batch(ready, others_wait=bool(self.chores.open))

    def _collect_chores(self) -> None:
        for chore in self.chores.collect():
            if chore.sequence.attached and not chore.sequence.writer:
                chore.sequence.supplies = chore.result
            # Or ageing would take a choice that keeps a core busy for one that starves.
            self.roster.service(chore.sequence.parent).add_seconds(
                chore.sequence.chore_seconds, advancing=True
            )

    def _finish_checked(self) -> None:
        # One that ends hands its slot to the next, which may be complete too.
        while sequence := next(filter(self._may_end, self._complete), None):
            assert sequence.writer
            try:
                sequence.writer.end("stop")
            except Exception as error:
                self.roster.fail(sequence.parent.task, error)
            else:
                self.roster.finish(sequence, "stop")
        self._complete = [sequence for sequence in self._complete if sequence.state != "ended"]

    def _may_end(self, complete: Sequence) -> bool:
        """One that was paused meanwhile ends when it has a slot again, since the queue still counts on it."""
        return complete.state not in ("unseated", "ended") and complete not in self.chores.open

    def _batch(self, ready: list[Sequence], others_wait: bool = False) -> list[Part]:
        residency = self.residency
        parts = self._batcher.plan(ready, self.roster.seated.values(), not self.turn.is_wanted, others_wait)
        if self._speculator and parts and all(part.sequence.state == "generating" for part in parts):
            self._speculator.extend(parts, residency.room)
        self._batcher.fill(parts, residency.room - sum([part.drafted for part in parts]))
        self.memory.make_room(sum([len(part.row.tokens) + part.row.filler for part in parts]))
        return parts

    def _begin(self, sequence: Sequence) -> None:
        # After an abort, chunks grow again from the smallest.
        sequence.longest_chunk = 0 if sequence.parent.steps_lost else sequence.gap // 2
        self._hand_over_chore(sequence)
        if sequence.started_at is None:
            sequence.started_at, sequence.cached = self.clock(), sequence.computed
            if not sequence.number:
                self._cached_tokens += sequence.cached
            self._report_progress(sequence)
        elif not sequence.generated:
            # What it lost while it was paused has to be computed after all.
            sequence.cached = min(sequence.cached, sequence.computed)

    def _hand_over_chore(self, sequence: Sequence) -> None:
        if sequence in self.chores.open:
            return
        if sequence.writer:
            if work := sequence.writer.chore(self.chores.slow_seconds):
                self.chores.add(sequence, work)
        elif supplies := sequence.parent.task.supplies:
            sequence.supplies = supplies.find()
            if sequence.supplies is None:
                self.chores.add(sequence, supplies.make)

    def _take_outputs(self, parts: list[Part], seconds: float) -> list[int]:
        if any(part.sequence.state == "prefill" for part in parts):
            self._batcher.chunks.account(seconds)
        # The pool is brought up to date for all before anyone ends, since an ending task empties its slots.
        accepted, failures, batch_end = [], {}, 0
        for part in parts:
            batch_end += len(part.row.tokens)
            right = 0
            try:
                if part.row.outputs:
                    right = self._write(part, batch_end - part.row.outputs)
            except Exception as error:
                failures[part.sequence.parent] = error
            self._advance(part, right)
            accepted.append(right)
        for running, failure in failures.items():
            self.roster.fail(running.task, failure)
        for sequence, _, _ in parts:
            if sequence.attached and sequence.writer and (check := sequence.writer.check):
                self._complete.append(sequence)
                self.chores.add(sequence, check)
            elif sequence.attached and (reason := self._finish_reason(sequence)):
                self.roster.finish(sequence, reason)
            elif sequence.state == "generating":
                self._hand_over_chore(sequence)
        return accepted

    def _write(self, part: Part, output: int) -> int:
        """Reads the part's logits, from batch position `output` on. Returns the drafted tokens that were right."""
        sequence, row, drafted = part
        task = sequence.parent.task
        if sequence.writer is None:
            assert task.new_writer
            sequence.writer = task.new_writer(sequence.number)
            sequence.supplies = None
        writer, end = sequence.writer, row.start + len(row.tokens) - drafted
        if sequence.unscored is not None:
            output = _score(sequence, writer, output, end)
        right = 0
        if end == len(sequence.tokens) and task.max_tokens:
            right = self._sample(sequence, writer, output, row.tokens[len(row.tokens) - drafted :])
        if delta := writer.drain():
            self.roster.results.items.append((task.id, delta))
        return right

    def _sample(self, sequence: Sequence, writer: Writer, output: int, draft: list[int]) -> int:
        began, produced = self.clock(), writer.sample(output)
        right = 0
        while right < len(draft) and produced[right] == draft[right] and not writer.finish_reason:
            if writer.check or writer.chore(self.chores.slow_seconds):
                break
            right += 1
            # Forced tokens that follow need no logits, but are checked against the draft all the same.
            if right == len(produced):
                produced += writer.sample(output + right)
        sequence.wrote_at = self.clock()
        # A rise counts in part, since one slow pick may only have waited for the GIL.
        spent = sequence.wrote_at - began
        sequence.write_seconds = min(spent, (spent + sequence.write_seconds) / 2)
        if sequence.state != "generating":
            self._report_progress(sequence, len(sequence.tokens))
            sequence.change("sample")
            if sequence.first_token_at is None:
                sequence.first_token_at = self.clock()
        sequence.extend(produced)
        self.roster.service(sequence.parent).tokens += len(produced)
        if self._speculator:
            self._speculator.learn(sequence.slot, produced)
        return right

    def _advance(self, part: Part, right: int) -> None:
        sequence, row, drafted = part
        kept = len(row.tokens) - drafted + right
        sequence.computed += kept
        if right < drafted:
            self.backend.truncate(row.seq, sequence.computed)
        self.memory.tree.extend(row.seq, sequence.parent.task.cache_key, row.tokens[:kept])
        if sequence.suspect_until and row.start + len(row.tokens) >= sequence.suspect_until:
            sequence.suspect_until = sequence.failures_alone = 0
        while sequence.checkpoints and sequence.checkpoints[0] <= sequence.computed:
            del sequence.checkpoints[0]
            self.memory.checkpoint(row.seq)
        if sequence.state != "generating":
            sequence.longest_chunk += kept
            self._report_progress(sequence)

    def _finish_reason(self, sequence: Sequence) -> FinishReason | None:
        if sequence.writer and sequence.writer.finish_reason:
            return sequence.writer.finish_reason
        # With nothing to generate, the gap closes for good.
        if sequence.computed == len(sequence.tokens):
            return "length"
        limit, since = sequence.parent.task.max_generation_time, sequence.first_token_at
        return "length" if limit is not None and since is not None and self.clock() - since >= limit else None

    def _report_progress(self, sequence: Sequence, processed: int | None = None) -> None:
        task = sequence.parent.task
        if task.progress and not sequence.generated:
            progress = Progress(
                id=task.request_id,
                index=task.first_index + sequence.number,
                total=len(task.prompt),
                cached=sequence.cached,
                processed=processed or sequence.computed,
            )
            self.roster.results.items.append((task.id, progress))

    def _lose_memory(self) -> None:
        self.residency.lose_all()

    def _leave_slot(self, sequence: Sequence) -> None:
        self.residency.detach(sequence)
        sequence.supplies = None
        if sequence.writer and sequence not in self.chores.open:
            sequence.writer.pause()

    def _forget_task(self, task: Task) -> None:
        if self.chores.open:
            self.chores.forget_ended()
        if not task.cache_prompt:
            self.memory.forget(task.cache_key)

    def _cache_status(self) -> CacheStatus:
        return self.memory.status()


def _score(sequence: Sequence, writer: Writer, output: int, end: int) -> int:
    """Scores the prompt as far as position `end`. Returns the first output that is left."""
    assert sequence.unscored is not None
    last = len(sequence.tokens) - 1
    for _ in range(sequence.unscored, min(end, last)):
        writer.score(output)
        output += 1
    sequence.unscored = end if end <= last else None
    return output
