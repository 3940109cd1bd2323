"""From a step's logits to each choice's tokens, events and end."""

from collections.abc import Callable

from callboard.protocols.events import FinishReason, Progress

from ..tasks import Writer
from .deferrals import Deferrals
from .plan import Part
from .roster import Roster
from .sequence import Sequence


class Outputs:
    def __init__(
        self,
        roster: Roster,
        deferrals: Deferrals,
        clock: Callable[[], float],
        on_sampled: Callable[[Sequence, list[int], float], None],
        on_overflow: Callable[[Sequence], None],
    ) -> None:
        self._roster = roster
        self._deferrals = deferrals
        self._clock = clock
        self._on_sampled = on_sampled
        self._on_overflow = on_overflow
        # Choices that have written their last token, and keep their slots until they are checked.
        self._complete: list[Sequence] = []

    def begin(self, sequence: Sequence) -> None:
        """The sequence has got cells, for the first time or again."""
        self._deferrals.add_if_slow(sequence)
        sequence.resume(self._clock())
        if sequence.started_at is None:
            sequence.started_at, sequence.cached = self._clock(), sequence.computed
            self._report_progress(sequence)
        elif not sequence.generated:
            # What it lost while it was paused has to be computed after all.
            sequence.cached = min(sequence.cached, sequence.computed)
        if not sequence.gap:
            self._roster.finish(sequence, "length")

    def take(self, parts: list[Part], advance: Callable[[Part, int], None]) -> list[int]:
        """Returns how many drafted tokens of each part were right, and tells `advance` too."""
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
            advance(part, right)
            if part.sequence.state != "generating":
                self._report_progress(part.sequence)
            accepted.append(right)
        for running, failure in failures.items():
            self._roster.fail(running.task, failure)
        for sequence, _, _ in parts:
            if sequence.attached and sequence.writer and (check := sequence.writer.check):
                self._complete.append(sequence)
                self._deferrals.add(sequence, check)
            elif sequence.attached and (reason := self._finish_reason(sequence)):
                self._roster.finish(sequence, reason)
            elif (
                sequence.state == "generating" and sequence.tokens_left <= 0 and sequence.parent.task.overflow
            ):
                self._on_overflow(sequence)
            elif sequence.state == "generating":
                self._deferrals.add_if_slow(sequence)
        return accepted

    def finish_checked(self) -> None:
        # One that ends hands its slot to the next, which may be complete too.
        while sequence := next(filter(self._may_end, self._complete), None):
            assert sequence.writer
            try:
                sequence.writer.end("stop")
            except Exception as error:
                self._roster.fail(sequence.parent.task, error)
            else:
                self._roster.finish(sequence, "stop")
        self._complete = [sequence for sequence in self._complete if sequence.state != "ended"]

    def _may_end(self, complete: Sequence) -> bool:
        """One that was paused meanwhile ends when it has a slot again, since the queue still counts on it."""
        return complete.state not in ("slotless", "ended") and complete not in self._deferrals.open

    def _write(self, part: Part, output: int) -> int:
        """Reads the part's logits, from batch position `output` on. Returns the drafted tokens that were right."""
        sequence, row, drafted = part
        task = sequence.parent.task
        if sequence.writer is None:
            assert task.new_writer
            sequence.writer = task.new_writer(sequence.number)
            self._deferrals.drop_prerequisites(sequence)
        writer, end = sequence.writer, row.start + len(row.tokens) - drafted
        if sequence.unscored is not None:
            output = _score(sequence, writer, output, end)
        right = 0
        if end == len(sequence.tokens) and task.max_tokens:
            right = self._sample(sequence, writer, output, row.tokens[len(row.tokens) - drafted :])
        if delta := writer.drain():
            self._roster.results.items.append((task.id, delta))
        return right

    def _sample(self, sequence: Sequence, writer: Writer, output: int, draft: list[int]) -> int:
        began, produced = self._clock(), writer.sample(output)
        right = 0
        while right < len(draft) and produced[right] == draft[right] and not writer.finish_reason:
            if writer.check or writer.deferral(self._deferrals.slow_seconds):
                break
            right += 1
            # Forced tokens that follow need no logits, but are checked against the draft all the same.
            if right == len(produced):
                produced += writer.sample(output + right)
        self._on_sampled(sequence, produced, self._clock() - began)
        if sequence.state != "generating":
            self._report_progress(sequence, len(sequence.tokens))
            sequence.change("sample")
            if sequence.first_token_at is None:
                sequence.first_token_at = self._clock()
        sequence.extend(produced)
        sequence.parent.generated += len(produced)
        return right

    def _finish_reason(self, sequence: Sequence) -> FinishReason | None:
        if sequence.writer and sequence.writer.finish_reason:
            return sequence.writer.finish_reason
        # With nothing to generate, the gap closes for good.
        if sequence.computed == len(sequence.tokens):
            return "length"
        limit, since = sequence.parent.task.max_generation_time, sequence.first_token_at
        return (
            "length" if limit is not None and since is not None and self._clock() - since >= limit else None
        )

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
            self._roster.results.items.append((task.id, progress))


def _score(sequence: Sequence, writer: Writer, output: int, end: int) -> int:
    """Scores the prompt as far as position `end`. Returns the first output that is left."""
    assert sequence.unscored is not None
    last = len(sequence.tokens) - 1
    for _ in range(sequence.unscored, min(end, last)):
        writer.score(output)
        output += 1
    sequence.unscored = end if end <= last else None
    return output
