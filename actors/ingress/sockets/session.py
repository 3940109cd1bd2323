"""One remote frontend's conversation with the models, whatever carries its frames."""

from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from callboard.protocols.errors import CallboardError, OverloadedError, UnavailableError, failure_from
from callboard.protocols.events import Acknowledged, Delta, Done, Event, Failed, Status, Step, Welcome
from callboard.protocols.framing import HEAD_BYTES, Dropped, Frame, decode_message
from callboard.protocols.raw_stream import DISCONNECTED
from callboard.protocols.replies import split_delta
from callboard.protocols.requests import PROTOCOL_VERSION, Cancel, Hello, Message, Request, Subscribe, Update

from ..channel import LocalChannel
from ..serving.access import Access, Caller
from ..serving.arriving import ALWAYS_ROOM_BYTES, Reservation
from ..serving.models import Model, Service
from ..serving.parsing import parse
from .link import Link, receive_frame

MAX_HELLO_BYTES = 16 * 1024
_LARGEST_CANCEL_BYTES = 4096
# Encoding an event holds the loop, and takes its memory again. A prompt's scores come as one, of any size.
_LONGEST_DELTA_BYTES = 2 * 2**20


async def converse(service: Service, link: Link, access: Access, caller: Caller | None = None) -> None:
    """Returns when either side has closed. The frontend's open requests are then cancelled.

    `caller` is given if the transport has checked a key already.
    """
    with suppress(*DISCONNECTED), Reservation(service.arriving) as reservation:
        try:
            hello = await _expect_hello(link, reservation)
            if (caller := caller or await access.identify([hello.api_key or ""])) is None:
                raise CallboardError("`hello` needs this server's `api_key`", "unauthorized")
            _check_version(hello)
            await _Session(service, link, caller).run(reservation)
        except CallboardError as error:
            await link.send(failure_from(error, None))


async def _expect_hello(link: Link, reservation: Reservation) -> Hello:
    """One chance only: that is what keeps out an HTTP request, whose body a web page could choose."""
    limits = reservation.arriving.limits
    try:
        with anyio.fail_after(limits.max_send_seconds):
            frame = await receive_frame(link, MAX_HELLO_BYTES, reservation)
    except TimeoutError:
        raise CallboardError(f"no `hello` came within {limits.max_send_seconds:g} s", "timeout") from None
    hello = decode_message(frame, link.encoding, replace(limits, max_body_bytes=MAX_HELLO_BYTES))
    if not isinstance(hello, Hello):
        cause = f": {hello.message}" if isinstance(hello, Failed) else ""
        raise CallboardError(f"the first message must be `hello`{cause}", "invalid_request")
    return hello


def _check_version(hello: Hello) -> None:
    if hello.version != PROTOCOL_VERSION:
        message = f"this server speaks protocol version {PROTOCOL_VERSION}, not {hello.version}"
        raise CallboardError(message, "unsupported")


class _Session:
    """Has a channel to each model, with a task that writes its events. It lasts while any channel does."""

    def __init__(self, service: Service, link: Link, caller: Caller) -> None:
        self._service = service
        self._link = link
        self._caller = caller
        self._writing = anyio.Lock(fast_acquire=True)
        self._channels: dict[str, LocalChannel] = {}
        # Open as the frontend sees it: until the last event has been written, not just produced.
        self._open: dict[str, LocalChannel] = {}
        self._tasks: TaskGroup = anyio.create_task_group()
        self._ended: CallboardError | None = None

    async def run(self, reservation: Reservation) -> None:
        """Raises `UnavailableError` once every engine has closed and every event is written."""
        try:
            async with self._tasks:
                try:
                    async with self._writing:
                        await self._link.send(self._welcome())
                    while True:
                        await self._take(await self._receive(reservation))
                except UnavailableError as error:
                    self._ended = error
                except DISCONNECTED:
                    pass
                self._tasks.cancel_scope.cancel()
        finally:
            for channel in self._channels.values():
                channel.close()
        if self._ended:
            raise self._ended

    def _welcome(self) -> Welcome:
        serving, problem = [], None
        limits, own_limits = self._service.limits, {}
        for model in self._service.models():
            try:
                self._channel_to(model)
                serving.append(model.info)
                if model.engine.settings.limits != limits:
                    own_limits[model.info.name] = model.engine.settings.limits
            except UnavailableError as error:
                problem = error
        if problem and not serving:
            raise problem
        self._main = next((info for info in reversed(serving) if "generate" in info.tasks), serving[-1])
        return Welcome(
            version=PROTOCOL_VERSION, model=self._main, models=serving, limits=limits, model_limits=own_limits
        )

    def _channel_to(self, model: Model) -> LocalChannel:
        if model.name not in self._channels:
            self._channels[model.name] = model.engine.connect(self._caller.tenant)
            self._tasks.start_soon(self._write, model.name)
        return self._channels[model.name]

    async def _write(self, name: str) -> None:
        channel = self._channels[name]
        with suppress(*DISCONNECTED):
            try:
                while True:
                    event = await channel.receive_to_forward()
                    async with self._writing:
                        await self._send(
                            replace(event, model=name) if isinstance(event, Status | Step) else event
                        )
            except UnavailableError as error:
                async with self._writing:
                    for request_id in [key for key, each in self._open.items() if each is channel]:
                        await self._send(failure_from(error, request_id))
                    self._channels.pop(name).close()
                if self._channels:
                    return
                self._ended = error
        self._tasks.cancel_scope.cancel()

    async def _send(self, event: Event) -> None:
        if isinstance(event, Done | Failed) and event.id:
            self._open.pop(event.id, None)
        for part in split_delta(event, _LONGEST_DELTA_BYTES) if isinstance(event, Delta) else [event]:
            await self._link.send(part)

    async def _receive(self, reservation: Reservation) -> Frame:
        """A frontend that reads nothing is kept waiting here, since a message may take many times its frame."""
        limits = self._service.limits
        frame = await receive_frame(self._link, limits.max_body_bytes, reservation)
        while isinstance(frame, bytes) and len(frame) > _LARGEST_CANCEL_BYTES:
            with anyio.move_on_after(limits.max_send_seconds):
                async with self._writing:
                    break
            if len(frame) > ALWAYS_ROOM_BYTES and reservation.arriving.is_crowded:
                reservation.hold(0)
                reason = (
                    "the message was dropped to make room, while this connection's events were not being read"
                )
                frame = Dropped(frame[:HEAD_BYTES], OverloadedError(reason))
        return frame

    async def _take(self, frame: Frame) -> None:
        message = await self._decode(frame)
        if isinstance(message, Cancel):
            # Any channel can say that it does not know the id.
            channel = self._open.get(message.id) or next(iter(self._channels.values()))
        else:
            # Waiting for the writers is what stops a frontend that sends and never reads.
            async with self._writing:
                routed = self._route(message)
                if not isinstance(routed, tuple):
                    await self._link.send(routed)
                    return
                channel, message = routed
        with suppress(UnavailableError):  # The channel's writer ends what is open.
            await channel.send(message)

    async def _decode(self, frame: Frame) -> Message | Failed:
        decode = partial(decode_message, encoding=self._link.encoding, limits=self._service.limits)
        if not isinstance(frame, bytes):
            return decode(frame)
        try:
            return await parse(len(frame), partial(decode, frame))
        except OverloadedError as error:
            return decode(Dropped(frame[:HEAD_BYTES], error))

    def _route(
        self, message: Hello | Subscribe | Update | Request | Failed
    ) -> tuple[LocalChannel, Message] | Event:
        """Where to send the message and in what form, or else the answer to it."""
        if isinstance(message, Failed):
            # With that id, the refusal would read as the end of the open request.
            return replace(message, id=None) if message.id in self._open else message
        if isinstance(message, Request) and message.id in self._open:
            reason = f"the id {message.id!r} belongs to a request that is still open"
            return Failed(id=None, code="invalid_request", message=reason)
        if isinstance(message, Update):
            channel = self._open.get(message.id)
            return (
                self._caller.update(channel, message) if channel else Acknowledged(id=message.id, found=False)
            )
        try:
            if isinstance(message, Hello):
                _check_version(message)
                return self._welcome()
            if isinstance(message, Subscribe):
                model = self._service.find(message.model or self._main.name, None).model
                return self._channel_to(model), message
            return self._admit(message)
        except CallboardError as error:
            return failure_from(error, getattr(message, "id", None))

    def _admit(self, request: Request) -> tuple[LocalChannel, Request]:
        target = self._service.route(request)
        signed = self._caller.signed(target.addressed(request), target.model.engine.settings.limits)
        channel = self._open[request.id] = self._channel_to(target.model)
        return channel, signed
