import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops import clips, op
from surestep.utils.metrics import distance


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 2, 3), (2, 3, 5, 7, 96), (1, 1, 3, 7, 384), (1, 1, 2, 3, 160), (1, 1, 2, 3, 1024)]
)
def test_pixel_norm(shape, silu, backend, draw, assert_close, launches, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    x, (gamma, bias) = draw(*shape, scale=300), draw(2, shape[4])  # Squares past fp16's range.
    x[0, 0, 0, 0] = -bias  # A pixel of no length.
    out = torch.full_like(x, torch.nan)
    ops.pixel_norm(x, bias, gamma, 3.0, silu, out)
    expected = F.normalize(x.double() + bias, dim=4) * 3 * gamma
    assert_close(out, F.silu(expected) if silu else expected)
    assert launches == ["pixel_norm"] * (backend == "triton")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_group_norm_as_an_affine(backend, draw, launches, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    x, (gamma, beta, bias) = draw(2, 3, 5, 7, 24, mean=3), draw(3, 24)
    scale, shift = ops.group_affine(ops.FeatureMap(x.flatten(0, 1)), gamma, beta, 3, 1e-6, bias, frames=3)
    expected = F.group_norm((x.double() + bias).movedim(4, 1), 3, gamma.double(), beta.double(), 1e-6)
    assert (
        distance(x * scale[:, None, None, None] + shift[:, None, None, None], expected.movedim(1, 4)) < 1e-5
    )
    assert ("merge_moments" in launches) == (backend == "triton")


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("most_frames", [0, 5, 6, 99])
def test_a_clip_too_large_for_cudnn_is_convolved_in_runs(
    most_frames, stride, draw, assert_close, monkeypatch
):
    x, weight = draw(2, 9, 4, 5, 8), draw(8, 8, 3, 3, 3, scale=0.1)
    monkeypatch.setattr(clips, "_MAX_ELEMENTS", most_frames * x[:, 0].numel())
    expected = F.conv3d(x.double().movedim(4, 1), weight.double(), None, (stride, 1, 1), (0, 1, 1))
    assert_close(ops.conv_over_clip(x, weight, stride=(stride, 1, 1)).values, expected.movedim(1, 4))


@pytest.mark.parametrize(
    ("shape", "taps", "channels"),
    [((2, 4, 3, 17, 32), 3, 96), ((1, 3, 2, 2, 64), 3, 128), ((2, 1, 1, 1, 96), 1, 96)],
)
def test_our_convolution_of_a_clip(shape, taps, channels, draw, assert_close, launches, own):
    x, weight, bias = draw(*shape), draw(channels, shape[4], taps, 3, 3, scale=0.05), draw(channels)
    residual = draw(shape[0], shape[1] - taps + 1, *shape[2:4], channels)
    expected = F.conv3d(x.double().movedim(4, 1), weight.double(), bias.double(), padding=(0, 1, 1))
    expected = expected.movedim(1, 4) + residual
    values, moments = ops.conv_over_clip(x, weight, bias, residual, takes_moments=True)
    assert_close(values, expected)
    _, variance = ops.group_statistics(moments, channels, 1, frames=residual.shape[1])
    assert distance(variance.flatten(), expected.flatten(1).var(1, correction=0)) < 5e-3
    assert own("conv") in launches or (not own("conv") and "conv" not in launches)


@pytest.mark.parametrize(
    ("shape", "is_padded", "has_terms"),
    [((2, 4, 3, 17, 32), False, True), ((1, 5, 19, 4, 96), True, True), ((1, 3, 1, 1, 32), False, False)],
)
def test_96_filters_take_frames_in_pairs(shape, is_padded, has_terms, draw, assert_close, launches, own):
    x, weight, padding = draw(*shape), draw(96, shape[4], 3, 3, 3, scale=0.05), int(not is_padded)
    expected = F.conv3d(x.double().movedim(4, 1), weight.double(), padding=(0, padding, padding)).movedim(
        1, 4
    )
    terms = (draw(96), draw(*expected.shape)) if has_terms else ()
    assert_close(ops.conv_over_clip(x, weight, *terms, is_padded=is_padded).values, sum(terms, expected))
    assert launches.count("paired_conv") == len(x) * (own("conv") == "conv")


@pytest.mark.parametrize(
    ("shape", "taps", "channels"),
    [
        ((2, 4, 3, 5, 96), 3, 3),
        ((1, 1, 23, 25, 32), 1, 2),
        ((1, 3, 2, 1, 32), 3, 1),
        ((1, 3, 2, 2, 32), 3, 4),
    ],
)
def test_thin_conv(shape, taps, channels, draw, assert_close, launches):
    x, weight, bias = (
        draw(*shape),
        draw(channels, shape[4], 3, 3, 3, scale=0.05)[:, :, -taps:],
        draw(channels),
    )
    result = ops.thin_conv(x, weight, bias)
    assert_close(
        result, F.conv3d(x.double().movedim(4, 1), weight.double(), bias.double(), padding=(0, 1, 1))
    )
    assert result.is_contiguous() and launches == ["tap_products", "tap_sums"] * (channels <= 3)


@pytest.mark.parametrize(
    ("weight", "bias", "message"),
    [
        ((3, 64, 1, 3, 3), 3, r"weight of shape \[3, 32, 1, 3, 3\]"),
        ((3, 32, 1, 1, 1), 3, r"weight of shape \[3, 32, 1, 3, 3\]"),
        ((3, 32, 3, 3, 3), 3, "at least 3 frames, got 2"),
        ((3, 32, 1, 3, 3), 2, r"bias of shape \[3\]"),
    ],
)
def test_thin_conv_refuses_what_its_kernels_would_read_past(weight, bias, message):
    with pytest.raises(ValueError, match=message):
        ops.thin_conv(torch.ones(1, 2, 4, 4, 32), torch.ones(weight), torch.ones(bias))


def test_thin_conv_passes_its_check_at_first_use(new_machine, launches):
    shapes = (1, 3, 2, 2, 32), (3, 32, 3, 3, 3), (3,)
    ops.thin_conv(*(torch.ones(shape, device=new_machine).half() for shape in shapes))
    assert launches == ["tap_products", "tap_sums"] * 2 and not op.failures


def padded_by_torch(x, padding):
    x = F.pad(x.movedim(4, 1), (0, 0, 0, 0, padding.before, padding.after), "replicate")
    return (F.pad(x, (1, 1, 1, 1, 0, 0), padding.mode) if padding.margin else x).movedim(1, 4)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("shape", "padding"),
    [
        ((2, 2, 5, 7, 96), clips.Padding(1, 1, "reflect")),
        ((1, 1, 2, 2, 3), clips.Padding(2, 0, "reflect")),
        ((2, 1, 1, 3, 1024), clips.Padding(2, 0, "replicate")),
        ((2, 3, 2, 3, 24), clips.Padding(3, 0, "zeros")),
    ],
)
def test_pad_clip(shape, padding, backend, draw, assert_close, launches, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    x, bias = draw(*shape, scale=300), draw(shape[4], scale=100)  # Squares past fp16's range.
    x[0, 0, 0, 0] = -bias  # A pixel of no length.
    gain, shift = draw(shape[0], 2, shape[4]).unbind(1)
    assert torch.equal(clips.pad_clip(x, padding), padded_by_torch(x, padding))

    expected = F.rms_norm(x.double() + bias, shape[4:], eps=1e-30) * gain[0]
    result = clips.pad_clip(x, padding, clips.Activation(0.0, bias, gain[:1]))
    assert_close(result, padded_by_torch(F.silu(expected), padding))

    expected = (
        F.rms_norm(x.double(), shape[4:], eps=1e5) * gain[:, None, None, None] + shift[:, None, None, None]
    )
    result = clips.pad_clip(x, padding, clips.Activation(1e5, None, gain, shift))
    assert_close(result, padded_by_torch(F.silu(expected), padding))
    assert launches == ["pad_clip"] * 3 * (backend == "triton")


@pytest.mark.parametrize(
    ("mode", "terms", "message"),
    [
        ("reflect", {}, "at least 2×2 pixels to reflect, got 1×4"),
        ("zeros", {"bias": torch.ones(4)}, r"bias of shape \[8\]"),
        ("zeros", {"gain": torch.ones(2, 8)}, r"gain of shape \[1, 8\] or \[3, 8\]"),
        ("zeros", {"shift": torch.ones(8)}, "shift of shape"),
    ],
)
def test_pad_clip_refuses_what_its_kernel_would_read_past(mode, terms, message):
    with pytest.raises(ValueError, match=message):
        clips.pad_clip(torch.ones(3, 2, 1, 4, 8), clips.Padding(1, 1, mode), clips.Activation(0.0, **terms))


@pytest.mark.parametrize(("channels", "most_frames"), [(136, 3), (136, 99), (96, 99)])
def test_a_padded_clip_gets_no_zeros_and_no_moments(
    channels, most_frames, draw, assert_close, launches, own, monkeypatch
):
    x, weight, bias = draw(1, 4, 4, 18, 32), draw(channels, 32, 3, 3, 3, scale=0.05), draw(channels)
    residual = draw(1, 2, 2, 16, channels)
    monkeypatch.setattr(clips, "_MAX_ELEMENTS", most_frames * 4 * 18 * channels)
    expected = F.conv3d(x.double().movedim(4, 1), weight.double(), bias.double()).movedim(1, 4) + residual
    assert_close(ops.conv_over_clip(x, weight, bias, residual, is_padded=True).values, expected)
    kernel = "paired_conv" if own("conv") == "conv" else own("conv")
    assert launches == [kernel if kernel and channels == 96 else "residual"]


@pytest.mark.parametrize("size", [(2, 3, 3, 3), (1, 3, 4, 7)])
def test_a_padded_clips_convolution_passes_its_check_at_first_use(size, new_machine):
    """Down to an output of one pixel."""
    for channels in (96, 8):
        shapes = (
            (*size, 32),
            (channels, 32, 3, 3, 3),
            (channels,),
            (size[0], 1, size[2] - 2, size[3] - 2, channels),
        )
        ops.conv_over_clip(
            *(torch.ones(shape, device=new_machine).half() for shape in shapes), is_padded=True
        )
    assert op._sound and not op.failures


def test_pad_clip_passes_its_check_at_first_use(new_machine, launches):
    x, terms = torch.ones(3, 1, 4, 4, 8, device=new_machine), torch.ones(3, 2, 8, device=new_machine)
    clips.pad_clip(x, clips.Padding(1, 1, "reflect"), clips.Activation(1e-8, terms[0, 0], *terms.unbind(1)))
    clips.pad_clip(x, clips.Padding(2, 0, "zeros"))
    assert launches == ["pad_clip"] * 4 and not op.failures
