"""Z-Image, whose samples come in lists."""

import copy

import diffusers
import pytest
import torch
from tiny_loras import pipeline_of
from tiny_models import CASES, Twins, add_lora, noise

import surestep
from surestep import ops
from surestep.runtime.executors import rewritten
from surestep.utils.metrics import distance
from surestep.weights.packing import packed

SMALL = (2, 4, 4)


def build(device):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = pipeline_of(diffusers.ZImagePipeline, scheduler=scheduler, transformer=CASES["z-image"].build())
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def generate(pipe, **changes):
    """Two prompts of unequal lengths, with CFG."""
    settings = {
        "prompt_embeds": [noise(words, 24).to(pipe.device) for words in (7, 40)],
        "negative_prompt_embeds": [noise(3, 24).to(pipe.device)] * 2,
        "height": 64,
        "width": 96,
        "num_inference_steps": 4,
        "output_type": "latent",
    }
    return pipe(**settings | changes, generator=torch.Generator().manual_seed(0)).images


def assert_fast(model, calls):
    report = surestep.report(model)
    assert (report.fast_calls, report.plain_calls, report.fallbacks) == (calls, 0, [])
    assert report.blocks_fast == report.blocks_total > 0


@pytest.mark.diffusers("0.42")
def test_the_pipeline_with_a_lora_is_fast_and_scanned_once(device, monkeypatch):
    plain = build(device)
    add_lora(plain.transformer)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    scale = {"joint_attention_kwargs": {"scale": 0.5}}
    expected = generate(plain, **scale)
    assert distance(generate(fast, **scale), expected) < 1e-5 < distance(generate(plain), expected) / 100
    monkeypatch.setattr(rewritten, "RewriteScan", lambda *_: pytest.fail("scanned again"))
    assert distance(generate(fast, guidance_scale=0.0), generate(plain, guidance_scale=0.0)) < 1e-5
    assert_fast(fast, calls=8)


def test_the_step_cache_follows_a_batch_that_shrinks(device):
    """CFG ends after the first step, so the second has nothing to draw on."""
    fast = surestep.accelerate(build(device), strict=True, step_cache=2)
    assert generate(fast, cfg_truncation=0.1).isfinite().all()
    assert_fast(fast, calls=3)


def test_samples_of_different_sizes_and_timesteps(device):
    twins = Twins("z-image", device)
    twins.agree(SMALL, x=[noise(4, 1, 4, 6), noise(4, 1, 12, 14)], t=torch.tensor([0.25, 0.75]))
    assert_fast(twins.fast, calls=1)


@pytest.mark.diffusers("0.37")
def test_a_controlnets_residuals(device):
    twins = Twins("z-image", device)
    before = twins.agree(SMALL)
    assert distance(twins.agree(SMALL, controlnet_block_samples={0: noise(2, 96, 48)}), before) > 0.01
    assert_fast(twins.fast, calls=2)


@pytest.mark.diffusers("0.37")
def test_omni_follows_its_noise_mask(device):
    twins = Twins("z-image-omni", device)
    assert distance(twins.agree(SMALL, image_noise_mask=[[0, 1], [1, 0]]), twins.agree(SMALL)) > 1e-3
    assert_fast(twins.fast, calls=2)


def test_the_packed_feed_forward_follows_its_weights(device):
    twins = Twins("z-image", device)
    twins.follow(lambda model: model.layers[0].feed_forward.w3.weight.data.neg_(), size=SMALL)
    ff = twins.fast.layers[0].feed_forward
    assert packed([ff.w1.weight, ff.w3.weight]) is not None


def test_fused_projections_are_not_read(device):
    def fuse_then_change(model):
        attn = model.layers[0].attention
        attn.fuse_projections()
        attn.to_v.weight.neg_()

    twins = Twins("z-image", device, strict=False)
    twins.follow(fuse_then_change, size=SMALL)
    assert "has fused projections" in str(twins.report)


def test_an_oom_slices_the_feed_forwards(device, monkeypatch):
    twins, own = Twins("z-image", device), ops.swiglu
    twins.agree(SMALL)

    def in_little_room(gate, value):
        if gate.shape[1] > 8:
            raise torch.OutOfMemoryError("no room")
        return own(gate, value)

    monkeypatch.setattr(ops, "swiglu", in_little_room)
    with pytest.warns(UserWarning, match="in slices"):
        twins.agree(SMALL)


def test_it_runs_on_our_kernels(kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":  # Interpreted, every token takes its time.
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
        monkeypatch.setattr("diffusers.models.transformers.transformer_z_image.SEQ_MULTI_OF", 2)
    twins = Twins("z-image", kernel_device, torch.float16)
    twins.agree((2, 2, 4), cap_feats=[noise(1, 24), noise(3, 24)])
    assert {"rms_norm", "head_norm", "swiglu"} <= set(launches)
    assert_fast(twins.fast, calls=1)
