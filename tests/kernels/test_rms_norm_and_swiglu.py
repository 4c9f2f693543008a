import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.utils.metrics import distance


def rms(x, gamma, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma.double()


@pytest.mark.parametrize("positions", [1, 5], ids=["for each sample", "for each token"])
@pytest.mark.parametrize("channels", [24, 3840])
def test_rms_norm_with_every_term(channels, positions, draw, assert_close, launches):
    x, update = draw(2, 7, 2 * channels, scale=30)[:, 2:].chunk(2, 2)
    scale, shift, gate = draw(2, positions, 3 * channels).chunk(3, 2)
    gamma, update_gamma = draw(2, channels)
    norm, update_norm = ops.Norm(gamma, None, 90.0), ops.Norm(update_gamma, None, 50.0)
    total, out = ops.adaptive_rms_norm(x, norm, scale, shift, update, gate, update_norm=update_norm)
    expected = x.double() + rms(update.double(), update_gamma, 50.0) * gate
    assert_close(total, expected)
    assert_close(out, rms(expected, gamma, 90.0) * (1 + scale.double()) + shift)
    assert launches == ["rms_norm"]


def test_rms_norm_with_terms_left_out(draw, assert_close):
    x, update, gamma, scale = draw(2, 3, 40), draw(2, 3, 40), draw(40), draw(1, 1, 40)
    total, out = ops.adaptive_rms_norm(x, ops.Norm(None, None, 1e-6), scale)
    assert total is x
    assert_close(out, rms(x.double(), torch.ones_like(gamma), 1e-6) * (1 + scale.double()))
    total, out = ops.adaptive_rms_norm(x, None, update=update, update_norm=ops.Norm(gamma, None, 1e-6))
    assert out is None
    assert_close(total, x + rms(update.double(), gamma, 1e-6))


@pytest.mark.gpu
def test_rms_norm_writes_fp8(draw, launches):
    x, gamma = draw(2, 3, 48), draw(48)
    _, out = ops.adaptive_rms_norm(x, ops.Norm(gamma, None, 1e-6), out_format=ops.FP8)
    assert distance(out.dequantize(), rms(x.double(), gamma, 1e-6)) < 0.05 and launches == ["rms_norm"]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("rows", "channels"), [(1, 8), (11, 300)])
def test_swiglu(rows, channels, in_place, draw, assert_close, launches):
    _, gate, value = draw(2, rows, 3 * channels, scale=20).chunk(3, 2)
    expected = F.silu(gate.double()) * value
    assert_close(ops.swiglu(gate, value, gate if in_place else None), expected)
    assert launches == ["swiglu"]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("present", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_offsets_are_added_to_their_terms(present, backend, draw, assert_close, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    (x, update), terms, rows = draw(2, 2, 3, 36), draw(2, 3, 3, 36).unbind(2), draw(3, 36)
    offsets = tuple(row if is_there else None for row, is_there in zip(rows, present, strict=True))
    gate, scale, shift = (terms[index].double() + present[index] * rows[index] for index in range(3))
    expected = x + update * gate
    norm = ops.Norm(None, None, 1e-6)
    total, normed = ops.adaptive_rms_norm(x, norm, *terms[1:], update, terms[0], offsets=offsets)
    assert_close(total, expected)
    assert_close(normed, F.rms_norm(expected, (36,), eps=1e-6) * (1 + scale) + shift)
    with pytest.raises(ValueError, match="an offset without its gate, scale or shift"):
        ops.adaptive_rms_norm(x, norm, offsets=offsets)
