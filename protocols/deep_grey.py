"""Grey of more than eight bits, as scanners write it. A caller's Pillow image and a file have to give the same
pixels."""

from typing import cast

from PIL import ExifTags, Image, ImageOps

_WHITE_IS_ZERO = 0


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deeper grey down. A plain conversion clips it, which leaves nearly all of it white."""
    if image.mode[0] not in "IF":
        return image
    tags, grey = getattr(image, "tag_v2", {}), image.convert("F" if image.mode == "F" else "I")
    if image.mode.startswith("I;16") or image.format == "PPM":
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        # These modes have no range of their own.
        brightest = cast("float", grey.getextrema()[1])
        white = next((each for each in (1, 255, 65535) if brightest <= each), 2**31 - 1)
    grey = grey.point(lambda value: value * (255 / white) + 0.5).convert("L")
    return (
        ImageOps.invert(grey) if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO else grey
    )
