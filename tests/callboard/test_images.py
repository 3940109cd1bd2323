import base64
import copy
import io
import os

import pytest
from PIL import Image

from callboard import Client, Engine, InvalidRequestError
from callboard.images import with_data_urls
from callboard.protocols import Chat
from tests.support.serving import serving
from tests.support.tiny_projectors import write_tiny_projector

pytestmark = pytest.mark.anyio


def png():
    Image.new("RGB", (3, 2), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def sent(message, max_bytes=2**20):
    chat = await with_data_urls(Chat(id="a", messages=[{"role": "user", **message}]), max_bytes)
    return chat.messages[0]["content"]


def decoded(part):
    header, data = part["image_url"]["url"].split(",")
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (part["type"], header) == ("image_url", f"data:{image.get_format_mimetype()};base64")
    return image


async def test_every_form_becomes_a_data_url_and_the_messages_stay_as_they_are(tmp_path):
    (path := tmp_path / "no suffix").write_bytes(png())
    content = [
        "Look",
        path,
        png(),
        {"type": "image", "image": Image.open(io.BytesIO(png())), "detail": "low"},
        {"type": "image_url", "image_url": {"url": path, "detail": "high"}},
    ]
    before = copy.copy(content)
    text, *parts = await sent({"content": content})
    assert (text, content) == ("Look", before)
    assert [decoded(part).getpixel((2, 1)) for part in parts] == [(255, 0, 0)] * 4
    assert [part["image_url"].get("detail") for part in parts] == [None, None, "low", "high"]
    image, text = await sent({"content": "Look", "images": [path]})
    assert (image, text) == (parts[0], "Look")


async def test_a_model_sees_the_same_image_from_python_and_from_a_client(tiny, tmp_path):
    write_tiny_projector(projector := tmp_path / "projector.gguf", "gemma3")
    engine = Engine(tiny(), projector=projector, threads=1)
    async with engine, serving(engine) as doors, Client(doors.unix) as client:
        messages = [{"role": "user", "content": [png(), "What?"]}]
        first, again = [(await each.chat(messages, max_tokens=1)).usage for each in (engine, client)]
        assert again.cached_tokens == first.prompt_tokens - 1
        text_alone = await client.count_tokens([{"role": "user", "content": "What?"}])
        assert text_alone < await client.count_tokens(messages) == first.prompt_tokens


async def test_a_string_is_never_opened(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    text, *parts = await sent({"content": [str(path), {"type": "image", "image": str(path)}]})
    assert (text, parts) == (str(path), [{"type": "image_url", "image_url": {"url": str(path)}}])


async def test_pillow_images_keep_their_rotation_colours_and_transparency():
    turned = Image.new("CMYK", (4, 2), (0, 255, 255, 0))
    turned.getexif()[0x0112] = 6
    images = [turned, Image.new("LA", (1, 1), (9, 0)), Image.new("RGB", (2000, 1001))]
    turned, clear, photograph = map(decoded, await sent({"content": images}))
    assert (turned.size, turned.getpixel((0, 0))) == ((2, 4), (255, 0, 0))
    assert (clear.getpixel((0, 0)), photograph.format) == ((9, 9, 9, 0), "JPEG")


async def test_what_is_no_image_is_refused_by_its_cause(tmp_path):
    for image, cause in (
        (tmp_path / "missing.png", "missing.png is not a file"),
        (type(tmp_path)(os.devnull), "is not a file"),
        (b"words", "no known format"),
        (png() + bytes(100), "larger than the 100 bytes"),
    ):
        with pytest.raises(InvalidRequestError, match=rf"messages\[0\].*{cause}"):
            await sent({"content": [image]}, 100)
