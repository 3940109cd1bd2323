"""`POST /update`, which changes an HTTP request that is still open. A caller reaches only its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from callboard.protocols.checking import converted, plain
from callboard.protocols.decoding import decode_object
from callboard.protocols.errors import InvalidRequestError, error_from
from callboard.protocols.events import Failed
from callboard.protocols.requests import Update

from ..channel import LocalChannel
from ..serving.access import Caller
from ..serving.models import Service

_MAX_BODY_BYTES = 4096


@contextmanager
def updatable(service: Service, caller: Caller, request_id: str, channel: LocalChannel) -> Iterator[None]:
    channels = service.http_requests.setdefault(key := (caller.tenant, request_id), [])
    channels.append(channel)
    try:
        yield
    finally:
        channels.remove(channel)
        if not channels:
            del service.http_requests[key]


def answer_update(service: Service, caller: Caller, body: bytes) -> bytes:
    if len(body) > _MAX_BODY_BYTES:
        raise InvalidRequestError(f"the body of an update may have {_MAX_BODY_BYTES} bytes", "too_large")
    update, found = converted(plain(decode_object(body, service.limits), service.limits), Update), False
    if update.priority is None and update.paused is None:
        raise InvalidRequestError("an update needs `priority` or `paused`")
    for channel in service.http_requests.get((caller.tenant, update.id), ()):
        if isinstance(answer := caller.update(channel, update), Failed):
            raise error_from(answer)
        found |= answer.found
    return msgspec.json.encode({"id": update.id, "found": found})


def is_about_a_request_of(service: Service, body: bytes) -> bool:
    """Whether this update names a request that is open here. Any thread may ask."""
    request_id = decode_object(body[:_MAX_BODY_BYTES], service.limits).get("id")
    return any(each == request_id for _, each in list(service.http_requests))
