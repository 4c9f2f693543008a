"""Files as people have them become the clips that were meant."""

import json
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image
from tiny_videos import numbered, write_video

from surestep.errors import SurestepError
from surestep.train.config.settings import ClipSettings
from surestep.train.data.decoding import decode_clip
from surestep.train.data.entries import Entry, find_entries
from surestep.train.data.schedule import Schedule

WHOLE = {"video_size": 16, "size": 16, "video_len": 5, "min_crop_f": 1.0, "random_crop": False}
GREEN = (30, 200, 40)
# Red's and blue's shares of the luma.
BT601, BT709 = (0.299, 0.114), (0.2126, 0.0722)


def cut(path, seed=0, is_video=True, **changes):
    return decode_clip(Entry(str(path), is_video), ClipSettings("", **WHOLE | changes), seed)


def numbers(clip):
    return np.rint(clip.frames[..., 0].mean((1, 2)) / 8).astype(int).tolist()


def spans(clip):
    """How far green rises from left to right and blue from top to bottom, relative to the source's sides."""
    frame = clip.frames[0].astype(float) * 16 / 15 / 255
    return (frame[:, -1, 1] - frame[:, 0, 1]).mean(), (frame[-1, :, 2] - frame[0, :, 2]).mean()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("视频 a:b.mp4", {}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.h264", {}),
        ("a.avi", {}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("variable rate.mp4", {"times": [at * at + at for at in range(24)]}),
    ],
)
def test_frames_are_consecutive_and_start_anywhere(name, settings, tmp_path):
    path = write_video(tmp_path / name, numbered(), **settings)
    clips = [numbers(cut(path, seed, video_len=21)) for seed in range(16)]
    assert all(clip == list(range(clip[0], clip[0] + 21)) for clip in clips)
    assert {clip[0] for clip in clips} == {0, 1, 2, 3}
    assert any(numbers(cut(path, seed))[0] > 12 for seed in range(8))


def test_strides_are_fixed_or_random(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered())
    assert set(np.diff(numbers(cut(path, slice_interval="3")))) == {3}
    strides = {np.diff(numbers(cut(path, seed, slice_interval="rand", video_len=2)))[0] for seed in range(48)}
    assert strides == set(range(1, 9))


def test_tags_need_not_be_utf_8(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered())
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "视频处理程序".encode("gbk")))
    assert b"VideoHandler" not in path.read_bytes() and set(np.diff(numbers(cut(path)))) == {1}


def test_a_short_clip_repeats_frames_and_says_so(tmp_path):
    clip = cut(write_video(tmp_path / "a.mp4", numbered(frames=3)))
    assert numbers(clip) == [0, 0, 1, 1, 2] and clip.is_stretched


def test_a_header_that_claims_more_frames_is_not_believed(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(), movflags="faststart")
    with av.open(path) as container:
        end = [packet.pos for packet in container.demux(video=0)][12]
    path.write_bytes(path.read_bytes()[:end])
    with av.open(path) as container:
        assert container.streams.video[0].frames == 24
    assert max(max(numbers(cut(path, seed))) for seed in range(24)) == 11


@pytest.mark.parametrize(
    ("size", "pixel_aspect", "expected"),
    [((64, 48), 1, (0.75, 1)), ((32, 64), 1, (1, 0.5)), ((48, 48), 2, (0.5, 1))],
)
def test_the_crop_is_square_as_shown(size, pixel_aspect, expected, tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(6, *size), pixel_aspect=pixel_aspect)
    assert spans(cut(path)) == pytest.approx(expected, abs=0.05)


def test_one_random_crop_serves_the_whole_clip(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered())
    clips = [cut(path, seed, min_crop_f=0.25, random_crop=True) for seed in range(12)]
    assert all(np.ptp(clip.frames[..., 1:].mean((1, 2)), axis=0).max() < 3 for clip in clips)
    heights, centres = [spans(clip)[1] for clip in clips], [clip.frames[..., 1].mean() for clip in clips]
    assert 0.2 < min(heights) < 0.5 and 0.8 < max(heights) < 1.05 and np.ptp(centres) > 40


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", [0, 1, 2, 3])
def test_a_rotated_or_mirrored_clip_is_as_shown(turns, is_mirrored, tmp_path):
    stored = np.rot90(numbered(6)[:, :, :: -1 if is_mirrored else 1], -turns, (1, 2))
    # Anticlockwise, and then mirrored.
    path = write_video(tmp_path / "a.mp4", stored, rotation=90 * turns, is_mirrored=is_mirrored)
    assert spans(cut(path)) == pytest.approx((0.75, 1), abs=0.05)


def write_yuv(path, width, height, luma_weights, **tags):
    """One green frame."""
    red, blue = luma_weights
    r, g, b = np.array(GREEN) / 255
    y = red * r + (1 - red - blue) * g + blue * b
    planes = 16 + 219 * y, 128 + 112 * (b - y) / (1 - blue), 128 + 112 * (r - y) / (1 - red)
    pixels = np.rint(planes).astype(np.uint8).repeat(width * height).reshape(3, height, width)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"qp": "0", "preset": "ultrafast", **tags})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv444p"
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv444p")), *stream.encode()])
    return path


@pytest.mark.parametrize(
    ("size", "weights", "tags"),
    [
        ((1280, 720), BT709, {}),
        ((720, 1280), BT709, {}),
        ((1280, 536), BT709, {}),
        ((720, 576), BT601, {}),
        ((1280, 720), BT601, {"colorspace": "smpte170m"}),
        ((64, 48), BT709, {"colorspace": "bt709"}),
    ],
)
def test_colors_follow_the_tag_or_else_the_size(size, weights, tags, tmp_path):
    clip = cut(write_yuv(tmp_path / "a.mp4", *size, weights, **tags))
    assert np.abs(clip.frames - np.array(GREEN)).max() <= 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(("transfer", "name"), [("smpte2084", "HDR10"), ("arib-std-b67", "HLG")])
def test_hdr_is_refused_by_name(transfer, name, suffix, tmp_path):
    with pytest.raises(ValueError, match=f"it is {name}.* tone-map it"):
        cut(write_yuv(tmp_path / f"a.{suffix}", 64, 48, BT709, color_trc=transfer))


def test_a_folders_links_are_followed_once_and_the_rest_is_named(tmp_path):
    for name in ("clips/a.mp4", "clips/a.txt", "clips/._a.mp4", "other/b.mp4", "other/more/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for name, target in {"linked": "other", "loop": "clips", "unmounted": "nowhere"}.items():
        (tmp_path / "clips" / name).symlink_to(tmp_path / target)
    said = []
    entries, _ = find_entries(ClipSettings(str(tmp_path / "clips")), None, said.append)
    assert [entry.path for entry in entries] == [
        str(tmp_path / "clips" / name) for name in ("a.mp4", "linked/b.mp4", "linked/more/c.png")
    ]
    assert len(said) == 4 and all(
        f"{name}'" in "".join(said) for name in ("._a.mp4", "a.txt", "loop", "unmounted")
    )


def test_an_image_is_an_upright_clip_of_one_frame(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(numbered()[0])).save(tmp_path / "a.jpg", exif=exif, quality=95)
    clip = cut(tmp_path / "a.jpg", is_video=False)
    assert clip.frames.shape == (1, 16, 16, 3) and spans(clip) == pytest.approx((0.75, 1), abs=0.05)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_may_have_a_bom_crlf_and_no_types(encoding, tmp_path):
    records = [{"file_path": "猫.mp4"}, {"file_path": "b.JPG"}, {"file_path": "c", "type": "image"}]
    for record in records:
        (tmp_path / record["file_path"]).touch()
    (tmp_path / "a.json").write_text(
        json.dumps(records, indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    settings = ClipSettings(str(tmp_path / "a.json"), data_root=str(tmp_path))
    entries, validation = find_entries(settings, settings)
    assert [entry.is_video for entry in entries] == [True, False, False] and validation == entries


@pytest.mark.parametrize(
    ("text", "saying"),
    [("[]", "must hold a list"), ("{", "not JSON"), ('[{"path": "a"}]', "entry 1 .* no file_path")],
)
def test_a_bad_list_is_refused(text, saying, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(SurestepError, match=saying):
        find_entries(ClipSettings(str(tmp_path / "a.json")), None)


def test_an_epoch_has_every_file_in_batches_of_videos_or_images_and_resumes_anywhere():
    entries = [Entry(str(number), number < 7) for number in range(10)]
    schedule = Schedule(entries, batch_size=2, seed=1, limit=None)
    batches = list(islice(schedule.batches_from(0), 18))
    firsts = [[sample.candidates[0] for sample in batch] for batch in batches]
    assert schedule.batches_per_epoch == 6 and firsts[:6] != firsts[6:12]
    assert all(
        {entry for batch in firsts[at : at + 6] for entry in batch} == set(entries) for at in (0, 6, 12)
    )
    assert all(first.is_video == second.is_video for first, second in firsts)
    assert len({sample.seed for batch in batches for sample in batch}) == 36
    assert all(list(islice(schedule.batches_from(at), 18 - at)) == batches[at:] for at in range(18))
