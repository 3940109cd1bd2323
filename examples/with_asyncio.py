"""Three questions at once beside a streamed story, on asyncio: python examples/with_asyncio.py [MODEL]"""

import asyncio
import sys

from callboard import Engine

QUESTIONS = ["What is the capital of Italy?", "Name one planet.", "What colour is grass?"]


async def ask(engine: Engine, question: str) -> str:
    reply = await engine.chat([{"role": "user", "content": question}], max_tokens=24, temperature=0)
    return f"{question} {reply.text}"


async def main(*model: str) -> None:
    async with Engine(*model) as engine:
        answers = asyncio.gather(*(ask(engine, question) for question in QUESTIONS))
        async with engine.stream(prompt="Once upon a time", max_tokens=40) as story:
            async for delta in story:
                print(delta.text, end="", flush=True)
        print("\n", *await answers, sep="\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
