"""Who a key belongs to. Every door asks here."""

import hashlib
import hmac
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from callboard.engine.log import get_logger
from callboard.protocols.errors import CallboardError, InvalidRequestError, failure_from
from callboard.protocols.events import Acknowledged, Failed
from callboard.protocols.limits import Limits
from callboard.protocols.requests import Request, Scheduled, Update

from ..channel import LocalChannel

log = get_logger(__name__)

Authenticate = Callable[[str], str | Awaitable[str | None] | None]


class Caller(NamedTuple):
    """Someone who was let in. Without a `tenant`, each request may name its own."""

    tenant: str = ""

    def signed(self, request: Request, limits: Limits) -> Request:
        if isinstance(request, Scheduled):
            self.check_priority(request.priority, limits)
        return replace(request, tenant=self.tenant) if self.tenant else request

    def check_priority(self, priority: int | None, limits: Limits) -> None:
        """Raises if a tenant would outrank the others. Where `min_priority` is set, the engine checks that."""
        if self.tenant and priority is not None and priority < 0 and limits.min_priority is None:
            raise InvalidRequestError(
                "may not be lower than 0, unless the server sets `min_priority`", path="priority"
            )

    def update(self, channel: LocalChannel, update: Update) -> Acknowledged | Failed:
        try:
            self.check_priority(update.priority, channel.limits)
        except InvalidRequestError as error:
            return failure_from(error, None)
        return channel.update(update, is_remote=True)


class Access:
    def __init__(self, api_key: str | None = None, authenticate: Authenticate | None = None) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("the API key is empty")
        if api_key is not None and api_key != api_key.strip():
            raise ValueError(
                "the API key starts or ends with a space or a newline, which no header can carry"
            )
        if authenticate is not None and not callable(authenticate):
            raise TypeError("authenticate is a function from a key to its tenant, or to None")
        self._api_key = api_key
        self._authenticate = authenticate
        self.is_open = api_key is None and authenticate is None

    async def identify(self, keys: Iterable[str]) -> Caller | None:
        """The owner of the first good key. Raises `CallboardError` if the host's function fails."""
        if self.is_open:
            return Caller()
        for key in filter(None, keys):
            # With digests, the time taken does not even tell the key's length.
            if self._api_key is not None and hmac.compare_digest(_digest(key), _digest(self._api_key)):
                return Caller()
            if self._authenticate and (tenant := await _tenant_of(key, self._authenticate)):
                return Caller(tenant)
        return None


async def _tenant_of(key: str, authenticate: Authenticate) -> str | None:
    try:
        answer = authenticate(key)
        tenant = await answer if inspect.isawaitable(answer) else answer
        if tenant and not isinstance(tenant, str):
            raise TypeError(f"it must return a tenant's name or None, not a {type(tenant).__name__}")
    except KeyError:
        # As from `tenants[key]`. Logging it would log the key.
        return None
    except Exception:
        log.exception("authenticate failed")
        raise CallboardError("the server could not check the key") from None
    return tenant


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
