"""Workloads on real text and real schemas."""

import json
from difflib import SequenceMatcher
from statistics import fmean
from time import perf_counter

from . import texts
from .client import BenchError
from .session import Metrics, Session, throughput, together


def fidelity(passage: str, answer: str) -> float:
    """Words in common, in order, as a fraction of the longer text: gaps and loops both lower it."""
    wanted, given = passage.split(), answer.split()
    blocks = SequenceMatcher(None, wanted, given, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(len(wanted), len(given))


async def edit(session: Session) -> Metrics:
    # The stop string is the end of the code block, after which a model starts to explain itself.
    trace = await session.chat(texts.EDIT_REQUEST, 320, stop=["\n```\n"])
    return {
        "edit": trace.generation_rate,
        "edit.seconds": trace.seconds,
        "edit.tokens": trace.tokens,
        "edit.fidelity": fidelity(texts.EDIT_PASSAGE, trace.text),
    }


async def _warm_up_grammars(session: Session) -> None:
    await session.chat("Is ice cold?", 4, texts.WARM_UP_SCHEMA)


async def extract(session: Session) -> Metrics:
    await _warm_up_grammars(session)
    trace = await session.chat(texts.EXTRACT_REQUEST, 256, texts.EXTRACT_SCHEMA)
    try:
        complete = set(json.loads(trace.text)) == set(texts.EXTRACT_SCHEMA["required"])
    except (ValueError, TypeError):
        complete = False
    if not complete:
        raise BenchError(f"the answer does not fill the schema: {trace.text[:200]!r}")
    return {"extract": trace.seconds, "extract.tokens": trace.tokens}


async def _chat_rate(session: Session, count: int, max_tokens: int) -> float:
    """The servers sample different text, so a fixed length keeps their work equal."""
    chats = (
        session.chat(question, max_tokens, temperature=0.8, seed=seed, ignore_eos=True)
        for seed, question in enumerate(texts.QUESTIONS[:count])
    )
    return throughput(await together(chats))


async def chat(session: Session) -> Metrics:
    return {"chat": await _chat_rate(session, 1, 128)}


async def chats(session: Session) -> Metrics:
    return {"chats": await _chat_rate(session, 8, 96)}


async def constrained(session: Session) -> Metrics:
    await _warm_up_grammars(session)
    # Free, bound, bound, free: a steady drift in the machine's speed cancels out.
    first, *bound, last = [
        await session.chat(texts.STORY_REQUEST, 64, schema, temperature=0.8, seed=seed, ignore_eos=not schema)
        for seed, schema in enumerate([None, texts.STORY_SCHEMA, texts.STORY_SCHEMA, None])
    ]
    bound_rate = fmean(trace.generation_rate for trace in bound)
    free_rate = fmean([first.generation_rate, last.generation_rate])
    return {
        "constrained": bound_rate / free_rate,
        "constrained.bound": bound_rate,
        "constrained.free": free_rate,
    }


async def embeddings(session: Session) -> Metrics:
    """256 texts of 6 to 16 words in one request."""
    words = texts.PROSE.split()
    inputs = [" ".join(words[3 * number :][: 6 + number % 11]) for number in range(256 + 32)]
    body = {"model": session.model, "encoding_format": "base64"}
    await session.client.fetch("/v1/embeddings", body | {"input": inputs[256:]})
    started = perf_counter()
    answer = await session.client.json("/v1/embeddings", body | {"input": inputs[:256]})
    seconds = perf_counter() - started
    if not isinstance(answer, dict) or len(answer.get("data") or ()) != 256:
        raise BenchError("/v1/embeddings did not answer with 256 vectors")
    return {"embeddings": 256 / seconds}
