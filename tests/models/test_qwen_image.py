"""Qwen-Image, Edit and the ControlNet, in their pipelines."""

import copy

import diffusers
import pytest
import torch
from PIL import Image
from tiny_loras import pipeline_of
from tiny_models import CASES, Twins, add_lora, noise, seeded

import surestep
from surestep.runtime import quantizing
from surestep.runtime.executors import rewritten
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)
PICTURE = Image.radial_gradient("L").convert("RGB").resize((32, 48))


def build(cls, device, **cases):
    vae = CASES["qwen-vae-decode"]
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    pipe = pipeline_of(
        cls,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=seeded(vae.cls, **vae.settings | statistics),
        **{part: CASES[name].build() for part, name in cases.items()},
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def generate(pipe, samples=2, **changes):
    """With true CFG. The prompts are padded, and the negative ones are shorter and are not."""
    prompts = {
        "prompt_embeds": noise(samples, 7, 24),
        "prompt_embeds_mask": torch.ones(samples, 7, dtype=torch.int64).tril(
            5
        ),  # 0.36 needs the longest unpadded.
        "negative_prompt_embeds": noise(samples, 3, 24),
        "negative_prompt_embeds_mask": torch.ones(samples, 3, dtype=torch.int64),
    }
    settings = {"height": 32, "width": 48, "num_inference_steps": 3, "output_type": "latent"}
    settings |= {name: tensor.to(pipe.device) for name, tensor in prompts.items()}
    return pipe(**settings | changes, generator=torch.Generator().manual_seed(0)).images


def assert_fast(pipe, **calls):
    parts = surestep.report(pipe).parts
    for name, count in calls.items():
        assert (parts[name].fast_calls, parts[name].plain_calls) == (count, 0)
        assert parts[name].blocks_fast == parts[name].blocks_total > 0
    assert surestep.report(pipe).fallbacks == []


def test_the_pipeline_with_a_lora_is_fast_and_scanned_once(device, monkeypatch):
    plain = build(diffusers.QwenImagePipeline, device, transformer="qwen-image")
    add_lora(plain.transformer)
    fast, scale = surestep.accelerate(copy.deepcopy(plain), strict=True), {"attention_kwargs": {"scale": 0.5}}
    expected = generate(plain, **scale)
    assert distance(generate(fast, **scale), expected) < 1e-5 < distance(generate(plain), expected) / 100
    with monkeypatch.context() as patches:
        patches.setattr(rewritten, "RewriteScan", lambda *_: pytest.fail("scanned again"))
        generate(fast)
    assert_fast(fast, transformer=12)


@pytest.mark.diffusers("0.37")
def test_the_edit_pipeline_with_two_reference_images(device, monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE", 32 * 32)
    plain = build(diffusers.QwenImageEditPlusPipeline, device, transformer="qwen-image-edit")
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    images = [PICTURE, PICTURE.point(lambda value: 255 - value)]
    expected = generate(plain, 1, image=images)
    assert distance(generate(fast, 1, image=images), expected) < 1e-5
    assert distance(generate(plain, 1, image=images[:1]), expected) > 1e-3
    assert_fast(fast, transformer=6)


@pytest.mark.parametrize("step_cache", [None, 2])
def test_the_controlnet_pipeline(step_cache, device):
    parts = {"transformer": "qwen-image", "controlnet": "qwen-image-controlnet"}
    plain = build(diffusers.QwenImageControlNetPipeline, device, **parts)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True, step_cache=step_cache)
    control = {"control_image": PICTURE, "controlnet_conditioning_scale": 0.7}
    expected = generate(plain, **control)
    without = distance(generate(plain, **control | {"controlnet_conditioning_scale": 0.0}), expected)
    apart = distance(generate(fast, **control), expected)
    assert 1e-5 < apart < without if step_cache else apart < 1e-5 < without / 100
    assert_fast(fast, transformer=4 if step_cache else 6, controlnet=2 if step_cache else 3)


@pytest.mark.diffusers("0.37")
def test_the_mask_may_have_holes_or_be_left_out(device):
    twins = Twins("qwen-image", device)
    masks = None, torch.tensor([[0.0, 1, 1, 0, 1, 0, 1], [0] * 7])
    first, second = (twins.agree(SMALL, encoder_hidden_states_mask=mask) for mask in masks)
    assert distance(first, second) > 1e-3 and twins.report.fallbacks == []


@pytest.mark.diffusers("0.37")
def test_edit_with_no_reference_and_with_one_timestep_for_all_samples(device):
    twins = Twins("qwen-image-edit", device)
    before = twins.agree(SMALL)
    assert distance(twins.agree(SMALL, img_shapes=[[(1, 5, 6)]] * 2), before) > 1e-3
    twins.agree(SMALL, timestep=torch.tensor([0.25]), img_shapes=[[(1, 4, 4), (1, 2, 7)]])
    twins.agree(SMALL, timestep=torch.tensor([0.25, 0.75]))
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


@pytest.mark.diffusers("0.37")
def test_references_that_begin_at_different_tokens_fall_back(device):
    twins = Twins("qwen-image-edit", device, strict=False)
    shapes = [(1, 4, 4), (1, 2, 7)]
    twins.agree(SMALL, img_shapes=[shapes, shapes[::-1]])
    assert "begin at different tokens" in str(twins.report)


@pytest.mark.diffusers("0.37")
def test_the_layered_model(device, monkeypatch):
    case = CASES["qwen-image"]
    settings = case.settings | {"use_additional_t_cond": True, "use_layer3d_rope": True}
    monkeypatch.setitem(
        CASES, "layered", case._replace(settings=settings, inputs=CASES["qwen-image-edit"].inputs)
    )
    twins = Twins("layered", device)
    twins.agree(SMALL, additional_t_cond=torch.tensor([0, 1]))
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


@pytest.mark.diffusers("0.37")
def test_edit_in_fp8(monkeypatch):
    monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: True)
    twins = Twins("qwen-image-edit", fp8=True)
    assert 1e-4 < distance(twins.case.run(twins.fast, SMALL), twins.case.run(twins.plain, SMALL)) < 0.05
    assert "24 weights are stored in FP8, and multiplied in FP8" in str(twins.report)


@pytest.mark.diffusers("0.39")
@pytest.mark.parametrize("name", ["qwen-image", "qwen-image-edit"])
def test_a_graph_follows_the_mask_the_positions_and_the_residuals(name, device, cpu_graphs):
    twins = Twins(name, device)
    given = twins.case.inputs(*SMALL)
    tokens, (first, *references) = given["hidden_states"].shape[1], given["img_shapes"][0]
    residuals = {"controlnet_block_samples": [noise(2, tokens, 48)]}
    before = twins.agree(SMALL, calls=2, **residuals)
    for change in (
        {"encoder_hidden_states_mask": given["encoder_hidden_states_mask"].flip(1)},
        {"img_shapes": [[(1, 1, first[1] * first[2]), *references]] * 2},
        {"controlnet_block_samples": [noise(2, tokens, 48, seed=1)]},
    ):
        assert distance(twins.agree(SMALL, **residuals | change), before) > 1e-3
    assert (twins.report.graphs_captured, twins.report.fallbacks) == (1, [])


@pytest.mark.diffusers("0.39")
def test_a_hook_on_the_rope_fires_once_in_a_call(device, cpu_graphs):
    def swap(module, args, output):
        calls.append(module)
        return output[0].flip(0), output[1]

    twins, calls = Twins("qwen-image", device), []
    twins.follow(lambda model: model.pos_embed.register_forward_hook(swap), size=SMALL)
    assert calls.count(twins.fast.pos_embed) == 3 and twins.report.graphs_captured == 1


@pytest.mark.diffusers("0.39")
def test_a_mask_of_the_wrong_shape_gets_diffusers_error():
    twins = Twins("qwen-image")
    with pytest.raises(ValueError, match="must match"):
        twins.case.run(twins.fast, SMALL, encoder_hidden_states_mask=torch.ones(2, 1))


def test_fused_projections_are_not_read(device):
    def fuse_then_change(model):
        attn = model.transformer_blocks[0].attn
        attn.fuse_projections()
        attn.to_v.weight.mul_(2)

    twins = Twins("qwen-image", device, strict=False)
    twins.follow(fuse_then_change, size=SMALL)
    assert "has fused projections" in str(twins.report)


@pytest.mark.diffusers("0.37")
def test_edit_runs_on_our_kernels(kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    twins = Twins("qwen-image-edit", kernel_device, torch.float16)
    latents = {"hidden_states": noise(2, 5, 16), "img_shapes": [[(1, 1, 2), (1, 3, 1)]] * 2}
    twins.agree(SMALL, **latents, encoder_hidden_states=noise(2, 2, 24), encoder_hidden_states_mask=None)
    assert {"adaptive_norm", "head_norm"} <= set(launches) and twins.report.fallbacks == []
