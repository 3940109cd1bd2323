"""The prefixes that callers have pinned, and the bound on them."""

from callboard.engine.tasks import Prefix, Task
from callboard.protocols.errors import InvalidRequestError, OverloadedError

_MOST_PINS = 16
_MOST_HOLDERS = 1024


class Pins:
    def __init__(self) -> None:
        self._by_task: dict[int, Prefix] = {}
        self._most_tokens = self._most_pins = 0
        self.prefixes: tuple[Prefix, ...] = ()
        """A new tuple after each change."""

    def resize(self, ctx_size: int, cache_entries: int) -> None:
        """Half of the pool is left to the rest of the cache."""
        self._most_tokens, self._most_pins = ctx_size // 2, min(_MOST_PINS, cache_entries // 2)

    def __contains__(self, task: int) -> bool:
        return task in self._by_task

    def add(self, task: Task) -> None:
        """Raises if there is no room. A prefix that is pinned twice counts once."""
        prefix = Prefix(task.cache_key, task.prompt)
        bound = f"pins may hold {self._most_tokens} tokens, half of `ctx_size`"
        if len(prefix.tokens) > self._most_tokens:
            raise InvalidRequestError(f"the prefix has {len(prefix.tokens)} tokens, and {bound}", "too_large")
        if len(self._by_task) >= _MOST_HOLDERS:
            raise OverloadedError(f"at most {_MOST_HOLDERS} requests may hold pins")
        if prefix not in self.prefixes:
            if len(self.prefixes) >= self._most_pins:
                raise OverloadedError(f"this engine holds at most {self._most_pins} pins")
            if sum(len(each.tokens) for each in (*self.prefixes, prefix)) > self._most_tokens:
                raise OverloadedError(f"there is no room for this prefix: {bound}")
            self.prefixes += (prefix,)
        self._by_task[task.id] = self.prefixes[self.prefixes.index(prefix)]

    def discard(self, task: int) -> None:
        if (prefix := self._by_task.pop(task, None)) and not any(
            each is prefix for each in self._by_task.values()
        ):
            self.prefixes = tuple(each for each in self.prefixes if each is not prefix)
