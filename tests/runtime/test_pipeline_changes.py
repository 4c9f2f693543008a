"""What users do to a whole pipeline after its first image, done alike to a plain twin."""

import diffusers
import peft
import pytest
import tiny_pipelines
import torch
from PIL import Image
from tiny_models import noise, seeded

import surestep
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")

IMAGE = Image.radial_gradient("L").convert("RGB").resize((32, 32))


class PipelineTwins:
    def __init__(self, build, device, **request):
        self.plain, self.fast = build().to(device), surestep.accelerate(build().to(device))
        self.request = {"prompt": "a cat", "height": 32, "width": 32, "num_inference_steps": 4} | request
        self.latest = self.agree()

    def agree(self, **changes):
        self.request |= changes
        expected, output = (
            pipe(**self.request, generator=torch.Generator().manual_seed(0), output_type="pt")[0]
            for pipe in (self.plain, self.fast)
        )
        assert distance(output, expected) < 1e-5
        return expected

    def apply(self, change):
        for pipe in (self.plain, self.fast):
            change(pipe)

    def follow(self, change=lambda pipe: None, **changes):
        """The change must move the image, and alike in both."""
        self.apply(change)
        before, self.latest = self.latest, self.agree(**changes)
        assert distance(self.latest, before) > 1e-4

    def assert_stayed_fast(self):
        report = surestep.report(self.fast)
        assert (report.plain_calls, report.fallbacks, report.blocks_fast) == (0, [], report.blocks_total)


def with_two_controlnets():
    pipe = tiny_pipelines.sd()
    nets = [
        seeded(diffusers.ControlNetModel.from_unet, pipe.unet, conditioning_embedding_out_channels=widths)
        for widths in [(8, 16), (4, 8)]
    ]
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=nets)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_controlnets_follow_their_strengths_and_windows(device):
    twins = PipelineTwins(with_two_controlnets, device, image=[IMAGE, IMAGE])
    twins.follow(controlnet_conditioning_scale=[0.3, 1.4])
    twins.follow(control_guidance_start=[0.0, 0.5], control_guidance_end=[0.5, 1.0])
    twins.follow(guess_mode=True)
    twins.assert_stayed_fast()
    assert surestep.report(twins.fast).parts["controlnet"].fast_calls == 2 * 4 * 4


def lora_weights(seed):
    unet = tiny_pipelines.sd().unet
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "proj", "conv2"]))
    state = peft.get_peft_model_state_dict(unet)
    return {f"unet.{name}": 0.3 * noise(*weight.shape, seed=seed) for name, weight in state.items()}


def test_loras_are_loaded_switched_mixed_fused_and_unloaded(device):
    twins = PipelineTwins(tiny_pipelines.sd, device)
    for seed, name in enumerate(["ink", "oil"]):
        twins.follow(lambda pipe, seed=seed, name=name: pipe.load_lora_weights(lora_weights(seed), name))
    twins.follow(lambda pipe: pipe.set_adapters("ink"))
    twins.follow(lambda pipe: pipe.set_adapters(["ink", "oil"], [0.5, {"unet": {"down": 0.2, "up": 1.5}}]))
    twins.follow(lambda pipe: pipe.fuse_lora(lora_scale=0.5))
    twins.follow(lambda pipe: (pipe.unfuse_lora(), pipe.delete_adapters("ink")))
    twins.follow(lambda pipe: pipe.unload_lora_weights())
    twins.assert_stayed_fast()


def test_the_request_may_change(device):
    twins = PipelineTwins(tiny_pipelines.sdxl, device)
    twins.follow(guidance_scale=1.0)
    twins.follow(guidance_scale=9.0, negative_prompt="a dog")
    # Whole timesteps, where Euler's are floats.
    twins.follow(
        lambda pipe: setattr(pipe, "scheduler", diffusers.DDIMScheduler.from_config(pipe.scheduler.config))
    )
    twins.assert_stayed_fast()


def tile(pipe):
    pipe.vae.enable_tiling()
    pipe.vae.tile_latent_min_size, pipe.vae.tile_sample_min_size = 8, 16


@pytest.mark.parametrize(
    "switch",
    [
        tile,
        lambda pipe: pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
        lambda pipe: pipe.vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    ],
    ids=["tiling", "unet in fp8", "vae in fp8"],
)
def test_a_switch_that_moves_the_image(switch, device):
    twins = PipelineTwins(tiny_pipelines.sd, device)
    twins.follow(switch)
    # Under layerwise casting the convolutions are hooked, so a block that has nothing else is not fast.
    report = surestep.report(twins.fast)
    assert "rerun" not in str(report) and (report.blocks_fast < report.blocks_total) == (switch is not tile)


def test_perturbed_attention_comes_and_goes(device):
    def build():
        pipe = diffusers.StableDiffusionPAGPipeline.from_pipe(tiny_pipelines.sd())
        pipe.set_progress_bar_config(disable=True)
        return pipe

    twins = PipelineTwins(build, device, pag_scale=0.0)
    twins.follow(pag_scale=3.0)
    twins.follow(pag_scale=0.0)
    report = surestep.report(twins.fast)
    assert (report.plain_calls, report.blocks_fast) == (0, report.blocks_total)


@pytest.mark.parametrize(
    ("switch", "processor"),
    [
        (lambda pipe: pipe.enable_attention_slicing(), "SlicedAttnProcessor"),
        (lambda pipe: pipe.unet.set_default_attn_processor(), "AttnProcessor"),
    ],
    ids=["sliced", "default"],
)
def test_a_switch_of_processors_is_honoured(switch, processor, device):
    twins = PipelineTwins(tiny_pipelines.sd, device)
    twins.apply(switch)
    twins.agree()
    report = surestep.report(twins.fast)
    assert report.plain_calls == 0 and f"has the processor {processor}" in str(report)


def test_switches_that_change_nothing_cost_nothing(device):
    twins = PipelineTwins(tiny_pipelines.sd, device, num_images_per_prompt=2)
    twins.apply(lambda pipe: (pipe.vae.enable_slicing(), pipe.unet.train().enable_gradient_checkpointing()))
    twins.agree()
    twins.assert_stayed_fast()
    assert surestep.report(twins.fast).parts["vae"].fast_calls == 1 + 2
