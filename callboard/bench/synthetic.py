"""Workloads of exact token counts: greedy, and with the end of text ignored."""

import asyncio
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from statistics import median
from typing import Any

from .client import BenchError, RefusedError, Trace
from .prompts import Token
from .session import Metrics, Session, span, throughput, together
from .stats import percentile

SLOTS = 8


@asynccontextmanager
async def abandoned(*requests: Coroutine[Any, Any, Trace]) -> AsyncIterator[None]:
    """Runs requests beside the block, and closes their connections at its end."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(request) for request in requests]
        yield
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def beside_a_stream(session: Session, end_of_block: str) -> AsyncIterator[Trace]:
    """Keeps a stream running from before the block until after it, so that the stream's gaps show any stall."""
    running = Trace()
    async with abandoned(session.complete(16, 6000, running)):
        await running.next_text()
        await asyncio.sleep(0.2)
        yield running
        await running.next_text()  # The worst gap may still be open.
        if running.ended:
            raise BenchError(f"the running stream ended before {end_of_block}")


async def _short_request(session: Session, delay: float = 0.0, **options: Any) -> Trace:
    await asyncio.sleep(delay)
    return await session.complete(8, 4, **options)


async def solo(session: Session) -> Metrics:
    return {"solo": throughput([await session.complete(16, 192)])}


async def batch(session: Session) -> Metrics:
    return {"batch": throughput(await together(session.complete(32, 96) for _ in range(8)))}


async def streams(session: Session) -> Metrics:
    return {"streams": throughput(await together(session.complete(32, 64) for _ in range(64)))}


async def prefill(session: Session) -> Metrics:
    return {"prefill": (await session.complete(1500, 1)).ttft}


async def cancel(session: Session) -> Metrics:
    async with abandoned(session.complete(3000, 16)):
        await asyncio.sleep(0.4)
    return {"cancel": (await _short_request(session)).ttft}


async def prefix(session: Session) -> Metrics:
    shared = session.prompts.take(800)
    prompts = [shared + session.prompts.take(12) for _ in range(8)]
    return {"prefix": span(await together(session.complete(prompt, 8) for prompt in prompts))}


async def turns(session: Session) -> Metrics:
    traces: list[Trace] = []

    async def converse(history: list[Token], messages: list[list[Token]]) -> Trace:
        for message in messages:
            trace = await session.complete(history + message, 12)
            traces.append(trace)
            history = history + message + await session.tokenize(trace.text)
        return trace

    shared = session.prompts.take(400)
    # Drawn beforehand, so that the order of the answers does not decide who says what.
    scripts = [[session.prompts.take(24) for _ in range(3)] for _ in range(12)]
    await together(converse(shared, script) for script in scripts)
    return {"turns": span(traces)}


async def stall(session: Session) -> Metrics:
    async with beside_a_stream(session, "the long prompt did") as running:
        long, short = await together([session.complete(1500, 1), _short_request(session, delay=0.05)])
    return {"stall.gap": max(running.gaps), "stall.short": short.ttft, "stall.long": long.ttft}


async def overtake(session: Session) -> Metrics:
    async with abandoned(session.complete(1500, 1)):
        short = await _short_request(session, delay=0.4)
    return {"overtake": short.ttft}


async def urgent(session: Session) -> Metrics:
    jobs = [Trace() for _ in range(SLOTS)]
    async with abandoned(*(session.complete(16, 200, job) for job in jobs)):
        for job in jobs:
            if not job.arrivals:
                await job.next_text()
        await asyncio.sleep(0.1)
        if any(job.ended for job in jobs):
            raise BenchError(f"the server did not run {SLOTS} jobs at once")
        short = await _short_request(session, priority=-10)
    return {"urgent": short.ttft}


async def foreground(session: Session) -> Metrics:
    """The stream runs alone both before and after, so that a drift in the machine's speed cancels out."""
    before = await session.complete(16, 192)
    jobs = [Trace() for _ in range(SLOTS - 1)]
    async with abandoned(*(session.complete(16, 900, job, priority=10) for job in jobs)):
        for job in jobs:
            if not job.arrivals:
                await job.next_text()
        beside = await session.complete(16, 192)
    await session.settle()
    alone = (before.generation_rate + (await session.complete(16, 192)).generation_rate) / 2
    meanwhile = sum(beside.started < arrival < beside.ended for job in jobs for arrival in job.arrivals)
    return {"foreground": beside.generation_rate / alone, "foreground.others": meanwhile / beside.seconds}


async def deep(session: Session) -> Metrics:
    prompt = session.prompts.take(1992)
    history = prompt + await session.tokenize((await session.complete(prompt, 8)).text)
    trace = await session.complete(history + session.prompts.take(48), 25)
    return {"deep.first": trace.ttft, "deep.rate": 24 / (trace.ended - trace.started - trace.ttft)}


async def busy(session: Session) -> Metrics:
    # It ends by itself, in case we are killed.
    spin = "import time; print(flush=True); end = time.time() + 600\nwhile time.time() < end: pass"
    spinner = await asyncio.create_subprocess_exec(sys.executable, "-c", spin, stdout=asyncio.subprocess.PIPE)
    try:
        assert spinner.stdout
        await spinner.stdout.readline()
        alone = throughput([await session.complete(16, 128)])
        eight = throughput(await together(session.complete(16, 32) for _ in range(8)))
    finally:
        spinner.kill()
        await spinner.wait()
    return {"busy.solo": alone, "busy.batch": eight}


async def before_restart(session: Session) -> Metrics:
    await session.complete(session.prompts.take(1500) + session.prompts.take(12), 1)
    return {}


async def restart(session: Session) -> Metrics:
    """The same seed gives the earlier server's system prompt. The question is a new one."""
    system, _, question = (session.prompts.take(length) for length in (1500, 12, 12))
    return {"restart": (await session.complete(system + question, 1)).ttft}


async def pressure(session: Session) -> Metrics:
    async def attempt() -> Trace:
        try:
            return await session.complete(100, 300)
        except RefusedError:
            return Trace()

    traces = await together(attempt() for _ in range(4))
    return {"pressure": sum(trace.tokens >= 300 for trace in traces)}


async def returning(session: Session) -> Metrics:
    """Conversations come back in the order in which they left, so each has been pushed out of the pool."""
    histories, cold = [], []
    for _ in range(12):
        prompt = session.prompts.take(1000)
        trace = await session.complete(prompt, 4)
        cold.append(trace.ttft)
        histories.append(prompt + await session.tokenize(trace.text))
    warm = [(await session.complete(history + session.prompts.take(16), 4)).ttft for history in histories]
    return {
        "returning": median(warm) / median(cold),
        "returning.cold": median(cold),
        "returning.warm": median(warm),
        "returning.worst": max(warm),
    }


async def memory(session: Session) -> Metrics:
    if session.resident_mb is None:
        raise BenchError("memory is measured only on servers that the benchmark starts")
    await batch(session)
    await prefill(session)
    return {"memory": session.resident_mb()}


async def clients(session: Session, count: int) -> Metrics:
    """Each client asks four questions, one after another, behind the same 256-token system prompt."""
    traces: list[Trace] = []

    async def ask(questions: list[tuple[list[Token], int]]) -> Trace:
        for question, max_tokens in questions:
            traces.append(await session.complete(system + question, max_tokens))
        return traces[-1]

    # Lengths differ, so that clients fall out of step as real ones do.
    sizes = [(12 + 7 * number % 25, 24 + 11 * number % 41) for number in range(4 * count)]
    system = session.prompts.take(256)
    questions = [(session.prompts.take(length), max_tokens) for length, max_tokens in sizes]
    await together(ask(questions[client::count]) for client in range(count))
    samples = {"ttft": [t.ttft for t in traces], "gap": [gap for t in traces for gap in t.gaps]}
    return {"clients": throughput(traces)} | {
        f"clients.{name}.p{rank}": percentile(values, rank)
        for name, values in samples.items()
        for rank in (50, 90, 99)
        if values
    }
