"""The connection that a client's calls share, which also brings each model's status."""

import logging
from collections.abc import Callable

from callboard.protocols.changes import Changes
from callboard.protocols.errors import InvalidRequestError, UnavailableError, error_from
from callboard.protocols.events import Event, Failed, Status, Welcome
from callboard.protocols.requests import Subscribe

from .connection import Connection
from .wires import Address

log = logging.getLogger(__name__)


class SharedConnection:
    def __init__(self, address: Address, api_key: str | None, retry: Callable[[], None]) -> None:
        self._statuses: dict[str, Status] = {}
        self._changes = Changes()
        self.connection = Connection(address, api_key, self._note, self._changes.announce, retry)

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

    def _has_every_status(self) -> bool:
        welcome = self.connection.welcome
        return welcome is not None and len(self._statuses) >= len(welcome.models)

    def _note(self, event: Event) -> None:
        if isinstance(event, Welcome):
            for model in event.models:
                self.connection.post(Subscribe(status=True, model=model.name))
        elif isinstance(event, Status):
            self._statuses[event.model] = event
            self._changes.announce()
        elif isinstance(event, Failed):
            # A stream's `set_priority` does not wait for the answer.
            log.warning("the server refused an update: %s", event.message)
