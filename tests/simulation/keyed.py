"""The simulated world with images and adapters, and the rules that they add."""

from collections import Counter
from dataclasses import dataclass, fields
from random import Random

import numpy as np

from callboard.engine.tasks import Image, Slice

from . import workload
from .checks import Checker, require
from .requests import Request
from .world import World

SWITCH_SECONDS = 0.01
OPERATION_SECONDS = 0.03
DAMAGED = "damaged"
"""This image cannot be encoded."""


@dataclass(slots=True, eq=False)
class KeyedRequest(Request):
    adapter: str | None = None
    slices: tuple = ()

    def show(self, name, start, slices=1, rows=64, whole=False):
        """Puts an image over the prompt from `start` on, with one token left between its slices."""
        for number in range(slices):
            at = start + number * (rows + 1)
            self.slices += (part := Slice(at, at + rows, Image(name.encode(), None), number, whole),)
            self.prompt[at : at + rows] = keys_of(part)
        # A writer that quotes would write an image's rows.
        self.quotes = 0.0
        return self


def keys_of(part):
    name = int.from_bytes(part.image.digest)
    return [-1 - abs(hash((name, part.number, row))) // 2 for row in range(part.end - part.start)]


class Encoder:
    """A row's vector is its key, so the wrong vectors show."""

    def __init__(self, world, slice_seconds):
        self._world, self._slice_seconds = world, slice_seconds
        self.part, self._left = None, 0.0
        self.decoding = False
        self.begun, self.finished = Counter(), Counter()

    def begin(self, part):
        self.part, self._left = part, self._slice_seconds
        self.begun[part.image.digest.decode(), part.number] += 1

    def work(self, seconds, core_lock):
        world, part = self._world, self.part
        require(part and self._left > 0, "encoder", "it has nothing to work on")
        world.checker.before_encoding()
        spent = min(self._left, seconds + world.random.uniform(0, OPERATION_SECONDS))
        world.pass_time(world.now + spent)
        if part.image.digest == DAMAGED.encode():
            raise ValueError("the image is damaged")
        self._left -= spent
        if self._left > 0:
            return None
        self.finished[part.image.digest.decode(), part.number] += 1
        return np.array(keys_of(part))[:, None]

    def stop(self):
        self.part = None

    def decode(self, rows, vectors):
        right = [row.tokens for row in rows] == [each[:, 0].tolist() for each in vectors]
        require(right, "vectors", "a row got another's vectors")
        self.decoding = True
        try:
            return self._world.library.decode(rows)
        finally:
            self.decoding = False


class Adapters:
    def __init__(self, world):
        self._world = world
        self.switch_seconds = SWITCH_SECONDS * world.config.slowness
        self.name, self.switches, self._owed = None, 0, 0.0

    def use(self, name):
        if name != self.name:
            self.name, self.switches, self._owed = name, self.switches + 1, self.switch_seconds

    def charge(self, curve):
        """The next decode pays for a switch, as in the library."""

        def with_switch(rows, efficient_batch):
            owed, self._owed = self._owed, 0.0
            return curve(rows, efficient_batch) + owed / self._world.config.slowness

        return with_switch


class KeyedChecker(Checker):
    def __init__(self, world):
        super().__init__(world)
        self._adapters = {}

    def before_encoding(self):
        (row,) = self._world.stepper.gate.running.rows
        require(row.task not in self._cancelled, "cancel", f"cancelled task {row.task} is encoded")

    def before_decode(self, decode):
        world, library = self._world, self._library
        cell = len(library.origins)
        for call, row in zip(decode.calls, decode.rows, strict=True):
            adapter, end = call.request.adapter, row.start + len(row.tokens)
            require(adapter == world.adapters.name, "adapters", f"task {call.id} ran under another's")
            if row.start:
                earlier = self._adapters[library.origins[library.sequences[row.seq].cells[-1]]]
                require(earlier == adapter, "adapters", f"task {call.id} continues the cells of {earlier}")
            self._adapters.update(dict.fromkeys(range(cell, cell + len(row.tokens)), adapter))
            cell += len(row.tokens)
            require(
                {token < 0 for token in row.tokens} == {world.encoder.decoding}, "vectors", "mixed with text"
            )
            require(not (row.filler and world.encoder.decoding), "vectors", "an image's rows were filled")
            split = any(part.whole and part.start < end < part.end for part in call.request.slices)
            require(not split, "whole", f"a step ends inside a slice of task {call.id}")
        super().before_decode(decode)

    def at_rest(self):
        super().at_rest()
        private = [key for key in self._world.stepper.runner.encodings.finished if isinstance(key.salt, int)]
        require(not (self._world.encoder.part or private), "leftovers", "the encoder keeps something")

    def _check_streams(self, decode, tokens):
        """Streams under one adapter share every step of text."""
        world, included = self._world, {row.seq for row in decode.rows}
        in_slots = world.stepper.roster.in_slots
        if not (world.encoder.decoding or self.is_suspect(in_slots[decode.rows[0].seq])):
            served = {in_slots[slot].priority for slot in included}
            for slot, sequence in in_slots.items():
                due = (
                    self._is_due(sequence)
                    and sequence.priority in served
                    and sequence.parent.task.adapter == world.adapters.name
                )
                require(not due or slot in included, "streams", f"the stream in slot {slot} is left out")

    def _check_ending(self, call, event):
        damaged = any(part.image.digest == DAMAGED.encode() for part in call.request.slices)
        if not (damaged and event.finish_reason == "error"):
            super()._check_ending(call, event)


class KeyedWorld(World):
    def __init__(self, config=None, seed=0, slice_seconds=2.5, cache_bytes=2**20, **settings):
        self.encoder, self._cache_bytes = Encoder(self, slice_seconds), cache_bytes
        super().__init__(config, seed, **settings)
        self.checker = KeyedChecker(self)

    def _new_runner(self, setup):
        self.adapters = Adapters(self)
        runner = super()._new_runner(setup, encoder=self.encoder, adapters=self.adapters)
        runner.encodings._cache_bytes = self._cache_bytes
        self.promises.run_seconds = 15 * self.adapters.switch_seconds
        self.config.curve = self.adapters.charge(self.config.curve)
        return runner

    def submit(self, prompt, then=None, **options):
        if not isinstance(prompt, Request):
            prompt = KeyedRequest(prompt, **{"at": self.now, **options})
        return super().submit(prompt, then)

    def _retire(self, retire):
        if self.checker._decode:
            super()._retire(retire)
        else:
            call = self.calls[self.stepper.gate.running.rows[0].task]
            call.steps += 1
            self.promises.after_encoding(call, self.now - self.stepper.gate.running.started)
            retire()


def scenario(seed):
    """The plain scenario of this seed, with images and adapters added. None if its model does not generate."""
    plain, random = workload.scenario(seed), Random(-seed)
    if (config := plain.config).kind == "none":
        return None
    seconds = config.slowness * random.choice((0.01, 0.2, 0.5))
    world = KeyedWorld(config, seed, slice_seconds=seconds, cache_bytes=random.choice((0, 100, 2**20)))
    adapters = random.choice(([None], [None, "a"], ["a", "a", "b", None]))
    names = random.choice(([], ["cat"], ["cat", "dog", "owl"], ["cat", "dog", "owl", DAMAGED]))
    start, rows, whole = random.randrange(4), random.choice((1, 3, 8)), random.random() < 0.3
    for call in plain.calls.values():
        given = {field.name: getattr(call.request, field.name) for field in fields(Request)}
        request = KeyedRequest(**given | {"prompt": call.request.prompt[:]}, adapter=random.choice(adapters))
        slices = min(3, (len(request.prompt) - start + 1) // (rows + 1))
        if names and slices > 0 and not request.scores_prompt and random.random() < 0.7:
            # Prompts that began alike mostly still do.
            request.show(names[request.prompt[start] % len(names)], start, slices, rows, whole)
        world.submit(request)
    return world
