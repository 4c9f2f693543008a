import pytest
import torch
import torch.nn.functional as F

from surestep import ops

BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])


@BACKENDS
@pytest.mark.parametrize(
    ("shape", "terms"),
    [
        ((1, 1, 4), (1, 1)),
        ((2, 5, 36), (2, 1)),  # channels that no vector load fits
        ((2, 3, 1536), (1, 1)),  # one modulation for all samples
        ((3, 4, 48), (3, 4)),  # one for each token
        ((1, 2, 5120), (1, 1)),
    ],
)
def test_adaptive_norm(shape, terms, backend, draw, assert_close, launches, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    samples, rows, channels = shape
    # Slices of longer and wider tensors, as the blocks pass them.
    x, update = draw(samples, rows + 2, channels, mean=20)[:, 2:], draw(samples, rows, 2 * channels)
    update, (gamma, beta) = update[..., channels:], draw(2, channels)
    gate, scale, shift = draw(*terms, 3, channels).float().unbind(2)
    joint = torch.full_like(draw(samples, rows + 1, channels), 7)
    expected = x.double() + update.double() * gate
    normed = F.layer_norm(expected, (channels,), gamma.double(), beta.double(), 1e-6)

    norm = ops.Norm(gamma, beta, 1e-6)
    total, _ = ops.adaptive_norm(x, norm, scale, shift, update, gate, out=joint[:, 1:])
    assert_close(total, expected)
    if backend == "torch":  # It normalizes the rounded sum, as diffusers does.
        normed = F.layer_norm(total.double(), (channels,), gamma.double(), beta.double(), 1e-6)
    assert_close(joint[:, 1:], normed * (1 + scale) + shift)
    assert (joint[:, 0] == 7).all()
    same, bare = ops.adaptive_norm(x, ops.Norm(None, None, 1e-6))
    assert_close(bare, F.layer_norm(x.double(), (channels,), eps=1e-6))
    assert_close(ops.gated_sum(x, update), x.double() + update)
    assert same is x and launches == ["adaptive_norm"] * 3 * (backend == "triton")


@BACKENDS
@pytest.mark.parametrize("has_rope", [False, True])
@pytest.mark.parametrize("norm_name", ["none", "rms", "layer", "across heads"])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 12), (24, 128)])
def test_head_norm(heads, head_dim, norm_name, has_rope, backend, draw, assert_close, launches, monkeypatch):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    channels = heads * head_dim
    joint = draw(2, 4, 3 * channels, scale=300)  # Squares past fp16's range.
    before, keys = joint.clone(), joint[:, 1:, channels : 2 * channels]
    gamma, beta = draw(2, channels if norm_name == "across heads" else head_dim)
    cosines, sines = draw(2, 3, head_dim).float()

    expected = keys.double().unflatten(2, (-1, len(gamma)))
    if norm_name == "layer":
        expected = F.layer_norm(expected, gamma.shape, gamma.double(), beta.double(), 1e-6)
    elif norm_name != "none":
        expected = F.rms_norm(expected, gamma.shape, gamma.double(), 1e-6)
    expected = expected.reshape(2, 3, heads, head_dim).clone()
    if has_rope:
        rotated = torch.view_as_real(1j * torch.view_as_complex(expected.unflatten(3, (-1, 2)))).flatten(3)
        expected = expected * cosines[:, None] + rotated * sines[:, None]

    norm = None if norm_name == "none" else ops.Norm(gamma, beta if norm_name == "layer" else None, 1e-6)
    ops.head_norm(keys, head_dim, norm, (cosines, sines) if has_rope else None)
    assert_close(keys, expected.flatten(2))
    before[:, 1:, channels : 2 * channels] = keys
    assert torch.equal(joint, before)
    assert launches == ["head_norm"] * (backend == "triton" and (has_rope or norm_name != "none"))


@BACKENDS
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("norm_name", ["none", "rms", "across heads"])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 12), (32, 128)])
def test_rope_that_differs_by_sample_and_head(
    heads, head_dim, norm_name, split, backend, draw, assert_close, launches, monkeypatch
):
    monkeypatch.setenv("SURESTEP_KERNELS", backend)
    channels = heads * head_dim
    joint = draw(2, 3, 3 * channels, scale=300)
    before, keys = joint.clone(), joint[:, 1:, channels : 2 * channels]
    gamma = draw(channels if norm_name == "across heads" else head_dim)
    tables = draw(2, 2, 2, heads, head_dim // 2).float()

    expected = keys.double().unflatten(2, (-1, len(gamma)))
    if norm_name != "none":
        expected = F.rms_norm(expected, gamma.shape, gamma.double(), 1e-6)
    axis, shape = (3, (2, -1)) if split else (4, (-1, 2))
    pairs = torch.complex(*expected.reshape(2, 2, heads, *shape).unbind(axis))
    pairs = pairs * torch.complex(*tables.double())

    norm = None if norm_name == "none" else ops.Norm(gamma, None, 1e-6)
    ops.head_norm(
        keys, head_dim, norm, tuple(tables if split else tables.repeat_interleave(2, 4)), split=split
    )
    assert_close(keys, torch.stack([pairs.real, pairs.imag], axis).flatten(2))
    before[:, 1:, channels : 2 * channels] = keys
    assert torch.equal(joint, before)
    assert launches == ["split_head_norm" if split else "head_norm"] * (backend == "triton")


@pytest.mark.parametrize("split", [False, True])
def test_rope_by_head_passes_its_first_use_check(split, new_machine, launches):
    x, table = (
        torch.ones(2, 3, 8, device=new_machine),
        torch.ones(2, 3, 2, 2 if split else 4, device=new_machine),
    )
    ops.head_norm(x, 4, None, (table, table), split=split)
    assert launches == ["split_head_norm" if split else "head_norm"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 12), (32, 64), (32, 128)])
def test_split_rope_in_place_has_no_race(heads, head_dim, has_norm, monkeypatch):
    """The interpreter runs a program as one thread. A race needs a GPU that is full."""
    x = torch.randn(2, 4096, heads * head_dim, device="cuda")
    rope = tuple(torch.randn(2, 2, 4096, heads, head_dim // 2, device="cuda"))
    norm, results = ops.Norm(x[0, 0], None, 1e-6) if has_norm else None, []
    for backend in ("torch", "triton", "triton", "triton"):
        monkeypatch.setenv("SURESTEP_KERNELS", backend)
        results.append(x.clone())
        ops.head_norm(results[-1], head_dim, norm, rope, split=True)
    assert all(torch.allclose(result, results[0], rtol=1e-4, atol=1e-4) for result in results[1:])


def test_terms_that_do_not_fit_are_refused(draw):
    x = draw(2, 3, 8)
    with pytest.raises(ValueError, match=r"shift of shape \[2, 1, 8\] or .*, got \[3, 1, 8\]"):
        ops.gated_sum(x, x, draw(3, 1, 8))
    with pytest.raises(ValueError, match=r"RoPE tables of shape \[3, 4\], got .*\[2, 4\]"):
        ops.head_norm(x, 4, None, (draw(2, 4), draw(2, 4)))
    with pytest.raises(ValueError, match=r"RoPE tables of shape \[2, 3, 2, 4\], got .*\[2, 3, 2, 2\]"):
        ops.head_norm(x, 4, None, (draw(2, 3, 2, 2),) * 2)
    with pytest.raises(ValueError, match=r"RoPE tables of shape \[2, 3, 2, 2\], got .*\[3, 4\]"):
        ops.head_norm(x, 4, None, (draw(3, 4),) * 2, split=True)
    with pytest.raises(ValueError, match="split RoPE takes an RMS norm"):
        ops.head_norm(x, 4, ops.Norm(draw(4), draw(4), 1e-6), (draw(2, 3, 2, 2),) * 2, split=True)
    with pytest.raises(ValueError, match="divisible by head_dim=3, got 8 channels"):
        ops.head_norm(x, 3, ops.Norm(draw(3), None, 1e-6), None)


@pytest.mark.parametrize("has_bias", [False, True])
def test_matmuls_with_gelu_and_into_columns(has_bias, draw, assert_close):
    x, weight, bias = draw(2, 19, 32), draw(48, 32, scale=0.3), draw(48) if has_bias else None
    expected = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    assert_close(ops.linear_gelu(x, weight, bias), F.gelu(expected, approximate="tanh"))
    wide = x.new_zeros(38, 96)
    ops.linear_into(wide[:, 48:], x.flatten(0, 1), weight, bias)
    assert_close(wide[:, 48:], expected.flatten(0, 1))
    assert not wide[:, :48].any()
