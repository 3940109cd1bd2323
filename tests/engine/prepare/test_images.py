"""From an image part to keys and pixels, with a projector that only counts."""

import base64
import io
import random
import struct
import sys
import zlib
from urllib.parse import quote, quote_from_bytes

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from callboard import InvalidRequestError, Limits
from callboard.engine.prepare.image_files import ImageFile
from callboard.engine.prepare.images import Images, PromptImages
from callboard.images import _encoded
from callboard.protocols.deep_grey import in_eight_bits
from tests.support.tiny_projectors import drawing, image_part, saved

IMAGE = drawing(size=(96, 64))
FORMATS = ("JPEG", "PNG", "WEBP", "GIF")


class Tiles:
    """A slice of 4 rows for each square of 400 pixels that the image reaches into."""

    whole_slices, max_rows = False, 100

    def lay_out(self, width, height):
        return [[7], *[4, [8]] * (-(-width // 400) * -(-height // 400))]

    def overview(self, layout):
        return layout


def prepared(*parts, slicer=None, **limits):
    prompt_images = PromptImages(Images(slicer or Tiles(), Limits(**limits)))
    return prompt_images.fill([token for part in parts for token in [1, *prompt_images.see(part)]])


def seen(data):
    pixels = prepared(image_part(data))[1][0].image.read()
    return np.frombuffer(pixels.rgb, np.uint8).reshape(pixels.height, pixels.width, 3).astype(int)


def assert_looks_like(data, expected):
    pixels, expected = seen(data), np.array(expected.convert("RGB"))
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 4


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def png_header(width, height):
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    whole = saved(IMAGE)
    return whole[:12] + fields + struct.pack(">I", zlib.crc32(fields)) + whole[33:]


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *((format, "RGB", {}) for format in FORMATS),
        *(("JPEG", mode, {}) for mode in ("L", "CMYK")),
        *(("PNG", mode, {}) for mode in ("L", "LA", "P", "RGBA", "1")),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0broken"}),
        *(
            (format, "RGB", {"save_all": True, "append_images": [drawing("blue", size=IMAGE.size)]})
            for format in ("GIF", "WEBP", "PNG", "MPO")
        ),
    ],
)
def test_files_as_people_save_them(format, mode, options):
    image = IMAGE.convert(mode)
    assert_looks_like(saved(image, format, **options), image)


def test_sixteen_bit_grey_keeps_its_shades():
    grey = IMAGE.convert("L")
    assert_looks_like(saved(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white(format):
    pixels = np.array(IMAGE.convert("RGBA"))
    pixels[pixels[..., 1] == 255] = 0
    assert_looks_like(saved(Image.fromarray(pixels), format), IMAGE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image_upright(format, orientation):
    image = IMAGE.copy()
    image.getexif()[274] = orientation
    assert_looks_like(saved(image, format, exif=image.getexif()), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("size", "fitted"),
    [((4000, 1000), (2048, 512)), ((5000, 1), (2048, 32)), ((1, 1), (32, 32)), ((16, 8), (64, 32))],
)
def test_sizes_are_brought_within_what_projectors_take(size, fitted):
    assert seen(saved(Image.new("RGB", size), "JPEG")).shape == (fitted[1], fitted[0], 3)


def test_keys_follow_the_pixels_and_not_the_file():
    prompt, slices = prepared(image_part(IMAGE))
    assert prepared(image_part(saved(IMAGE, "WEBP", lossless=True)))[0] == prompt
    assert [token if token >= 0 else None for token in prompt] == [1, 7, None, None, None, None, 8]
    assert [(part.start, part.end) for part in slices] == [(2, 6)]
    touched = IMAGE.copy()
    touched.putpixel((95, 63), (254, 255, 255))
    whites = [Image.new("RGB", size, "white") for size in ((40, 80), (80, 40), (900, 500))]
    keys = [key for key in prepared(*map(image_part, [IMAGE, touched, *whites]))[0] if key < 0]
    assert len(set(keys)) == len(keys) == 4 * (4 + 6)
    assert min(keys) >= -(2**63)


def test_low_detail_takes_the_fewest_slices_at_the_largest_size():
    large = drawing(size=(1200, 900))
    assert len(prepared(image_part(large))[1]) == 9
    (part,) = prepared(image_part(large, detail="low"))[1]
    assert part.image.read()[:2] == (384, 288)


def test_an_image_shrinks_until_a_slice_fits_one_batch():
    class OneSlice(Tiles):
        def lay_out(self, width, height):
            return [width // 10]

    assert len(prepared(image_part(drawing(size=(1200, 900))), slicer=OneSlice())[0]) == 1 + 51


def test_data_urls_as_clients_write_them():
    data = saved(IMAGE)
    plain, expected = base64.b64encode(data).decode(), prepared(image_part(data))[0]
    for part in (
        url_part(f" DATA:image/jpeg;name=a.jpg;BASE64,{base64.encodebytes(data).decode()}"),
        url_part(f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}"),
        url_part(f"data:image/png;base64,{quote(plain, safe='')}"),
        url_part(f"data:image/png,{quote_from_bytes(data)}"),
        {"type": "image_url", "image_url": f"data:image/png;base64,{plain}"},
    ):
        assert prepared(part)[0] == expected


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (url_part("https://example.invalid/cat.png"), "never fetches a URL or opens a path"),
        (url_part("file:///cat.png"), "never fetches a URL or opens a path"),
        (url_part("cat.png"), "never fetches a URL or opens a path"),
        (url_part("data:image/png;base64,é!"), "not valid base64"),
        (url_part(7), "as a string"),
        ({"type": "image_url"}, "as a string"),
        (image_part(IMAGE, detail=["low"]), "`detail` must be"),
        (image_part(b""), "no known format. The formats are JPEG, PNG"),
        (image_part(b"BMW makes cars, and this is text about them"), "no known format"),
        (image_part(b'<?xml version="1.0"?>\n<svg/>'), "in the SVG format"),
        *(
            (image_part(saved(IMAGE, name)), f"in the {name} format")
            for name in ("PDF", "EPS", "ICO", "QOI", "PCX", "DDS", "SGI")
        ),
        (image_part(saved(IMAGE, "TIFF", tiffinfo={50706: b"\1\4\0\0"})), "camera raw"),
        (image_part(b"P6 1000 1000 65535 "), "kind of PNM that is too slow"),
        (image_part(saved(IMAGE, "TIFF", save_all=True, append_images=[IMAGE])), "several pages"),
        *((image_part(saved(IMAGE, format)[:-60]), "damaged") for format in FORMATS),
        (image_part(png_header(9000, 9000)), "9000 by 9000 pixels, and the limit is"),
        (image_part(png_header(60000, 60000)), "too many pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parts_are_refused_with_the_cause(part, message):
    with pytest.raises(InvalidRequestError, match=message):
        prepared(part)


@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_gives_pixels_or_a_refusal(format):
    chance, refused = random.Random(0), 0
    for _ in range(60):
        data = bytearray(saved(IMAGE, format))
        data[chance.randrange(min(200, len(data)))] = chance.randrange(256)
        try:
            assert seen(bytes(data[: chance.choice([len(data), len(data) // 2])])).size
        except InvalidRequestError:
            refused += 1
    assert refused


def test_limits_are_checked_before_any_image_is_decoded(monkeypatch):
    monkeypatch.setattr(ImageFile, "pixels", lambda *arguments: pytest.fail("decoded"))
    for limit, message in (
        ({"max_images": 2}, "limit of 2 images"),
        ({"max_image_tokens": 11}, "take 12 tokens, and the limit is 11"),
        ({"max_image_pixels": 6000}, "96 by 64 pixels"),
    ):
        with pytest.raises(InvalidRequestError, match=message) as refusal:
            prepared(*[image_part(IMAGE)] * 3, **limit)
        assert refusal.value.code == "too_large"


def test_an_image_that_was_dropped_from_the_prompt_is_not_decoded():
    prompt_images = PromptImages(Images(Tiles(), Limits()))
    prompt_images.see(image_part(saved(IMAGE)[:-60]))
    assert prompt_images.fill([1, *prompt_images.see(image_part(IMAGE))])[0] == prepared(image_part(IMAGE))[0]


def test_an_endless_strip_is_refused_from_its_header():
    with pytest.raises(InvalidRequestError, match="65535 a side"):
        ImageFile(saved(Image.new("1", (1, 70_000))), 10**6)


@pytest.mark.parametrize("mode", ["I", "I;16", "I;16B", "I;16L"])
def test_a_pillow_image_in_deep_grey_keeps_its_shade(mode):
    file = ImageFile(_encoded(Image.new(mode, (40, 40), 0x7575)), 10**6)
    assert set(file.pixels(file.size).rgb) == {0x75}


def as_heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["AVIF", "BMP", "TIFF", "JPEG2000", "PPM", "HEIC"])
def test_the_formats_of_phones_and_scanners_are_read_upright(format):
    assert_looks_like(
        as_heic(IMAGE)
        if format == "HEIC"
        else saved(IMAGE, format, quality=95)
        if format == "AVIF"
        else saved(IMAGE, format),
        IMAGE,
    )
    if format in ("AVIF", "TIFF", "HEIC"):
        (exif := Image.Exif())[274] = 6
        lying = IMAGE.transpose(Image.Transpose.ROTATE_90)
        options = {"quality": 95} if format == "AVIF" else {}
        data = (
            as_heic(lying, exif=exif.tobytes())
            if format == "HEIC"
            else saved(lying, format, exif=exif, **options)
        )
        assert_looks_like(data, IMAGE)
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("mode", ["1", "CMYK", "I;16B", "F", "P"])
def test_the_kinds_of_tiff_that_scanners_write(mode):
    grey = IMAGE.convert("L").point(lambda value: 255 * (value > 200) if mode == "1" else value)
    deep = {"I;16B": (np.array(grey, np.uint16) * 257).astype(">u2"), "F": np.array(grey, np.float32) / 255}
    image = Image.fromarray(deep[mode]) if mode in deep else grey.convert(mode)
    assert_looks_like(saved(image, "TIFF", compression="group4" if mode == "1" else "tiff_lzw"), grey)


def test_deep_grey_is_scaled_by_its_own_range():
    def white_of(image):
        return in_eight_bits(image).getpixel((0, 0))

    def tiff(value, tags):
        image = Image.open(io.BytesIO(saved(Image.new("I;16", (2, 2), value), "TIFF")))
        image.load()
        image.tag_v2.update(tags)
        return image

    assert white_of(tiff(0, {262: 0})) == white_of(tiff(4095, {258: (12,)})) == 255
    assert white_of(tiff(200, {})) == 1
    assert white_of(Image.new("I", (2, 2), 204)) == white_of(Image.new("F", (2, 2), 0.8)) == 204


def test_without_its_plug_in_a_heic_photo_is_named(monkeypatch):
    data = as_heic(IMAGE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InvalidRequestError, match=r"HEIC.*pip install pillow-heif"):
        seen(data)
