from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

from surestep import ops


def attention_in_float64(q, k, v, heads, lanes=1):
    q, k, v = (
        t.double().view(len(t), -1, lanes * heads, t.shape[2] // heads).transpose(1, 2) for t in (q, k, v)
    )
    mixed = (q @ k.transpose(2, 3) * q.shape[3] ** -0.5).softmax(3) @ v
    return mixed.transpose(1, 2).reshape(len(q), -1, heads * q.shape[3])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 8, 8), (131, 72, 200), (300, 448, 136), (2200, 8, 72)]
)
def test_geglu(rows, depth, columns, draw, assert_close, launches, own):
    x, weight, bias = draw(rows, depth), draw(2 * columns, depth, scale=2 * depth**-0.5), draw(2 * columns)
    value, gate_value = F.linear(x.double(), weight.double(), bias.double()).chunk(2, -1)
    assert_close(ops.geglu(x, weight, bias), value * F.gelu(gate_value))
    assert launches == [own("geglu") or "gate"]


def test_geglu_is_right_far_into_both_tails(draw, assert_close):
    x = draw(64, 8, scale=0)
    x[:, 0] = torch.tensor([sign * 1.38**power for sign in (-1, 1) for power in range(32)])
    weight, bias = draw(16, 8, scale=0), draw(16, scale=0)
    weight[8:, 0], bias[:8] = 1, 1
    out = ops.geglu(x, weight, bias)[:, 0]
    assert_close(out, F.gelu(x[:, 0].double()))
    assert out[8:32].abs().max() < 1e-6


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width"),
    [(1, 1, 1, 8), (70, 77, 3, 40), (65, 33, 2, 64), (9, 154, 2, 80), (66, 77, 2, 160)],
)
def test_attention_to_a_prompt(queries, keys, heads, width, draw, dtype, assert_close, launches):
    q, (k, v) = draw(2, queries, heads * width), draw(2, keys, 2 * heads * width).chunk(2, -1)
    assert_close(
        ops.attention(q, k, v, heads, few_keys=True),
        attention_in_float64(q, k.contiguous(), v.contiguous(), heads),
    )
    assert launches == ["attention"] * (dtype != torch.float32)


@pytest.mark.parametrize(("tokens", "is_ours"), [(70, True), (257, False)])
def test_sd15s_inner_self_attention_on_hopper(
    tokens, is_ours, draw, dtype, assert_close, launches, monkeypatch
):
    monkeypatch.setattr(import_module("surestep.ops.attention"), "is_hopper", lambda device: True)
    monkeypatch.setattr(torch.backends.cuda, "cudnn_sdp_enabled", lambda: False)
    q, k, v = draw(1, tokens, 3 * 320).chunk(3, -1)
    assert_close(
        ops.attention(q, k, v, 2), attention_in_float64(q.contiguous(), k.contiguous(), v.contiguous(), 2)
    )
    assert launches == ["attention"] * (is_ours and dtype != torch.float32)


@pytest.mark.parametrize("frames", [1, 25, 33])
def test_attention_over_frames(frames, draw, dtype, assert_close, launches):
    q, k, v = draw(2, frames * 3, 3 * 128).chunk(3, -1)
    expected = attention_in_float64(q.contiguous(), k.contiguous(), v.contiguous(), 2, lanes=3)
    assert_close(ops.attention(q, k, v, 2, lanes=3), expected)
    assert launches == ["attention"] * (dtype != torch.float32)


@pytest.mark.parametrize(("queries", "keys"), [(21, 21), (2, 8300)])
def test_wide_attention(queries, keys, draw, dtype, assert_close, launches):
    q, k, v = draw(2, queries, 264), draw(2, keys, 264), draw(2, keys, 264)
    assert_close(ops.attention(q, k, v, 1), attention_in_float64(q, k, v, 1))
    assert launches == ["softmax"] * 2 * (dtype != torch.float32)


@pytest.mark.parametrize(("width", "options"), [(64, {"few_keys": True}), (64, {"lanes": 2}), (512, {})])
def test_attention_survives_scores_beyond_fp16(width, options, draw, assert_close):
    q, v = draw(1, 12, width, scale=200), draw(1, 12, width)
    assert (q.double() @ q.double().transpose(1, 2)).max() > 65_504
    assert_close(
        ops.attention(q, q, v, 1, **options), attention_in_float64(q, q, v, 1, options.get("lanes", 1))
    )


@pytest.mark.parametrize("shape", [(3, 1, 5), (3, 70, 48)])
def test_blend(shape, draw, assert_close, launches):
    x, other = draw(2, *shape)
    share = torch.tensor([0, 0.25, 1], device=x.device)
    expected = torch.stack([x[0], 0.75 * x[1].double() + 0.25 * other[1].double(), other[2]])
    before = x.clone()
    assert_close(ops.blend(x, other, share), expected)
    assert launches == ["blend"] and torch.equal(x, before)
