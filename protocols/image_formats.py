"""The formats of image files, known by how they begin.

Those that cameras, phones, scanners and browsers write are read. Pillow knows more, but for those it runs another
program, decodes before the size can be checked, or decodes in Python for minutes.
"""

import re

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1.{4,40}avi[fs])",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{13}\0\0\0",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PNM": rb"P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s",
    "PFM": rb"P[fF]\s+\d+\s+\d+\s",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
    "PDF": rb"%PDF-",
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?:<[?!].*)?<svg",
    "EPS": rb"%!PS|\xc5\xd0\xd3\xc6",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "Photoshop": rb"8BPS",
    "ICO": rb"\0\0[\x01\x02]\0[^\0]\0",
    "ICNS": rb"icns\0",
    "QOI": rb"qoif\0",
    "DDS": rb"DDS \x7c",
    "PCX": rb"\x0a[\x00\x02-\x05]\x01[\x01\x02\x04\x08]",
    "Windows metafile": rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "DICOM": rb".{128}DICM",
    "camera raw": rb"....ftypcrx |FUJIFILMCCD|IIRO|IIU\0",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3",
}
_HEAD_BYTES = 512

READABLE = {
    "JPEG": "JPEG",
    "PNG": "PNG",
    "WebP": "WEBP",
    "GIF": "GIF",
    "AVIF": "AVIF",
    "HEIC": "HEIF",
    "TIFF": "TIFF",
    "BMP": "BMP",
    "JPEG 2000": "JPEG2000",
    "PNM": "PPM",
}
"""With Pillow's name for each."""


def format_of(data: bytes) -> str | None:
    head = data[:_HEAD_BYTES]
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


def readable_format(data: bytes) -> str:
    """Raises `ValueError`, with words to follow "it"."""
    if (name := format_of(data)) in READABLE:
        return str(name)
    found = f"is in the {name} format, which is not read" if name else "is in no known format"
    raise ValueError(f"{found}. The formats are {', '.join(READABLE)}")
