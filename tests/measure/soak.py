"""A bounded soak on loopback: python -m tests.measure.soak [--seconds 600] [--clients 200]

Clients mix plain and streamed HTTP, the socket protocol, disconnects, cancels, timeouts, slow readers, bad
input and priorities, against a pool that is much too small. In the first half they overload the queue. In the
second, a few of them keep it busy with requests that mostly run to their end, with constraints and groups.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.conftest import CHAT_MODEL
from tests.support.probes import letters
from tests.support.serving import serve_command

from .raw_http import connection, http, send_http

SERVER_FLAGS = ("--ctx-size", 256, "--cache-ram", 16, "--max-queue", 180)
PATIENCE = 600
WORKING_CLIENTS = 12
FLAT_MEMORY = 20 * 2**20
BAD_BODIES = [b"{", b"\xff\xfe", b'{"prompt": [-1]}', b'{"prompt": "a", "top_p": NaN}', b"[" * 9999]
BAD_BODIES.append(json.dumps({"prompt": letters(300)}).encode())


class Client:
    """Each behaviour makes one request, checks that it had exactly one outcome, and names it."""

    def __init__(self, server, seed):
        self.rng = random.Random(seed)
        self.port, self.protocol_port = server.port, int(server.tcp.rpartition(":")[2])
        self.tenant = f"tenant {seed % 7}"

    def request(self):
        rng = self.rng
        return {
            "prompt": letters(rng.choice([0, 24, 60]), rng.randrange(6))
            + letters(rng.randint(1, 12), rng.random()),
            "max_tokens": rng.choice([1, 4, 8, 16, 90]),
            "n": rng.choice([1] * 8 + [2, 3]),
            "priority": rng.choice([0] * 6 + [-1, 1]),
            "tenant": self.tenant,
            "ignore_eos": True,
            **({"timeout": rng.uniform(0.01, 10)} if rng.random() < 0.15 else {}),
        }

    def new_id(self):
        """Both halves use the same seeds, and so may draw the same number."""
        return f"{type(self).__name__}-{self.rng.getrandbits(64):x}"

    async def plain(self):
        request = self.request()
        status, content = await http(self.port, "/v1/completions", json.dumps(request).encode())
        if status != 200:
            return self.refusal(status, content, request)
        assert json.loads(content)["usage"]["completion_tokens"] == request["n"] * request["max_tokens"]
        return "finished"

    async def streamed(self, pause=0):
        request = self.request() | {"stream": True}
        status, content = await http(self.port, "/v1/completions", json.dumps(request).encode(), pause)
        if status != 200:
            return self.refusal(status, content, request)
        *chunks, last = (line[6:] for line in content.splitlines() if line.startswith(b"data: "))
        choices = [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]
        assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == list(
            range(request["n"])
        )
        assert last == b"[DONE]"
        return "finished"

    async def slow_reader(self):
        return await self.streamed(pause=0.02)

    async def disconnect(self):
        async with connection(self.port) as (reader, writer):
            body = self.request() | {"stream": self.rng.random() < 0.5}
            send_http(writer, "/v1/completions", json.dumps(body).encode())
            with suppress(TimeoutError):
                await asyncio.wait_for(reader.read(1), self.rng.uniform(0, 5))
        return "disconnected"

    async def bad_input(self):
        status, content = await http(self.port, "/v1/completions", self.rng.choice(BAD_BODIES))
        assert status in (400, 503) and json.loads(content)["error"]["message"], (status, content)
        return f"refused with {status}"

    async def protocol(self):
        request = self.request() | {"type": "complete", "id": self.new_id()}
        async with connection(self.protocol_port) as (reader, writer):
            writer.write(b'{"type": "hello"}\n' + json.dumps(request).encode() + b"\n")
            cancel = json.dumps({"type": "cancel", "id": request["id"]}).encode() + b"\n"
            timer = asyncio.get_running_loop().call_later(self.rng.uniform(0, 20), writer.write, cancel)
            events = [json.loads(await reader.readline())]
            while events[-1]["type"] not in ("done", "failed"):
                events.append(json.loads(await reader.readline()))
            timer.cancel()
        ended = [event for event in events if event["type"] == "finished"]
        accepted = any(event["type"] == "accepted" for event in events)
        assert sorted(event["index"] for event in ended) == list(range(request["n"] * accepted)), events
        code = events[-1].get("code")
        assert code in (None, "timeout", "overloaded"), events[-1]
        cancelled = any(event["finish_reason"] == "cancelled" for event in ended)
        return {"timeout": "timed out", "overloaded": "refused with 503"}.get(
            code, "cancelled" if cancelled else "finished"
        )

    def refusal(self, status, content, request):
        if status == 503:
            return "refused with 503"
        assert "timeout" in request and b"timeout" in content, (status, content)
        return "timed out"

    def behaviours(self):
        return [self.plain, self.streamed, self.slow_reader, self.disconnect, self.bad_input, self.protocol]

    async def run(self, until, outcomes):
        behaviours = self.behaviours()
        while time.monotonic() < until:
            outcome = await asyncio.wait_for(self.rng.choice(behaviours)(), PATIENCE)
            outcomes[outcome] += 1
            await asyncio.sleep(1 if outcome == "refused with 503" else 0.01)


class WorkingClient(Client):
    def behaviours(self):
        return [*super().behaviours(), *[self.constrained] * 6, *[self.plain, self.streamed] * 2]

    def request(self):
        rng = self.rng
        request = super().request() | {
            "max_tokens": rng.choice([1, 4, 8, 16]),
            "priority": rng.randint(-2, 2),
        }
        # More choices than slots run in waves.
        return request | {"n": 12, "max_tokens": 2} if rng.random() < 0.1 else request

    async def constrained(self):
        labels = [f"{word}{self.rng.randrange(1000)}" for word in ("yes", "no")]
        fields, pattern = self.rng.choice(
            [
                ({"choice": labels}, "|".join(labels)),
                ({"regex": "[a-c]{2,5}"}, "[a-c]{2,5}"),
                ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\([0-9]\)"),
                ({"json_schema": {"enum": labels}}, rf'\s*"({"|".join(labels)})"\s*'),
            ]
        )
        request = self.request() | fields | {"max_tokens": 24, "ignore_eos": False}
        status, content = await http(self.port, "/v1/completions", json.dumps(request).encode())
        if status != 200:
            return self.refusal(status, content, request)
        texts = [choice["text"] for choice in json.loads(content)["choices"]]
        assert len(texts) == request["n"] and all(re.fullmatch(pattern, text) for text in texts), (
            fields,
            texts,
        )
        return "finished"


async def metrics(server):
    lines = (await http(server.port, "/metrics"))[1].decode().splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


async def drive(server, seconds, kind, clients):
    outcomes, memory, process = Counter(), [], psutil.Process(server.process.pid)
    until = time.monotonic() + seconds
    async with asyncio.TaskGroup() as tasks:
        for seed in range(clients):
            tasks.create_task(kind(server, seed).run(until, outcomes))
        for _ in range(5):
            await asyncio.sleep(seconds / 5)
            memory.append(process.memory_info().rss)
    held = ("vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc")
    async with asyncio.timeout(30):
        while any(map((final := await metrics(server)).get, held)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    assert (await http(server.port, "/health"))[0] == 200
    return outcomes, memory, final


def soak(model, seconds, clients, *flags):
    """Raises if a check fails, and otherwise returns the figures."""
    with serve_command(*SERVER_FLAGS, "--protocol-port", 0, *flags, model=model) as server:
        overloaded, memory, _ = asyncio.run(drive(server, seconds / 2, Client, clients))
        working, later, final = asyncio.run(drive(server, seconds / 2, WorkingClient, WORKING_CLIENTS))
        server.process.terminate()
        assert server.process.wait(60) == 0
        log = server.log()
    assert not [line for line in log if line["level"] in ("error", "critical")]
    ended = Counter(line["request_id"] for line in log if line["event"] == "request ended")
    assert max(ended.values()) == 1, ended.most_common(5)
    outcomes = overloaded + working
    assert len(ended) >= outcomes["finished"] + outcomes["cancelled"] + outcomes["timed out"]
    assert working["finished"] > working.total() / 2 and not working["refused with 503"], working
    for phase in (memory, later):
        assert max(phase[2:]) - phase[1] < FLAT_MEMORY, (memory, later)
    return {
        "overloaded": {"requests": overloaded.total(), **overloaded},
        "working": {"requests": working.total(), **working},
        **{name: int(final[f"callboard_{name}_total"]) for name in ("pauses", "aborts", "completion_tokens")},
        "resident MiB at each tenth": [round(size / 2**20) for size in memory + later],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    options, flags = parser.parse_known_args()
    json.dump(soak(options.model, options.seconds, options.clients, *flags), sys.stdout, indent=2)
