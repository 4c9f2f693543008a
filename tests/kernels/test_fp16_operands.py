"""fp32 convolutions and attention on fp16 operands, at magnitudes that fp16 itself cannot hold."""

import pytest
import torch
import torch.nn.functional as F
from seeding import noise
from tf32 import to_tf32

from surestep import ops
from surestep.ops import op
from surestep.ops.backend import has_tma, tf32_in_fp16
from surestep.utils.metrics import distance


@pytest.fixture(autouse=True)
def allowed():
    with tf32_in_fp16(True):
        yield


@pytest.fixture
def hopper(kernel_device):
    if not has_tma(torch.device(kernel_device)):
        pytest.skip("the convolution's kernel needs Hopper")
    return kernel_device


def magnitudes(count, decades, device):
    return torch.logspace(-decades, decades, count, device=device)


def convolved(hidden, weight, bias, residual):
    convolve, padding = (F.conv2d, 1) if hidden.dim() == 4 else (F.conv3d, (0, 1, 1))
    out = convolve(hidden.double().movedim(-1, 1), weight.double(), bias.double(), padding=padding)
    return out.movedim(1, -1) + residual


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # In the interpreted SiLU.
@pytest.mark.parametrize("decades", [0, 8])
@pytest.mark.parametrize(
    ("shape", "taps", "channels"),
    [((2, 17, 3, 64), (), 136), ((2, 4, 2, 17, 32), (3,), 96), ((1, 1, 1, 1, 96), (1,), 96)],
)
def test_a_convolution_is_as_close_as_tf32_in_each_channel(shape, taps, channels, decades, hopper, launches):
    """The norm's weights and the filters each span twice `decades` powers of ten."""
    depth, frames = shape[-1], [shape[1] - each + 1 for each in taps]
    of_inputs, of_outputs = (magnitudes(count, decades, hopper) for count in (depth, channels))
    x, gamma = 6e4 * noise(*shape).to(hopper), noise(depth).to(hopper) * of_inputs
    weight = noise(channels, *taps, 3, 3, depth).to(hopper) / of_inputs
    weight = (weight.movedim(0, -1) * of_outputs).movedim((-1, -2), (0, 1))
    bias = noise(channels).to(hopper) * of_outputs
    residual = noise(len(x), *frames, *shape[-3:-1], channels).to(hopper) * of_outputs
    if taps:
        gains, hidden = ops.fp16_gains(weight, gamma), torch.empty_like(x, dtype=torch.float16)
        ops.pixel_norm(x, None, gamma, depth**0.5, True, hidden, gains)
        exact = F.silu(F.rms_norm(x.double(), (depth,)) * gamma)
    else:
        beta = noise(depth, seed=1).to(hopper) * of_inputs
        gains = ops.fp16_gains(weight, gamma, beta)
        hidden = ops.group_norm(ops.FeatureMap(x), gamma, beta, 4, 1e-6, silu=True, gains=gains)
        exact = F.silu(F.group_norm(x.double().movedim(3, 1), 4, gamma.double(), beta.double())).movedim(1, 3)
    values, moments = ops.fp16_conv(ops.Gained(hidden, gains), weight, bias, residual)
    assert (hidden.dtype, values.dtype) == (torch.float16, torch.float32)
    assert ("paired_conv" if taps == (3,) else "conv") in launches
    expected = convolved(exact, weight, bias, residual) / of_outputs
    in_tf32 = convolved(to_tf32(exact.float()), to_tf32(weight), bias, residual) / of_outputs
    assert distance(values / of_outputs, expected) < 1.05 * distance(in_tf32, expected)
    if not taps:
        variance = ops.group_statistics(moments, channels, channels)[1] / of_outputs**2
        assert distance(variance, expected.var((1, 2), correction=0)) < 1e-3


@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_weights_that_are_zero_or_not_finite_stay_so(hopper):
    x, gamma, weight = (noise(*shape).to(hopper) for shape in ((1, 2, 2, 32), (32,), (96, 32, 3, 3)))
    gamma[0], weight[0], weight[1, 5, 1, 1], weight[2, 5, 1, 1] = 0, 0, torch.nan, torch.inf
    gains = ops.fp16_gains(weight, gamma, 0 * gamma)
    hidden = ops.group_norm(ops.FeatureMap(x), gamma, 0 * gamma, 4, 1e-6, gains=gains)
    out = ops.fp16_conv(ops.Gained(hidden, gains), weight).values
    assert not out[..., 0].any() and not out[..., 1:3].isfinite().any() and out[..., 3:].isfinite().all()


@pytest.mark.parametrize(
    ("of_q", "of_k", "of_v"), [(1, 1, 1), (3e7, 1e-6, 1e9), (1e-9, 1e-9, 1e-9), (0, 1, 0)]
)
def test_wide_attention(of_q, of_k, of_v, kernel_device, launches):
    """The second has scores of about 30, which plain fp16 would be off by a hundredth in."""
    q, k, v = (noise(2, 9, 320, seed=seed).to(kernel_device) for seed in range(3))
    q, k, v = q * of_q, k * of_k, v * magnitudes(320, 6, kernel_device) * of_v
    out, expected = (
        ops.attention(q, k, v, 1),
        F.scaled_dot_product_attention(*(t.double() for t in (q, k, v))),
    )
    assert out.dtype == torch.float32 and launches == ["softmax"] * 2
    assert ((out - expected).abs() <= 1e-3 * v.abs().amax(1, keepdim=True)).all()
    with tf32_in_fp16(False):
        ops.attention(q, k, v, 1)
    assert len(launches) == 2


@pytest.mark.parametrize("shape", [(1, 2, 2, 32), (1, 3, 2, 2, 32)])
def test_they_pass_their_checks_at_first_use(shape, new_machine, launches):
    weight = noise(96, 32, *[3] * (len(shape) - 2)).to(new_machine)
    if (gains := ops.fp16_gains(weight, weight.new_ones(32))) is None:
        pytest.skip("the convolution's kernel needs Hopper")
    x = noise(*shape).to(new_machine)
    if len(shape) == 4:
        hidden = ops.group_norm(ops.FeatureMap(x), gains, gains, 4, 1e-6, gains=gains)
    else:
        ops.pixel_norm(x, None, gains, 1.0, True, hidden := x.half(), gains)
    ops.fp16_conv(ops.Gained(hidden, gains), weight)
    assert launches.count("fp16_filters") == 2 and not op.failures
    assert launches.count("conv" if len(shape) == 4 else "paired_conv") == 2


@pytest.mark.parametrize(
    ("shape", "gains", "residual", "message"),
    [
        ((1, 3, 2, 2, 16), 8, None, r"weight of shape \[4, 16, 3, 3, 3\]"),
        ((1, 2, 2, 8), 8, None, r"weight of shape \[4, 8, 3, 3\]"),
        ((1, 3, 2, 2, 8), 4, None, r"gains of shape \[8\]"),
        ((1, 2, 2, 2, 8), 8, None, "at least 3 frames, got 2"),
        ((1, 3, 2, 2, 8), 8, torch.ones(1, 3, 2, 2, 4), r"residual of shape \[1, 1, 2, 2, 4\]"),
    ],
)
def test_shapes_that_the_kernel_would_read_past_are_refused(shape, gains, residual, message):
    x = ops.Gained(torch.ones(shape).half(), torch.ones(gains))
    with pytest.raises(ValueError, match=message):
        ops.fp16_conv(x, torch.ones(4, 8, 3, 3, 3), None, residual)
