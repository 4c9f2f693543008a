"""The kernel against exact attention in float64, and against the rounding that a CPU does."""

import pytest
import torch

from surestep import ops
from surestep.ops import quantized_attention
from surestep.ops.quantized_attention import quantized_attention as attend
from surestep.utils.metrics import distance

ERRORS = {"FP8": 0.07, "INT8": 0.02}


@pytest.fixture(params=["Hopper", "Ada", "Ampere"])
def stored(request, dtype, kernel_device, monkeypatch):
    """The form that each of these GPUs takes."""
    stored, by_tma = ops.INT8 if request.param == "Ampere" else ops.FP8, request.param == "Hopper"
    if dtype == torch.float32:
        pytest.skip("8-bit attention is for half precision")
    has_format = stored is ops.INT8 or quantized_attention.format_for(kernel_device) is ops.FP8
    if not has_format or (by_tma and not quantized_attention.has_tma(kernel_device)):
        pytest.skip("this GPU cannot run that form")
    monkeypatch.setattr(quantized_attention, "has_tma", lambda device: by_tma)
    monkeypatch.setattr(quantized_attention, "format_for", lambda device: stored)
    return stored


@pytest.fixture
def errors(stored, launches):
    """The kernel's and the reference's."""

    def errors(q, k, v, heads, offset=0):
        on_cpu = [tensor.cpu().double() for tensor in (q, k, v)]
        exact = ops.attention(*on_cpu, heads) - offset
        result, rounded = attend(q, k, v, heads), attend(*on_cpu, heads)
        assert launches[-1].startswith("quantized_") and result.dtype == q.dtype
        return distance(result.cpu().double() - offset, exact), distance(rounded - offset, exact)

    return errors


@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(131, 131, 64), (5, 128, 128), (40, 257, 24)])
def test_it_is_as_near_as_the_reference(queries, keys, head_dim, stored, draw, errors):
    q, (k, v) = draw(2, queries, 2 * head_dim), draw(2, keys, 4 * head_dim).chunk(2, 2)
    ours, reference = errors(q, k, v, 2)
    assert 1e-3 < reference < ERRORS[stored.name] and ours < 1.15 * reference


def test_what_all_keys_and_values_share_costs_no_precision(stored, draw, errors):
    shared = draw(1, 1, 64, scale=30)
    ours, _ = errors(draw(1, 70, 64), draw(1, 150, 64) + shared, draw(1, 150, 64) + 2, 1, offset=2)
    assert ours < 1.5 * ERRORS[stored.name]


def test_tiles_of_very_different_magnitudes(stored, draw, errors):
    k, v = draw(2, 1, 500, 64)
    v[:, :128] *= 1000
    v[:, 128:256] = 0
    k[:, 256:384] *= 1e-3
    ours, reference = errors(draw(1, 70, 64), k, v, 1)
    assert ours < 1.15 * reference < 1.15 * ERRORS[stored.name]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_value_that_is_not_finite_reaches_the_output(operand, bad, stored, draw):
    tensors = draw(1, 9, 64), *draw(2, 1, 600, 64)
    if stored is ops.FP8 and bad is torch.nan and tensors[0].is_cpu:
        pytest.skip("Triton's interpreter reads FP8's NaN as a number")
    tensors[operand][0, 7, 3] = bad  # This key is not among those that give the mean.
    assert not attend(*tensors, 1).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", [torch.device("cuda", 0)], ids=["cuda"])
def test_a_video_of_keys_loses_nothing_in_the_accumulator(stored, draw, errors):
    """Hopper sums FP8 products with fewer bits than fp32 has. Here half the keys pull the same way."""
    q, k, v = draw(1, 64, 128, scale=0.5, mean=0.2), draw(1, 32768, 128), draw(1, 32768, 128)
    k[:, :16384] += 0.5
    v[:, :16384] += 2
    assert errors(q, k, v, 1, offset=1)[0] < ERRORS[stored.name]
    ours, reference = errors(draw(1, 64, 128), *draw(2, 1, 32768, 128), 1)
    assert ours < 1.15 * reference < 1.15 * ERRORS[stored.name]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", [torch.device("cuda", 0)], ids=["cuda"])
@pytest.mark.parametrize("stored", ["Hopper"], indirect=True)
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(1, 130, 128), (131, 1300, 128), (320, 640, 72)])
def test_wide_heads_on_hopper_take_gluon(queries, keys, head_dim, kernel_device, draw, errors, launches):
    """With an odd number of query tiles, and more key tiles than stages, whose magnitudes differ."""
    if not quantized_attention.has_gluon(kernel_device):
        pytest.skip("this Triton is too new")
    q, (k, v) = draw(2, queries, 3 * head_dim), draw(2, keys, 6 * head_dim).chunk(2, 2)
    v[:, :128] *= 100
    k[:, 256:384] *= 1e-3
    ours, reference = errors(q, k, v, 3)
    assert launches[-1] == "quantized_gluon_attention" and ours <= 1.15 * reference < 1.15 * ERRORS["FP8"]
    for operand in (q, k, v):
        kept, operand[1, -1, 3] = operand[1, -1, 3].item(), torch.nan
        assert not attend(q, k, v, 3).isfinite().all()
        operand[1, -1, 3] = kept
