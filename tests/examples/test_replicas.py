"""Two replicas behind vllm-router, started by the example."""

import os
import signal
import subprocess
import sys
import uuid
from collections import namedtuple
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.conftest import CHAT_MODEL, ROOT
from tests.support.probes import wait_until
from tests.support.serving import child_process, next_line

pytest.importorskip("vllm_router", reason="needs the router extra")

EXAMPLE = ROOT / "examples" / "replicas.py"
GREETING = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
Replica = namedtuple("Replica", "url pid")


@contextmanager
def running(*flags):
    command = [sys.executable, EXAMPLE, "--port", "0", "-m", CHAT_MODEL, "-t", "1", "-c", "4096", *flags]
    with child_process(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        *replicas, router = (next_line(process).split() for _ in range(3))
        with httpx.Client(base_url=router[1], timeout=120, trust_env=False) as client:
            yield client, [Replica(words[1], int(words[-1])) for words in replicas]


@pytest.fixture(scope="module")
def cluster():
    with running() as started:
        yield started


def busy(replica):
    return sum(slot["is_processing"] for slot in httpx.get(f"{replica.url}/slots", trust_env=False).json())


def ended(replica, outcome):
    lines = httpx.get(f"{replica.url}/metrics", trust_env=False).text.splitlines()
    name = f'callboard_requests_total{{outcome="{outcome}"}}'
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def open_stream(cleanup, router, max_tokens=3000):
    body = {"prompt": uuid.uuid4().hex, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    lines = cleanup.enter_context(router.stream("POST", "/v1/completions", json=body)).iter_lines()
    cleanup.callback(lines.close)
    next(lines)
    return lines


def take_turn(router, conversation):
    body = {"max_tokens": 4, "cache_salt": "a", "priority": -1, **conversation}
    reply = router.post("/v1/chat/completions", json=body).raise_for_status().json()
    conversation["messages"] += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    return reply["usage"]


@pytest.mark.slow
def test_conversations_keep_their_cache_hits(cluster):
    router, replicas = cluster
    conversations = [
        {"messages": [{"role": "user", "content": name}]} for name in (uuid.uuid4().hex for _ in range(4))
    ]
    before = [take_turn(router, conversation) for conversation in conversations[:2]]
    # A new conversation goes to the replica with less to do.
    with ExitStack() as cleanup:
        open_stream(cleanup, router)
        before += [take_turn(router, conversation) for conversation in conversations[2:]]
    assert all(ended(replica, "done") for replica in replicas)
    wait_until(lambda: not any(map(busy, replicas)))
    for conversation, earlier in zip(conversations, before, strict=True):
        assert (
            take_turn(router, conversation)["prompt_tokens_details"]["cached_tokens"]
            >= earlier["prompt_tokens"]
        )


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.slow
def test_a_disconnect_cancels_through_the_router(cluster, streamed):
    router, replicas = cluster
    before = sum(ended(replica, "cancelled") for replica in replicas)
    if streamed:
        with ExitStack() as cleanup:
            open_stream(cleanup, router)
    else:
        with pytest.raises(httpx.ReadTimeout):
            router.post(
                "/v1/completions", json={"prompt": "a", "max_tokens": 3000, "ignore_eos": True}, timeout=1
            )
    wait_until(lambda: sum(ended(replica, "cancelled") for replica in replicas) == before + 1)


@pytest.mark.parametrize(
    ("path", "body", "last_event"),
    [
        ("/v1/messages", GREETING, "message_stop"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}, "response.incomplete"),
    ],
)
@pytest.mark.slow
def test_other_dialects_pass_through_with_their_extra_fields(cluster, path, body, last_event):
    router, _ = cluster
    assert router.post(path, json=body).json()["usage"]["output_tokens"] == 2
    assert f"event: {last_event}" in router.post(path, json={**body, "stream": True}).text
    assert "`priority`" in router.post(path, json={**body, "priority": "high"}).json()["error"]["message"]


@pytest.mark.slow
def test_the_router_passes_a_key_on_only_for_its_own_routes():
    with running("--api-key", "k") as (router, _):
        for headers, status in [({"authorization": "Bearer k"}, 200), ({"x-api-key": "k"}, 200), ({}, 401)]:
            assert router.post("/v1/chat/completions", json=GREETING, headers=headers).status_code == status
            assert router.post("/v1/messages", json=GREETING, headers=headers).status_code == 401


@pytest.mark.slow
def test_killing_a_replica_fails_only_its_open_streams(cluster):
    router, replicas = cluster
    wait_until(lambda: not any(map(busy, replicas)))
    with ExitStack() as cleanup:
        doomed = open_stream(cleanup, router)
        victim = next(filter(busy, replicas))
        spared = open_stream(cleanup, router, max_tokens=100)
        assert busy(victim) == 1
        os.kill(victim.pid, signal.SIGKILL)
        assert "data: [DONE]" in list(spared)
        with pytest.raises(httpx.RemoteProtocolError):
            list(doomed)
    for _ in range(4):
        assert take_turn(router, {"messages": [{"role": "user", "content": uuid.uuid4().hex}]})[
            "completion_tokens"
        ]
