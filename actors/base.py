"""What the actors have in common: a bounded, typed inbox and a loop that empties it."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Generic, TypeVar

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

    def take_all(self) -> list[Message]:
        return [self.receiver.receive_nowait() for _ in range(self.receiver.statistics().current_buffer_used)]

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
            # One message at a time would let a sender that emits several outrun us.
            for _ in range(receiver.statistics().current_buffer_used):
                self.handle(receiver.receive_nowait())
