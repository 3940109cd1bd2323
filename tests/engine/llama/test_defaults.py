"""What the engine works out for itself, and that its option lists agree."""

import os
from types import SimpleNamespace

import pytest

from callboard import Engine, options
from callboard.engine import machine
from callboard.engine.llama import sizing
from callboard.protocols import Chat, Complete, Infill
from tests.conftest import CHAT_MODEL


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"sys/devices/cpu_atom/cpus": "3-6,7\n"}, 3),
        ({"sys/devices/cpu_atom/cpus": "0-15\n"}, 8),
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
                for cpu in range(8)
            },
            4,
        ),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/cpu.max": "350000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            3,
        ),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_cores_follow_affinity_siblings_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    write(tmp_path, files)
    assert machine.available_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("platform", "performance", "cores"), [("darwin", 4, 4), ("darwin", 0, 10), ("win32", 4, 10)]
)
def test_other_systems_have_no_affinity_and_no_proc(tmp_path, monkeypatch, platform, performance, cores):
    def sysctlbyname(name, count, *rest):
        count[0] = {b"hw.perflevel0.physicalcpu": performance}[name]

    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(machine.ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 10)
    assert machine.available_cores(tmp_path) == cores
    assert machine.available_memory(tmp_path) > 0


def test_memory_follows_the_cgroup(tmp_path):
    write(
        tmp_path,
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": "9000",
            "sys/fs/cgroup/memory.stat": "anon 1000\nfile 7000",
        },
    )
    assert machine.available_memory(tmp_path) == 8000


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("free", "cache_type", "cells"), [(2**34, "f16", 8192), (2**26, "f16", 1792), (2**26, "q8_0", 3584)]
)
@pytest.mark.slow
async def test_the_context_is_sized_to_the_model_and_to_memory(monkeypatch, free, cache_type, cells):
    monkeypatch.setattr(sizing, "available_memory", lambda: free)
    monkeypatch.setattr(sizing, "mapped_weights", lambda: 0)
    async with Engine(CHAT_MODEL, threads=1, cache_type=cache_type) as engine:
        assert engine.model.ctx_size == cells
        assert (await engine.complete("1, 2, 3, 4,", max_tokens=2, temperature=0)).text == " 5"


@pytest.mark.parametrize(
    ("keywords", "message", "positional"),
    [
        (options.CompletionOptions, Complete, {"prompt"}),
        (options.ChatOptions, Chat, {"messages"}),
        (options.InfillOptions, Infill, {"prefix", "suffix"}),
    ],
)
def test_every_field_of_a_request_is_a_typed_keyword(keywords, message, positional):
    fields = set(message.__struct_fields__) - positional - {"id", "progress", "labels", "pin"}
    not_sent = {"request_id", "response_format", "logits_processor", "stop_when"}
    assert set(keywords.__annotations__) == fields | not_sent
