"""Bring an image of any depth and colour space to 8-bit sRGB."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms

from surestep.errors import SurestepError


def to_srgb(image: Image.Image) -> Image.Image:
    """As RGB, or as RGBA if it has transparency, with no metadata."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        is_grey, image = image.mode.startswith("L"), image.convert("RGBA")
        alpha, image = image.getchannel("A"), image.convert("L" if is_grey else "RGB")
    if image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    if profile:
        # Viewers too ignore a profile that is damaged, or is for another mode.
        with suppress(OSError, ImageCms.PyCMSError):
            image = _convert(image, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    result = Image.new("RGB", image.size)
    result.paste(image)
    if alpha is not None:
        result.putalpha(alpha)
    return result


def _convert(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    if ImageCms.getProfileDescription(profile).startswith("sRGB IEC61966"):  # Converting would only round.
        return image
    return (
        ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    )


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns most of these white or black."""
    values = np.asarray(image)
    least, most = values.min(), values.max()
    if image.mode == "F":
        white = 1
    else:  # Pillow also gives mode I to 16-bit files of some formats.
        white = 255 if image.mode == "I" and image.format not in ("PNG", "PPM") and most <= 255 else 65535
    if not 0 <= least <= most <= white:
        raise SurestepError(
            f"its values run from {least:g} to {most:g}, not 0 to {white}; save it with 8 or 16 bits"
        )
    return Image.fromarray(
        (values >> 8 if white == 65535 else np.rint(values * (255 / white))).astype(np.uint8)
    )
