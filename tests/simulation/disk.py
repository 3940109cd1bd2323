"""A world with a disk that is slow, loses pieces, fails writes and hangs."""

import math
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from unittest import mock

from callboard.engine.cache.disk import tier as disk
from callboard.engine.cache.disk.tier import Added, Checked, Removed, Written
from callboard.engine.step import residency

from . import workload, world
from .checks import require
from .library import BYTES_PER_CELL, Held, Misuse
from .machine import Machine


@dataclass(slots=True)
class Range(Held):
    """A sequence that need not begin at position 0."""

    offset: int = 0


class RangeMachine(Machine):
    def copy_range(self, source, target, start, end):
        held, offset = self.sequences[source], getattr(self.sequences[source], "offset", 0)
        cells = held.cells[start - offset : end - offset]
        if not self.traits.trims or start < offset or len(cells) != end - start:
            raise Misuse(f"sequence {source} has no range from {start} to {end}")
        if self.length(target) not in (0, start):
            raise Misuse(f"sequence {target} does not end at {start}")
        self.calls["join"] += bool(self.length(target))
        self.sequences.setdefault(target, Range(offset=start, damaged=held.damaged)).cells += cells


class SimulatedStore:
    """Reads take their turns, and so do writes."""

    limit = math.inf

    def __init__(self, owner, seconds, faults):
        self._world, self.seconds, self.faults = owner, seconds, faults
        self.pieces = {}
        self.written = []
        self._news = []
        self._free_at = {"read": 0.0, "write": 0.0}
        self._in_flight = {"read": [], "write": []}

    @property
    def size(self):
        return sum(piece.size for piece, _ in self.pieces.values())

    def root(self, cache_key):
        require(isinstance(cache_key.salt, str), "salts", "a private prompt came near the disk")
        return repr(cache_key).encode()

    def take_news(self):
        news, self._news = self._news, []
        return news

    def read(self, piece, read):
        def finish():
            if piece.name in self.pieces and not self._fails():
                read.state = self.pieces[piece.name][1]
            read.done = True

        self._later("read", piece, finish)

    def write(self, piece, state):
        def finish():
            if failed := self._fails():
                self.remove(piece.name)
            else:
                self.pieces[piece.name] = piece, replace(state)
                self.written.append(piece)
                self._news.append(Added(piece))
            self._news.append(Written(piece.size, failed))
            if self.pieces and self._fails():
                # Another process evicts one.
                self.remove(self._world.random.choice(list(self.pieces)))

        self._later("write", piece, finish)

    def use(self, names):
        pass

    def check(self, names):
        at = max(self._free_at["write"], self._world.now)
        self._world.schedule(at, lambda: (self._news.append(Checked()), self.on_news()))

    def remove(self, name):
        self.pieces.pop(name, None)
        self._news.append(Removed(name))

    def _fails(self):
        return self._world.random.random() < self.faults

    def _later(self, queue, piece, finish):
        owner, in_flight = self._world, self._in_flight[queue]
        require(sum(in_flight) <= disk.MAX_BYTES_IN_FLIGHT, "bytes", queue)
        in_flight.append(piece.size)
        self._free_at[queue] = max(self._free_at[queue], owner.now) + self.seconds * owner.random.uniform(
            0.5, 1
        )
        owner.schedule(self._free_at[queue], lambda: (in_flight.pop(0), finish(), self.on_news()))


class DiskWorld(world.World):
    def __init__(self, config=None, seed=0, seconds=0.005, faults=0.0, **settings):
        self.store = SimulatedStore(self, seconds, faults)
        super().__init__(config, seed, **settings)

    def restart(self):
        """Leaves only the disk."""
        self.stepper.runner.memory.reset()
        for cache_key in {leaf.cache_key for leaf in self.stepper.runner.memory.host._index.leaves.values()}:
            self.stepper.runner.memory.forget(cache_key)
        return self

    def _build(self, config):
        config.cache_ids = max(2, config.cache_ids)
        super()._build(config)

    def _new_library(self, config, traits):
        return RangeMachine(config, traits, self)

    def _new_runner(self, setup):
        return super()._new_runner(setup, store=self.store)


class RestartedWorld(DiskWorld):
    """Runs its requests again after a restart. The pieces are small, as a random scenario's prompts are."""

    def run(self, max_steps=20_000):
        small = {"PIECE_TOKENS": 12, "MIN_TOKENS": 2, "MAX_BYTES_IN_FLIGHT": 30 * BYTES_PER_CELL}
        with mock.patch.multiple(disk, **small), mock.patch.object(residency, "PIECE_TOKENS", 12):
            super().run(max_steps)
            if self.config.kind != "none":
                self.restart()
                for call in list(self.calls.values()):
                    self.submit(replace(call.request, at=self.now + call.request.at))
            return super().run(max_steps)


def scenario(seed):
    pick = Random(-seed).choice
    faults = {"seconds": pick((0.001, 0.05, 0.5, 100)), "faults": pick((0, 0, 0.2))}
    return workload.scenario(seed, partial(RestartedWorld, **faults))
