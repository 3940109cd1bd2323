"""A chat engine and an embedding engine in one process: python examples/retrieval.py [CHAT_MODEL]

Both use all the cores. Their steps alternate, so their threads never compete.
"""

import asyncio
import sys

import numpy as np

from callboard import Engine

NOTES = [
    "The bakery opens at seven in the morning.",
    "The spare key is under the blue flowerpot.",
    "The night train to the coast leaves from platform nine.",
]
QUESTIONS = ["Where is the spare key?", "Which platform does the train leave from?"]


async def main(*chat_model: str) -> None:
    async with Engine(*chat_model) as chat, Engine("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        index = np.array(await embedder.embed(NOTES))

        async def answer(question: str) -> str:
            note = NOTES[int(np.argmax(index @ await embedder.embed(question)))]
            message = {"role": "user", "content": f"{note}\n\n{question}"}
            reply = await chat.chat([message], max_tokens=32, temperature=0)
            return f"{question}\n  note: {note}\n  answer: {reply.text}"

        print(*await asyncio.gather(*map(answer, QUESTIONS)), sep="\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
