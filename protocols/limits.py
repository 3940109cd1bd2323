"""The bounds on what callers may ask for."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    """Past one of these, a request is refused before the costly work."""

    max_queue: int = 4096
    """Prompts that the engine holds at once, running or waiting."""
    max_prompts: int = 2048
    """Prompts times `n`, inputs or documents in one request."""
    max_choices: int = 128
    """The largest `n`."""
    max_stop_strings: int = 64
    """Stop strings in one request."""
    max_stop_length: int = 1024
    """Characters in one stop string."""
    max_schema_bytes: int = 256 * 1024
    """One schema, grammar, regex or list of choices, and all tools together."""
    max_body_bytes: int = 16 * 1024 * 1024
    """One request body, socket frame or in-process request."""
    max_json_depth: int = 64
    """Levels of nesting in one request."""
    max_connections: int = 1024
    """Open connections to the server, over all its doors."""
    max_send_seconds: float = 30.0
    """The time that a client has to send a whole request, or its `hello`."""
    min_priority: int | None = None
    """The most urgent priority that a request may ask for."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value, kind = getattr(self, name), int | float if name == "max_send_seconds" else int
            if name.startswith("max_") and not (isinstance(value, kind) and value > 0):
                raise ValueError(f"{name} must be a positive {'whole ' * (kind is int)}number, not {value!r}")
