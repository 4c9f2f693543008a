"""Images as people have them come in, and images and videos go out."""

import errno
import io
import json
import os
import struct

import diffusers
import numpy as np
import pytest
import torch
from models.test_ltx2 import pipeline as ltx2_pipeline
from PIL import ExifTags, Image, ImageCms
from seeding import noise, seeded
from tiny_case import ltx2_class

from surestep import SurestepError
from surestep.generation import writing
from surestep.generation.checkpoints import Checkpoint
from surestep.generation.paths import Output
from surestep.generation.result import Audio, Result
from surestep.utils.files import open_image

# The XYZ of Display P3's primaries under D50. Its transfer function is sRGB's.
P3 = {b"rXYZ": (0.5151, 0.2412, -0.0011), b"gXYZ": (0.292, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
SMALL = ("--prompt", "un café\x1b[2J", "--steps", 1, "--size", "16x16", "--device", "cpu")


def display_p3():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in P3.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)


def reopened(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return np.asarray(open_image(file)).astype(int)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_display_p3_becomes_srgb(mode):
    red = Image.new("RGB", (2, 2), (234, 51, 35))  # sRGB's red, in Display P3.
    image = red.quantize() if mode == "P" else red.convert(mode)
    assert np.abs(reopened(image, "png", icc_profile=display_p3()) - (255, 0, 0)).max() <= 3
    assert (reopened(image, "png", icc_profile=b"damaged") == (234, 51, 35)).all()


@pytest.mark.parametrize(
    ("values", "dtype", "format"),
    [
        ([0, 0.5, 1], "f4", "tiff"),
        ([0, 32896, 65535], "i4", "tiff"),
        ([0, 32896, 65535], "u2", "ppm"),
        ([0, 32896, 65535], "u2", "png"),
    ],
)
def test_deep_images_are_scaled(values, dtype, format):
    assert reopened(Image.fromarray(np.array([values], dtype)), format)[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(("value", "dtype"), [(7.5, "f4"), (np.nan, "f4"), (2**20, "i4"), (-1, "i4")])
def test_values_with_no_known_white_are_refused(value, dtype):
    with pytest.raises(SurestepError, match="cannot read the image: its values run from"):
        reopened(Image.fromarray(np.array([[0, value]], dtype)), "tiff")


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
def test_damaged_exif_costs_at_most_the_rotation(format):
    # The orientation, and then a resolution that is stored as text.
    tags = struct.pack(">HHHIHH", 2, 0x112, 3, 1, 6, 0) + struct.pack(">HHI4sI", 0x11A, 2, 4, b"abc\0", 0)
    image = Image.new("RGB", (8, 4))
    assert reopened(image, format, exif=b"Exif\0\0MM\0*\0\0\0\x08" + tags).shape == (8, 4, 3)
    assert reopened(image, format, exif=b"Exif\0\0nonsense").shape == (4, 8, 3)


def test_a_tiff_is_rotated_once():
    assert reopened(Image.new("RGB", (8, 4)), "tiff", tiffinfo={0x112: 6}).shape == (8, 4, 3)


def settings_in(file):
    image = Image.open(file)
    return json.loads(image.info.get("surestep") or image.getexif()[ExifTags.Base.ImageDescription])


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_settings_survive_each_format(format, photo):
    settings = {"prompt": '一只猫 "asleep"\n', "seed": 2**63 - 1}
    low, high = (writing.encode_image(photo, format, quality, settings) for quality in (5, None))
    assert settings_in(io.BytesIO(high)) == settings and Image.open(io.BytesIO(high)).format == format.upper()
    assert (len(low) < len(high)) == (format != "png")
    long = writing.encode_image(photo, format, settings=settings | {"prompt": "猫" * 32000})
    assert settings_in(io.BytesIO(long))["seed"] == settings["seed"]


def test_separate_files_are_the_grids_tiles(command, saved):
    argv = "generate", saved("sd"), *SMALL, "--count", 2
    assert command(*argv, "--separate", "--out", "a\x1b.png")[1] == "Wrote a\\x1b-1.png\nWrote a\\x1b-2.png\n"
    assert command(*argv)[0] == 0
    tiles = [np.asarray(Image.open(f"a\x1b-{number}.png")) for number in (1, 2)]
    assert np.array_equal(np.hstack(tiles), np.asarray(Image.open("surestep.png")))
    assert settings_in("a\x1b-2.png") == settings_in("surestep.png") | {"index": 1}
    assert settings_in("surestep.png")["prompt"] == SMALL[1]


def test_a_video_is_bt709_and_says_so(tmp_path):
    av = pytest.importorskip("av")
    writing.write_video([Image.new("RGB", (16, 16), (0, 255, 0))] * 3, tmp_path / "a.mp4", 23.976)
    with av.open(tmp_path / "a.mp4") as video:
        codec = video.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        assert float(video.streams.video[0].average_rate) == pytest.approx(23.976, abs=1e-3)
        luma = next(video.decode(video=0)).to_ndarray()[0, 0]
    assert luma == pytest.approx(16 + 219 * 0.7152, abs=1.5)  # In BT.601 it is 145.


def test_sound_keeps_its_pitch_and_its_channel(photo, tmp_path):
    av = pytest.importorskip("av")
    tone = np.sin(2 * np.pi * 440 * np.arange(24000) / 24000).astype(np.float32) / 2
    audio = Audio(np.stack([tone, 0 * tone]), 24000)
    writing.write_video([photo] * 8, tmp_path / "a.mp4", 8, audio, {"prompt": "猫"})
    with av.open(tmp_path / "a.mp4") as video:
        assert json.loads(video.metadata["comment"]) == {"prompt": "猫"}
        left, right = np.hstack([frame.to_ndarray() for frame in video.decode(audio=0)])[:, :24000]
    assert np.abs(left - tone).mean() < 0.02 and np.abs(right).max() < 0.02


@pytest.mark.diffusers("0.43")
@pytest.mark.parametrize(("options", "fps"), [((), 24), (("--fps", 12), 12)])
def test_ltx2_gets_its_frame_rate_and_its_sound(options, fps, command, weightless, monkeypatch):
    av = pytest.importorskip("av")
    pipe = ltx2_pipeline(diffusers.LTX2Pipeline, "ltx2.3", "cpu")
    layers = {"upsample_kernel_sizes": [4], "upsample_factors": [2], "resnet_kernel_sizes": [3]}
    pipe.vocoder = seeded(
        ltx2_class("LTX2Vocoder"), in_channels=16, hidden_channels=8, resnet_dilations=[[1]], **layers
    )
    pipe.encode_prompt = lambda **_: (noise(1, 6, 48), torch.ones(1, 6, dtype=torch.int64)) * 2
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pipe)
    argv = [*SMALL, "--size", "32x32", "--frames", 3, "--set", "stg_scale=0"]
    status, _, errors = command("generate", weightless("LTX2Pipeline").setup.model, *argv, *options)
    assert status == 0, errors
    with av.open("surestep.mp4") as video:
        assert (video.streams.video[0].average_rate, video.streams.audio[0].rate) == (fps, 24000)
        assert any(frame.to_ndarray().any() for frame in video.decode(audio=0))


@pytest.mark.parametrize("suffix", [".png", ".mp4"])
def test_a_failed_write_keeps_the_earlier_file(suffix, photo, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    result = Result([[photo]], 8 if suffix == ".mp4" else None)
    (real := tmp_path / f"real{suffix}").write_bytes(b"earlier")
    real.chmod(0o600)
    (link := tmp_path / f"link{suffix}").symlink_to(real)
    with monkeypatch.context() as patch, pytest.raises(SurestepError, match="No space left"):
        patch.setattr(os, "fsync", fail)
        writing.write_result(result, link, Output())
    assert real.read_bytes() == b"earlier" and len(list(tmp_path.iterdir())) == 2
    writing.write_result(result, link, Output())
    assert link.is_symlink() and real.read_bytes() != b"earlier" and real.stat().st_mode & 0o777 == 0o600
