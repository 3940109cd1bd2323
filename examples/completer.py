"""An editor's completer, in which each request cancels the last: python examples/completer.py [MODEL]"""

import asyncio
import sys

from callboard import Engine

OPTIONS = {"max_tokens": 24, "temperature": 0, "stop": "\n", "priority": -1}


class Completer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: asyncio.Task[str] | None = None

    def suggest(self, before: str, after: str = "") -> asyncio.Task[str]:
        """Call it on every keystroke. What the last request computed of the file stays in the cache."""
        if self._latest:
            # Cancelling the task cancels its request, and aborts a decode that nobody else needs.
            self._latest.cancel()
        self._latest = asyncio.create_task(self._complete(before, after))
        return self._latest

    async def _complete(self, before: str, after: str) -> str:
        if "infill" in self._engine.model.tasks:
            return (await self._engine.infill(before, after, **OPTIONS)).text
        return (await self._engine.complete(before, **OPTIONS)).text


async def main(*model: str) -> None:
    async with Engine(*model) as engine:
        completer = Completer(engine)
        text = 'def add(a, b):\n    """Returns the sum of a and b."""\n    '
        suggestions = []
        for key in "return":
            text += key
            suggestions.append(completer.suggest(text))
            await asyncio.sleep(0.03)
        print(text + await suggestions[-1])
        print(
            f"{sum(task.cancelled() for task in suggestions)} of {len(suggestions)} requests were cancelled"
        )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
