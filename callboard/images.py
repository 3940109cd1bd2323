"""Images in messages, from bytes, path objects and Pillow images to the data URLs that the protocol has."""

import base64
import io
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import anyio.to_thread
from msgspec.structs import replace

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.image_formats import READABLE, format_of, readable_format
from callboard.protocols.requests import Chat

# A camera's photograph would not fit in a request as PNG.
_MAX_LOSSLESS_PIXELS = 2_000_000
# Pillow reads an opened file on first use, which two threads must not do at once.
_loading = threading.Lock()


async def with_data_urls(chat: Chat, max_bytes: int) -> Chat:
    """Leaves the caller's messages as they are. A string is never taken for a path or an address."""
    if not _is_list(chat.messages) or not any(map(_has_images, chat.messages)):
        return chat

    def convert() -> Chat:
        messages = [_message(each, f"messages[{i}]", max_bytes) for i, each in enumerate(chat.messages)]
        return replace(chat, messages=messages)

    return await anyio.to_thread.run_sync(convert, abandon_on_cancel=True)


def is_pillow_image(value: object) -> bool:
    # Whoever has one has imported Pillow, and nobody else should pay for that.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _has_images(message: object) -> bool:
    return any(_image_in(part) is not None for part in _parts(message))


def _parts(message: object) -> list[Any]:
    """The content as a list, after any images that stand beside it, as Ollama has them."""
    if not isinstance(message, Mapping):
        return []
    content, images = message.get("content"), message.get("images")
    parts = list(content) if _is_list(content) else [] if content is None else [content]
    return [{"image": image} for image in images] + parts if _is_list(images) else parts


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def _image_in(part: Any) -> Any:
    if isinstance(part, Mapping):
        if "image" in part:
            return part["image"]
        part = part.get("image_url")
        part = part.get("url") if isinstance(part, Mapping) else part
    is_image = isinstance(part, bytes | bytearray | memoryview | os.PathLike) or is_pillow_image(part)
    return part if is_image else None


def _message(message: Any, where: str, max_bytes: int) -> Any:
    if not _has_images(message):
        return message
    try:
        content = [_part(part, max_bytes) for part in _parts(message)]
    except Exception as error:
        # Pillow's decoders raise many kinds.
        raise InvalidRequestError(f"has an image that cannot be read: {error}", path=where) from None
    return {name: value for name, value in message.items() if name != "images"} | {"content": content}


def _part(part: Any, max_bytes: int) -> Any:
    if (image := _image_in(part)) is None:
        return part
    image_url = {"url": image if isinstance(image, str) else _data_url(image, max_bytes)}
    for holder in (part, part.get("image_url")) if isinstance(part, Mapping) else ():
        if isinstance(holder, Mapping) and "detail" in holder:
            image_url["detail"] = holder["detail"]
    return {"type": "image_url", "image_url": image_url}


def _data_url(image: Any, max_bytes: int) -> str:
    if isinstance(image, os.PathLike):
        if not (path := Path(image)).is_file():
            raise ValueError(f"{path} is not a file")
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    else:
        data = _encoded(image) if is_pillow_image(image) else bytes(memoryview(image))
    try:
        kind = READABLE[readable_format(data)].lower()
    except ValueError as error:
        advice = (
            ""
            if format_of(data) or isinstance(image, os.PathLike)
            else ". If these bytes are text, decode them"
        )
        raise ValueError(f"it {error}{advice}") from None
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than the {max_bytes} bytes that a request may have")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _encoded(image: Any) -> bytes:
    from PIL import ImageOps

    from callboard.protocols.deep_grey import in_eight_bits

    with _loading:
        image = ImageOps.exif_transpose(in_eight_bits(image))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    lossy = image.mode == "RGB" and image.width * image.height > _MAX_LOSSLESS_PIXELS
    file = io.BytesIO()
    image.save(file, "JPEG" if lossy else "PNG", quality=95, compress_level=1)
    return file.getvalue()
