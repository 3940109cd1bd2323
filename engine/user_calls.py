"""Knows when a decode thread is inside one of the user's functions, such as `stop_when`.

Such a function may call an engine and wait for it. The engine would wait in turn, for the cores that the decode thread
holds or for the decode thread itself, so both of those waits look here first.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class UserCall:
    def __init__(self, name: str) -> None:
        self.name = name
        self.has_returned = False
        self._first_seen: float | None = None

    def seconds(self, now: float) -> float:
        """The time since anyone first asked. Most calls are never asked about, and so read no clock."""
        if self._first_seen is None:
            self._first_seen = now
        return now - self._first_seen


_by_thread: dict[int, UserCall] = {}
# asyncio and trio give a task that is started from another thread that thread's context.
_origin: ContextVar[UserCall | None] = ContextVar("callboard_user_call", default=None)


@contextmanager
def calling(name: str) -> Iterator[None]:
    thread = threading.get_native_id()
    call = _by_thread[thread] = UserCall(name)
    before = _origin.set(call)
    try:
        yield
    finally:
        _origin.reset(before)
        call.has_returned = True
        del _by_thread[thread]


def call_on(thread: int | None) -> UserCall | None:
    """The call that the thread with this native id is in."""
    return _by_thread.get(thread or 0)


def waiting_call() -> UserCall | None:
    """The call that started the running code and has not returned, so that it may be waiting for that code."""
    call = _origin.get()
    return None if call is None or call.has_returned else call


def ends_the_program(error: BaseException) -> bool:
    """Whether to let this out of a user's function. On any thread but the main one, it would end only the engine."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and isinstance(error, KeyboardInterrupt | SystemExit)
