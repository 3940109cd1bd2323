"""The simulated engine's settings, and the library as it runs on a machine: with costs and with faults."""

from dataclasses import dataclass, field

from callboard.engine.policy import Policy

from .library import BYTES_PER_CELL, POISON, Library, traits_of

SECONDS_PER_BYTE = 5e-10
ABORT_SECONDS = 0.002


def _length(row):
    return len(row.tokens) + row.filler


def step_seconds(rows, efficient_batch):
    """Fitted to a small model on two cores: a first token is dear, and so is depth in a small batch."""
    tokens = sum([_length(row) for row in rows])
    attended = sum([_length(row) * (row.start + _length(row) / 2) for row in rows])
    return 0.007 + 0.0025 * tokens + attended * (2.2e-6 if tokens >= efficient_batch else 5e-6)


def steep_tiles(rows, efficient_batch):
    """Half a tile costs more than a whole one at any depth."""
    return step_seconds(rows, efficient_batch) * (1 if sum(map(_length, rows)) >= efficient_batch else 3)


@dataclass(slots=True)
class Config:
    kind: str = "attention"
    """A kind of memory, or "none" for a model that pools."""
    slots: int = 4
    cells: int = 4096
    cache_ids: int = 16
    max_batch: int = 512
    efficient_batch: int = 64
    window: int = 16
    gpu: bool = False
    host_bytes: int = 0
    speculation: bool = False
    step_budget: float = 0.1
    policy: Policy = field(default_factory=Policy, repr=False)
    slowness: float = 1.0
    curve: object = field(default=step_seconds, repr=False)
    """The seconds that a batch takes."""
    delay: float = 0.0
    """The longest that a message is on its way."""
    max_queue: int = 4096
    max_held_bytes: int = 2**30
    failing_decodes: frozenset = frozenset()
    failing_copies: float = 0.0
    """The chance that a save or a restore fails."""

    def traits(self):
        ids = self.slots + (0 if self.kind == "none" else self.cache_ids)
        return traits_of(
            self.kind,
            cells=self.cells * ids if self.kind == "recurrent" else self.cells,
            sequence_ids=ids,
            max_batch=self.max_batch,
            max_outputs=self.max_batch if self.kind == "none" else ids,
            efficient_batch=self.efficient_batch,
        )


class Machine(Library):
    def __init__(self, config, traits, world):
        super().__init__(config.kind, traits, config.window if config.kind == "sliding_window" else 0)
        self._config, self._world, self._random = config, world, world.random
        self._decodes = 0

    def compute(self, rows):
        config, world = self._config, self._world
        started, self._decodes = world.now, self._decodes + 1
        seconds = (
            config.slowness * config.curve(rows, config.efficient_batch) * self._random.uniform(0.97, 1.03)
        )
        decode = world.begin_decode(rows, seconds)
        world.pass_time(started + seconds, until_aborted=True)
        self._recycle()
        if self.flag:
            decode.outcome = "aborted"
            world.pass_time(world.now + ABORT_SECONDS)
        elif self._decodes in config.failing_decodes or any(POISON in row.tokens for row in rows):
            decode.outcome, self.last_error = "failed", "a fault was injected"
        decode.ended = world.now
        return decode.outcome, world.now - started

    def save(self, seq):
        return super().save(seq) if self._copy(self.state_size(seq)) else None

    def restore(self, seq, state):
        self._recycle()
        return self._copy(len(state.cells) * BYTES_PER_CELL) and super().restore(seq, state)

    def _copy(self, size):
        self._world.pass_time(self._world.now + size * SECONDS_PER_BYTE)
        fails = self._random.random() < self._config.failing_copies
        self.calls["failed copy"] += fails
        return not fails

    def _recycle(self):
        """The library takes a window's old cells whenever it places new ones, from any sequence."""
        for seq, held in self.sequences.items() if self.window else ():
            if self._random.random() < 0.2:
                held.first = max(held.first, self.recyclable(seq))
