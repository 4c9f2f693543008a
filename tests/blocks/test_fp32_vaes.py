"""Where TF32 is allowed, a VAE in fp32 feeds its convolutions in fp16."""

import pytest
import torch
from tf32 import Tf32Convolutions, allow_tf32
from tiny_models import Twins
from vae_checks import SMALL, assert_all_fast, twins_with

import surestep
from surestep.ops.backend import is_hopper
from surestep.utils.metrics import distance

NAMES = ["vae-decode", "vae-encode", "video-vae-decode", "wan-vae-decode", "wan-2.2-vae-encode"]


@pytest.fixture
def fp16_inputs(device, monkeypatch):
    if device.type == "cuda" and not is_hopper(device):
        pytest.skip("the convolution's kernel needs Hopper")
    return allow_tf32(monkeypatch, device)


def build(name, device, **options):
    """On a GPU, wide enough for the kernel."""
    wider = {"base_dim": 96} if "wan" in name else {"block_out_channels": (128, 128)}
    twins = twins_with(name, wider if device.type == "cuda" else {}, device, **options)
    twins.tolerance = 5e-3
    return twins


@pytest.mark.parametrize("name", NAMES)
def test_it_is_as_close_to_fp32_as_diffusers_in_tf32(name, device, fp16_inputs):
    twins = build(name, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = twins.case.run(twins.plain)
    with Tf32Convolutions():
        ours, theirs = (twins.case.run(model) for model in (twins.fast, twins.plain))
    assert ours.dtype == torch.float32 and distance(ours, exact) < 1.25 * distance(theirs, exact)
    assert set(fp16_inputs) == {torch.float16}
    assert_all_fast(twins.fast)


def by_older_flag(allows):
    return torch.backends.cudnn, "allow_tf32", allows


def by_newer_flag(allows):
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this release of torch has no fp32_precision")
    return torch.backends.cudnn.conv, "fp32_precision", "tf32" if allows else "ieee"


@pytest.mark.parametrize("setting", [by_older_flag, by_newer_flag])
@pytest.mark.parametrize("name", ["vae-decode", "wan-vae-decode"])
def test_forbidding_tf32_takes_effect_at_once_even_in_a_graph(name, setting, device, fp16_inputs, cpu_graphs):
    twins = build(name, device)
    surestep.accelerate(twins.fast, graphs="wan" not in name, strict=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = twins.case.run(twins.plain, SMALL)
    for allows in (True, False, True):
        setattr(*setting(allows))
        distances = [distance(twins.case.run(twins.fast, SMALL), exact) for _ in range(3)]
        assert all(2e-5 < each < 5e-3 if allows else each < 1e-5 for each in distances)
    assert twins.report.graphs_captured == (0 if "wan" in name else 3)


@pytest.mark.parametrize("name", ["vae-decode", "wan-vae-decode"])
def test_a_write_through_data_leaves_no_stale_copy(name, device, fp16_inputs, cpu_graphs):
    def change(vae):
        for key, weight in vae.decoder.named_parameters():
            if "conv1" in key or "norm2" in key:
                weight.data.mul_(-4)

    twins = build(name, device)
    surestep.accelerate(twins.fast, graphs="wan" not in name, strict=True)
    twins.follow(change, SMALL)
    assert fp16_inputs


def test_a_hook_never_meets_a_cache_in_fp16(device, fp16_inputs):
    twins, seen = build("wan-vae-decode", device, strict=False), set()
    twins.fast.decoder.mid_block.register_forward_hook(
        lambda _, __, kwargs, ___: seen.update(x.dtype for x in kwargs["feat_cache"] if torch.is_tensor(x)),
        with_kwargs=True,
    )
    twins.agree(SMALL)
    assert seen == {torch.float32} and not fp16_inputs


def test_a_denoiser_keeps_its_operands_in_fp32(device, fp16_inputs):
    twins = Twins("ddpm", device)
    twins.case.run(twins.fast, SMALL)
    assert twins.report.fast_calls == 1 and not fp16_inputs
