"""Plans one step of a model that writes text. `Planner.plan` has every decision, in order.

The most urgent priority that is ready plans the step as if it were alone. Each less urgent one then plans what it would
do, and gets that once its credit (`engine/fair.py`) covers what it would add to the step's measured cost. So on a GPU
less urgent streams ride along, and on a CPU they mostly sit out.
"""

from collections import defaultdict
from functools import partial

from ..backend import Adapters, Row
from ..fair import FairShares, Flow
from .batching import Batcher
from .encoding import Encodings
from .plan import BatchKey, Part, Plan, mean_depth
from .residency import Residency
from .sampling_costs import SamplingCosts
from .sequence import Sequence
from .setup import StepSetup
from .speculation import Speculator

# Once the adapter has been changed, it stays for this many times as long as the change took.
_RUN_FACTOR = 15

Groups = dict[BatchKey, list[Sequence]]


class Planner:
    def __init__(
        self,
        setup: StepSetup,
        residency: Residency,
        speculator: Speculator | None,
        encodings: Encodings | None,
        adapters: Adapters | None,
    ) -> None:
        self._setup = setup
        self._residency = residency
        self._speculator = speculator
        self._encodings = encodings
        self._run_seconds = _RUN_FACTOR * adapters.switch_seconds if adapters else 0.0
        self._adapter: str | None = None
        self._kinds_of_work = ["tokens", "rows", "encode"]
        """Under one adapter they alternate, as a stream does with chunks. The one that ran last is at the end."""
        self._step_time = FairShares(setup.times.prefill)
        """Between priorities, and within one between the adapters. The batcher shares prompt time among tenants."""
        self.sampling = SamplingCosts(setup.times.sampling)
        self.batcher = Batcher(setup, residency)

    def plan(self, ready: list[Sequence], deferred: list[Sequence]) -> Plan:
        # 1. Who could share a batch.
        levels = self._grouped(ready)
        self._step_time.set_waiting(
            dict.fromkeys([Flow(each, key.adapter) for each in levels for key in levels[each]])
        )
        self.batcher.see_ready(ready)
        # 2. The most urgent priority's step.
        most_urgent, *others = sorted(levels)
        others_wait = self._setup.core_lock.is_wanted or any(
            each.priority <= most_urgent for each in deferred
        )
        plan = self._plan_for(most_urgent, levels[most_urgent], None, others_wait)
        # 3. What less urgent ones have earned: a part of that step, or a step in its place.
        for priority in [priority for priority in others if self._step_time.credit(priority)]:
            wish = self._plan_for(priority, levels[priority], plan, others_wait=True)
            added = [part.sequence for part in wish.parts if part.sequence.priority == priority]
            cost = (
                wish.seconds[priority]
                + self.sampling.total(added)
                + self._switching_cost(wish.key) * (wish.key.work != "encode")
            )
            if self._step_time.affords(priority, cost):
                plan = wish
                if most_urgent not in plan.seconds:
                    break
        # 4. The encoder's slice, or else guesses and padding.
        if self._encodings and plan.key.work == "encode":
            (priority,) = plan.seconds
            sequence = self._encodings.choose(levels[priority][plan.key], self._residency.followers)
            return plan._replace(parts=[Part(sequence, Row(sequence.slot, sequence.computed, [], 0))])
        return self._completed(plan)

    def charge(self, plan: Plan, seconds: float, sampling: dict[int, float]) -> None:
        """Divides the step's seconds as they were expected. `sampling` is what each priority took after it."""
        self._kinds_of_work.sort(key=lambda work: work == plan.key.work)
        if plan.key.work != "encode":
            self._adapter = plan.key.adapter
        total = plan.expected_seconds
        for priority, expected in plan.seconds.items():
            part = expected / total if total else 1 / len(plan.seconds)
            self._step_time.charge(
                Flow(priority, plan.key.adapter), part * seconds + sampling.get(priority, 0.0)
            )

    def _grouped(self, ready: list[Sequence]) -> dict[int, Groups]:
        levels: defaultdict[int, Groups] = defaultdict(lambda: defaultdict(list))
        to_encode = []
        for sequence in ready:
            if (work := self._encodings.sort(sequence) if self._encodings else "tokens") == "encode":
                to_encode.append(sequence)
            else:
                levels[sequence.priority][BatchKey(work, sequence.parent.task.adapter)].append(sequence)
        if to_encode:
            # The encoder holds one slice at a time, so all who wait for it count as the most urgent of them.
            levels[min([each.priority for each in to_encode])][BatchKey("encode")] = to_encode
        return levels

    def _plan_for(self, priority: int, groups: Groups, earlier: Plan | None, others_wait: bool) -> Plan:
        """The priority's next step, which includes the `earlier` plan if that is of streams with the same key."""
        key = min(groups, key=partial(self._place_of, priority))
        if key.work == "encode":
            return Plan([], {priority: self._setup.times.encoding}, key)
        if not (earlier and earlier.key == key and self._leaves_room(earlier, groups[key])):
            earlier = Plan([], {}, key)
        chosen = self.sampling.within_budget(groups[key])
        others_wait |= len(groups) > 1 or len(chosen) < len(groups[key])
        parts = self.batcher.plan(earlier.parts, chosen, self.sampling.total(chosen), others_wait)
        added = max(0.0, self._setup.costs.seconds(*mean_depth(parts)) - earlier.expected_seconds)
        return Plan(parts, {**earlier.seconds, priority: added}, key)

    def _place_of(self, priority: int, key: BatchKey) -> tuple[float, int]:
        tag = self._step_time.tag(Flow(priority, key.adapter))
        return tag + self._switching_cost(key) / 2, self._kinds_of_work.index(key.work)

    def _leaves_room(self, plan: Plan, others: list[Sequence]) -> bool:
        tokens, _ = mean_depth(plan.parts)
        return plan.has_only_streams and tokens + len(others) <= self._setup.backend.traits.max_batch

    def _switching_cost(self, key: BatchKey) -> float:
        return self._run_seconds if key.adapter != self._adapter else 0.0

    def _completed(self, plan: Plan) -> Plan:
        parts, room = plan.parts, self._residency.room
        if self._speculator and plan.has_only_streams:
            parts = self._speculator.with_drafts(parts, room)
        parts = self.batcher.padded(parts, room - sum([part.drafted for part in parts]))
        # Only the most urgent get guesses.
        first, more = min(plan.seconds), self._setup.costs.seconds(*mean_depth(parts)) - plan.expected_seconds
        return Plan(parts, {**plan.seconds, first: max(0.0, plan.seconds[first] + more)}, plan.key)
