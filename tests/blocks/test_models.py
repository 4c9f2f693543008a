"""Each supported model against its plain twin."""

import copy
from unittest.mock import patch

import pytest
import torch
from tiny_models import CASES, Twins, noise

import surestep
from surestep.blocks.unet import resnet
from surestep.utils.metrics import distance

ODD, SMALLEST = (1, 7, 9), (3, 4, 4)


def assert_all_fast(model, calls):
    report = surestep.report(model)
    assert (report.fast_calls, report.plain_calls, report.fallbacks) == (calls, 0, [])
    assert report.blocks_fast == report.blocks_total > 0


@pytest.mark.parametrize("name", CASES)
def test_model_matches_its_twin_at_any_size(name, device):
    twins = Twins(name, device)
    for size in [(2, 8, 12), ODD, SMALLEST]:
        twins.agree(size)
    assert_all_fast(twins.fast, calls=3)


def assert_as_close_as_eager(name, device, dtype, size):
    case = CASES[name]
    plain = case.build(device, dtype)
    reference = case.run(copy.deepcopy(plain).double(), size)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    allowed = max(1.25 * distance(case.run(plain, size), reference), 1e-5)
    assert distance(case.run(fast, size), reference) <= allowed
    assert_all_fast(fast, calls=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_half_precision_is_as_close_to_the_truth_as_eager(name, dtype, device):
    # A CPU convolves slowly in half precision, and VAEs work on the most pixels.
    assert_as_close_as_eager(
        name, device, dtype, (2, 4, 4) if "vae" in name and device.type == "cpu" else (2, 8, 12)
    )


# Interpreted, SVD takes two minutes. Its kernels have tests of their own.
@pytest.mark.parametrize("name", ["sd15", pytest.param("svd", marks=pytest.mark.gpu), "vae-decode"])
def test_model_runs_on_our_kernels(name, kernel_device, launches, monkeypatch):
    # Interpreted, the probes take minutes, and compare less closely than this.
    if kernel_device.type == "cpu":
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    assert_as_close_as_eager(name, kernel_device, torch.float16, (1, 3, 4))
    assert {"moments", "affine"} <= set(launches)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("flux", {"adaptive_norm", "head_norm"}),
        ("wan-vae-decode", {"pixel_norm"}),
        pytest.param("cogvideox-vae-decode", {"modulate", "merge_moments"}, marks=pytest.mark.gpu),
    ],
)
def test_todays_models_run_on_our_kernels(name, kernels, kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    Twins(name, kernel_device, torch.float16).agree((1, 2, 2))
    assert kernels <= set(launches)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "is_small"), [("ddpm", False), ("small-ddpm", True)])
def test_a_model_of_small_images_normalises_in_one_launch(name, is_small, launches):
    Twins(name, "cuda", torch.float16).agree((2, 40, 24))
    assert ("small_norm" in launches, "affine" in launches) == (is_small, not is_small)


def test_an_up_block_with_self_attention_reads_its_skips_in_place(device):
    twins = Twins("ddpm", device, graphs=False)
    with patch.object(resnet, "run_joined", wraps=resnet.run_joined) as run_joined:
        twins.agree()
    assert set(twins.fast.up_blocks[0].resnets) <= {call.args[1] for call in run_joined.call_args_list}


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_any_number_of_frames(frames, device):
    twins = Twins("svd", device)
    twins.agree(sample=noise(2, frames, 8, 6, 6))
    assert_all_fast(twins.fast, calls=1)


@pytest.mark.parametrize(("name", "tokens"), [("sd15", 1), ("sd15", 154), ("svd", 3)])
def test_any_length_of_prompt(name, tokens, device):
    twins = Twins(name, device)
    twins.agree(encoder_hidden_states=noise(2, tokens, 24))
    assert_all_fast(twins.fast, calls=1)


@pytest.mark.parametrize("name", ["sd15", "svd"])
def test_chunked_feed_forward_stays_fast(name, device):
    twins = Twins(name, device)
    for module in [*twins.plain.modules(), *twins.fast.modules()]:
        if hasattr(module, "set_chunk_feed_forward"):
            module.set_chunk_feed_forward(1, dim=0)
    twins.agree()
    assert_all_fast(twins.fast, calls=1)


@pytest.mark.parametrize("name", ["sd15", "vae-decode"])
def test_fused_projections_stay_fast(name, device):
    twins = Twins(name, device)
    twins.plain.fuse_qkv_projections()
    twins.fast.fuse_qkv_projections()
    twins.agree()
    assert_all_fast(twins.fast, calls=1)


def test_outputs_are_contiguous_and_inputs_untouched(device):
    unet = surestep.accelerate(CASES["sd15"].build(device), strict=True)
    sample, text = noise(2, 4, 8, 8).to(device), noise(2, 7, 24).to(device)
    sample = sample.contiguous(memory_format=torch.channels_last)
    kept = sample.clone(), text.clone()
    assert unet(sample, 1, text, return_dict=False)[0].is_contiguous()
    assert torch.equal(sample, kept[0]) and torch.equal(text, kept[1])
