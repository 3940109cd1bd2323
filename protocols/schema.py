"""The protocol as a JSON Schema, generated from its types."""

from typing import Any

import msgspec

from .events import Event
from .requests import PROTOCOL_VERSION, JsonObject, Message
from .shapes import FIELD_SHAPES, ChatMessage


def protocol_schema() -> JsonObject:
    """`#/$defs/Message` is what a frontend sends, and `#/$defs/Event` is what it receives."""
    definitions = _message_definitions() | _event_definitions()
    for definition in definitions.values():
        # A generator gives an open object an index signature, under which a misspelt field compiles.
        if "properties" in definition:
            definition["additionalProperties"] = False
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"Callboard protocol, version {PROTOCOL_VERSION}",
        "anyOf": [{"$ref": "#/$defs/Message"}, {"$ref": "#/$defs/Event"}],
        "$defs": _without_discriminators(definitions),
    }


def _message_definitions() -> JsonObject:
    (message, turn, *shapes), definitions = msgspec.json.schema_components(
        [Message, ChatMessage, *FIELD_SHAPES.values()]
    )
    for (owner, field), shape in zip(FIELD_SHAPES, shapes, strict=True):
        fields = definitions[owner]["properties"]
        fields[field] = shape | {key: value for key, value in fields[field].items() if key == "default"}
    definitions["Chat"]["properties"]["messages"]["items"] = {"$ref": "#/$defs/ChatMessage"}
    return {"Message": message, "ChatMessage": turn, **definitions}


def _event_definitions() -> JsonObject:
    """An event is sent with all of its fields, so each is required, and its default says nothing."""
    (event,), definitions = msgspec.json.schema_components([Event])
    for definition in definitions.values():
        definition["required"] = list(definition["properties"])
        for field in definition["properties"].values():
            field.pop("default", None)
    return {"Event": event, **definitions}


def _without_discriminators(value: Any) -> Any:
    """msgspec marks a tagged union with OpenAPI's `discriminator`, a keyword that strict validators refuse."""
    if isinstance(value, dict):
        return {key: _without_discriminators(each) for key, each in value.items() if key != "discriminator"}
    return [_without_discriminators(each) for each in value] if isinstance(value, list) else value
