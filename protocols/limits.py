"""The bounds on what callers may ask for."""

from typing import Annotated

from msgspec import Meta, Struct


class Limits(Struct, frozen=True, kw_only=True):
    """Past one of these, a request is refused before the costly work."""

    max_queue: Annotated[
        int, Meta(description="Prompts that the engine holds at once, running or waiting.")
    ] = 4096
    max_held_bytes: Annotated[
        int, Meta(description="Memory for all open requests, their tokens and their unread results.")
    ] = 512 * 1024 * 1024
    max_prompts: Annotated[
        int, Meta(description="Prompts times `n`, inputs or documents in one request.")
    ] = 2048
    max_choices: Annotated[int, Meta(description="The largest `n`.")] = 128
    max_stop_strings: Annotated[int, Meta(description="Stop strings in one request.")] = 64
    max_stop_length: Annotated[int, Meta(description="Characters in one stop string.")] = 1024
    max_schema_bytes: Annotated[
        int, Meta(description="One schema, grammar, regex or list of choices, and all tools together.")
    ] = 256 * 1024
    max_body_bytes: Annotated[
        int, Meta(description="One request body, socket frame or in-process request.")
    ] = 16 * 1024 * 1024
    max_tokenize_bytes: Annotated[
        int, Meta(description="Text in one request to tokenise, detokenise or count.")
    ] = 1024 * 1024
    max_json_depth: Annotated[int, Meta(description="Levels of nesting in one request.")] = 64
    max_images: Annotated[int, Meta(description="Images in one prompt.")] = 64
    max_image_pixels: Annotated[int, Meta(description="Pixels in one image, as its header gives them.")] = (
        64 * 2**20
    )
    max_image_tokens: Annotated[
        int, Meta(description="Tokens that the images of one prompt take together.")
    ] = 32768
    max_connections: Annotated[
        int, Meta(description="Open connections to the server, idle ones included.")
    ] = 1024
    max_send_seconds: Annotated[
        float,
        Meta(
            description="The time to send headers, a body, a `hello` or a large frame, or for HTTP to idle."
        ),
    ] = 30.0
    max_tokens: Annotated[
        int | None,
        Meta(description="Tokens that one choice may generate. Past it, the choice ends with `length`."),
    ] = None
    min_priority: Annotated[
        int | None,
        Meta(
            description="The most urgent priority that a request may ask for. Without it, 0 for authenticated tenants."
        ),
    ] = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value, kind = getattr(self, name), int | float if name == "max_send_seconds" else int
            if value is None and name in ("min_priority", "max_tokens"):
                continue
            is_signed = name == "min_priority"
            if isinstance(value, bool) or not (isinstance(value, kind) and (is_signed or value > 0)):
                what = f"{'' if is_signed else 'positive '}{'whole ' * (kind is int)}number"
                raise ValueError(f"{name} must be a {what}, not {value!r}")
