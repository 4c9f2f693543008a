"""`accelerate`, `restore` and `report` as a user meets them."""

import subprocess
import sys

import numpy as np
import pytest
import tiny_pipelines
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.models.resnet import ResnetBlock2D
from PIL import Image
from tiny_models import CASES, Twins, noise, seeded

import surestep
from surestep.runtime import postprocess
from surestep.utils.metrics import distance

SIZE = {"height": 32, "width": 32}
REQUESTS = {
    "ddpm": {},
    "sd": {"prompt": "a cat", **SIZE},
    "sdxl": {"prompt": "a cat", **SIZE},
    "svd": {"image": Image.linear_gradient("L").convert("RGB"), "decode_chunk_size": 2, **SIZE},
}


def sample(pipe, name, output_type="np"):
    generator = torch.Generator().manual_seed(0)
    return pipe(**REQUESTS[name], num_inference_steps=4, generator=generator, output_type=output_type)[0]


@pytest.mark.parametrize("name", REQUESTS)
def test_pipeline_keeps_its_images(name, device):
    pipe = getattr(tiny_pipelines, name)().to(device)
    expected = torch.from_numpy(sample(pipe, name))
    assert surestep.accelerate(pipe, strict=True) is pipe
    assert distance(torch.from_numpy(sample(pipe, name)), expected) < 1e-5
    report = surestep.report(pipe)
    assert report.parts["unet"].fast_calls == 4
    assert name == "ddpm" or report.parts["vae"].fast_calls > 0
    assert (report.plain_calls, report.fallbacks, report.blocks_fast) == (0, [], report.blocks_total)


def test_restore_gives_back_the_plain_pipeline(device):
    pipe = tiny_pipelines.sd().to(device)
    expected = sample(pipe, "sd")
    attributes = [set(vars(module)) for module in pipe.unet.modules()]
    sample(surestep.accelerate(pipe), "sd")
    assert surestep.restore(pipe) is pipe
    assert np.array_equal(sample(pipe, "sd"), expected)
    assert [set(vars(module)) for module in pipe.unet.modules()] == attributes
    assert all(weight.is_contiguous() for weight in pipe.unet.parameters())
    assert "postprocess" not in vars(pipe.image_processor)
    assert surestep.report(pipe).blocks_fast == 0


def test_ignore_leaves_parts_alone_and_can_be_changed():
    pipe = surestep.accelerate(tiny_pipelines.sd(), ignore="vae")
    sample(pipe, "sd")
    assert [surestep.report(pipe).parts[name].fast_calls for name in ("unet", "vae")] == [4, 0]
    sample(surestep.accelerate(pipe, ignore=["unet", "text_encoder", "vae.encoder"]), "sd")
    parts = surestep.report(pipe).parts
    assert [parts[name].fast_calls for name in ("unet", "vae")] == [0, 1]
    assert 0 < parts["vae"].blocks_fast < parts["vae"].blocks_total


def test_ignore_reaches_blocks_and_layers():
    twins = Twins("sd15", ignore=["mid_block", "down_blocks.0.resnets.0.conv1"])
    twins.agree()
    assert 0 < twins.report.blocks_fast < twins.report.blocks_total
    assert [fallback.block for fallback in twins.report.fallbacks] == ["down_blocks.0.resnets.0.conv1"]


def test_a_name_that_matches_nothing_warns_and_lists_the_parts():
    with pytest.warns(UserWarning, match="vea.*text_encoder, unet, vae"):
        surestep.accelerate(tiny_pipelines.sd(), ignore="vea")


def test_the_report_names_what_was_left_alone():
    table = str(surestep.report(surestep.accelerate(tiny_pipelines.sd())))
    assert "no rewrite for CLIPTextModel" in table
    assert "no rewrite for Linear" in str(surestep.report(surestep.accelerate(torch.nn.Linear(2, 2))))


@pytest.mark.parametrize(
    "options",
    [
        {"graphs": "yes"},
        {"fp8": "yes"},
        {"quantize": "int4"},
        {"quantize": True},
        {"quantize": "int8", "fp8": True},
        *({"step_cache": bad} for bad in (0, -1, True, 2.0, "3")),
    ],
)
def test_bad_options_raise(options):
    with pytest.raises(surestep.SurestepError, match=next(iter(options))):
        surestep.accelerate(torch.nn.Linear(2, 2), **options)


def test_a_bad_target_or_back_end_raises(monkeypatch):
    with pytest.raises(surestep.SurestepError, match="not str"):
        surestep.accelerate("a/model")
    monkeypatch.setenv("SURESTEP_KERNELS", "cuda")
    with pytest.raises(surestep.SurestepError, match="triton or torch"):
        surestep.accelerate(torch.nn.Linear(2, 2))


def test_disabling_makes_accelerate_do_nothing(monkeypatch):
    monkeypatch.setenv("SURESTEP_DISABLE", "1")
    twins = Twins("ddpm")
    twins.agree()
    assert twins.report.fast_calls == 0 and "forward" not in vars(twins.fast)


def test_a_bare_block_is_accelerated(device):
    block = seeded(ResnetBlock2D, in_channels=32, out_channels=64, temb_channels=8).to(device)
    inputs = noise(2, 32, 5, 5).to(device), noise(2, 8).to(device)
    expected = block(*inputs)
    assert distance(surestep.accelerate(block, strict=True)(*inputs), expected) < 1e-5
    report = surestep.report(block)
    assert (report.fast_calls, report.blocks_fast, report.blocks_total) == (1, 1, 1)


def test_models_are_found_inside_any_module():
    holder = surestep.accelerate(torch.nn.ModuleDict({"inner": CASES["ddpm"].build()}), strict=True)
    CASES["ddpm"].run(holder["inner"])
    assert surestep.report(holder).fast_calls == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_images_are_the_same_bytes(dtype, device, monkeypatch):
    # Every half-precision value in range, and every fp32 tie between two bytes.
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num(0).float()
    ties = ((torch.arange(256) + 0.5) / 255 * 2 - 1).repeat(256)
    image = torch.stack([halves, ties, noise(2**16)]).view(1, 3, 256, 256).to(device, dtype)
    pipe = surestep.accelerate(tiny_pipelines.sd())
    conversions, to_bytes = [], postprocess.to_bytes
    monkeypatch.setattr(postprocess, "to_bytes", lambda x: conversions.append(x.device) or to_bytes(x))
    (ours,), (theirs,) = pipe.image_processor.postprocess(image), VaeImageProcessor().postprocess(image)
    assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
    assert conversions == [device]


def test_video_frames_are_the_same_bytes(device):
    video = noise(2, 3, 4, 8, 8).to(device)
    ours, theirs = (
        [frame.tobytes() for clip in pipe.video_processor.postprocess_video(video, "pil") for frame in clip]
        for pipe in (surestep.accelerate(tiny_pipelines.svd()), tiny_pipelines.svd())
    )
    assert ours == theirs and len(ours) == 8


def test_importing_the_package_and_its_command_line_leaves_torch_unimported():
    program = "import sys, surestep, surestep.cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
