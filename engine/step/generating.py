"""The steps of a model that writes text.

There is no prefill phase and no decode phase: a sequence has tokens known and tokens computed, and steps close the
gap. `GeneratingRunner.plan` has every decision about a step, in order. Each is made by a part that keeps its own state.
"""

from collections import defaultdict

from callboard.protocols.events import CacheStatus

from ..backend import Adapters, Encoder, Outcome, Row
from ..cache.disk.tier import Store
from ..cache.pool import Pool
from ..tasks import Task
from .batch_keys import BatchKeyScheduler
from .batching import Batcher
from .deferrals import Deferrals
from .encoding import Encodings
from .outputs import Outputs
from .plan import BatchKey, Part, Plan, mean_depth
from .rationing import Rationing
from .residency import Residency
from .roster import Roster
from .sequence import Sequence
from .setup import StepSetup
from .speculation import Drafter, Speculator
from .suspects import Suspects


class GeneratingRunner:
    def __init__(
        self,
        setup: StepSetup,
        host_cache_bytes: int = 0,
        drafter: Drafter | None = None,
        store: Store | None = None,
        encoder: Encoder | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        backend, traits, costs, clock = setup.backend, setup.backend.traits, setup.costs, setup.clock
        self._setup = setup
        self._adapters = adapters
        self.is_stalled = False
        self.roster = Roster(setup.slots, setup.policy, clock, self._leave_slot, self._forget_task)
        self.memory = Pool(backend, setup.slots, host_cache_bytes, costs, clock, store, setup.gate.wake)
        self.residency = Residency(self.memory, traits, setup.policy, self._see_detached)
        self.deferrals = Deferrals(setup)
        self.encodings = Encodings(encoder) if encoder else None
        self._batch_keys = BatchKeyScheduler(
            adapters.switch_seconds if adapters else 0.0, setup.times.prefill
        )
        self._suspects = Suspects()
        self._rationing = Rationing(setup.times.sampling)
        self._batcher = Batcher(traits, costs, setup.times, self.residency)
        self._speculator = Speculator(drafter, traits, costs) if drafter and traits.rewinds else None
        self._outputs = Outputs(self.roster, self.deferrals, clock, self._see_sampled)

    def catch_up(self) -> None:
        # What the sequences waited for may have come, so this step needs the cores.
        self.is_stalled = False
        for deferral in self.deferrals.collect():
            # Or ageing would take a choice that keeps a core busy for one that starves.
            self.roster.service(deferral.sequence.parent).add_seconds(deferral.seconds or 0.0, advancing=True)
        self._outputs.finish_checked()

    def plan(self) -> Plan | None:
        residency = self.residency
        # 1. Who has cells.
        for sequence in residency.settle(self.roster.in_slots.values()):
            self._batcher.begin(sequence)
            self._outputs.begin(sequence)
        # Callers are told of one kind of pause, whether slots or cells ran out.
        self.roster.pauses += residency.take_detachments()
        ready = [sequence for sequence in residency.runnable if sequence not in self.deferrals.open]
        if not ready:
            self.is_stalled = bool(residency.attached)
            return None
        # 2. Which of those who cannot share a batch go now.
        groups = self._by_batch_key(ready)
        key = self._batch_keys.choose({key: _most_urgent(group) for key, group in groups.items()})
        if self.encodings and key.work == "encode":
            sequence = self.encodings.choose(groups[key], residency.followers)
            part = Part(sequence, Row(sequence.slot, sequence.computed, [], 0))
            return Plan([part], self._setup.times.encoding, key)
        # 3. Who sits out: all but a suspect of a failed decode, or those whose sampling is too costly.
        suspect = self._suspects.first_among(groups[key])
        chosen = [suspect] if suspect else self._rationing.choose(groups[key])
        # 4. Each stream's next token, and as much prompt as the time allows.
        others_wait = len(chosen) < len(ready) or bool(self.deferrals.open)
        alone = not self._setup.core_lock.is_wanted
        parts = self._batcher.plan(chosen, self._rationing.seconds, alone, others_wait)
        if not parts:
            return None
        # 5. Guesses, padding, and cells for it all.
        if self._speculator and all(part.sequence.state == "generating" for part in parts):
            parts = self._speculator.with_drafts(parts, residency.room)
        parts = self._batcher.padded(parts, residency.room - sum([part.drafted for part in parts]))
        tokens, depth = mean_depth(parts)
        self.memory.make_room(tokens)
        return Plan(parts, self._setup.costs.seconds(tokens, depth), key)

    def compute(self, plan: Plan) -> tuple[Outcome, float]:
        setup = self._setup
        if self.encodings and plan.key.work == "encode":
            started = setup.clock()
            if failure := self.encodings.work(setup.times.encoding, setup.core_lock, self.residency.attached):
                self.roster.fail(*failure)
            return "failed" if failure else "ok", setup.clock() - started
        if self._adapters:
            self._adapters.use(plan.key.adapter)
        if self.encodings and plan.key.work == "rows":
            return self.encodings.decode(plan.parts)
        return setup.backend.decode([part.row for part in plan.parts])

    def apply(self, plan: Plan, outcome: Outcome, seconds: float) -> list[int]:
        parts = plan.parts
        self._batch_keys.account(seconds)
        if plan.key.work == "encode":
            return [0]
        if outcome == "ok":
            self._suspects.see_success(parts)
            self._batcher.see_success(parts)
            return self._outputs.take(parts, self._advance)
        if outcome == "aborted":
            self._batcher.see_abort(parts, self._setup.gate.outranked)
        else:
            self.residency.lose_all()
            self._suspects.see_failure(parts, self._setup.backend.last_error, self.roster)
        return [0] * len(parts)

    def cache_status(self) -> CacheStatus:
        return self.memory.status()

    def close(self) -> None:
        """The parts refer to each other, so what is large is dropped here and not left to the collector."""
        self.deferrals.close()
        self.memory.host.clear()
        self.encodings = None

    def _by_batch_key(self, ready: list[Sequence]) -> dict[BatchKey, list[Sequence]]:
        if not (self.encodings or self._adapters):
            return {BatchKey(): ready}
        groups = defaultdict(list)
        for sequence in ready:
            work = self.encodings.sort(sequence) if self.encodings else "tokens"
            groups[BatchKey(work, None if work == "encode" else sequence.parent.task.adapter)].append(
                sequence
            )
        return groups

    def _advance(self, part: Part, right: int) -> None:
        """Records what the part has added to the pool, where `right` of its drafted tokens stay."""
        sequence, row, drafted = part
        kept = len(row.tokens) - drafted + right
        if right < drafted:
            self._setup.backend.truncate(row.seq, sequence.computed + kept)
        self.residency.advance(sequence, row.tokens[:kept])

    def _see_sampled(self, sequence: Sequence, produced: list[int], seconds: float) -> None:
        self._rationing.observe(sequence, seconds, self._setup.clock())
        if self._speculator:
            self._speculator.learn(sequence.slot, produced)

    def _see_detached(self, sequence: Sequence) -> None:
        self._batcher.forget(sequence)
        self._rationing.forget(sequence)
        if self._speculator:
            self._speculator.forget(sequence.slot)

    def _leave_slot(self, sequence: Sequence) -> None:
        self.residency.detach(sequence)
        self.deferrals.drop_prerequisites(sequence)
        if sequence.writer and sequence not in self.deferrals.open:
            sequence.writer.pause()

    def _forget_task(self, task: Task) -> None:
        self.deferrals.forget_ended()
        if not task.cache_prompt:
            self.memory.forget(task.cache_key)
        if self.encodings:
            self.encodings.forget(task, self.roster.tasks.values())


def _most_urgent(group: list[Sequence]) -> int:
    return min([sequence.parent.job.priority for sequence in group])
