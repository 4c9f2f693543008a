"""Write images as a PNG and videos as an MP4. Several are laid out in a grid."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from surestep.errors import SurestepError


def write_images(images: Sequence[Image.Image], path: Path) -> None:
    with _writing(path):
        _grid(images).save(path, "PNG")


def write_video(videos: Sequence[Sequence[Image.Image]], path: Path, fps: int) -> None:
    import av

    frames = [_grid(tiles) for tiles in zip(*videos, strict=True)]
    with _writing(path), path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "17"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _grid(images: Sequence[Image.Image]) -> Image.Image:
    width, height = images[0].size
    columns = math.ceil(math.sqrt(len(images)))
    grid = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width, index // columns * height))
    return grid


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SurestepError(f"cannot write {path}: {error.strerror or error}") from error
