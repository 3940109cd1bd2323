"""The simulation's model of llama.cpp's memory, against the real library under the same random operations."""

from collections import Counter
from contextlib import ExitStack
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from callboard.engine.backend import Row
from callboard.engine.llama import library, sizing
from callboard.engine.llama.context import open_context
from callboard.engine.llama.files import files_of
from callboard.engine.llama.kinds import examine
from callboard.engine.llama.library import llama
from callboard.engine.llama.model import open_model
from callboard.engine.settings import Settings
from tests.simulation.library import Library, digest_of, traits_of
from tests.support.tiny_models import write_tiny_model

ARCHITECTURES = {"attention": "llama", "sliding_window": "olmo3", "hybrid": "lfm2", "recurrent": "mamba"}
CELLS, IDS, BATCH = 256, 6, 64
TOLERANCE = 0.02


class Twins:
    """Does everything to both, and compares what they answer."""

    def __init__(self, kind, window, real, cold, seed):
        self.model, self.real, self.cold = Library(kind, real.traits, window), real, cold
        self.memory = llama.llama_get_memory(real.pointer)
        self.random = Random(seed)
        self.texts, self.saved = {}, []
        self.seen = Counter()
        real.clear()

    def decode(self, lengths, abort=False, skip=0):
        rows = [
            Row(seq, self.model.length(seq) + skip, self.random.choices(range(256), k=count), 1)
            for seq, count in sorted(lengths.items())
        ]
        outcomes = []
        for backend in (self.model, self.real):
            backend.set_abort(abort)
            outcomes.append(backend.decode(rows)[0])
            backend.set_abort(False)
        assert outcomes[0] == outcomes[1], (self.model.last_error, self.real.last_error)
        self.seen[outcomes[0]] += 1
        if outcomes[0] == "ok":
            self._compare_logits(rows)
        for seq, _, tokens, *_ in rows:
            self.texts[seq] = (self.texts.get(seq, []) + tokens)[: self.model.length(seq)]
        self._follow_recycling(lengths if outcomes[0] == "ok" else {})
        return outcomes[0]

    def copy(self, source, target, length):
        self.truncate(target, 0)
        self.model.copy(source, target, length)
        self.real.copy(source, target, length)
        self.texts[target] = self.texts[source][: self.model.length(target)]

    def truncate(self, seq, length):
        done = self.model.try_truncate(seq, length)
        assert self.real.try_truncate(seq, length) == done
        self.texts[seq] = self.texts.get(seq, [])[: self.model.length(seq)]

    def save(self, seq):
        self.saved.append((self.model.save(seq), self.real.save(seq), self.texts[seq]))

    def restore(self, seq):
        modelled, real, text = self.random.choice(self.saved)
        self.truncate(seq, 0)
        done = self.model.restore(seq, modelled)
        assert self.real.restore(seq, real) == done
        self.seen["restored" if done else "no room to restore"] += 1
        self.texts[seq] = text if done else []
        self._follow_recycling({})

    def compare_positions(self):
        for seq in range(IDS):
            length = self.model.length(seq)
            assert library.seq_last_position(self.memory, seq) == length - 1
            if length:
                prefix = self.random.randint(1, length)
                assert self.real.can_resume(seq, prefix) == self.model.can_resume(seq, prefix)

    def step_at_random(self):
        random, model = self.random, self.model
        seq, other = random.sample(range(IDS), 2)
        length = model.length(seq)
        prefix = random.choice((length, random.randint(0, length), max(0, length - 3)))
        match random.choice(
            ("decode",) * 5 + ("copy", "copy", "cut", "drop", "save", "restore", "abort", "skip")
        ):
            case "decode":
                self.decode({seq: random.randint(1, 40), other: random.choice((1, 1, 20))})
            case "copy" if prefix and model.can_resume(seq, prefix):
                self.copy(seq, other, prefix)
            case "cut" if prefix and (model.stateful or model.can_resume(seq, prefix)):
                self.truncate(seq, prefix)
            case "drop":
                self.truncate(seq, 0)
            case "save" if length:
                self.save(seq)
            case "restore" if self.saved:
                self.restore(seq)
            case "abort" if model.traits.abortable:
                self.decode({seq: 9, other: 1}, abort=True)
            case "skip" if length:
                self.decode({seq: 2}, skip=1)

    def _compare_logits(self, rows):
        position = -1
        for seq, _, tokens, *_ in rows:
            position += len(tokens)
            text = self.texts.get(seq, []) + tokens
            intact = self.model.logits(position) == digest_of(text)
            error = np.abs(self.real.logits(position) - self._cold_logits(text)).max()
            assert (error < TOLERANCE) == intact, error
            self.seen["intact" if intact else "corrupt"] += 1

    def _cold_logits(self, text):
        self.cold.clear()
        for start in range(0, len(text), BATCH):
            chunk = text[start : start + BATCH]
            assert self.cold.decode([Row(0, start, chunk, 1)])[0] == "ok"
        return self.cold.logits(len(chunk) - 1)

    def _follow_recycling(self, added):
        """The model does not say which old cells the library takes, only which it may."""
        for seq, held in self.model.sequences.items() if self.model.window else ():
            first = library.seq_first_position(self.memory, seq)
            assert held.first <= first <= max(held.first, self.model.recyclable(seq) - added.get(seq, 0))
            self.seen["recycled"] += first > held.first
            held.first = first


@pytest.fixture(scope="module")
def new_twins(tmp_path_factory):
    loaded = {}

    def load(kind):
        path = write_tiny_model(tmp_path_factory.mktemp(kind) / "tiny.gguf", ARCHITECTURES[kind])
        model = cleanup.enter_context(open_model(files_of(path)))
        settings = Settings(threads=1, ctx_size=CELLS, cache_type="f32", speculation=False)
        found = examine(model, settings)
        plan = next(sizing.plans([sizing.Examined(model, found)], settings, sizing.Reserved()))
        sizes = {"sequence_ids": IDS, "max_batch": BATCH, "max_outputs": IDS, "efficient_batch": BATCH}
        sizes["fill_limit"] = plan.traits.fill_limit
        plan = replace(plan, traits=replace(plan.traits, cells=CELLS, **sizes))
        assert (found.memory, plan.traits) == (kind, traits_of(kind, cells=CELLS, **sizes))
        return model.window, *(cleanup.enter_context(open_context(model, plan)) for _ in range(2))

    def new(kind, seed=0):
        if kind not in loaded:
            loaded[kind] = load(kind)
        return Twins(kind, *loaded[kind], seed)

    with ExitStack() as cleanup:
        yield new


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_model_agrees_with_the_library(new_twins, kind):
    seen = Counter()
    for seed in range(2):
        twins = new_twins(kind, seed)
        for _ in range(120):
            twins.step_at_random()
            twins.compare_positions()
        seen += twins.seen
    expected = {"ok", "intact", "failed", "restored"}
    expected |= set() if kind == "recurrent" else {"no room to restore"}
    expected |= set() if twins.model.stateful else {"aborted"}
    expected |= {"recycled"} if kind == "sliding_window" else set()
    assert set(seen) == expected


@pytest.mark.parametrize("kind", ["attention", "sliding_window", "hybrid"])
def test_shared_cells_count_once_up_to_the_last_cell(new_twins, kind):
    twins = new_twins(kind)
    twins.decode({0: 64})
    for seq in (1, 2, 3):
        twins.copy(0, seq, 64)
        assert twins.decode({seq: 64}) == "ok"
    assert twins.decode({0: 1}) == "failed"


@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_abort_corrupts_recurrent_state_silently(new_twins, kind):
    twins = new_twins(kind)
    twins.decode({0: 20})
    assert twins.decode({0: 10}, abort=True) == "aborted"
    assert twins.model.length(0) == library.seq_last_position(twins.memory, 0) + 1 == 30
    twins.decode({0: 1})
    assert twins.seen["corrupt"] == 1


def test_partial_copy_corrupts_hybrid_memory_silently(new_twins):
    twins = new_twins("hybrid")
    twins.decode({0: 20})
    twins.copy(0, 1, 10)
    twins.decode({1: 1})
    assert twins.seen["corrupt"] == 1


def test_going_back_past_the_window_corrupts_silently(new_twins):
    twins = new_twins("sliding_window")
    twins.decode({0: 60})
    twins.save(0)
    twins.restore(1)
    assert not twins.real.can_resume(1, 48)
    twins.truncate(1, 48)
    twins.decode({1: 1})
    assert twins.seen["corrupt"] == 1
