"""An op refuses arguments that would take its kernel out of bounds, and says what it got."""

import re

import pytest
import torch
from torch import ones

from surestep import ops

TOKENS, IMAGE, CLIP, GAMMA = ones(2, 3, 8), ones(2, 3, 3, 8), ones(1, 2, 4, 4, 8), ones(8)
NO_AFFINE, GAIN = ops.Norm(None, None, 1e-6), ones(1, 1, 1, 1, 8)


def group_norm(groups=2, **options):
    return ops.group_norm(ops.FeatureMap(IMAGE), GAMMA, GAMMA, groups, 1e-5, **options)


def fp8_conv(depth, columns, *rest, **options):
    x = ops.Quantized.empty((2, 3, 3, depth), IMAGE)
    return ops.fp8_conv(x, ops.Quantized.empty((16, columns), IMAGE), None, *rest, **options)


CALLS = {
    "update of shape [2, 3, 8], got [1, 3, 8]": lambda: ops.gated_sum(TOKENS, TOKENS[:1]),
    "on cpu, got one on meta": lambda: ops.gated_sum(TOKENS, TOKENS, TOKENS.to("meta")),
    "got only scale": lambda: ops.adaptive_norm(TOKENS, NO_AFFINE, TOKENS),
    "got [2, 3, 8] and torch.float16": lambda: ops.adaptive_norm(TOKENS, NO_AFFINE, out=TOKENS.half()),
    "gamma of shape [8], got [4]": lambda: ops.adaptive_norm(TOKENS, ops.Norm(ones(4), None, 0)),
    "beta without gamma": lambda: ops.adaptive_norm(TOKENS, ops.Norm(None, GAMMA, 0)),
    "gamma of shape [4] or [8], got [2]": lambda: ops.head_norm(TOKENS, 4, ops.Norm(ones(2), None, 0), None),
    "[2, keys, 8], got [1, 3, 8] and [2, 3, 8]": lambda: ops.attention(TOKENS, TOKENS[:1], TOKENS, 2),
    "lanes=2, got 3 queries": lambda: ops.attention(TOKENS, TOKENS, TOKENS, 2, lanes=2),
    "3 frames, got 8 channels and 2 frames": lambda: ops.conv_over_clip(CLIP, ones(8, 8, 3, 3, 3)),
    "got [1, 2, 4, 4, 8] with strides": lambda: ops.pixel_norm(
        CLIP, None, GAMMA, 1, False, CLIP.transpose(2, 3)
    ),
    "64 input channels, got 8": lambda: ops.conv(IMAGE, ones(128, 64, 3, 3), None),
    "raw of shape [2, 3, 8], got [1, 3, 8]": lambda: ops.quantize(TOKENS, TOKENS[:1]),
    "weight of shape [16, 144], got [16, 48]": lambda: fp8_conv(16, 48),
    "divisible by 16, got 8 in": lambda: fp8_conv(8, 72),
    "fp8_conv needs a batch divisible by frames=3, got 2": lambda: fp8_conv(16, 48, frames=3),
    "frame_scale without frames": lambda: fp8_conv(16, 144, None, ones(2)),
    "[rows, 4], got [3, 8]": lambda: ops.geglu(TOKENS[0], ones(16, 4), None),
    "even number of channels, got 3": lambda: ops.gate(ones(2, 3)),
    "groups=3, got 8": lambda: group_norm(3),
    "group_norm needs a batch divisible by frames=3, got 2": lambda: group_norm(frames=3),
    "time of shape [1, 8] or [2, 8], got [3, 8]": lambda: group_norm(time=ones(3, 8)),
    "joined of shape [2, 3, 3, 8], got [1, 3, 3, 8]": lambda: group_norm(joined=ops.FeatureMap(IMAGE[:1])),
    "and [1, 1, 1, 1, 8] in torch.float16": lambda: ops.modulate(CLIP, GAIN, GAIN.half()),
    "slope and intercept of shape [1, 8]": lambda: ops.unmodulate(CLIP, GAIN, GAIN, CLIP, GAMMA, GAMMA),
    "got [2] in torch.float16": lambda: ops.finish(IMAGE, None, None, ones(2, dtype=torch.float16)),
    "batch of 2, got [3, 8]": lambda: ops.layer_norm(TOKENS, GAMMA, GAMMA, 0, bias=ones(3, 8)),
    "weight of shape [4, 8, 3, 3], got [4, 8, 1, 1]": lambda: ops.upsample_conv(
        IMAGE, ones(4, 8, 1, 1), None
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_mismatch_is_refused_with_its_values(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        CALLS[message]()
