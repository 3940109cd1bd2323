"""The connection that a client's calls share."""

from collections.abc import Callable

from callboard.protocols.changes import Changes
from callboard.protocols.errors import InvalidRequestError, UnavailableError, error_from
from callboard.protocols.events import Done, Event, Failed, RequestEvent, Status, Welcome
from callboard.protocols.requests import Cancel, Request, Subscribe

from .remote import Connection, Unread, pack
from .wires import Address


class SharedConnection:
    """Sorts events by request, and keeps each model's latest status."""

    def __init__(self, address: Address, api_key: str | None, retry: Callable[[], None]) -> None:
        self._exchanges: dict[str, _Exchange] = {}
        self._statuses: dict[str, Status] = {}
        self._changes = Changes()
        self.connection = Connection(address, api_key, self._route, self._on_end, retry)
        self.connection.post(pack(Subscribe(status=True)))

    async def subscribed(self) -> Welcome:
        """Waits until every model has a status."""
        await self._changes.until(lambda: self.connection.failure or self._has_every_status())
        await self.connection.ready()
        assert self.connection.welcome
        return self.connection.welcome

    def status(self, model: str) -> Status:
        if failure := self.connection.failure:
            raise error_from(failure)
        if not (welcome := self.connection.welcome) or not self._has_every_status():
            raise UnavailableError("the client is still connecting")
        if (name := model or welcome.model.name) not in self._statuses:
            raise InvalidRequestError(f"the server has no model {name!r}: it has {list(self._statuses)}")
        return self._statuses[name]

    def is_open(self, request_id: str) -> bool:
        """A request that its caller has left keeps its id until its last event arrives."""
        return request_id in self._exchanges

    def send(self, request: Request) -> "_Exchange":
        self.connection.post(pack(request))
        exchange = self._exchanges[request.id] = _Exchange(self.connection, request.id)
        return exchange

    def _has_every_status(self) -> bool:
        welcome = self.connection.welcome
        return welcome is not None and len(self._statuses) >= max(1, len(welcome.models))

    def _route(self, event: Event) -> None:
        if isinstance(event, Status):
            self._note(event)
        elif isinstance(event, RequestEvent) and (exchange := self._exchanges.get(event.id or "")):
            if isinstance(event, Done | Failed):
                del self._exchanges[exchange.id]
            exchange.deliver(event)

    def _note(self, status: Status) -> None:
        welcome = self.connection.welcome
        assert welcome
        if not self._statuses:
            for model in welcome.models:
                if model.name != welcome.model.name:
                    self.connection.post(pack(Subscribe(status=True, model=model.name)))
        self._statuses[status.model or welcome.model.name] = status
        self._changes.announce()

    def _on_end(self) -> None:
        self._changes.announce()
        for exchange in self._exchanges.values():
            exchange.unread.changes.announce()


class _Exchange:
    def __init__(self, connection: Connection, request_id: str) -> None:
        self.id = request_id
        self.unread = Unread()
        self._connection = connection
        self._needs_cancel = True

    def deliver(self, event: Event) -> None:
        self._needs_cancel &= not isinstance(event, Done | Failed)
        self.unread.mailbox.put(event)

    async def receive(self) -> Event:
        return await self.unread.take(self._connection)

    def cancel(self, request_id: str) -> None:
        self._connection.loop.call(self._cancel)

    def close(self) -> None:
        self._connection.loop.call(self._close)

    def _cancel(self) -> None:
        if self._needs_cancel:
            self._needs_cancel = False
            self._connection.post(pack(Cancel(id=self.id)))

    def _close(self) -> None:
        self._cancel()
        # Another task may still be waiting in `receive`.
        self.unread.mailbox.put(Failed(id=self.id, code="unavailable", message="the stream was left"))
