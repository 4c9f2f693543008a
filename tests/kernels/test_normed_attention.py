"""The norm and RoPE within the quantizing, against `head_norm` followed by the plain quantizing."""

import pytest
import torch

from surestep import ops
from surestep.ops import op, quantized_attention
from surestep.ops.quantized_attention import (
    Span,
    attending_in_8_bits,
    norm_and_attend_if_asked,
    normed_attention,
)
from surestep.utils.metrics import distance

FUSED = ["norm_queries", "key_means", "norm_keys"]
# Samples, heads, their width, the norm, and each stream's rows and whether it has RoPE.
LAYERS = {
    "Wan": (1, 3, 128, "across", [(131, True)]),
    "FLUX": (1, 2, 24, "RMS", [(5, True), (9, True)]),
    "CogVideoX": (1, 2, 24, "layer", [(1, False), (70, True)]),
    "RoPE first": (2, 2, 16, "across", [(9, True), (3, False)]),
    "no RoPE": (1, 1, 32, "RMS", [(7, False)]),
}


def layer(name, device, dtype=torch.float16):
    samples, heads, head_dim, kind, streams = LAYERS[name]
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def norm():
        gamma = (1 + 0.3 * draw(head_dim * (heads if kind == "across" else 1))).to(dtype)
        return ops.Norm(gamma, draw(head_dim).to(dtype) if kind == "layer" else None, 0.1)

    def rope(rows):
        angles = draw(rows, head_dim)
        return angles.cos(), angles.sin()

    spans = [Span(rows, norm(), norm(), rope(rows) if has_rope else None) for rows, has_rope in streams]
    rows = sum(span.rows for span in spans)
    joint = (draw(samples, rows, 3 * heads * head_dim) + 1) * (0.5 * draw(samples, rows, 1)).exp()
    return joint.to(dtype), spans, heads


def normed(joint, spans, heads):
    """Not in half precision, since the fused kernels do not round in between."""
    joint = joint.to("cpu", torch.float64, copy=True)
    for span, tokens in zip(spans, joint.split([span.rows for span in spans], 1), strict=True):
        for x, (gamma, beta, eps) in zip(tokens.chunk(3, 2), span[1:3], strict=False):
            norm = ops.Norm(gamma.cpu().double(), None if beta is None else beta.cpu().double(), eps)
            ops.head_norm(x, x.shape[2] // heads, norm, span.rope and tuple(each.cpu() for each in span.rope))
    return joint.float()


@pytest.mark.parametrize(
    ("name", "stored", "tile"),
    [
        ("Wan", ops.FP8, (64, 128)),
        ("FLUX", ops.FP8, (128, 128)),
        ("CogVideoX", ops.INT8, (128, 64)),
        ("RoPE first", ops.INT8, (16, 16)),
        ("no RoPE", ops.FP8, (16, 32)),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_operands_are_those_of_the_plain_kernels(
    name, stored, tile, kernel_device, launches, monkeypatch
):
    from surestep.kernels.attention_operands import quantize

    if stored is ops.FP8 and quantized_attention.format_for(kernel_device) is not ops.FP8:
        pytest.skip("this GPU has no FP8")
    monkeypatch.setattr(quantized_attention, "_SAMPLED_KEYS", 40)
    monkeypatch.setattr(quantized_attention, "format_for", lambda device: stored)
    monkeypatch.setattr(quantized_attention, "_tile", lambda by_tma: tile)
    monkeypatch.setattr(quantized_attention, "_launch", lambda operands, *_: operands)
    joint, spans, heads = layer(name, kernel_device)
    before = joint.clone()
    fused = normed_attention(joint, spans, heads)
    assert launches == FUSED and torch.equal(joint, before)
    q, k, v = normed(joint, spans, heads).to(kernel_device).chunk(3, 2)
    means = quantized_attention._means(k), quantized_attention._means(v)
    for ours, plain in zip(fused, quantize(q, k, v, means, heads, stored.dtype, tile), strict=True):
        assert ours.shape == plain.shape and distance(ours.float(), plain.float()) < 2e-3


def test_it_passes_its_first_check_and_agrees_with_the_unfused_path(new_machine, launches):
    joint, spans, heads = layer("FLUX", new_machine)
    result = normed_attention(joint, spans, heads)
    assert launches.count("norm_keys") == 2 and "head_norm" not in launches and not op.failures
    rounded = quantized_attention.quantized_attention(
        *normed(joint, spans, heads).double().chunk(3, 2), heads
    )
    assert result.dtype == joint.dtype and distance(result, rounded) < 0.01


def test_a_faulty_kernel_leaves_the_unfused_ones(new_machine, launches, monkeypatch):
    from surestep.kernels import normed_operands

    monkeypatch.setattr(quantized_attention, "fewest_keys", lambda device: 0)
    monkeypatch.setattr(quantized_attention._normed_attention, "_sizes_of", lambda *_: {})  # To save time.
    right = normed_operands.norm_and_quantize
    monkeypatch.setattr(
        normed_operands,
        "norm_and_quantize",
        lambda joint, norms, *rest: right(joint, norms[:1] * 2, *rest),
    )
    joint, spans, heads = layer("no RoPE", new_machine)
    with attending_in_8_bits(True), pytest.warns(UserWarning, match="norm and RoPE .* is off by"):
        result = norm_and_attend_if_asked(joint, spans, heads)
        assert norm_and_attend_if_asked(joint, spans, heads) is None
    assert "quantize_keys" in launches and len(op.failures) == 1
    assert distance(result, ops.attention(*normed(joint, spans, heads).double().chunk(3, 2), heads)) < 0.07


@pytest.mark.parametrize(
    "change",
    [
        lambda span: span._replace(q_norm=None),
        lambda span: span._replace(k_norm=span.k_norm._replace(eps=1e-3)),
        lambda span: span._replace(k_norm=span.k_norm._replace(gamma=span.k_norm.gamma.repeat(2))),
        lambda span: span._replace(rope=tuple(table[1:] for table in span.rope)),
        lambda span: span._replace(rope=tuple(table[None] for table in span.rope)),
        lambda span: span._replace(rows=span.rows + 1, rope=None),
    ],
    ids=["no norm", "eps", "two kinds", "short tables", "tables by sample", "rows"],
)
def test_what_does_not_fuse_is_declined(change):
    joint, (first, second), heads = layer("FLUX", "cpu")
    with attending_in_8_bits(True) as formats:
        assert norm_and_attend_if_asked(joint, [first, change(second)], heads) is None and not formats
        assert norm_and_attend_if_asked(joint, [first, second], heads) is not None and formats
    with pytest.raises(ValueError, match="normed_attention needs"):
        normed_attention(joint, [first, change(second)], heads)
