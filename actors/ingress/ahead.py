"""Work ahead: while no request needs the engine, it computes what conversations' next prompts will begin with.

Each piece is an ordinary request below every priority, which the ingress makes itself. Any other request cancels it.
What it had computed stays in the cache, so it is simply made again when the engine is next idle.
"""

from collections.abc import Callable
from dataclasses import dataclass

from callboard.engine.messages import Answer
from callboard.engine.preparation import Foresight
from callboard.engine.tasks import CacheKey, Callbacks
from callboard.protocols.events import Failed
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.requests import Chat

from .admission import Admission
from .open_request import OpenRequest, Sender

# A program that sends its next request at once should not find work begun.
REST_SECONDS = 0.02
MOST_CONVERSATIONS = 8


@dataclass(slots=True, eq=False)
class _Conversation:
    request: Chat
    """With the answer as its last message."""
    cache_key: CacheKey
    size: int
    to_do: list[Foresight]


class WorkAhead:
    def __init__(self, admission: Admission, clock: Callable[[], float]) -> None:
        self._admission = admission
        self._clock = clock
        self._conversations: list[_Conversation] = []
        """The latest answer is last, and goes first."""
        self._open: tuple[OpenRequest, _Conversation] | None = None
        self.deadline: float | None = None
        """When to begin the next piece."""

    def add(self, answer: Answer, size: int) -> None:
        task, asked = answer.task, answer.task.conversation
        assert asked
        if size > (most := self._admission.limits.max_held_bytes / 8):
            return
        request = Chat(
            id="ahead",
            messages=[*asked.messages, answer.choice.message],
            **{name: getattr(asked, name) for name in _SHAPES_THE_PROMPT},
        )
        # The last token was written, but never computed.
        to_do = [Foresight(after_cut=False, cached=task.prompt + answer.choice.tokens[:-1])]
        to_do += [Foresight(after_cut=True)] * asked.truncate
        kept = [each for each in self._conversations if not _leads_to(each, task.cache_key, asked)]
        kept = [*kept, _Conversation(request, task.cache_key, size, to_do)][-MOST_CONVERSATIONS:]
        while sum(each.size for each in kept) > most:
            del kept[0]
        self._conversations = kept

    def give_way(self) -> None:
        self.deadline = None
        if self._open:
            self._admission.cancel(self._open[0])

    def clear(self) -> None:
        self._conversations.clear()
        self.give_way()

    def update(self) -> None:
        if self._open and self._open[0].last_event:
            self._see_end(*self._open)
        if not (self._open or self._conversations) or not self._admission.is_idle:
            self.give_way()
        elif self.deadline is None and not self._open:
            self.deadline = self._clock() + REST_SECONDS
        elif self.deadline is not None and self.deadline <= self._clock():
            self._begin(self._conversations[-1])

    def _begin(self, conversation: _Conversation) -> None:
        self.deadline = None
        sender = Sender(Mailbox(lambda: None), lambda request_id: None, conversation.cache_key.owner)
        opened = self._admission.admit(conversation.request, Callbacks(), sender, conversation.to_do[0])
        if isinstance(opened, Failed):
            self._conversations.remove(conversation)
        else:
            self._open = opened, conversation

    def _see_end(self, opened: OpenRequest, conversation: _Conversation) -> None:
        self._open = None
        self._admission.release(opened)
        if opened.is_cut_short and not opened.failure:
            return
        if conversation.to_do.pop(0).after_cut and opened.usages:
            # In a small pool, the next window may have pushed the present one out to host memory.
            conversation.to_do.append(Foresight(after_cut=False))
        self._conversations = [each for each in self._conversations if each.to_do]


_SHAPES_THE_PROMPT = (
    "tools", "chat_template_kwargs", "truncate", "max_tokens", "priority", "tenant", "cache_salt", "adapter",
)  # fmt: skip


def _leads_to(earlier: _Conversation, cache_key: CacheKey, later: Chat) -> bool:
    asked = earlier.request.messages[:-1]
    return earlier.cache_key == cache_key and asked == later.messages[: len(asked)]
