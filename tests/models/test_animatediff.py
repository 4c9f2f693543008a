import copy
import itertools

import diffusers
import peft
import pytest
import tiny_pipelines
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from tiny_families.animatediff import SETTINGS, inputs
from tiny_models import CASES, Twins, noise, seeded

import surestep
from surestep.runtime.attachment import engine_of
from surestep.runtime.step_cache import schedule, scope
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)


def pipeline(device):
    sd = tiny_pipelines.sd()
    parts = {name: sd.components[name] for name in ("vae", "text_encoder", "tokenizer", "scheduler")}
    unet = seeded(diffusers.UNetMotionModel, **SETTINGS | {"cross_attention_dim": 32})
    adapter = diffusers.MotionAdapter(
        block_out_channels=(32,), motion_max_seq_length=4
    )  # Only for its config.
    pipe = diffusers.AnimateDiffPipeline(unet=unet, motion_adapter=adapter, **parts).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, frames=3):
    settings = {"height": 8, "width": 8, "num_inference_steps": 3, "output_type": "latent"}
    return pipe("a cat", num_frames=frames, generator=torch.Generator().manual_seed(0), **settings)[0]


def test_the_pipeline(device, cpu_graphs):
    pipe = pipeline(device)
    expected = generate(pipe)
    surestep.accelerate(pipe.unet, strict=True)
    assert distance(generate(pipe), expected) < 1e-5
    report = surestep.report(pipe.unet)
    assert (report.fast_calls, report.graphs_captured, report.fallbacks) == (3, 1, [])


@pytest.mark.parametrize("splits", [False, True])
def test_free_noise_costs_only_the_motion_modules(splits, device):
    pipe = pipeline(device)
    pipe.enable_free_noise(context_length=4, context_stride=2)
    if splits:
        pipe.enable_free_noise_split_inference(spatial_split_size=16, temporal_split_size=4)
    expected = generate(pipe, 6)
    surestep.accelerate(pipe.unet)
    assert distance(generate(pipe, 6), expected) < 1e-5
    report = surestep.report(pipe.unet)
    assert report.fast_calls == 3 and ("SplitInference" if splits else "FreeNoise") in str(report)
    assert all("motion_modules" in block or "CUDA graph" in why for _, block, why in report.fallbacks)


@pytest.mark.parametrize("frames", [1, 4])
def test_any_number_of_frames(frames, device):
    twins = Twins("animatediff", device)
    twins.agree(SMALL, **inputs(*SMALL, frames))
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])


def add_motion_lora(model):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=r".*motion_modules.*\.to_(q|k|v|out\.0)"))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(0.2 * noise(*weight.shape))


def fuse(model):
    model.fuse_qkv_projections()
    model.mid_block.motion_modules[0].transformer_blocks[0].attn2.to_qkv.weight.mul_(2)


def shift_positions(model):
    model.up_blocks[1].motion_modules[0].transformer_blocks[0].pos_embed.pe.neg_()


@pytest.mark.parametrize("change", [add_motion_lora, fuse, shift_positions])
def test_a_change_to_the_motion_modules_stays_fast(change, device, cpu_graphs):
    twins = Twins("animatediff", device)
    twins.follow(change, size=SMALL)
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


@pytest.mark.parametrize(
    "layer", ["norm", "proj_out", "transformer_blocks.0", "transformer_blocks.0.pos_embed"]
)
def test_a_hook_in_a_motion_module_sees_diffusers_order_of_axes(layer):
    def add_hook(model):
        inner = model.up_blocks[1].motion_modules[0].get_submodule(layer)
        inner.register_forward_hook(lambda _, args, output: output.flip(1))

    twins = Twins("animatediff", strict=False)
    twins.follow(add_hook, size=SMALL)
    assert twins.report.plain_calls == 0 and "has a hook" in str(twins.report)


class FirstFrameOnly(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, hidden_states[:, :1])


def test_a_capturable_processor_keeps_the_graph(device, cpu_graphs):
    def set_own(model):
        model.up_blocks[1].motion_modules[0].transformer_blocks[0].attn1.set_processor(FirstFrameOnly())

    twins = Twins("animatediff", device, capturable=(FirstFrameOnly,))
    twins.follow(set_own, size=SMALL)
    assert (twins.report.graphs_captured, twins.report.fallbacks) == (2, [])


@pytest.mark.parametrize("depth", range(4))
def test_every_cut_of_the_step_cache_with_a_controlnets_residuals(depth, device):
    case, is_full = CASES["animatediff"], lambda step: step == 0
    plain = case.build(device)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    sizes = [(32, 5, 4), (32, 5, 4), (32, 3, 2), (64, 3, 2)]
    residuals = {"down_block_additional_residuals": [noise(3, *size) for size in sizes]}
    if depth % 2:
        residuals["mid_block_additional_residual"] = noise(3, *sizes[-1])

    def run(model):
        with scope.generation():
            return torch.stack([case.run(model, (1, 5, 4), timestep=t, **residuals) for t in (900, 100)])

    # The slow way: the plain UNet runs in full, and a hook swaps the stored deep features in.
    resnets = [plain.mid_block.resnets[-1], *(each for up in plain.up_blocks for each in up.resnets)]
    width, steps, kept = resnets[-2 - depth].out_channels, itertools.count(), []

    def swap(_, args, kwargs):
        joined = kwargs["input_tensor"]
        if is_full(next(steps)):
            kept.append(joined[:, :width])
        return args, kwargs | {"input_tensor": torch.cat([kept[0], joined[:, width:]], 1)}

    exact = run(plain)
    resnets[-1 - depth].register_forward_pre_hook(swap, with_kwargs=True)
    expected = run(plain)
    with schedule.planned(schedule.Plan(is_full, depth)):
        assert distance(run(fast), expected) < 1e-5 < distance(exact, expected) / 10
    assert engine_of(fast).stats.cached_calls == 1
