"""`response_format`: from a Python type to a schema, and from the answer back to that type."""

from typing import Any

import msgspec

from callboard.protocols.errors import CallboardError, InvalidRequestError


def schema_of(kind: Any) -> dict[str, Any]:
    try:
        schema: dict[str, Any] = kind.model_json_schema() if _is_pydantic(kind) else msgspec.json.schema(kind)
    except Exception as error:
        raise InvalidRequestError(
            f"`response_format` must be a type that has a JSON schema: {error}"
        ) from None
    for definition in (schema, *schema.get("$defs", {}).values()):
        # Parsing would drop any other key, so the model should not spend tokens on one.
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema


def parse(kind: Any, text: str) -> Any:
    try:
        return kind.model_validate_json(text) if _is_pydantic(kind) else msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.MsgspecError) as error:
        # A validator of the type's own can reject what its schema allows.
        raise CallboardError(
            f"the answer fits the schema, but `response_format` rejected it: {error}"
        ) from error


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_json_schema")
