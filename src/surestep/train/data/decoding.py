"""Decode one square clip from a file. Headers are not trusted, and only the crop is ever converted to RGB."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from surestep.train.config.settings import ClipSettings
from surestep.train.data.entries import Entry
from surestep.utils.files import open_image
from surestep.utils.versions import release_of

_LONGEST_RANDOM_STRIDE = 8
# Before PyAV 19, which has no such option, a title that is not UTF-8 would make a file unreadable.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if release_of(av.__version__) < (19, 0) else {}
# Transfer characteristics and a color matrix, by their numbers in ITU-T H.273.
_HDR_TRANSFERS = {16: "HDR10 (PQ)", 18: "HLG"}
_BT709, _UNSPECIFIED = 1, 2


class DecodedClip(NamedTuple):
    frames: np.ndarray  # uint8, [frames, side, side, 3]
    is_stretched: bool
    is_enlarged: bool


class _RandomCrop:
    """All that is random about a clip, drawn before anything is known of the file."""

    def __init__(self, settings: ClipSettings, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._start, fraction, *corner = random.random(4)
        self._fraction = settings.min_crop_f + fraction * (settings.max_crop_f - settings.min_crop_f)
        self._corner = corner if settings.random_crop else (0.5, 0.5)
        interval, self._length = settings.slice_interval, settings.video_len
        self._stride = random.integers(_LONGEST_RANDOM_STRIDE) + 1 if interval == "rand" else int(interval)

    def frames(self, total: int) -> list[int]:
        span = min(total, (self._length - 1) * self._stride + 1)
        start = int(self._start * (total - span + 1))
        return [int(start + at * (span - 1) // max(1, self._length - 1)) for at in range(self._length)]

    def box(self, width: int, height: int, pixel_aspect: float = 1.0) -> tuple[int, int, int, int]:
        """Left, top, width and height of what is shown as a square."""
        side = min(width * pixel_aspect, height) * self._fraction
        across, down = max(1, min(width, int(side / pixel_aspect))), max(1, int(side))
        return (
            int(self._corner[0] * (width - across + 1)),
            int(self._corner[1] * (height - down + 1)),
            across,
            down,
        )


def decode_clip(entry: Entry, settings: ClipSettings, seed: int) -> DecodedClip:
    crop = _RandomCrop(settings, seed)
    if entry.is_video:
        return _decode_video(entry.path, crop, settings.video_size)
    image = open_image(entry.path)
    left, top, across, down = crop.box(*image.size)
    filtering = Image.Resampling.BOX if down >= settings.size else Image.Resampling.BILINEAR
    square = image.resize((settings.size,) * 2, filtering, (left, top, left + across, top + down))
    return DecodedClip(np.asarray(square)[None], False, min(image.size) < settings.size)


def _decode_video(path: str, crop: _RandomCrop, side: int) -> DecodedClip:
    """Packets say where frames lie without being decoded. If they lie, the frames are counted instead."""
    with _opened(path) as (container, stream):
        times = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        if times and None not in times and len(set(times)) == len(times):
            times.sort()
            wanted = [times[at] for at in crop.frames(len(times))]
            if decoded := _gather(_from_time(container, stream, wanted[0]), wanted, stream, crop, side):
                return decoded
    with _opened(path) as (container, stream):
        total = sum(1 for _ in container.decode(stream))
    with _opened(path) as (container, stream):
        if total and (
            decoded := _gather(enumerate(container.decode(stream)), crop.frames(total), stream, crop, side)
        ):
            return decoded
    raise ValueError("it has no frame")


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    # Opened here, or FFmpeg would take a name with a colon in it for an address.
    with open(path, "rb") as file, av.open(file, "r", **_LENIENT) as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        stream.codec_context.thread_count = 2  # The workers are the wider parallelism.
        yield container, stream


def _from_time(container: Any, stream: Any, time: int) -> Iterator[tuple[int, Any]]:
    try:
        container.seek(time, stream=stream)
        yield from ((frame.pts, frame) for frame in container.decode(stream) if frame.pts is not None)
    except av.FFmpegError:  # Some formats cannot be entered midway. Counting tells those from corrupt files.
        return


def _gather(
    frames: Iterable[tuple[int, Any]], wanted: list[int], stream: Any, crop: _RandomCrop, side: int
) -> DecodedClip | None:
    """The frames whose keys are `wanted`, in ascending order, or `None` if they do not come so."""
    found: dict[int, np.ndarray] = {}
    cropper, previous = None, None
    for key, frame in frames:
        if previous is not None and key < previous:  # AVI's times are in the order of decoding.
            return None
        previous = key
        if key in wanted:
            cropper = cropper or _Cropper(frame, stream, crop, side)
            found[key] = cropper.crop(frame)
        if key >= wanted[-1]:
            break
    if cropper is None or len(found) < len(set(wanted)):
        return None
    # A square at a random place is one after any turn or flip too, so that comes last, when it is small.
    clip = _as_displayed(np.stack([found[key] for key in wanted]), cropper.display_matrix)
    return DecodedClip(clip, len(found) < len(wanted), cropper.is_enlarging)


def _as_displayed(clip: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """To the nearest quarter turn. A pixel at (x, y) is displayed at (x, y) @ `matrix`."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        clip, matrix = clip.swapaxes(1, 2), matrix[::-1]
    return clip[:, :: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]


def _display_matrix(frame: Any) -> np.ndarray:
    """`frame.rotation` would mistake a mirror for half a turn."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if stored is None else np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]


def _color_matrix(frame: Any) -> int:
    """Players take untagged video to be BT.709 if it is larger than SD. FFmpeg takes it all to be BT.601."""
    short, long = sorted((frame.width, frame.height))
    is_hd = long >= 1280 or short > 576
    return _BT709 if is_hd and frame.colorspace == _UNSPECIFIED else int(frame.colorspace)


class _Cropper:
    def __init__(self, first: Any, stream: Any, crop: _RandomCrop, side: int) -> None:
        if hdr := _HDR_TRANSFERS.get(stream.codec_context.color_trc):
            raise ValueError(f"it is {hdr} video; tone-map it to SDR first")
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self.display_matrix, self._color_matrix = _display_matrix(first), _color_matrix(first)
        self.is_enlarging = min(first.width * pixel_aspect, first.height) < side
        self._form: dict[str, Any] = {
            "width": first.width,
            "height": first.height,
            "format": first.format.name,
        }
        left, top, across, down = crop.box(first.width, first.height, pixel_aspect)
        self._graph = graph = av.filter.Graph()
        if hasattr(graph, "threads"):  # Older releases of PyAV leave it to FFmpeg.
            graph.threads = 1
        graph.link_nodes(
            graph.add(
                "buffer",
                video_size=f"{first.width}x{first.height}",
                pix_fmt=first.format.name,
                time_base="1/1",
                colorspace=str(self._color_matrix),
                range=str(int(first.color_range)),
            ),
            graph.add("crop", f"{across}:{down}:{left}:{top}:exact=1"),
            graph.add("scale", f"{side}:{side}:flags=area+accurate_rnd+full_chroma_int"),
            graph.add("format", "rgb24"),
            graph.add("buffersink"),
        ).configure()

    def crop(self, frame: Any) -> np.ndarray:
        frame = frame.reformat(**self._form)  # A stream may change its size midway.
        if frame.colorspace == _UNSPECIFIED:
            frame.colorspace = self._color_matrix
        self._graph.vpush(frame)
        return self._graph.vpull().to_ndarray()
