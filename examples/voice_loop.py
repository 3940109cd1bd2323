"""A voice assistant's loop, with text in place of sound: python examples/voice_loop.py [MODEL]

Partial transcripts fill the cache while the user speaks. The answer is written only a little ahead of the voice, which
leaves the cores to other work. An interruption cancels it, and the history keeps what was really said.
"""

import asyncio
import re
import sys
from collections.abc import AsyncIterator

from callboard import Engine, Stream

SECONDS_PER_WORD = 0.15
WORDS_AHEAD = 8
Messages = list[dict[str, str]]


async def transcripts(speech: str) -> AsyncIterator[str]:
    """Stands for a recogniser, which reports all that it has heard so far."""
    words = speech.split()
    for count in range(1, len(words) + 1):
        await asyncio.sleep(SECONDS_PER_WORD)
        yield " ".join(words[:count])


async def listen(engine: Engine, history: Messages, speech: str) -> Messages:
    """Computes the prompt as it grows. Cancelling for each new word would leave a slow machine no time to finish."""
    messages, filling = history, None
    async with asyncio.TaskGroup() as tasks:
        async for heard in transcripts(speech):
            messages = [*history, {"role": "user", "content": heard}]
            if filling is None or filling.done():
                filling = tasks.create_task(engine.chat(messages, max_tokens=0))
    return messages


async def speak(stream: Stream, said: list[str]) -> None:
    """Stands for a synthesiser, which is slower than the model."""
    unsaid = asyncio.Queue[str | None]()

    async def write_ahead() -> None:
        partial = ""
        async for delta in stream:
            *words, partial = re.split(r"(?<=\s)", partial + delta.text)
            for word in words:
                unsaid.put_nowait(word)
            if unsaid.qsize() > WORDS_AHEAD:
                stream.pause()
        unsaid.put_nowait(partial)
        unsaid.put_nowait(None)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(write_ahead())
        while (word := await unsaid.get()) is not None:
            said.append(word)
            print(word, end="", flush=True)
            if unsaid.qsize() < WORDS_AHEAD / 2:
                stream.resume()
            await asyncio.sleep(SECONDS_PER_WORD)


async def turn(engine: Engine, history: Messages, speech: str, interrupted_after: float | None) -> Messages:
    print(f"> {speech}")
    messages, said = await listen(engine, history, speech), list[str]()
    async with engine.stream(
        messages=messages, max_tokens=200, temperature=0, priority=-1, first_token_timeout=10
    ) as stream:
        voice = asyncio.create_task(speak(stream, said))
        await asyncio.wait([voice], timeout=interrupted_after)
        if voice.done():
            voice.result()
        voice.cancel()
        stream.cancel()
        await asyncio.wait([voice])
        reply = await stream.reply()
    usage = reply.usage
    print(
        f"\n[{reply.finish_reason}: {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were ready, "
        f"and the model rested for {usage.paused_seconds:.1f} s]"
    )
    return [*messages, {"role": "assistant", "content": "".join(said)}]


async def main(*model: str) -> None:
    async with Engine(*model) as engine:
        history = await turn(engine, [], "Please tell me a long story about the keeper of a lighthouse.", 4)
        await turn(engine, history, "Stop, and tell me in one word: what is the capital of Italy?", None)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
