"""The prefixes that callers have pinned, and the bound on them."""

from callboard.engine.tasks import Prefix, Task
from callboard.protocols.errors import InvalidRequestError, OverloadedError

MOST_PINS = 16


class Pins:
    def __init__(self) -> None:
        self._by_task: dict[int, Prefix] = {}
        self.prefixes: tuple[Prefix, ...] = ()
        """A new tuple after each change."""
        self.most_tokens = 0

    def __contains__(self, task: int) -> bool:
        return task in self._by_task

    def __len__(self) -> int:
        return len(self._by_task)

    def add(self, task: Task) -> None:
        """Raises if there is no room. A prefix that is pinned twice counts once."""
        prefix, bound = (
            Prefix(task.cache_key, task.prompt),
            f"pins may hold {self.most_tokens}, half of `ctx_size`",
        )
        if len(prefix.tokens) > self.most_tokens:
            raise InvalidRequestError(f"the prefix has {len(prefix.tokens)} tokens, and {bound}", "too_large")
        if prefix not in self.prefixes:
            if len(self.prefixes) >= MOST_PINS:
                raise OverloadedError(f"an engine holds at most {MOST_PINS} pins")
            if (total := sum(len(each.tokens) for each in (*self.prefixes, prefix))) > self.most_tokens:
                raise OverloadedError(f"this pin would make {total} pinned tokens, and {bound}")
            self.prefixes += (prefix,)
        self._by_task[task.id] = self.prefixes[self.prefixes.index(prefix)]

    def discard(self, task: int) -> None:
        if (prefix := self._by_task.pop(task, None)) and not any(
            each is prefix for each in self._by_task.values()
        ):
            self.prefixes = tuple(each for each in self.prefixes if each is not prefix)
