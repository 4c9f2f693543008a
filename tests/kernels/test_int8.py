import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops import int8
from surestep.ops.backend import kernels
from surestep.ops.quantizing import quantize_into
from surestep.utils.hadamard import rotate
from surestep.utils.metrics import distance


@pytest.fixture(autouse=True)
def in_half_precision(dtype):
    if dtype == torch.float32:
        pytest.skip("INT8 matmuls are for half precision")


def in_int8(x, raw=None):
    return ops.quantize(x, raw, ops.INT8)


def dequantized(quantized):
    return rotate(quantized.values.double() * quantized.scales[..., None])


def assert_quantized(quantized, expected):
    """Each value is the nearest step, and each row reaches the last."""
    steps = rotate(expected) / quantized.scales[..., None]
    assert (quantized.values - steps).abs().max() < 0.501
    assert (quantized.values.abs().amax(-1) == 127).all()


# Groups of 16, 64 and 256; FLUX's widest row and FLUX.2's.
@pytest.mark.parametrize(("plain", "raw"), [(48, 0), (0, 320), (3072, 12288), (24576, 0)])
def test_rows_are_rotated_and_rounded(plain, raw, draw, launches):
    sizes = draw(1).new_tensor([1e-3, 1, 5e3])[:, None]
    x, before = (draw(3, width) * sizes if width else None for width in (plain, raw))
    parts = [x.double()] if plain else []
    parts += [F.gelu(before.double(), approximate="tanh")] if raw else []
    assert_quantized(in_int8(x, before), torch.cat(parts, 1))
    assert launches == ["quantize"]


def test_a_group_may_span_both_inputs(draw, dtype):
    x, raw = draw(3, 16), draw(3, 48)
    expected = torch.cat([x.double(), F.gelu(raw.double(), approximate="tanh")], 1)
    assert distance(dequantized(in_int8(x, raw)), expected) < 0.01


def test_the_norms_rotate_in_their_own_pass(draw, launches):
    x, update, (gamma, beta), term = draw(2, 3, 768), draw(2, 3, 768), draw(2, 768), draw(2, 1, 768)
    total, gain = x.double() + update, 1 + term.double()
    expected = F.layer_norm(total, (768,), gamma.double(), beta.double(), 1e-5)
    assert_quantized(ops.layer_norm(x, gamma, beta, 1e-5, update, out_format=ops.INT8)[1], expected)
    joint = ops.Quantized.empty((2, 5, 768), x, ops.INT8)
    ops.adaptive_norm(x, ops.Norm(gamma, beta, 1e-5), term, term, update, out=joint[:, 2:])
    assert_quantized(joint[:, 2:], expected * gain + term)
    result = ops.adaptive_rms_norm(x, ops.Norm(gamma, None, 1e-5), term, term, update, out_format=ops.INT8)[1]
    assert_quantized(result, F.rms_norm(total, (768,), gamma.double(), 1e-5) * gain + term)
    assert launches == ["layer_norm", "adaptive_norm", "rms_norm"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(fault, draw):
    """Or an overflow would pass for a result."""
    x, norm, weight = draw(1, 3, 320), ops.Norm(draw(320), None, 1e-5), in_int8(draw(16, 320))
    x[0, 1, 70], x[0, 2] = fault, 0
    for rows in (
        in_int8(x),
        quantize_into(ops.Quantized.empty(x.shape, x, ops.INT8), x),
        ops.adaptive_norm(x, norm, out_format=ops.INT8)[1],
        ops.adaptive_rms_norm(x, norm, out_format=ops.INT8)[1],
        ops.layer_norm(x, norm.gamma, norm.gamma, 1e-5, out_format=ops.INT8)[1],
    ):
        assert ops.linear(rows, weight).isfinite().sum(2).tolist() == [[16, 0, 16]]


@pytest.mark.parametrize("kind", ["outliers", "a mean"])
def test_no_usual_row_loses_precision(kind, draw):
    x = draw(4, 1024, mean=5 * (kind == "a mean"))
    x[:, [3, 400, 900]] *= 60 if kind == "outliers" else 1
    assert distance(dequantized(in_int8(x)), x) < 0.01


@pytest.fixture(params=["by TMA", "large tiles", "shallow tiles"])
def kernel(request, kernel_device, monkeypatch):
    """Hopper also runs what the older GPUs do."""
    capability = torch.cuda.get_device_capability() if kernel_device.type == "cuda" else (9, 0)
    wanted = {"by TMA": (9, 0), "large tiles": (8, 0), "shallow tiles": (8, 6)}[request.param]
    if capability != (9, 0) and wanted not in (capability, (8, 6)):
        pytest.skip("this GPU cannot run that kernel")
    monkeypatch.setattr(int8, "has_tma", lambda device: wanted == (9, 0))
    monkeypatch.setattr(kernels().launch, "has_large_shared_memory", lambda device: wanted != (8, 6))
    return "int8_tma_matmul" if wanted == (9, 0) else "int8_matmul"


def by_pytorch(x):
    return quantize_into(ops.Quantized.empty(x.shape, x, ops.INT8), x)


# Past one tile each way; a depth that ends within a step; past one band of tiles.
@pytest.mark.parametrize(
    ("rows", "depth", "outputs"), [(1, 16, 16), (261, 256, 160), (7, 336, 288), (2310, 32, 144)]
)
def test_matmuls(rows, depth, outputs, kernel, draw, launches, assert_close):
    x, weight = by_pytorch(draw(rows + 1, depth))[1:], by_pytorch(draw(outputs, depth, scale=depth**-0.5))
    bias = draw(outputs)
    product = dequantized(x) @ dequantized(weight).T
    assert_close(ops.linear(x, weight), product)
    wide = bias.new_zeros(rows + 1, 2 * outputs)
    ops.linear_into(wide[:-1, outputs:], x, weight, bias)
    assert_close(wide[:-1, outputs:], product + bias)
    assert not wide[:, :outputs].any() and not wide[-1].any()
    value, gate = (product + bias).chunk(2, 1)
    assert_close(ops.geglu(x, weight, bias), value * F.gelu(gate))
    assert_close(ops.linear(x[:19], weight, bias, few_rows=True), product[:19] + bias)
    assert launches == [kernel] * 2 + ["int8_matmul"] * 2


def test_operands_that_do_not_match_are_refused(draw):
    x, weight = draw(3, 32), by_pytorch(draw(16, 32))
    for call, saying in [
        (lambda: ops.linear(x[:, :16], weight), "x with 32 channels"),
        (lambda: ops.linear(ops.Quantized.empty(x.shape, x, ops.FP8), weight), "x in INT8"),
        (lambda: ops.linear(x, weight, draw(8)), "bias of shape"),
        (lambda: ops.linear_into(draw(2, 16), x, weight, None), "out of shape"),
    ]:
        with pytest.raises(ValueError, match=saying):
            call()
