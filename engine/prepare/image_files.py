"""From a data URL to pixels, with Pillow. The library's own decoder has no limits, and starts other programs."""

import base64
import importlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from urllib.parse import unquote, unquote_to_bytes

from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from callboard.protocols.deep_grey import in_eight_bits
from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.image_formats import READABLE, readable_format

from ..tasks import Pixels

# The most that JPEG and GIF can hold. Each row costs memory, so a longer strip would take gigabytes.
_MAX_SIDE = 65535
_MOST_TIFF_FRAMES = 16
_THUMBNAIL_OR_MASK = 0b101
# Pillow decodes a few rare kinds in Python, which holds the host's GIL for seconds for each million pixels.
_MOST_PIXELS_IN_PYTHON = 2**18
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
# What makes an image upright, for each EXIF orientation. From 5 on, width and height change places.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_data_url(url: str) -> bytes:
    """The media type is ignored, because clients often give a wrong one."""
    if not (head := _DATA_URL.match(url)):
        raise InvalidRequestError(
            "an image must be sent as a data URL, such as `data:image/png;base64,...`: "
            "the server never fetches a URL or opens a path"
        )
    data = url[head.end() :]
    if not head[1].strip().lower().endswith("base64"):
        return unquote_to_bytes(data)
    try:
        return base64.b64decode(_padded(unquote(data).translate(_URL_SAFE)), validate=True)
    except ValueError:
        raise InvalidRequestError("an image's data URL is not valid base64") from None


def _padded(text: str) -> str:
    return text + "=" * (-len(text) % 4)


class ImageFile:
    """Making one reads only the header. Of an animation, the first frame counts."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._data = data
        try:
            self._format = readable_format(data)
        except ValueError as error:
            raise InvalidRequestError(f"an image {error}") from None
        with self._opened() as image:
            width, height = image.size
            if width * height > max_pixels:
                raise InvalidRequestError(
                    f"an image has {width} by {height} pixels, and the limit is {max_pixels} in all",
                    "too_large",
                )
            if max(width, height) > _MAX_SIDE:
                raise InvalidRequestError(
                    f"an image has {width} by {height} pixels, and the limit is {_MAX_SIDE} a side",
                    "too_large",
                )
            if width * height > _MOST_PIXELS_IN_PYTHON and _is_decoded_in_python(image):
                raise InvalidRequestError(
                    f"an image is a kind of {self._format} that is too slow to read. Save it as PNG or TIFF"
                )
            if self._format == "TIFF" and _is_camera_raw(image):
                raise InvalidRequestError("an image is in a camera raw format, which is not read")
            # Pillow turns a TIFF upright itself.
            self._orientation = 1 if self._format == "TIFF" else _orientation(image)
            if self._format == "TIFF" and _has_another_page(image):
                raise InvalidRequestError("a TIFF has several pages. Send each as an image of its own")
        self.size = self._upright((width, height))

    def pixels(self, size: tuple[int, int]) -> Pixels:
        """Upright, at this size, and on white where it was transparent."""
        stored = self._upright(size)
        with self._opened() as image:
            # A JPEG can be decoded at a fraction of its size, which is several times quicker. A little short will do.
            image.draft(None, (stored[0] * 7 // 8, stored[1] * 7 // 8))
            result = _as_rgb(image).resize(stored, Image.Resampling.BICUBIC, reducing_gap=2)
        if self._orientation in _TRANSPOSITIONS:
            result = result.transpose(_TRANSPOSITIONS[self._orientation])
        return Pixels(*size, result.tobytes())

    def _upright(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[1], size[0]) if self._orientation >= 5 else size

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with _open(io.BytesIO(self._data), self._format) as image:
                yield image
        except InvalidRequestError:
            raise
        except UnidentifiedImageError:
            raise InvalidRequestError(
                f"an image is damaged, or is a kind of {self._format} that is not read"
            ) from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise InvalidRequestError("an image has too many pixels", "too_large") from None
        # Pillow's readers raise many kinds of error.
        except Exception as error:
            raise InvalidRequestError(f"an image is damaged: {error}") from None


def _open(file: io.BytesIO, name: str) -> Image.Image:
    if name != "HEIC":
        return Image.open(file, formats=[READABLE[name]])
    try:
        plugin = importlib.import_module("pillow_heif")
    except ImportError:
        raise InvalidRequestError(
            "an image is in the HEIC format, which needs `pip install pillow-heif`", "unsupported"
        ) from None
    # Registering the plug-in would change what Pillow opens for the whole process.
    image: Image.Image = plugin.HeifImageFile(file)
    return image


def _is_decoded_in_python(image: Image.Image) -> bool:
    return any(tile.codec_name in Image.DECODERS for tile in getattr(image, "tile", ()))


def _is_camera_raw(image: Image.Image) -> bool:
    """DNG, NEF and their like are TIFFs of which Pillow would read only a thumbnail."""
    tags = image.getexif()
    return ExifTags.Base.DNGVersion in tags or bool(
        tags.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
    )


def _has_another_page(image: Image.Image) -> bool:
    """A scan that lost its later pages would get a wrong answer. A thumbnail or a mask is no page."""
    for number, frame in enumerate(islice(ImageSequence.Iterator(image), _MOST_TIFF_FRAMES)):
        if number and not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            return True
    return False


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method would decode the whole image, to look behind it.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        # Editors often leave broken metadata in a good image.
        return 1
    return value if isinstance(value, int) and value in _TRANSPOSITIONS else 1


def _as_rgb(image: Image.Image) -> Image.Image:
    image = in_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    canvas, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    canvas.paste(layer, mask=layer)
    return canvas
