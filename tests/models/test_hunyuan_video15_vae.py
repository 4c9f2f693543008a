import copy

import diffusers
import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_hunyuanvideo15 import HunyuanVideo15AttnBlock
from tiny_models import CASES, Twins, noise, seeded
from vae_checks import SMALL, assert_all_fast, assert_every_hook_is_heeded, assert_runs_on_kernels, twins_with

import surestep
from surestep.blocks.call import Call
from surestep.models import hunyuan_video15_vae, spec_for
from surestep.utils.metrics import distance

DECODE, ENCODE = HALVES = "hunyuan-video15-vae-decode", "hunyuan-video15-vae-encode"


def test_a_pipeline(device):
    transformer = seeded(
        diffusers.HunyuanVideo15Transformer3DModel,
        in_channels=9,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        num_refiner_layers=1,
        rope_axes_dim=(2, 2, 4),
        text_embed_dim=8,
        text_embed_2_dim=8,
        image_embed_dim=8,
    )
    vae, scheduler = CASES[DECODE].build(), diffusers.FlowMatchEulerDiscreteScheduler()
    guider = diffusers.ClassifierFreeGuidance(1.0)
    plain = diffusers.HunyuanVideo15Pipeline(None, None, transformer, vae, scheduler, None, None, guider).to(
        device
    )
    fast = copy.deepcopy(plain)
    surestep.accelerate(fast.vae, strict=True)
    settings = {"height": 16, "width": 24, "num_frames": 5, "num_inference_steps": 1, "output_type": "pt"}
    for prefix in ("", "negative_"):
        for suffix in ("", "_2"):
            settings[f"{prefix}prompt_embeds{suffix}"] = noise(1, 3, 8).to(device)
            settings[f"{prefix}prompt_embeds_mask{suffix}"] = torch.ones(1, 3, device=device)
    ours, theirs = (
        pipe(generator=torch.Generator().manual_seed(0), **settings).frames for pipe in (fast, plain)
    )
    assert distance(ours, theirs) < 1e-5
    assert_all_fast(fast.vae)
    assert spec_for(vae).fps(vae.config) == 24


@pytest.mark.parametrize(("name", "key", "shape"), [(DECODE, "z", (4, 1, 1, 3)), (ENCODE, "x", (3, 1, 4, 8))])
def test_a_single_frame(name, key, shape, device):
    twins = Twins(name, device)
    twins.agree(**{key: noise(1, *shape)})
    assert_all_fast(twins.fast)


@pytest.mark.parametrize("name", HALVES)
def test_resnets_that_change_the_width(name, device):
    twins = twins_with(name, {"downsample_match_channel": False, "upsample_match_channel": False}, device)
    twins.agree(SMALL)
    assert_all_fast(twins.fast)


@pytest.mark.parametrize(
    ("name", "key", "shape"), [(DECODE, "z", (4, 2, 3, 7)), (ENCODE, "x", (3, 3, 12, 28))]
)
def test_tiling_and_slicing(name, key, shape, device):
    twins, inputs = Twins(name, device), {key: noise(2, *shape)}
    whole = twins.case.run(twins.fast, **inputs)
    for vae in (twins.plain, twins.fast):
        vae.enable_slicing()
    assert distance(twins.agree(**inputs), whole) < 1e-5
    for vae in (twins.plain, twins.fast):
        vae.enable_tiling(16, 16, 4, 4)
    assert distance(twins.agree(**inputs), whole) > 1e-3
    assert_all_fast(twins.fast)


def test_a_wide_head_attends_to_earlier_frames(kernel_device, launches):
    block, x = (
        seeded(HunyuanVideo15AttnBlock, 272).to(kernel_device),
        noise(2, 272, 3, 2, 3).to(kernel_device),
    )
    expected = torch.cat([block(clip) - clip for clip in x.split(1)])
    result = hunyuan_video15_vae._attention(Call({}), block.half(), x.half())
    assert distance(result - x, expected) < 1e-2 and "softmax" in launches


def test_another_padding_falls_back():
    twins = Twins(DECODE, strict=False)
    twins.follow(lambda vae: setattr(vae.decoder.mid_block.resnets[0].conv2, "pad_mode", "constant"), SMALL)
    assert [why for *_, why in twins.report.fallbacks] == ["has an unusual padding"]


@pytest.mark.parametrize("name", HALVES)
def test_a_hook_on_any_module(name):
    assert_every_hook_is_heeded(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HALVES)
def test_it_runs_on_our_kernels(name, launches, monkeypatch):
    assert_runs_on_kernels(name, torch.device("cuda", 0), torch.float16, launches, monkeypatch)
