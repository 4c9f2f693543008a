"""Encode images and videos, with their settings in the metadata. Any thread may call these."""

import io
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image, PngImagePlugin

from surestep.errors import SurestepError
from surestep.generation.paths import IMAGE_FORMATS, Output
from surestep.generation.result import Audio, Result
from surestep.utils.files import replacing

_DEFAULT_QUALITY = 95
# A JPEG has 64 KiB for all of its EXIF.
_MAX_EXIF_LENGTH, _MAX_EXIF_VALUE_LENGTH = 60_000, 2_000
# The number that FFmpeg and H.264 give to BT.709's matrix, primaries and transfer, and to limited range.
_BT709 = _LIMITED_RANGE = 1


def encode_image(
    image: Image.Image,
    format: str = "png",
    quality: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> bytes:
    """`format` is png, jpeg or webp. `quality`, from 0 to 100, is for the last two."""
    options: dict[str, Any] = {}
    if format == "png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        if settings:
            options["pnginfo"].add_text("surestep", json.dumps(settings))
    else:
        options["quality"] = _DEFAULT_QUALITY if quality is None else quality
        if settings:
            options["exif"] = _exif_of(settings)
    if format == "jpeg":
        image, options["subsampling"] = image.convert("RGB"), "4:4:4"
    buffer = io.BytesIO()
    try:
        image.save(buffer, format, **options)
    except (OSError, ValueError) as error:
        raise SurestepError(
            f"cannot encode {image.width}x{image.height} pixels as {format}: {error}"
        ) from error
    return buffer.getvalue()


def _exif_of(settings: Mapping[str, Any]) -> bytes:
    if len(json.dumps(settings)) > _MAX_EXIF_LENGTH:
        settings = {
            name: it for name, it in settings.items() if len(json.dumps(it)) <= _MAX_EXIF_VALUE_LENGTH
        }
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = "surestep"
    exif[ExifTags.Base.ImageDescription] = json.dumps(settings)
    return exif.tobytes()


def write_video(
    frames: Sequence[Image.Image],
    path: Path,
    fps: float,
    audio: Audio | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """As H.264 in an MP4, atomically."""
    with _replacing(path) as partial, partial.open("wb") as file:
        _encode_video(frames, file, fps, audio, settings)


def _encode_video(
    frames: Sequence[Image.Image], file: IO[bytes], fps: float, audio: Audio | None, settings: Any
) -> None:
    import av

    with av.open(file, "w", format="mp4") as container:
        if settings:
            container.metadata["comment"] = json.dumps(settings)
        rate = Fraction(fps).limit_denominator(1001)
        stream: Any = container.add_stream("libx264", rate=rate, options={"crf": "17"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        # Every stream must exist before the first packet.
        packets = [] if audio is None else _encode_audio(container, audio)
        for image in frames:
            frame = av.VideoFrame.from_image(image)
            container.mux(
                stream.encode(
                    frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
                )
            )
        container.mux([*stream.encode(), *packets])


def _encode_audio(container: Any, audio: Audio) -> list[Any]:
    import av

    layout = "mono" if len(audio.samples) == 1 else "stereo"
    stream = container.add_stream("aac", rate=audio.rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(
        audio.samples.clip(-1, 1).copy(order="C"), format="fltp", layout=layout
    )
    frame.sample_rate, frame.pts = audio.rate, 0
    return [*stream.encode(frame), *stream.encode()]


def write_result(result: Result, path: Path, output: Output) -> list[Path]:
    """In the format of the suffix. Returns the files."""
    quality = output.quality
    if not output.separate:
        frames = [_grid(tiles) for tiles in zip(*result.clips, strict=True)]
        _write_clip(frames, path, result, 0, quality, result.settings)
        return [path]
    paths = output.paths(path, len(result.clips))
    # The first file comes last, so that it shows that all are there.
    for index in reversed(range(len(paths))):
        _write_clip(
            result.clips[index], paths[index], result, index, quality, result.settings | {"index": index}
        )
    return paths


def _write_clip(
    frames: list[Image.Image], path: Path, result: Result, index: int, quality: int | None, settings: Any
) -> None:
    if result.fps is not None:
        write_video(frames, path, result.fps, result.audio[index] if result.audio else None, settings)
        return
    content = encode_image(frames[0], IMAGE_FORMATS[path.suffix.lower()], quality, settings)
    with _replacing(path) as partial:
        partial.write_bytes(content)


def _replacing(path: Path) -> AbstractContextManager[Path]:
    """A link stays a link."""
    return replacing(Path(os.path.realpath(path)) if path.is_symlink() else path, is_shared=True)


def _grid(images: Sequence[Image.Image]) -> Image.Image:
    if len(images) == 1:
        return images[0]
    width, height = images[0].size
    columns = math.ceil(math.sqrt(len(images)))
    grid = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width, index // columns * height))
    return grid
