"""Reads a client's fields and builds a native request. Null means absent, and errors use the client's names."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec

from ..checking import converted
from ..errors import InvalidRequestError
from ..requests import JsonObject, Request

T = TypeVar("T")
AnyRequest = TypeVar("AnyRequest", bound=Request)


def read_as(value: object, kind: Any, name: str) -> Any:
    """A scalar may be spelt loosely, as "0.7" or 16.0. Inside a list, text and token ids stay apart."""
    return converted(value, kind, name, strict=isinstance(value, list | dict))


def unsupported(name: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"is not supported: {reason}", "unsupported", path=name)


class Body:
    """A JSON object from a client, and its place in the request."""

    def __init__(self, values: JsonObject, place: str = "") -> None:
        self.values = values
        self.place = place

    def name(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def raw(self, key: str) -> Any:
        return self.values.get(key)

    def alias(self, *keys: str) -> str:
        """The first of a field's names that the client used, else the first of all."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        return None if value is None else cast(T, read_as(value, kind, self.name(key)))

    def need(self, key: str, kind: Any) -> Any:
        if self.values.get(key) is None:
            raise InvalidRequestError("is required", path=self.name(key))
        return read_as(self.values[key], kind, self.name(key))

    def need_items(self, key: str, kind: Any) -> Any:
        """Like `need`, and refuses an empty list."""
        if (value := self.need(key, kind)) == []:
            raise InvalidRequestError("must not be an empty list", path=self.name(key))
        return value

    def flag(self, key: str) -> bool:
        return bool(self.get(key, bool))

    def child(self, key: str) -> "Body":
        return Body(self.get(key, dict) or {}, self.name(key))

    def child_if_object(self, key: str) -> "Body":
        """For a field that some clients send as a scalar, which then counts as an empty object."""
        return self.child(key) if isinstance(self.raw(key), dict) else Body({})

    def children(self, key: str) -> list["Body"]:
        name = self.name(key)
        return [
            Body(each, f"{name}[{index}]") for index, each in enumerate(self.get(key, list[JsonObject]) or ())
        ]

    def refuse(self, no_op_values: Mapping[str, tuple[object, ...]]) -> None:
        """Refuses fields that cannot be honoured, unless their value asks for nothing."""
        for key, values in no_op_values.items():
            if (value := self.values.get(key)) is not None and value not in values:
                allowed = msgspec.json.encode(values[0]).decode() if values else "null"
                raise unsupported(self.name(key), f"leave it out, or set it to {allowed}")

    def wrong_type(self, supported: str) -> InvalidRequestError:
        kind = self.need("type", str)
        return InvalidRequestError(f"has type {kind[:40]!r}: {supported}", "unsupported", path=self.place)


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


class RequestBuilder(Generic[AnyRequest]):
    """A native request in the making. `names` maps native paths to the client's, where they differ."""

    def __init__(self, kind: type[AnyRequest], request_id: str) -> None:
        self._kind = kind
        self._types = _field_types(cast(Any, kind))
        self.values: JsonObject = {"id": request_id}
        self.names: dict[str, str] = {}
        self.origins: list[int] = []
        """For each native message, the number of the client's that it starts in. Empty where they are the same."""

    def set(self, field: str, value: object, name: str | None = None) -> None:
        if value is not None:
            self.values[field] = read_as(value, self._types[field], name or field)
            if name and name != field:
                self.names[field] = name

    def take(self, body: Body, field: str, *keys: str) -> None:
        """Copies the first of `keys` that is given, by default the field's own name."""
        key = body.alias(*keys) if keys else field
        self.set(field, body.raw(key), body.name(key))

    def require(self, body: Body, field: str, *keys: str) -> None:
        body.need(body.alias(*keys) if keys else field, Any)
        self.take(body, field, *keys)

    def build(self) -> AnyRequest:
        return self._kind(**self.values)
