"""The steps of a model with pictures or adapters, where not everyone can be in one batch.

A step is for one batch key: text under one adapter, pictures' rows under one adapter, or encoding. The rota picks the
key, and the step is then planned as if there were nobody else.
"""

from collections import defaultdict
from collections.abc import Callable

from callboard.protocols.events import Step, StepPart

from ..backend import Adapters, Backend, Encoder, Outcome, Row
from ..cache.disk.tier import Store
from ..tasks import Task
from .batching import Part
from .encoding import Encodings
from .gate import RunningRow
from .generating import GeneratingStepper
from .rota import BatchKey, Rota
from .sequence import Sequence
from .speculation import Drafter
from .stepper import StepperSettings

# The encoder is not aborted, so this bounds the delay of a cancel.
LONGEST_ENCODING_STEP = 0.1


class KeyedStepper(GeneratingStepper):
    def __init__(
        self,
        backend: Backend,
        settings: StepperSettings,
        clock: Callable[[], float],
        drafter: Drafter | None = None,
        encoder: Encoder | None = None,
        adapters: Adapters | None = None,
        store: Store | None = None,
    ) -> None:
        super().__init__(backend, settings, clock, drafter, store)
        self.encodings = Encodings(encoder) if encoder else None
        self._adapters = adapters
        self._rota = Rota(adapters.switch_seconds if adapters else 0.0, settings.step_budget)
        self._encoding_seconds = min(settings.step_budget, LONGEST_ENCODING_STEP)
        self._key = BatchKey("tokens")

    def _batch(self, ready: list[Sequence], others_wait: bool = False) -> list[Part]:
        groups: defaultdict[BatchKey, list[Sequence]] = defaultdict(list)
        for sequence in ready:
            groups[self._sort(sequence)].append(sequence)
        if not groups:
            return []
        priorities = {key: min([each.parent.job.priority for each in group]) for key, group in groups.items()}
        key = self._key = self._rota.choose(priorities)
        if self.encodings and key.work == "encode":
            sequence = self.encodings.choose(groups[key], self.roster.seated.values())
            return [Part(sequence, Row(sequence.slot, sequence.computed, [], 0))]
        return super()._batch(groups[key], others_wait or len(groups) > 1)

    def _sort(self, sequence: Sequence) -> BatchKey:
        """Returns its key, and brings its state up to date."""
        task = sequence.parent.task
        if not (self.encodings and sequence.state != "generating" and (part := sequence.current_slice)):
            return BatchKey("tokens", task.adapter)
        encoded = self.encodings.has(task, part)
        if encoded == (sequence.state == "encoding"):
            sequence.change("encoded" if encoded else "encode")
        return BatchKey("rows", task.adapter) if encoded else BatchKey("encode")

    def _run(self, parts: list[Part]) -> Step | None:
        step = self._encode(parts[0].sequence) if self._key.work == "encode" else super()._run(parts)
        if step:
            self._rota.account(step.seconds)
        return step

    def _decode(self, parts: list[Part]) -> tuple[Outcome, float]:
        if self._adapters:
            self._adapters.use(self._key.adapter)
        return (
            self.encodings.decode(parts)
            if self.encodings and self._key.work == "rows"
            else super()._decode(parts)
        )

    def _encode(self, sequence: Sequence) -> Step | None:
        assert self.encodings
        running = sequence.parent
        row = RunningRow(running.task.id, sequence.stretch, sequence.gap, running.job.priority, 0)
        if not self.gate.publish([row], self._encoding_seconds):
            return None
        started = self.clock()
        try:
            failure = self.encodings.work(self._encoding_seconds, self.turn, self.residency.attached)
        finally:
            self.gate.retire()
        seconds = self.clock() - started
        self.roster.service(running).add_seconds(seconds, advancing=True)
        part = StepPart(slot=sequence.slot, job=running.task.id, kind="encode", tokens=0)
        if failure:
            self.roster.fail(*failure)
        return self._record(started, seconds, "failed" if failure else "ok", [part])

    def _forget_task(self, task: Task) -> None:
        super()._forget_task(task)
        if self.encodings:
            self.encodings.forget(task, self.roster.tasks.values())
