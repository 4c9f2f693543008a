"""The images that clients send. They come as files or `data:` URLs, and are never fetched."""

import base64
import io
from typing import Any

from PIL import Image

from surestep.errors import SurestepError
from surestep.server.errors import bad_request
from surestep.utils.files import open_image, open_mask

# Over all images of a request. A small file can hold a huge image.
MAX_PIXELS = 64_000_000
# Pillow has rarely used parsers too, and runs Ghostscript for some files.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def contents_of(body: dict[str, Any], name: str, many: bool = False) -> list[bytes]:
    value = body.get(name)
    values = [] if value is None else value if isinstance(value, list) else [value]
    if len(values) > 1 and not many:
        raise bad_request(f"{name} takes one image, not {len(values)}", name)
    return [_content_of(each, name) for each in values]


def _content_of(value: Any, name: str) -> bytes:
    if isinstance(value, dict):
        value = value.get("image_url")
    if isinstance(value, bytes):
        return value
    header, _, encoded = value.partition(",") if isinstance(value, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        problem = (
            f"{name} must be an uploaded file or a base64 data: URL; the server opens no path or address"
        )
        raise bad_request(problem, name)
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise bad_request(f"the data: URL of {name} is not valid base64", name) from error


class Decoder:
    """For the images of one request."""

    def __init__(self) -> None:
        self._pixels = 0

    def decode(self, content: bytes, name: str) -> Image.Image:
        too_large = bad_request(
            f"{name} is too large: a request's images may have {MAX_PIXELS:,} pixels in all", name
        )
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise too_large from error
        except Exception as error:  # Pillow's parsers have no base error in common.
            raise bad_request(f"{name} is damaged, or is none of {', '.join(_FORMATS)}", name) from error
        self._pixels += image.width * image.height
        if self._pixels > MAX_PIXELS:
            raise too_large
        try:
            return (open_mask if name == "mask" else open_image)(image, name)
        except SurestepError as error:
            raise bad_request(str(error), name) from error
