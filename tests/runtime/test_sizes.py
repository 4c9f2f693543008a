"""Any size runs, on the fast path and off it."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from tiny_models import Twins, noise

from surestep.runtime.recovery.launch_limits import within_launch_limits


def test_batches_from_1_to_64(device):
    twins = Twins("sd15", device)
    for batch in (1, 64, 3, 33, 1):
        twins.agree((batch, 4, 4))
    assert twins.report.fast_calls == 5


def count_held_bytes(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (held for held in gc.get_objects() if type(held) is torch.Tensor)
    return sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)


def test_memory_stays_flat_over_200_calls_at_mixed_sizes(device):
    twins = Twins("ddpm", device)
    held = []
    for _ in range(5):
        for call in range(40):
            twins.case.run(twins.fast, (1 + call % 2, 2, 2 + call % 5 * 2))
        held.append(count_held_bytes(device))
    assert twins.report.fast_calls == 200 and held[-1] <= held[1]


@pytest.fixture
def attention_batches(monkeypatch):
    """The batch of each attention that PyTorch has been asked for, under a limit of 50."""
    monkeypatch.setattr(sys.modules["surestep.ops.attention"], "LARGEST_LIBRARY_BATCH", 50)
    monkeypatch.setattr("surestep.runtime.recovery.launch_limits.LARGEST_LIBRARY_BATCH", 50)

    class Recording(torch.overrides.TorchFunctionMode):
        def __init__(self):
            self.batches = []

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.scaled_dot_product_attention:
                self.batches.append(len(args[0]))
            return function(*args, **kwargs or {})

    with Recording() as recording:
        yield recording.batches


@pytest.mark.parametrize("way", ["fast", "hooked", "with gradients"])
def test_attention_over_frames_stays_within_the_launch_limit(way, attention_batches, device):
    twins = Twins("svd", device, strict=False)
    if way == "hooked":
        attention = twins.fast.down_blocks[0].attentions[0].temporal_transformer_blocks[0].attn1
        attention.register_forward_hook(lambda *_: None)
    with torch.set_grad_enabled(way == "with gradients"):
        twins.agree()
        assert max(attention_batches) > 50  # the plain twin's
        attention_batches.clear()
        twins.case.run(twins.fast)
    assert max(attention_batches) == 50
    assert (bool(twins.report.fallbacks), twins.report.plain_calls) == (
        way != "fast",
        2 * (way == "with gradients"),
    )


@pytest.mark.parametrize("mask_shape", [(120, 1, 3, 3), (1, 2, 3, 3), (3, 3)])
def test_a_split_attention_keeps_its_mask(mask_shape, attention_batches):
    inputs = {"attn_mask": noise(*mask_shape)}
    q, k, v = noise(3, 120, 2, 3, 8)
    with within_launch_limits(q):
        split = F.scaled_dot_product_attention(q, k, v, **inputs)
    assert attention_batches == [50, 50, 20]
    torch.testing.assert_close(split, F.scaled_dot_product_attention(q, k, v, **inputs))
