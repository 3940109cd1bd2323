"""Conversations with pauses in them, in which a server could work ahead."""

import asyncio
from statistics import median

from . import texts
from .client import Trace
from .session import Metrics, Session

# As Qwen3's does with thinking off, it opens an answer with an empty thought, and leaves that out of the history.
REWRITING_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
# About 30 tokens.
_WORDS_IN_A_MESSAGE = 24


async def _converse(
    session: Session, turns: int, tokens: int, pause: float, **options: object
) -> list[Trace]:
    words, messages, traces = texts.PROSE.split(), [], []
    for turn in range(turns):
        await asyncio.sleep(pause if turn else 0)
        said = words[turn * _WORDS_IN_A_MESSAGE :][:_WORDS_IN_A_MESSAGE]
        messages.append({"role": "user", "content": " ".join(said)})
        traces.append(await session.answer(messages, tokens, temperature=0.8, seed=turn, **options))
        messages.append({"role": "assistant", "content": traces[-1].text})
    return traces


async def rewrite(session: Session) -> Metrics:
    traces = await _converse(session, turns=4, tokens=250, pause=4)
    return {"rewrite": median(trace.ttft for trace in traces[1:])}


async def cut(session: Session) -> Metrics:
    waits = [trace.ttft for trace in await _converse(session, turns=20, tokens=40, pause=3, truncate=True)]
    return {"cut": max(waits) / median(waits), "cut.median": median(waits), "cut.worst": max(waits)}
