"""The protocol as a JSON Schema, generated from its types."""

from typing import Any

import msgspec

from .events import Event
from .requests import PROTOCOL_VERSION, Message


def protocol_schema() -> dict[str, Any]:
    """`#/$defs/Message` is what a frontend sends, and `#/$defs/Event` is what it receives."""
    (message, event), definitions = msgspec.json.schema_components([Message, Event])
    return {
        "$schema": "https://json-schema.org/builder/2020-12/schema",
        "title": f"Callboard protocol, version {PROTOCOL_VERSION}",
        "anyOf": [{"$ref": "#/$defs/Message"}, {"$ref": "#/$defs/Event"}],
        "$defs": {"Message": message, "Event": event, **definitions},
    }
