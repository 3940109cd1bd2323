"""A model of a llama context, which knows nothing of the scheduler's own accounting.

Logits are a digest of what a sequence really holds, so wrong memory shows in the output. What the library
refuses is refused here, what it corrupts silently is corrupted silently, and what ends the process raises `Misuse`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from callboard.engine.backend import Traits

KINDS = ("attention", "sliding_window", "hybrid", "recurrent")
VOCABULARY = 1000
POISON = VOCABULARY - 1
"""Every decode that contains this token fails."""
BYTES_PER_CELL = 23_000


class Misuse(BaseException):
    """The process would have died. Like that, it cannot be caught by `except Exception`."""


def digest_of(tokens, digest=0):
    """The logits that follow `tokens`, computed alone from an empty memory."""
    for token in tokens:
        digest = hash((digest, token))
    return digest


def traits_of(kind, **sizes):
    rewinds = kind in ("attention", "sliding_window")
    sizes.setdefault("fill_limit", 2**20 if kind == "attention" else 0)
    return Traits(abortable=rewinds or kind == "none", rewinds=rewinds, trims=kind == "attention", **sizes)


@dataclass(slots=True)
class Held:
    """One sequence."""

    cells: list = field(default_factory=list)
    first: int = 0
    """Earlier positions have left the sliding window's pool."""
    state: int = 0
    state_length: int = 0
    """Recurrent state exists at one position only."""
    damaged: bool = False


class Library:
    def __init__(self, kind, traits, window=0):
        self.kind, self.traits, self.window = kind, traits, window
        self.stateful = kind in ("hybrid", "recurrent")
        self.last_error = ""
        self.flag = False
        self.sequences = {}
        self.digests = []
        self.origins = []
        """For each cell there ever was, the cell that its content was computed into."""
        self.refusal = None
        self.calls = Counter()
        self._logits, self._pooled = {}, {}

    def compute(self, rows):
        """Returns the outcome and the seconds. A subclass lets time pass here, and injects faults."""
        return ("aborted" if self.flag else "ok"), 0.0

    def decode(self, rows):
        self._logits, self._pooled = {}, {}
        if refusal := self._refusal(rows):
            self.refusal = self.last_error = refusal
            return "failed", 0.0
        outcome, seconds = self.compute(rows)
        if outcome == "ok":
            self._store(rows)
        elif outcome == "failed" or self.stateful:
            self._interrupt(rows)
        return outcome, seconds

    def set_abort(self, raised):
        self.flag = raised

    def logits(self, row):
        if row not in self._logits:
            raise Misuse(f"position {row} of the batch has no logits")
        return self._logits[row]

    def pooled(self, seq, normalize):
        if seq not in self._pooled:
            raise Misuse(f"sequence {seq} has no pooled output")
        return [float(self._pooled[seq] % 2**32)]

    def length(self, seq):
        held = self.sequences.get(self._checked(seq))
        return len(held.cells) if held else 0

    def used(self, ids=None):
        """Shared cells count once."""
        return len(
            set().union(*[held.cells for seq, held in self.sequences.items() if not ids or seq in ids])
        )

    def recyclable(self, seq):
        """The highest that `first` may become in a decode or a restore: all that the next token does not see."""
        return max(0, self.length(seq) - self.window + 1)

    def can_resume(self, seq, length):
        if self.kind == "attention" or self.length(seq) == length:
            return True
        return not self.stateful and self.sequences[seq].first <= max(0, length - self.window)

    def copy(self, source, target, length):
        if self.length(target) or not self.length(source):
            raise Misuse(f"a copy from {source} to {target} needs a full source and an empty target")
        self.calls["copy"] += 1
        held = self.sequences[source]
        # Recurrent state ignores the range.
        cells = held.cells[:] if self.kind == "recurrent" else held.cells[:length]
        self.sequences[target] = replace(held, cells=cells)

    def truncate(self, seq, length):
        if not self.try_truncate(seq, length):
            raise Misuse(f"sequence {seq} cannot be cut to {length} tokens")

    def try_truncate(self, seq, length):
        held = self.sequences.get(self._checked(seq))
        if not length:
            self.sequences.pop(seq, None)
        elif held and self.stateful and length < held.state_length:
            return False
        elif held:
            del held.cells[length:]
        return True

    def clear(self):
        self.sequences.clear()

    def state_size(self, seq):
        return BYTES_PER_CELL * (16 if self.kind == "recurrent" else self.length(seq))

    def save(self, seq):
        self.calls["save"] += 1
        held = self.sequences[self._checked(seq)]
        first = max(held.first, len(held.cells) - self.window) if self.window else 0
        return replace(held, cells=held.cells[:], first=first)

    def restore(self, seq, state):
        self.sequences.pop(self._checked(seq), None)
        if not self._has_room(len(state.cells)):
            self.refusal = "no room to restore"
            return False
        self.calls["restore"] += 1
        cells = list(range(len(self.digests), len(self.digests) + len(state.cells)))
        self.digests += [self.digests[cell] for cell in state.cells]
        self.origins += [self.origins[cell] for cell in state.cells]
        self.sequences[seq] = replace(state, cells=cells)
        return True

    def _checked(self, seq):
        if not 0 <= seq < self.traits.sequence_ids:
            raise Misuse(f"there is no sequence {seq}")
        return seq

    def _has_room(self, cells):
        return self.kind in ("recurrent", "none") or self.used() + cells <= self.traits.cells

    def _refusal(self, rows):
        tokens = outputs = 0
        for seq, start, row_tokens, row_outputs, filler in rows:
            if not 0 <= row_outputs <= len(row_tokens) > 0:
                raise Misuse(f"a row of {len(row_tokens)} tokens has {row_outputs} outputs")
            if filler and (self.kind != "attention" or len(row_tokens) == 1):
                raise Misuse("this row cannot be filled")
            if start != self.length(seq):
                return f"sequence {seq} has {self.length(seq)} tokens, but continues at {start}"
            tokens, outputs = tokens + len(row_tokens) + filler, outputs + row_outputs
        if tokens > self.traits.max_batch or outputs > self.traits.max_outputs:
            raise Misuse(f"a batch has {tokens} tokens and {outputs} outputs")
        if not rows or len({row.seq for row in rows}) < len(rows):
            return "the batch is empty, or has a sequence twice"
        return None if self._has_room(tokens) else "the pool is full"

    def _context(self, held):
        digest = self.digests[held.cells[-1]] if held.cells else 0
        blind = self.window and held.first > max(0, len(held.cells) - self.window + 1)
        intact = not (held.damaged or blind or (self.stateful and held.state != digest))
        return digest if intact else hash((digest, held.state, -7))

    def _store(self, rows):
        position, digests = 0, self.digests
        for seq, _, tokens, outputs, _ in rows:
            held = self.sequences.get(seq) or self.sequences.setdefault(seq, Held())
            digest, cells = self._context(held), range(len(digests), len(digests) + len(tokens))
            digests += [digest := hash((digest, token)) for token in tokens]
            self.origins += cells
            held.cells += cells
            held.state, held.state_length = digest, len(held.cells)
            position += len(tokens)
            for back in range(1, outputs + 1):
                self._logits[position - back] = digests[-back]
            self._pooled[seq] = digest

    def _interrupt(self, rows):
        """The positions say that the work was done, and bystanders' state may have been moved halfway."""
        self._store([row for row in rows if row.start])
        self._logits, self._pooled = {}, {}
        for held in self.sequences.values():
            held.damaged = True
