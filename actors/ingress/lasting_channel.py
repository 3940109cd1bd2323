"""A channel that outlives its engine's unloading, and holds requests until the model is back."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import anyio
from msgspec.structs import replace

from callboard.engine.prepare.validation import count_parts
from callboard.protocols.errors import CallboardError, OverloadedError, UnavailableError, failure_from
from callboard.protocols.events import Accepted, Acknowledged, Done, Event, Failed, Finished, Status
from callboard.protocols.limits import Limits
from callboard.protocols.mailbox import MAX_UNREAD_EVENTS
from callboard.protocols.requests import Cancel, Message, Request, Scheduled, Subscribe
from callboard.protocols.sizes import request_bytes

from .serving.models import EngineChannel, ServedEngine


@dataclass
class Demand:
    """What one model's channels share with the task that unloads and loads it."""

    limits: Limits
    status: Callable[[], Status]
    count: Callable[[str], None]
    channels: "dict[LastingChannel, None]" = field(default_factory=dict)
    wanted: anyio.Event = field(default_factory=anyio.Event)
    waiting_prompts: int = 0
    waiting_bytes: int = 0
    last_used: float = 0.0
    refusal: str | None = None


class _Waiting(NamedTuple):
    request: Request
    prompts: int
    choices: int
    size: int
    deadline: float


class LastingChannel:
    def __init__(self, demand: Demand, inner: EngineChannel | None, owner: str) -> None:
        self._demand = demand
        self._owner = owner
        self._inner = inner
        # In order: the engine's channels, of which all but the last are closed, and our own answers between them.
        self._unread: deque[EngineChannel | Event] = deque([inner] if inner else [])
        self._waiting: dict[str, _Waiting] = {}
        self._subscription = Subscribe()
        # A cancel must not overtake its request while that is being handed over.
        self._sending = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()
        self.open: set[str] = set()
        demand.channels[self] = None

    async def send(self, message: Message) -> None:
        while len(self._unread) >= MAX_UNREAD_EVENTS and not self._closed:
            await self._changed.wait()
        async with self._sending:
            if self._closed:
                raise self._unavailable()
            if isinstance(message, Request):
                self.open.add(message.id)
            elif isinstance(message, Subscribe):
                self._subscription = message
            if inner := self._inner:
                try:
                    return await inner.send(message)
                except UnavailableError:
                    # The model may have been unloaded during the call.
                    if inner is self._inner:
                        raise
            if isinstance(message, Request):
                self._hold(message)
            elif isinstance(message, Cancel):
                self._put(Acknowledged(id=message.id, found=message.id in self._waiting))
                self.cancel(message.id)
            elif isinstance(message, Subscribe):
                self._put(self._demand.status())

    async def receive(self) -> Event:
        event = await self._next()
        if isinstance(event, Done | Failed) and event.id in self.open:
            self.open.remove(event.id)
            self._demand.last_used = time.monotonic()
        return event

    def cancel(self, request_id: str) -> bool:
        if request_id in self._waiting:
            self._end_waiting(request_id, "cancelled")
            return True
        return self._inner is not None and self._inner.cancel(request_id)

    def close(self) -> None:
        self._demand.channels.pop(self, None)
        for request_id in list(self._waiting):
            self.cancel(request_id)
        if self.open:
            self._demand.last_used = time.monotonic()
        if self._inner:
            self._inner.close()
        self._put()

    def detach(self) -> None:
        """Call it only while no request is open."""
        if inner := self._inner:
            self._inner = None
            inner.close()

    def report_status(self) -> None:
        if self._subscription.status:
            self._put(self._demand.status())

    async def attach(self, engine: ServedEngine) -> None:
        async with self._sending:
            if self._closed or self._inner:
                return
            try:
                inner = self._inner = engine.connect(self._owner)
            except UnavailableError as error:
                self.fail_waiting(str(error))
                return
            self._put(inner)
            held = [self._release(request_id) for request_id in list(self._waiting)]
            with suppress(UnavailableError):  # The reader hears of it.
                if self._subscription.status or self._subscription.steps:
                    await inner.send(self._subscription)
                for each in held:
                    left = max(each.deadline - time.monotonic(), 1e-6)
                    await inner.send(
                        each.request if left == math.inf else replace(each.request, timeout=left)
                    )

    def expire_waiting(self) -> None:
        now = time.monotonic()
        for request_id in [name for name, each in self._waiting.items() if each.deadline <= now]:
            self._end_waiting(request_id, "timeout")

    def fail_waiting(self, reason: str) -> None:
        for request_id in list(self._waiting):
            self._release(request_id)
            self._refuse(request_id, UnavailableError(reason))

    @property
    def _closed(self) -> bool:
        return self not in self._demand.channels

    def _unavailable(self) -> UnavailableError:
        return UnavailableError(self._demand.refusal or "the channel is closed")

    async def _next(self) -> Event:
        while self._unread or not self._closed:
            if not self._unread:
                await self._changed.wait()
                continue
            source = self._unread[0]
            if isinstance(source, Event):
                self._unread.popleft()
                self._put()
                return source
            try:
                return await source.receive()
            except UnavailableError:
                if source is self._inner:
                    raise
                self._unread.popleft()
        raise self._unavailable()

    def _hold(self, request: Request) -> None:
        demand = self._demand
        try:
            prompts, n = count_parts(request, demand.limits)
            if demand.refusal:
                raise UnavailableError(demand.refusal)
            if demand.waiting_prompts + prompts > demand.limits.max_queue:
                raise OverloadedError(
                    f"the queue is full: it holds at most {demand.limits.max_queue} prompts"
                )
            size, most = request_bytes(request), demand.limits.max_held_bytes
            if demand.waiting_bytes + size > most:
                raise OverloadedError(f"the queue is full: its requests hold `max_held_bytes`, {most} bytes")
        except CallboardError as error:
            self._refuse(request.id, error)
            return
        choices, timeout = (prompts * n, request.timeout) if isinstance(request, Scheduled) else (0, None)
        self._waiting[request.id] = _Waiting(
            request, prompts, choices, size, time.monotonic() + (timeout or math.inf)
        )
        demand.waiting_prompts += prompts
        demand.waiting_bytes += size
        demand.wanted.set()

    def _release(self, request_id: str) -> _Waiting:
        waiting = self._waiting.pop(request_id)
        self._demand.waiting_prompts -= waiting.prompts
        self._demand.waiting_bytes -= waiting.size
        return waiting

    def _refuse(self, request_id: str, error: CallboardError) -> None:
        self._demand.count(error.code)
        self._put(failure_from(error, request_id))

    def _end_waiting(self, request_id: str, reason: Literal["cancelled", "timeout"]) -> None:
        """With the events that the ingress gives a request that ends while it is being prepared."""
        if choices := self._release(request_id).choices:
            self._put(Accepted(id=request_id, choices=choices, prompt_tokens=0))
        self._put(*(Finished(id=request_id, index=index, finish_reason=reason) for index in range(choices)))
        expiry = Failed(id=request_id, code="timeout", message="the request's timeout ran out")
        self._put(expiry if reason == "timeout" else Done(id=request_id, cancelled=True))
        self._demand.count(reason)

    def _put(self, *sources: EngineChannel | Event) -> None:
        self._unread.extend(sources)
        self._changed.set()
        self._changed = anyio.Event()
