"""Small video files whose contents say where and when each pixel is."""

from fractions import Fraction

import av
import numpy as np


def drifting(frames=24, width=64, height=48, phase=0.0):
    """Smooth colours in motion, which a tiny VAE can learn."""
    t, y, x = np.meshgrid(np.arange(frames), np.arange(height), np.arange(width), indexing="ij")
    waves = [
        np.sin(x / 9 + t / 5 + phase),
        np.sin(y / 7 - t / 6 + 2 * phase),
        np.sin((x + y) / 13 + 3 * phase),
    ]
    return (127 + 100 * np.stack(waves, -1)).astype(np.uint8)


def numbered(frames=24, width=64, height=48):
    """Red is eight times the frame's number. Green rises from left to right, and blue from top to bottom."""
    axes = (8 * np.arange(frames), np.linspace(0, 255, height), np.linspace(0, 255, width))
    t, y, x = np.meshgrid(*axes, indexing="ij")
    return np.stack([t, x, y], -1).astype(np.uint8)


def write_video(
    path, frames, codec="libx264", times=None, rotation=0, is_mirrored=False, pixel_aspect=1, **options
):
    """`times` are in hundredths of a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w", options=options) as container:
        settings = {"crf": "8", "g": "6"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=25, options=settings)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 100)
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = index if times is None else times[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
