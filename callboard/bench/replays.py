"""Replays of what real callers did: the arrivals of a trace, and recorded conversations."""

import asyncio
import csv
import json
from datetime import datetime
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import msgspec

from .client import BenchError, Trace
from .session import Metrics, Session, span, together
from .stats import percentile

ARRIVALS = 40
CONVERSATIONS = 4
ANSWERS = 6
_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class Arrival(NamedTuple):
    seconds: float
    prompt_tokens: int
    answer_tokens: int


class Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[Any] | None = None

    def as_text(self) -> dict[str, str]:
        """Servers write calls and results in different ways, and both have to get the same prompt."""
        parts = self.content if isinstance(self.content, list) else [{"text": self.content}]
        text = "".join(str(part.get("text") or "") for part in parts)
        calls = msgspec.json.encode(self.tool_calls).decode() if self.tool_calls else ""
        return {"role": "user" if self.role == "tool" else self.role, "content": text + calls}


class _Recording(msgspec.Struct):
    conversations: list[list[Message]]


def read_arrivals(path: Path) -> list[Arrival]:
    """The first rows of a CSV in the format of Azure's public traces of LLM inference."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [
                [row[column].strip() for column in _COLUMNS] for row in islice(csv.DictReader(file), ARRIVALS)
            ]
        read = sorted((datetime.fromisoformat(at), int(prompt), int(answer)) for at, prompt, answer in rows)
    except (KeyError, AttributeError):
        raise BenchError(f"each row of {path} needs the columns {', '.join(_COLUMNS)}, with commas") from None
    except (ValueError, TypeError, csv.Error) as error:
        raise BenchError(f"{path} is not a trace in UTF-8: {error}") from None
    if not read:
        raise BenchError(f"{path} has no requests")
    return [Arrival((at - read[0][0]).total_seconds(), prompt, answer) for at, prompt, answer in read]


def read_conversations(path: Path) -> list[list[Message]]:
    """A JSON list of conversations in OpenAI's shape, by itself or under the key `conversations`."""
    try:
        found = msgspec.convert(json.loads(path.read_bytes()), list[list[Message]] | _Recording)
    except (ValueError, msgspec.ValidationError) as error:
        raise BenchError(f"{path} is not a list of conversations: {error}") from None
    conversations = (found.conversations if isinstance(found, _Recording) else found)[:CONVERSATIONS]
    if not any(message.role == "assistant" for each in conversations for message in each[1:]):
        raise BenchError(f"{path} has no answers")
    return conversations


async def arrivals(session: Session, name: str, trace: list[Arrival], shrink: int, stretch: float) -> Metrics:
    """A trace from a data centre would swamp one machine, so its sizes are divided and its times multiplied."""

    async def send(arrival: Arrival, prompt: list[Any]) -> Trace:
        await asyncio.sleep(arrival.seconds * stretch)
        return await session.complete(prompt, max(2, arrival.answer_tokens // shrink))

    traces = await together(
        send(each, session.prompts.take(max(2, each.prompt_tokens // shrink))) for each in trace
    )
    return {
        f"{name}.first": median(each.ttft for each in traces),
        f"{name}.gap": percentile([max(each.gaps, default=0.0) for each in traces], 90),
        f"{name}.finish": mean(each.seconds for each in traces),
    }


async def agents(session: Session, conversations: list[list[Message]]) -> Metrics:
    """Each answer is as long as the recorded one, and the conversation then goes on from the recorded one."""
    traces: list[Trace] = []

    async def replay(conversation: list[Message]) -> Trace:
        messages = [message.as_text() for message in conversation]
        answers = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"][
            :ANSWERS
        ]
        for at in answers:
            await asyncio.sleep(0 if at == answers[0] else 1)
            length = len(await session.tokenize(messages[at]["content"]))
            traces.append(await session.answer(messages[:at], max(1, length)))
        return Trace()

    await together(map(replay, conversations))
    return {"agents.first": median(trace.ttft for trace in traces), "agents.total": span(traces)}
