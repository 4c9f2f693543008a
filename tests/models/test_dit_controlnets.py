"""The ControlNets of FLUX and SD3, alone and several at once, in their pipelines."""

import copy

import diffusers
import pytest
import tiny_pipelines
import torch
from tiny_generations import latents_of
from tiny_models import CASES, Twins, add_lora, noise, seeded

import surestep
from surestep.runtime.attachment import engine_of
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")
IMAGES = [noise(1, 3, 16, 16, seed=seed).sigmoid() for seed in range(2)]
HEADS = {"num_attention_heads": 2, "num_layers": 1}


def flux(count):
    """With `num_mode`, one ControlNet serves several conditions."""
    settings = (
        CASES["flux-controlnet"].settings | HEADS | {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    )
    nets = [seeded(diffusers.FluxControlNetModel, **settings) for _ in range(count)]
    return diffusers.FluxControlNetPipeline(**tiny_pipelines.flux().components, controlnet=nets)


def sd3(count):
    """The first is as SD3.5 Large's, which reads no text and is lent the transformer's patch embedding."""
    settings = (
        CASES["sd3.5-controlnet"].settings | HEADS | {"pooled_projection_dim": 64, "use_pos_embed": False}
    )
    if count > 1:
        settings |= {"use_pos_embed": True, "joint_attention_dim": 64, "caption_projection_dim": 32}
    nets = [seeded(diffusers.SD3ControlNetModel, **settings) for _ in range(count)]
    parts = tiny_pipelines.sd3().components
    return diffusers.StableDiffusion3ControlNetPipeline(**parts, controlnet=nets if count > 1 else nets[0])


def controlled(pipe, steps=3, strength=0.8):
    settings = {"control_image": IMAGES[0], "controlnet_conditioning_scale": strength}
    if hasattr(pipe.controlnet, "nets"):
        settings = {"control_image": IMAGES, "controlnet_conditioning_scale": [strength, 0.3]}
        settings |= {"control_guidance_start": [0.0, 0.0], "control_guidance_end": [1.0, 0.7]}
    if isinstance(pipe, diffusers.FluxControlNetPipeline):
        settings["control_mode"] = [0, 2]
    pipe.set_progress_bar_config(disable=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # SD3's pipeline samples the condition's latents without its generator.
        return latents_of(pipe, steps, **settings)


@pytest.mark.parametrize(("build", "count"), [(flux, 1), (flux, 2), (sd3, 1), (sd3, 2)])
def test_one_graph_of_each_model_serves_every_strength(build, count, device):
    plain = build(count).to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    strong, weak = (controlled(plain, strength=strength) for strength in (0.8, 0.1))
    assert distance(strong, weak) > 1e-3
    assert distance(controlled(fast), strong) < 1e-4
    assert distance(controlled(fast, strength=0.1), weak) < 1e-4
    report = surestep.report(fast)
    for name, graphs in (("controlnet", count), ("transformer", 1)):
        part = report.parts[name]
        assert (part.plain_calls, part.graphs_captured, part.fallbacks) == (0, graphs, [])
        assert part.blocks_fast == part.blocks_total > 0


def test_the_step_cache_skips_the_controlnet_with_the_transformer(device):
    plain = flux(1).to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True, step_cache=2)
    assert 1e-5 < distance(controlled(fast, 4), controlled(plain, 4)) < 0.2
    models = fast.transformer, fast.controlnet.nets[0]
    assert [engine_of(model).stats.cached_calls for model in models] == [2, 4]


def test_the_block_without_text_takes_a_lora_and_a_hook(device):
    def hook(model):
        model.transformer_blocks[0].attn.to_v.register_forward_hook(lambda *given: 2 * given[2])

    twins = Twins("sd3.5-controlnet", device, strict=False)
    twins.follow(add_lora)
    assert twins.report.fallbacks == []
    twins.follow(hook)
    assert twins.report.plain_calls == 0
