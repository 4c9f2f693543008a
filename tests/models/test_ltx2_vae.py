import copy

import diffusers
import pytest
import torch
from tiny_case import ltx2_class
from tiny_models import CASES, Twins, noise, seeded
from vae_checks import SMALL, assert_all_fast, assert_every_hook_is_heeded, assert_runs_on_kernels, twins_with

import surestep
from surestep.models import spec_for
from surestep.utils.metrics import distance

pytestmark = pytest.mark.diffusers("0.37")
DECODE, ENCODE = HALVES = "ltx2-vae-decode", "ltx2-vae-encode"


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_pipeline_that_encodes_and_decodes(is_timed, device):
    case = CASES[DECODE]
    vae = case._replace(settings=case.settings | {"timestep_conditioning": is_timed}).build()
    upsampler = seeded(
        ltx2_class("LTX2LatentUpsamplerModel"), in_channels=8, mid_channels=32, num_blocks_per_stage=1
    )
    plain = diffusers.LTX2LatentUpsamplePipeline(vae, upsampler).to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    settings = {"height": 16, "width": 24, "decode_timestep": 0.05, "output_type": "pt"}
    video = list(noise(5, 3, 16, 24).sigmoid())
    ours, theirs = (
        pipe(video, generator=torch.Generator().manual_seed(0), **settings).frames for pipe in (fast, plain)
    )
    assert distance(ours, theirs) < 1e-5
    assert_all_fast(fast.vae)
    assert surestep.report(fast.vae).fast_calls == 2 and spec_for(vae).fps(vae.config) == 24


@pytest.mark.parametrize(
    ("name", "key", "shape"), [(DECODE, "z", (8, 1, 2, 3)), (ENCODE, "x", (3, 1, 8, 16))]
)
def test_a_single_frame(name, key, shape, device):
    twins = Twins(name, device)
    twins.agree(**{key: noise(2, *shape)})
    assert_all_fast(twins.fast)


@pytest.mark.parametrize("name", HALVES)
def test_a_call_may_ask_for_causality(name, device):
    twins = twins_with(name, {"encoder_causal": False}, device)
    assert distance(twins.agree(SMALL, causal=True), twins.agree(SMALL)) > 1e-2
    assert_all_fast(twins.fast)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param(
            DECODE,
            {"decoder_spatial_padding_mode": "zeros", "upsample_type": ("temporal", "spatial")},
            marks=pytest.mark.diffusers("0.38"),
        ),
        (DECODE, {"upsample_residual": (False,) * 2, "decoder_causal": True}),
        (
            DECODE,
            {
                "decoder_block_out_channels": (8, 32),
                "upsample_factor": (1, 1),
                "decoder_spatio_temporal_scaling": (False, True),
            },
        ),
        (ENCODE, {"encoder_spatial_padding_mode": "reflect"}),
        (ENCODE, {"downsample_type": ("spatial", "temporal", "conv")}),
    ],
)
def test_other_architectures(name, settings, device):
    twins = twins_with(name, settings, device)
    twins.agree((2, 4, 6))
    assert_all_fast(twins.fast)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_strided_convolution_is_a_block_of_its_own(mode, device):
    settings = {"downsample_type": ("spatial", "temporal", "conv"), "encoder_spatial_padding_mode": mode}
    twins = twins_with(ENCODE, settings, device, strict=False)
    twins.agree(x=noise(2, 3, 5, 20, 24))  # It is given an odd height.
    assert_all_fast(twins.fast)
    for vae in (twins.plain, twins.fast):
        conv = vae.encoder.down_blocks[2].downsamplers[0].conv
        conv.dilation = (1, 1, 2)
    twins.agree((2, 4, 6))
    assert [block for _, block, _ in twins.report.fallbacks] == ["encoder.down_blocks.2.downsamplers.0"]


def test_each_clip_has_its_own_timestep(device):
    twins = twins_with(DECODE, {"timestep_conditioning": True}, device)
    first, second = (twins.agree((2, 4, 4), temb=torch.tensor([0.0, last])) for last in (0.0, 0.05))
    assert distance(first, second) > 1e-3
    assert_all_fast(twins.fast)


@pytest.mark.parametrize("name", HALVES)
def test_tiling_and_slicing(name, device):
    twins, size = Twins(name, device), (2, 4, 12)
    key, shape = ("z", (8, 4, 2, 6)) if name == DECODE else ("x", (3, 13, 16, 48))
    inputs = {key: noise(2, *shape)}
    before = twins.agree(size, **inputs)
    for is_framewise in (False, True):
        for vae in (twins.plain, twins.fast):
            vae.enable_slicing()
            vae.enable_tiling(32, 32, 8, 16, 16, 4)
            vae.use_framewise_decoding = is_framewise
        before, earlier = twins.agree(size, **inputs), before
        assert before.shape != earlier.shape or distance(before, earlier) > 1e-3
    assert_all_fast(twins.fast)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"decoder_inject_noise": (True,) * 3}, "injects noise"),
        ({"decoder_spatial_padding_mode": "circular"}, "padding"),
    ],
)
@pytest.mark.filterwarnings("ignore:surestep leaves")
def test_what_falls_back(settings, reason):
    twins, outputs = twins_with(DECODE, settings, strict=False), []
    for model in (twins.plain, twins.fast):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs.append(twins.case.run(model, SMALL))
    assert distance(*outputs) < 1e-5
    assert twins.report.fallbacks and all(reason in why for *_, why in twins.report.fallbacks)


def test_latents_too_narrow_to_reflect_raise_diffusers_own_error():
    twins = Twins(DECODE, strict=False)
    with pytest.raises(RuntimeError, match="Padding size"):
        twins.case.run(twins.fast, (1, 2, 4))
    twins.agree(SMALL)
    assert twins.report.fast_calls == 1


@pytest.mark.parametrize("name", HALVES)
def test_a_hook_on_any_module(name):
    assert_every_hook_is_heeded(name)


@pytest.mark.parametrize("name", HALVES)
def test_it_runs_on_our_kernels(name, kernel_device, launches, monkeypatch):
    assert_runs_on_kernels(name, kernel_device, torch.float16, launches, monkeypatch)
