"""What the actors have in common: a bounded, typed inbox and a loop that empties it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

Message = TypeVar("Message")


class Inbox(Generic[Message]):
    """Sending never waits, or two actors could wait for each other. Admission keeps the inbox from filling."""

    def __init__(self, capacity: int) -> None:
        self._sender, self.receiver = anyio.create_memory_object_stream[Message](capacity)

    def send(self, message: Message) -> None:
        # A closed inbox belongs to an engine that has already ended every request.
        with suppress(anyio.ClosedResourceError):
            self._sender.send_nowait(message)

    def close(self) -> None:
        self._sender.close()
        self.receiver.close()


class Actor(ABC, Generic[Message]):
    def __init__(self, inbox: Inbox[Message]) -> None:
        self.inbox = inbox

    @abstractmethod
    def handle(self, message: Message) -> None: ...

    def next_alarm(self) -> float | None:
        """When to call `on_alarm` if no message comes first, on the `time.monotonic` clock."""
        return None

    def on_alarm(self) -> None:
        raise NotImplementedError

    async def run(self) -> None:
        receiver = self.inbox.receiver
        while True:
            if (alarm := self.next_alarm()) is None:
                self.handle(await receiver.receive())
            else:
                with anyio.move_on_after(alarm - time.monotonic()):
                    self.handle(await receiver.receive())
                if time.monotonic() >= alarm:
                    self.on_alarm()
            # One message a turn would let a sender that emits several outrun us.
            for _ in range(receiver.statistics().current_buffer_used):
                self.handle(receiver.receive_nowait())


class HostLoop:
    """The loop that is running now, with what anyio does not offer across asyncio and trio."""

    def __init__(self) -> None:
        self._call_soon: Callable[[Callable[[], None]], object]
        self._spawn: Callable[[Callable[[], Coroutine[Any, Any, None]]], object]
        self._token = anyio.lowlevel.current_token()
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            loop = asyncio.get_running_loop()
            self._call_soon = loop.call_soon_threadsafe
            self._spawn = lambda function: loop.create_task(function(), name="callboard")
        else:
            import trio

            self._call_soon = trio.lowlevel.current_trio_token().run_sync_soon
            self._spawn = trio.lowlevel.spawn_system_task

    @property
    def is_current(self) -> bool:
        return anyio.lowlevel.current_token() == self._token

    def call_from_thread(self, callback: Callable[[], None]) -> None:
        """Does not wait for the loop, which may be busy or gone. The callback must not raise."""
        with suppress(RuntimeError):
            self._call_soon(callback)

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts a task outside the caller's scopes, so that any task can end it. It must not raise."""
        self._task = self._spawn(function)
