"""A frontend's connection to the actors."""

import time
from collections.abc import Callable
from functools import partial
from typing import Self

import anyio
import anyio.lowlevel

from callboard.engine.messages import Watch
from callboard.engine.tasks import Callbacks
from callboard.engine.user_calls import UserCall, waiting_call
from callboard.protocols.errors import InvalidRequestError, UnavailableError, failure_from
from callboard.protocols.events import Acknowledged, Event, Failed, ModelInfo, Status, Welcome
from callboard.protocols.loop import HostLoop
from callboard.protocols.mailbox import MAX_UNREAD_EVENTS, Mailbox
from callboard.protocols.requests import (
    PROTOCOL_VERSION,
    Cancel,
    Generation,
    Hello,
    Message,
    Request,
    Scheduled,
    Subscribe,
)

from .actor import Ingress
from .admission import OpenRequest
from .ledger import Ledger
from .naming import is_name_of, unknown_name, with_adapter

DEADLOCK_SECONDS = 1.0
_POLL_SECONDS = 0.005


class _Signal:
    """Apart from its channel, or the mailbox would keep a dropped channel alive, and the channel its unread events."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()

    def wake(self) -> None:
        if self._event:
            self._event.set()
            self._event = None


class Channel:
    """Send messages, receive events. Request ids are the channel's own, and closing it cancels its requests."""

    def __init__(
        self,
        ingress: Ingress,
        loop: HostLoop,
        info: ModelInfo,
        status: Callable[[], Status],
        watch: Callable[[Watch], None],
        on_close: Callable[["Channel"], None],
        user_call: Callable[[], UserCall | None],
        for_door: bool,
        owner: str,
    ) -> None:
        self._ingress = ingress
        self._admission = ingress.admission
        self._loop = loop
        self._info = info
        self._status = status
        self._watch = watch
        self._on_close = on_close
        self._user_call = user_call
        self._for_door = for_door
        self._owner = owner
        # Not an anyio stream: a native `Task.cancel()` can lose the item that one has just handed over.
        self._changed = _Signal()
        self._mailbox = Mailbox(self._changed.wake)
        self._ledger = Ledger(self._admission, for_door)
        self._subscription = Subscribe()

    async def send(self, message: Message) -> None:
        """Waits only while very many events are unread. A refusal comes back as a `Failed` event."""
        await self._send(message, Callbacks())

    async def _send(self, message: Message, callbacks: Callbacks) -> None:
        """For the engine's own calls, whose functions travel beside the request."""
        if not self._loop.is_current:
            # Nothing would wake the actors, so the caller would wait for ever.
            raise UnavailableError("the engine can be called only on the event loop that started it")
        await anyio.lowlevel.checkpoint()
        if isinstance(message, Scheduled) and waiting_call():
            await self._rule_out_deadlock()
        while len(self._mailbox) >= MAX_UNREAD_EVENTS and not self._ledger.closed:
            await self._changed.wait()
        if self._ledger.closed:
            raise UnavailableError(self._admission.refusal or "the channel is closed")
        match message:
            case Cancel():
                self._mailbox.put(Acknowledged(id=message.id, found=self.cancel(message.id)))
            case Subscribe():
                self._subscribe(message)
                self._mailbox.put(self._status())
            case Hello():
                self._mailbox.put(self._greet(message))
            case _:
                self._submit(message, callbacks)

    async def _rule_out_deadlock(self) -> None:
        """For a request from a user's function on a decode thread, which is this engine's or another's.

        If this engine's decode thread stays in such a function too, that may be the same one, or be waiting for it.
        """
        while (caller := waiting_call()) and (call := self._user_call()):
            if call.seconds(time.monotonic()) > DEADLOCK_SECONDS:
                raise InvalidRequestError(
                    f"`{caller.name}` cannot wait for this engine, whose decode thread is itself "
                    f"waiting for `{call.name}`"
                )
            await anyio.sleep(_POLL_SECONDS)

    def cancel(self, request_id: str) -> bool:
        """Never waits, and may be repeated, from any thread. Says whether the request was still open."""
        opened = self._ledger.open.get(request_id)
        if opened:
            self._loop.call(partial(self._admission.cancel, opened))
        return opened is not None

    async def receive(self) -> Event:
        """Raises `UnavailableError` once the channel or the engine has closed and nothing is unread."""
        self._ledger.release_last_read()
        if self._mailbox:
            await anyio.lowlevel.checkpoint()
        while not self._mailbox:
            if self._ledger.closed:
                raise UnavailableError(self._admission.refusal or "the channel is closed")
            await self._changed.wait()
        self._changed.wake()
        event = self._mailbox.take()
        self._ledger.see_read(event)
        return event

    def close(self) -> None:
        """Never waits, and may be repeated, from any thread."""
        self._loop.call(self._close)

    def __del__(self) -> None:
        if not self._ledger.closed:
            # Never at once: the collector may have interrupted the engine's own code.
            self._loop.call_from_thread(self._close)

    def _close(self) -> None:
        if not self._ledger.closed:
            self._ledger.close()
            self._subscribe(Subscribe())
            self._on_close(self)
            self._changed.wake()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            return await self.receive()
        except UnavailableError:
            raise StopAsyncIteration from None

    def _submit(self, request: Request, callbacks: Callbacks) -> None:
        if not isinstance(request, Request) or not isinstance(request.id, str):
            self._complain(f"expected a protocol message with a string id, not this {type(request).__name__}")
        elif request.id in self._ledger.open:
            self._complain(f"the id {request.id!r} belongs to a request that is still open")
        elif isinstance(answer := self._admit(request, callbacks), Failed):
            # A refusal has no room in any inbox, so the channel answers it, as it answers a `hello`.
            self._mailbox.put(answer)
        else:
            self._ledger.open[request.id] = answer

    def _admit(self, request: Request, callbacks: Callbacks) -> OpenRequest | Failed:
        try:
            request = request if self._for_door else self._addressed(request)
        except InvalidRequestError as error:
            return failure_from(error, request.id)
        return self._ingress.admit(request, callbacks, self._mailbox, self._ledger.see_end, self._owner)

    def _addressed(self, request: Request) -> Request:
        """Reads `model` as a door does. Here it can name only the model or one of its adapters."""
        info, name = self._info, request.model
        if not (info.adapters and isinstance(request, Generation) and name and isinstance(name, str)):
            return request
        if name in info.adapters:
            return with_adapter(request, name)
        if request.adapter or is_name_of(name, info.name) or is_name_of(name, self._ingress.source):
            return request
        raise unknown_name(name, [info.name, *info.adapters])

    def _complain(self, message: str) -> None:
        self._mailbox.put(Failed(id=None, code="invalid_request", message=message))

    def _greet(self, hello: Hello) -> Welcome | Failed:
        if hello.version == PROTOCOL_VERSION:
            return Welcome(version=PROTOCOL_VERSION, model=self._info, limits=self._admission.limits)
        message = f"this server speaks protocol version {PROTOCOL_VERSION}, not {hello.version}"
        return Failed(id=None, code="unsupported", message=message)

    def _subscribe(self, subscription: Subscribe) -> None:
        if subscription != self._subscription:
            self._subscription = subscription
            self._watch(Watch(self._mailbox, subscription))
