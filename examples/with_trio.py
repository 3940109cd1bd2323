"""An urgent question interrupts a long story, on trio: python examples/with_trio.py [MODEL]"""

import sys

import trio

from callboard import Engine


async def tell_story(engine: Engine, task_status: trio.TaskStatus[None]) -> None:
    async with engine.stream(prompt="Once upon a time", ignore_eos=True) as story:
        await anext(story)
        task_status.started()
        await story.reply()


async def main(*model: str) -> None:
    # With one slot, the question can run only by pausing the story.
    async with Engine(*model, slots=1) as engine, trio.open_nursery() as nursery:
        await nursery.start(tell_story, engine)
        question = [{"role": "user", "content": "What is the capital of Italy?"}]
        reply = await engine.chat(question, max_tokens=24, temperature=0, priority=-1)
        print(reply.text)
        # Cancelling the task cancels its request.
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:2])
