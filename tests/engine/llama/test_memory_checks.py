"""Memory is checked before it is taken, and a start that fails keeps none."""

import gc
import re
import subprocess
import sys
import weakref

import pytest

from callboard import Engine, ModelError, SyncEngine
from callboard.engine import machine
from callboard.engine.llama import sizing, vocabulary
from callboard.engine.llama.kinds import examine
from callboard.engine.settings import Settings
from tests.conftest import CHAT_MODEL
from tests.support.probes import exact_engine, stepper_of

pytestmark = pytest.mark.anyio
MIB = 2**20


@pytest.fixture
def limit(monkeypatch):
    """Gives the process so many more bytes, as a container would. A child process has no such limit."""

    def set_limit(size):
        gc.collect()
        machine.return_freed_memory()
        most = taken() + size
        monkeypatch.setattr(machine, "_room_under_limits", lambda root: [most - taken()])

    def taken():
        return 1024 * machine._counters(machine.Path("/proc/self/status"))["RssAnon:"]

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    return set_limit


async def test_a_context_beyond_the_limit_is_refused_with_both_sizes(tiny, limit):
    limit(150 * MIB)
    with pytest.raises(ModelError, match=r"100,000 tokens.*smaller ctx_size") as refused:
        await exact_engine(tiny(), ctx_size=100_000).start()
    needed, there = map(int, re.findall(r"(\d+) MiB", str(refused.value)))
    assert needed > 100_000 * 2048 // MIB and 100 < there < 170


async def test_the_draft_models_context_counts(tiny, limit):
    limit(200 * MIB)
    with pytest.raises(ModelError, match="needs"):
        await exact_engine(tiny(), ctx_size=50_000, draft_model=tiny(seed=1)).start()
    async with exact_engine(tiny(), ctx_size=30_000):
        pass


async def test_a_context_beyond_any_machine_is_refused_in_the_trial_too():
    with pytest.raises(ModelError, match=r"needs [\d,]+ MiB of memory, and only [\d,]+ MiB"):
        await Engine(CHAT_MODEL, ctx_size=2**24, cache_type="f32").start()


@pytest.mark.slow
async def test_weights_that_are_read_have_to_fit_and_mapped_ones_do_not(limit):
    limit(170 * MIB)
    with pytest.raises(ModelError, match=r"loading .* needs .* mmap=True"):
        await Engine(CHAT_MODEL, threads=1, mmap=False, repack=False).start()
    async with Engine(CHAT_MODEL, threads=1, mmap=True) as engine:
        assert engine.model.ctx_size < sizing.USABLE_CONTEXT


async def test_an_embedders_cache_and_the_compute_buffers_are_known(tiny):
    async with exact_engine(tiny(pooling="last")) as engine:
        context = stepper_of(engine).backend
        assert context.reserved.host_compute > MIB
        assert examine(context.model, Settings(threads=1, cache_type="f32")).bytes_per_token >= 2048


def test_cache_ram_is_cut_to_what_there_is(limit, caplog):
    limit(400 * MIB)
    assert sizing.host_cache(Settings(cache_ram=100)) == 100 * MIB and not caplog.text
    assert sizing.host_cache(Settings(cache_ram=8192)) < 400 * MIB and "not 8192" in caplog.text


UNDER_A_LIMIT = """
import resource, sys, psutil
from callboard import CallboardError, SyncEngine

for mib in (15, 30, 45, 60, 90, 120, 160, 500):
    soft = getattr(psutil.Process().memory_info(), sys.argv[3]) + mib * 2**20
    resource.setrlimit(getattr(resource, sys.argv[2]), (soft, resource.RLIM_INFINITY))
    try:
        with SyncEngine(sys.argv[1]) as engine:
            print("answered" if engine.complete("Hi", max_tokens=2).choices else "")
    except CallboardError:
        print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("kind", [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")], ids=lambda kind: kind[0])
def test_a_start_under_a_limit_of_the_process_answers_or_raises(tiny, kind):
    command = [sys.executable, "-c", UNDER_A_LIMIT, tiny(), *kind]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    outcomes = result.stdout.split()
    assert (result.returncode, len(outcomes), outcomes[0]) == (0, 8, "refused"), result.stderr
    assert outcomes[-1] == "answered" or machine.available_cores() > 8


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_start_that_fails_keeps_nothing(tiny, monkeypatch, blocking):
    class Local:
        pass

    kept, create = weakref.WeakSet(), vocabulary.LlamaVocabulary.__init__
    monkeypatch.setattr(vocabulary.LlamaVocabulary, "__init__", lambda *a: (kept.add(a[0]), create(*a))[0])
    engine = (SyncEngine if blocking else Engine)(tiny(), threads=1, chat_template="{% if %}")

    async def start():
        kept.add(_local := Local())
        try:
            engine.start() if blocking else await engine.start()
        except ModelError as error:
            return len(kept), str(error)

    count, message = await start()
    gc.collect()
    assert count and "template" in message and not kept
