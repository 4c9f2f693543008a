"""FLUX.2's pipelines, its reference images and its KV cache."""

import copy

import diffusers
import peft
import pytest
import torch
from diffusers.models.transformers import transformer_flux2 as source
from PIL import Image
from tiny_models import CASES, Twins, add_lora, noise, seeded

import surestep
from surestep import ops
from surestep.runtime import quantizing
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")
SMALL = (2, 4, 4)
VAE = {
    "block_out_channels": (8, 8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
}


def pipelines(cls, name, device):
    """A plain one and an accelerated one."""
    plain = cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=seeded(diffusers.AutoencoderKLFlux2, **VAE),
        text_encoder=None,
        tokenizer=None,
        transformer=CASES[name].build(),
    ).to(device)
    for block in plain.transformer.transformer_blocks:
        block.attn.to_v.weight *= 20  # So that a reference image shows.
    plain.set_progress_bar_config(disable=True)
    return plain, surestep.accelerate(copy.deepcopy(plain), strict=True)


def agree(pipes, **settings):
    settings |= {"prompt_embeds": noise(2, 7, 24).to(pipes[0].device), "height": 32, "width": 48}
    expected, result = (
        pipe(num_inference_steps=3, output_type="pt", generator=torch.Generator().manual_seed(0), **settings)[
            0
        ]
        for pipe in pipes
    )
    assert distance(result, expected) < 1e-4
    return expected


def reference(color):
    return Image.new("RGB", (64, 64), color)


def test_dev_with_reference_images(device):
    pipes = pipelines(diffusers.Flux2Pipeline, "flux2", device)
    assert distance(agree(pipes, image=[reference("red"), reference("blue")]), agree(pipes)) > 1e-3
    report = surestep.report(pipes[1]).parts["transformer"]
    assert (report.fast_calls, report.graphs_captured, report.fallbacks) == (6, 2, [])


@pytest.mark.diffusers("0.37")
def test_klein_with_true_cfg_and_a_scaled_lora(device):
    pipes = pipelines(diffusers.Flux2KleinPipeline, "flux2-klein", device)
    for pipe in pipes:
        add_lora(pipe.transformer)
    guided = {"negative_prompt_embeds": noise(2, 7, 24, seed=1).to(device), "guidance_scale": 3.0}
    assert distance(agree(pipes, attention_kwargs={"scale": 0.3}, **guided), agree(pipes, **guided)) > 1e-3
    report = surestep.report(pipes[1]).parts["transformer"]
    assert (report.fast_calls, report.plain_calls, report.fallbacks) == (12, 0, [])
    assert report.graphs_captured


@pytest.mark.diffusers("0.38")
def test_the_kv_cache_is_fast_and_belongs_to_one_generation(device):
    pipes = pipelines(diffusers.Flux2KleinKVPipeline, "flux2-klein", device)
    # A graph of the step that fills the cache would be replayed for the third.
    first, *others = (agree(pipes, image=reference(color)) for color in ("red", "blue", "white"))
    assert all(distance(other, first) > 1e-3 for other in [*others, agree(pipes)])
    report = surestep.report(pipes[1]).parts["transformer"]
    assert (report.fast_calls, report.graphs_captured, report.blocks_fast) == (12, 1, 4)
    assert all("has no CUDA graph" in fallback.reason for fallback in report.fallbacks)


@pytest.mark.diffusers("0.38")
def test_either_model_reads_the_others_kv_cache(device):
    twins = Twins("flux2", device)
    models, inputs = (twins.plain, twins.fast), map_tensors(lambda x: x.to(device), twins.case.inputs(*SMALL))
    for model in models:
        for block in model.transformer_blocks:
            block.attn.set_processor(source.Flux2KVAttnProcessor())
        for block in model.single_transformer_blocks:
            block.attn.set_processor(source.Flux2KVParallelSelfAttnProcessor())
    expected, result = (model(**inputs, kv_cache_mode="extract", num_ref_tokens=5) for model in models)
    assert distance(result.sample, expected.sample) < 1e-5
    first, second = (
        twins.agree(SMALL, kv_cache=out.kv_cache, kv_cache_mode="cached") for out in (expected, result)
    )
    assert distance(first, second) < 1e-5 < distance(first, twins.agree(SMALL)) / 10
    assert twins.report.plain_calls == 0


def test_a_mask_among_the_attention_arguments_falls_back(device):
    twins = Twins("flux2", device, strict=False)
    masked = twins.agree(SMALL, joint_attention_kwargs={"attention_mask": noise(23, 23) > 0})
    assert sum(fallback.reason == "was given attention_mask" for fallback in twins.report.fallbacks) == 4
    assert distance(masked, twins.agree(SMALL)) > 1e-3


def test_fused_projections_are_the_ones_read(device):
    def fuse(model):
        model.fuse_qkv_projections()
        model.transformer_blocks[0].attn.to_added_qkv.weight.mul_(1.5)

    twins = Twins("flux2", device)
    twins.follow(fuse, size=SMALL)
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


def test_fp8_matmuls_take_a_lora(monkeypatch):
    monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: True)
    twins = Twins("flux2", fp8=True, graphs=False)
    for model in (twins.plain, twins.fast):
        model.add_adapter(peft.LoraConfig(r=2, target_modules="all-linear"))
        for key, weight in model.named_parameters():
            if "lora_" in key:
                weight.copy_(0.2 * noise(*weight.shape))
    assert 1e-4 < distance(*(twins.case.run(model, SMALL) for model in (twins.fast, twins.plain))) < 0.05
    assert twins.report.fallbacks == []


def test_an_oom_slices_the_feed_forwards(device, monkeypatch):
    twins, own = Twins("flux2", device), ops.swiglu
    twins.agree()

    def in_little_room(gate, *others):
        if gate.shape[1] == 96:  # The whole image, without the text.
            raise torch.OutOfMemoryError("no room")
        return own(gate, *others)

    monkeypatch.setattr(ops, "swiglu", in_little_room)
    with pytest.warns(UserWarning, match="in slices"):
        twins.agree()


@pytest.mark.parametrize("name", ["flux2", "flux2-klein"])
def test_it_runs_on_our_kernels(name, kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    Twins(name, kernel_device, torch.float16).agree((1, 1, 2))
    assert {"adaptive_norm", "head_norm", "swiglu"} <= set(launches)
