import pytest
import torch
import torch.nn.functional as F

from surestep import ops
from surestep.ops.selfcheck import distance

# Three bits of mantissa give a relative error of at most 1/16, and of 0.026 on average.
ROUNDING = 0.035


def round_as_a_card_does(monkeypatch):
    """The interpreter loses the carry when a mantissa rounds up to the next power of two."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(values, source, target, rounding):
        if not target.is_fp8():
            return own(values, source, target, rounding)
        return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(autouse=True)
def fit_card(kernel_device, dtype, monkeypatch):
    if kernel_device.type == "cpu":
        round_as_a_card_does(monkeypatch)
    if dtype == torch.float32 or (
        kernel_device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9)
    ):
        pytest.skip("FP8 products are for half precision, from Ada on")


def exactly(narrow):
    return narrow.values.double() * narrow.scales[..., None]


def assert_narrowed(narrow, expected):
    """Each row by itself, and with its largest magnitude at the top of the range."""
    assert torch.allclose(narrow.scales.double() * 448, expected.abs().amax(-1), rtol=1e-2)
    assert (
        distance(exactly(narrow) / narrow.scales[..., None], expected / narrow.scales[..., None]) < ROUNDING
    )


@pytest.mark.parametrize(("plain", "raw"), [(48, 0), (0, 80), (3072, 12288)])
def test_rows_of_any_size_are_narrowed(plain, raw, draw, launches):
    sizes = draw(2, 3, 1).sign() * draw(1).new_tensor([1e-3, 1, 5e3])[:, None]
    x, before = (draw(2, 3, width) * sizes if width else None for width in (plain, raw))
    parts = [x.double()] if plain else []
    parts += [F.gelu(before.double(), approximate="tanh")] if raw else []
    assert_narrowed(ops.narrow(x, before), torch.cat(parts, 2))
    assert launches == ["narrow"]


def test_zeros_stay_zeros(draw):
    assert not exactly(ops.narrow(0 * draw(2, 32))).any()


def test_the_norms_narrow_in_their_own_pass(draw, launches):
    x, update, (gamma, beta), term = draw(2, 5, 48), draw(2, 5, 48), draw(2, 48), draw(2, 1, 48)
    expected = F.layer_norm(x.double() + update, (48,), gamma.double(), beta.double(), 1e-5)
    assert_narrowed(ops.layer_norm(x, gamma, beta, 1e-5, update, narrows=True)[1], expected)
    joint = ops.Narrow.empty((2, 8, 48), x)
    ops.adaptive_norm(x, ops.Norm(gamma, beta, 1e-5), term, term, update, out=joint[:, 3:])
    assert_narrowed(joint[:, 3:], expected * (1 + term.double()) + term)
    assert launches == ["layer_norm", "adaptive_norm"]


@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (131, 320), (7, 640)])
def test_products(rows, depth, draw, dtype, launches, has_own_products):
    x, weight = ops.narrow(draw(rows + 1, depth))[1:], ops.narrow(draw(160, depth, scale=depth**-0.5))
    bias, tolerance = draw(160), 2e-3 if dtype == torch.float16 else 8e-3
    expected = F.linear(exactly(x), exactly(weight), bias.double())
    assert distance(ops.linear(x, weight, bias), expected) < tolerance
    for out in (bias.new_zeros(rows, 160), bias.new_zeros(rows, 320)[:, 160:]):
        ops.linear_into(out, x, weight, bias)
        assert distance(out, expected) < tolerance
    value, gate = expected.chunk(2, 1)
    assert distance(ops.geglu(x, weight, bias), value * F.gelu(gate)) < tolerance
    assert ("geglu" in launches) == has_own_products
