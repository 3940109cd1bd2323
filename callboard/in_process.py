"""An HTTP client for an engine in this process, which any SDK or framework can use in place of a server."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

from callboard.protocols.checking import converted
from callboard.protocols.requests import Name, Priority

from .local import Engine
from .sync.calls import SyncEngine

if TYPE_CHECKING:
    import httpx2

_URL = "http://callboard"


@overload
def http_client(
    engine: Engine | Sequence[Engine], *, priority: int = 0, tenant: str = ""
) -> "httpx2.AsyncClient": ...


@overload
def http_client(
    engine: SyncEngine | Sequence[SyncEngine], *, priority: int = 0, tenant: str = ""
) -> "httpx2.Client": ...


def http_client(
    engine: Engine | SyncEngine | Sequence[Engine] | Sequence[SyncEngine],
    *,
    priority: int = 0,
    tenant: str = "",
) -> "httpx2.AsyncClient | httpx2.Client":
    """An httpx2 client that reaches the HTTP API with no socket: async for an `Engine`, blocking for a `SyncEngine`.

        client = AsyncOpenAI(http_client=callboard.http_client(engine), api_key="unused")

    Every request goes to the engine, whatever host its URL names. Chunks arrive as they are written. Closing a
    response, cancelling the task or the client's timeout cancels the request.

    Args:
        engine: One engine, or a list of one kind. A request goes to the model that it names.
        priority: For requests whose body gives none.
        tenant: For requests whose body gives none.
    """
    # An application that has no use for this should not pay for importing the routes.
    import httpx2

    from .transport import AsyncTransport, BlockingTransport

    given = {
        "priority": converted(priority, Priority, "priority"),
        "tenant": converted(tenant, Name, "tenant"),
    }
    defaults = {name: value for name, value in given.items() if value}
    engines = list(engine) if isinstance(engine, Sequence) else [engine]
    of_a_loop = [each for each in engines if isinstance(each, Engine)]
    blocking = [each for each in engines if isinstance(each, SyncEngine)]
    if len(engines) not in (len(of_a_loop), len(blocking)):
        raise TypeError("http_client takes an Engine or a SyncEngine, or a list of one kind")
    if blocking:
        return httpx2.Client(transport=BlockingTransport(blocking, defaults), base_url=_URL, timeout=None)
    return httpx2.AsyncClient(transport=AsyncTransport(of_a_loop, defaults), base_url=_URL, timeout=None)
