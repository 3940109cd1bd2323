"""A channel to the actors of this process."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

import anyio

from callboard.engine.messages import Watch
from callboard.engine.tasks import Callbacks
from callboard.engine.user_calls import UserCall, waiting_call
from callboard.protocols.channel import Channel
from callboard.protocols.checking import checked
from callboard.protocols.errors import InvalidRequestError, UnavailableError, failure_from
from callboard.protocols.events import Acknowledged, Event, Failed, Status, Welcome
from callboard.protocols.loop import HostLoop
from callboard.protocols.requests import (
    PROTOCOL_VERSION,
    Cancel,
    Hello,
    Message,
    Request,
    Scheduled,
    Subscribe,
    Update,
)

from .actor import Ingress
from .open_request import OpenRequest, Sender

DEADLOCK_SECONDS = 1.0
_POLL_SECONDS = 0.005


class LocalChannel(Channel):
    """Calls the ingress directly, so that a full queue refuses at once.

    A request's bytes count against the budget until its last event has been read, or the channel closes. Nothing in
    the actors refers to the channel, so one that is dropped closes too.
    """

    def __init__(
        self,
        ingress: Ingress,
        loop: HostLoop,
        status: Callable[[], Status],
        watch: Callable[[Watch], None],
        user_call: Callable[[], UserCall | None],
        owner: str,
    ) -> None:
        super().__init__()
        self._ingress = ingress
        self._admission = ingress.admission
        self.limits = ingress.admission.limits
        self._loop = loop
        self._status = status
        self._watch = watch
        self._user_call = user_call
        self._open: dict[str, OpenRequest] = {}
        self._ended: deque[OpenRequest] = deque()
        self._last_read: Event | None = None
        self._sender = Sender(self._mailbox, partial(_see_end, self._open, self._ended), owner)
        self._subscription = Subscribe()
        self._is_closed = False

    async def send(self, message: Message, callbacks: Callbacks | None = None) -> None:
        if not self._loop.is_current:
            # Nothing would wake the actors, so the caller would wait for ever.
            raise UnavailableError("the engine can be called only on the event loop that started it")
        needs_decode_thread = isinstance(message, Scheduled) or self._ingress.loading.state != "loaded"
        if isinstance(message, Request) and needs_decode_thread and waiting_call():
            await self._rule_out_deadlock()
        await self._wait_to_send()
        match message:
            case Cancel():
                self._mailbox.put(Acknowledged(id=message.id, found=self.cancel(message.id)))
            case Update():
                self._mailbox.put(self.update(message))
            case Subscribe():
                self._subscribe(message)
                self._mailbox.put(self._status())
            case Hello():
                self._mailbox.put(self._greet(message))
            case _:
                self._submit(message, callbacks or Callbacks())

    def cancel(self, request_id: str) -> bool:
        opened = self._open.get(request_id)
        if opened:
            self._loop.call(partial(self._admission.cancel, opened))
        return opened is not None

    def update(self, update: Update, is_remote: bool = False) -> Acknowledged | Failed:
        """Call it on the loop. A refusal has no id, since the request goes on."""
        try:
            update, _ = checked(update, self._admission.limits)
            if opened := self._open.get(update.id):
                self._ingress.update(opened, update, is_remote)
        except InvalidRequestError as error:
            return failure_from(error, None)
        return Acknowledged(id=update.id, found=opened is not None)

    async def receive(self) -> Event:
        event = await self.receive_to_forward()
        self._release_last_read()
        return event

    async def receive_to_forward(self) -> Event:
        """For a door, which holds a request's results until it has sent them. It then asks for more, or closes."""
        self._release_last_read()
        event = self._last_read = await super().receive()
        return event

    def close(self) -> None:
        self._loop.call(self._close)

    def __del__(self) -> None:
        if not self._is_closed:
            # Never at once: the collector may have interrupted the engine's own code.
            self._loop.call_from_thread(self._close)

    def _update(self, update: Update) -> None:
        def apply() -> None:
            self.update(update)

        self._loop.call(apply)

    def _closure(self) -> UnavailableError | None:
        return (
            UnavailableError(self._admission.refusal or "the channel is closed") if self._is_closed else None
        )

    def _close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            for opened in (*self._open.values(), *self._ended):
                self._admission.release(opened)
            self._subscribe(Subscribe())
            self._changes.announce()

    def _release_last_read(self) -> None:
        event, self._last_read = self._last_read, None
        if self._ended and event is self._ended[0].last_event:
            self._admission.release(self._ended.popleft())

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

    def _submit(self, request: Request, callbacks: Callbacks) -> None:
        if not isinstance(request, Request) or not isinstance(request.id, str):
            self._complain(f"expected a protocol message with a string id, not this {type(request).__name__}")
        elif request.id in self._open:
            self._complain(f"the id {request.id!r} belongs to a request that is still open")
        elif isinstance(answer := self._ingress.admit(request, callbacks, self._sender), Failed):
            # A refusal has no room in any inbox, so the channel answers it, as it answers a `hello`.
            self._mailbox.put(answer)
        else:
            self._open[answer.id] = answer

    def _complain(self, message: str) -> None:
        self._mailbox.put(Failed(id=None, code="invalid_request", message=message))

    def _greet(self, hello: Hello) -> Welcome | Failed:
        if hello.version == PROTOCOL_VERSION and (info := self._ingress.info):
            return Welcome(version=PROTOCOL_VERSION, model=info, models=[info], limits=self._admission.limits)
        message = f"this server speaks protocol version {PROTOCOL_VERSION}, not {hello.version}"
        return Failed(id=None, code="unsupported", message=message)

    def _subscribe(self, subscription: Subscribe) -> None:
        if subscription != self._subscription:
            self._subscription = subscription
            self._watch(Watch(self._mailbox, subscription))


def _see_end(still_open: dict[str, OpenRequest], ended: deque[OpenRequest], request_id: str) -> None:
    ended.append(still_open.pop(request_id))
