"""Sizes past the limits of 32-bit offsets and of a grid's short axes."""

import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops.backend import has_tma
from surestep.utils.metrics import distance

pytestmark = pytest.mark.gpu


@pytest.mark.large
def test_images_past_two_to_the_31_elements():
    generator = torch.Generator("cuda").manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, device="cuda", dtype=torch.float16)

    weight, gamma = draw(128, 128, 3, 3) / 34, draw(128)

    def block(x):
        hidden = ops.group_norm(ops.FeatureMap(x), gamma, gamma, 32, 1e-5, silu=True)
        image = ops.conv(hidden, weight, gamma, residual=x)
        del hidden
        hidden = ops.group_norm(image, gamma, gamma, 32, 1e-5, overwrite=True)
        return ops.layer_norm(hidden, gamma, gamma, 1e-5)[1][-1].clone()

    x = draw(66, 512, 512, 128)
    assert x[:-1].numel() > 2**31
    assert distance(block(x), block(x[-1:].clone())) < 1e-3


@pytest.mark.large
@pytest.mark.parametrize("frames", [None, 2])
def test_fp8_images_past_two_to_the_31_elements(frames):
    generator = torch.Generator("cuda").manual_seed(0)
    x = torch.randn((68, 512, 512, 128), generator=generator, device="cuda", dtype=torch.float16)
    if not ops.has_fp8_convolutions(x.device):
        pytest.skip("this GPU has no FP8 convolutions")
    weight, gamma = ops.quantize(x[0, :128, : 3 if frames else 9].flatten(1) / 34), x[1, 0, 0]

    def last_clip(x):
        hidden = ops.group_norm(
            ops.FeatureMap(x), gamma, gamma, 32, 1e-5, frames=frames or 1, out_format=ops.FP8
        )
        return ops.fp8_conv(hidden, weight, gamma, x, frames=frames).values[-2:].clone()

    assert x[:-2].numel() > 2**31
    # A sample's scale follows the tiles of its moments, so the two round differently.
    assert distance(last_clip(x), last_clip(x[-2:].clone())) < 0.05


@pytest.mark.large
def test_clips_past_two_to_the_31_elements():
    generator = torch.Generator("cuda").manual_seed(0)
    x, gradient = torch.randn(
        (2, 1, 66, 512, 512, 128), generator=generator, device="cuda", dtype=torch.bfloat16
    )
    terms = torch.randn((2, 1, 66, 64, 64, 128), generator=generator, device="cuda")
    line = torch.randn((2, 1, 128), generator=generator, device="cuda")

    def last_frames(x, gain, shift, gradient):
        results = ops.modulate(x, gain, shift), *ops.modulation_gradients(x, gain, shift, gradient), gradient
        ops.unmodulate(x, gain, shift, gradient, *line)
        return [result[:, -1].clone() for result in results]

    expected = last_frames(*(tensor[:, -1:].clone() for tensor in (x, *terms, gradient)))
    assert all(map(torch.equal, last_frames(x, *terms, gradient), expected))


def test_frames_in_pairs_on_more_tiles_than_the_gpu_holds_at_once(launches):
    generator = torch.Generator("cuda").manual_seed(0)
    x, residual = torch.randn((2, 1, 7, 243, 419, 96), generator=generator, device="cuda").half()
    weight = torch.randn((96, 96, 3, 3, 3), generator=generator, device="cuda").half() / 50
    expected = F.conv3d(x.float().movedim(4, 1), weight.float(), padding=(0, 1, 1)).movedim(1, 4)
    out = ops.conv_over_clip(x, weight, None, residual[:, :5]).values
    assert (out - expected - residual[:, :5]).abs().max() < 1e-2
    assert ("paired_conv" in launches) == has_tma(x.device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_attention_over_frames_in_more_lanes_than_a_grid_axis_holds(dtype):
    lanes = 136 * 304
    q, k, v = torch.randn(3, 2, 3 * lanes, 16, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    by_lane = [tensor.double().view(2, 3, lanes, 16).transpose(1, 2) for tensor in (q, k, v)]
    expected = (by_lane[0] @ by_lane[1].transpose(2, 3) / 4).softmax(3) @ by_lane[2]
    assert distance(ops.attention(q, k, v, 1, lanes=lanes), expected.transpose(1, 2).flatten(1, 2)) < 1e-3
