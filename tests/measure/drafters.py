"""Compares the ways to speculate: none, n-grams and a draft model."""

import asyncio
from statistics import median

from callboard import Engine
from callboard.bench import texts
from tests.conftest import CHAT_MODEL

RUNS = 3
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


async def compare_drafters():
    async def rate(engine, question, **options):
        usage = (await engine.chat([{"role": "user", "content": question}], **options)).usage
        return (usage.completion_tokens - 1) / usage.generation_seconds

    requests = {
        "chat": {"question": texts.QUESTIONS[0], "max_tokens": 96, "seed": 0, "ignore_eos": True},
        "edit": {"question": texts.EDIT_REQUEST, "max_tokens": 250, "temperature": 0, "stop": "\n```\n"},
    }
    async with (
        Engine(LARGER_MODEL, speculation=False) as plain,
        Engine(LARGER_MODEL) as ngrams,
        Engine(LARGER_MODEL, draft_model=CHAT_MODEL) as drafted,
    ):
        print(f"{'tok/s':8}{'none':>12}{'n-grams':>12}{'draft model':>12}")
        for name, request in requests.items():
            runs = [
                [await rate(engine, **request) for engine in (plain, ngrams, drafted)] for _ in range(RUNS)
            ]
            print(f"{name:8}" + "".join(f"{median(column):12.1f}" for column in zip(*runs, strict=True)))


if __name__ == "__main__":
    asyncio.run(compare_drafters())
