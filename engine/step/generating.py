"""The steps of a model that writes text.

There is no prefill phase and no decode phase: a sequence has tokens known and tokens computed, and steps close the
gap. `Residency` decides who has cells, `Planner` what goes into a step, and `Outputs` what comes of its logits.
"""

from collections import defaultdict

from callboard.protocols.events import CacheMiss, CacheStatus

from ..backend import Adapters, Encoder, Outcome
from ..cache.disk.tier import Store
from ..cache.history import PromptHistory
from ..cache.pool import Pool
from ..tasks import Prefix, Task
from .deferrals import Deferrals
from .encoding import Encodings
from .outputs import Outputs
from .overflows import Overflows
from .plan import Part, Plan, mean_depth
from .planner import Planner
from .residency import Residency
from .roster import Roster
from .sequence import Change, Sequence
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
        self.memory = Pool(
            backend,
            setup.slots,
            host_cache_bytes,
            costs,
            clock,
            store,
            setup.gate.wake,
            lambda: setup.gate.pins,
        )
        self.residency = Residency(self.memory, traits, setup.policy, self._see_detached)
        self.deferrals = Deferrals(setup)
        self.encodings = Encodings(encoder) if encoder else None
        self._suspects = Suspects()
        takes_tokens_back = traits.rewinds or traits.rollback
        self._speculator = Speculator(drafter, traits, costs) if drafter and takes_tokens_back else None
        self.planner = Planner(setup, self.residency, self._speculator, self.encodings, adapters)
        self._sampling_seconds = defaultdict[int, float](float)
        self._overflows = Overflows(self.roster, self.residency, self.deferrals)
        self._outputs = Outputs(self.roster, self.deferrals, clock, self._see_sampled, self._overflows.add)

    def catch_up(self) -> None:
        # What the sequences waited for may have come, so this step needs the cores.
        self.is_stalled = False
        for deferral in self.deferrals.collect():
            self.roster.serve(deferral.sequence.parent, deferral.seconds or 0.0)
        self._outputs.finish_checked()
        self._overflows.settle()

    def plan(self) -> Plan | None:
        residency = self.residency
        for sequence in residency.settle(self._wanting_cells()):
            if sequence.started_at is None and not (sequence.number or sequence.parent.task.ahead):
                self._see_cache_used(sequence)
            self.planner.batcher.begin(sequence)
            self._outputs.begin(sequence)
        # Callers are told of one kind of pause, whether slots or cells ran out.
        self.roster.counts.pauses += residency.take_detachments()
        ready = [sequence for sequence in residency.runnable if sequence not in self.deferrals.open]
        if not ready:
            self.is_stalled = bool(residency.attached or self._overflows.open)
            return None
        suspect = self._suspects.first_among(ready)
        plan = self.planner.plan([suspect] if suspect else ready, list(self.deferrals.open))
        if plan.key.work != "encode":
            self.memory.make_room(mean_depth(plan.parts)[0])
        return plan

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
        parts, accepted = plan.parts, [0] * len(plan.parts)
        if plan.key.work != "encode":
            self.planner.batcher.see_step(plan, outcome, seconds, self._setup.gate.outranked)
            if outcome == "ok":
                self._suspects.see_success(parts)
                accepted = self._outputs.take(parts, self._advance)
            elif outcome == "failed":
                self.residency.lose_all()
                self._suspects.see_failure(parts, self._setup.backend.last_error, self.roster)
        self.planner.charge(plan, seconds, self._sampling_seconds)
        self._sampling_seconds.clear()
        return accepted

    def cache_status(self) -> CacheStatus:
        return self.memory.status()

    def close(self) -> None:
        """The parts refer to each other, so what is large is dropped here and not left to the collector."""
        self.deferrals.close()
        self.residency.history = PromptHistory()
        self.memory.host.clear()
        if self.encodings:
            self.encodings.finished.clear()

    def _wanting_cells(self) -> list[Sequence]:
        waiting = []
        for sequence in [each for each in self.roster.in_slots.values() if not each.attached]:
            if sequence.parent.task.ahead and not self.residency.clear_room_for(sequence):
                self.roster.finish(sequence, "length")
            elif sequence not in self._overflows.open:
                waiting.append(sequence)
        return waiting

    def _see_cache_used(self, sequence: Sequence) -> None:
        task, cached, history = sequence.parent.task, sequence.computed, self.residency.history
        prompt = Prefix(task.cache_key, sequence.tokens)
        self.roster.counts.cached_tokens += cached
        self.roster.counts.ahead_tokens_used += history.take_ahead(prompt, cached)
        if task.cache_prompt and not task.scores_prompt:
            in_pool = self.memory.find(*prompt, len(prompt.tokens) - 1).seen
            sequence.cache_miss = history.explain(prompt, cached, in_pool)
        else:
            sequence.cache_miss = CacheMiss(reason="off", token=0)

    def _advance(self, part: Part, right: int) -> None:
        """Records what the part has added to the pool, where `right` of its drafted tokens stay."""
        sequence, row, drafted = part
        kept = len(row.tokens) - drafted + right
        if right < drafted:
            self._setup.backend.truncate(row.seq, sequence.computed + kept)
        self.residency.advance(sequence, row.tokens[:kept])

    def _see_sampled(self, sequence: Sequence, produced: list[int], seconds: float) -> None:
        self.planner.sampling.observe(sequence, seconds)
        self._sampling_seconds[sequence.priority] += seconds
        if self._speculator:
            self._speculator.learn(sequence.slot, produced)

    def _see_detached(self, sequence: Sequence) -> None:
        if sequence.started_at is not None and sequence.paused_at is None:
            sequence.paused_at = self._setup.clock()
        self.planner.batcher.forget(sequence)
        self.planner.sampling.forget(sequence)
        if self._speculator:
            self._speculator.forget(sequence.slot)

    def _leave_slot(self, sequence: Sequence, change: Change) -> None:
        self.residency.detach(sequence, resumes=change == "pause")
        self.deferrals.drop_prerequisites(sequence)
        if sequence.writer and sequence not in self.deferrals.open:
            sequence.writer.pause()

    def _forget_task(self, task: Task) -> None:
        self.deferrals.forget_ended()
        if not task.cache_prompt:
            self.memory.forget(task.cache_key)
        if self.encodings:
            self.encodings.forget(task, self.roster.tasks.values())
