"""A request gives what diffusers gives for the same settings, whatever ran before it."""

import threading
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import tiny_loras
import tiny_pipelines
import torch
from safetensors.torch import save_file

import surestep
from surestep.generation.messages import OutOfMemoryError, RequestError
from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup

CAT = Request("", "a cat", steps=2, size=(16, 16))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("adapters"), tiny_pipelines.sd()
    for seed, name in enumerate(("ink", "clay")):
        save_file(tiny_loras.kohya_layout(pipe, seed=seed), folder / f"{name}.safetensors")
    controlnet = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(8, 8))
    for index, weight in enumerate(controlnet.parameters()):
        if not weight.any():  # Its outputs start at zero.
            weight.data = 0.1 * tiny_loras.noise(*weight.shape, seed=index)
    controlnet.save_pretrained(folder / "controlnet", variant="fp16")
    return folder


@pytest.fixture(scope="module")
def runner(saved, files):
    loras = (("ink", str(files / "ink.safetensors")),)
    return Runner(Setup(saved("sd"), device="cpu", loras=loras, controlnet=str(files / "controlnet")), print)


@pytest.fixture(scope="module")
def plain():
    return tiny_pipelines.sd()


def pixels(runner, **changes):
    return np.asarray(runner.run(replace(CAT, **changes)).clips[0][0]).astype(int)


def drawn_by(pipe, **arguments):
    pipe.set_progress_bar_config(disable=True)
    arguments = {"num_inference_steps": 2, "height": 16, "width": 16} | arguments
    return np.asarray(pipe("a cat", generator=torch.Generator().manual_seed(0), **arguments).images[0])


def assert_matches(made, expected, unchanged):
    assert np.abs(made - expected).max() <= 1 and np.abs(made - unchanged).max() > 3


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"negative_prompt": "a dog"}, {"negative_prompt": "a dog"}),
        ({"guidance": 30.0}, {"guidance_scale": 30.0}),
        ({"arguments": {"eta": 1}}, {"eta": 1}),
    ],
)
def test_a_field_reaches_the_pipeline(fields, arguments, runner, plain):
    assert_matches(pixels(runner, **fields), drawn_by(plain, **arguments), drawn_by(plain))
    assert surestep.report(runner.pipe).parts["unet"].plain_calls == 0


def test_a_scheduler_is_chosen_as_other_tools_name_it(runner, plain):
    scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        plain.scheduler.config, use_karras_sigmas=True
    )
    other = type(plain)(**plain.components | {"scheduler": scheduler}, requires_safety_checker=False)
    assert_matches(pixels(runner, scheduler="DPM++ 2M Karras"), drawn_by(other), drawn_by(plain))


@pytest.mark.parametrize("task", ["Img2Img", "Inpaint", "ControlNet", "ControlNetInpaint"])
def test_the_inputs_pick_the_task_on_one_set_of_weights(task, runner, plain, files, photo, mask):
    fields, arguments, parts = {}, {}, dict(plain.components)
    if task != "ControlNet":
        fields = arguments = {"image": photo, "strength": 0.6}
    if "Inpaint" in task:
        fields, arguments = fields | {"mask": mask}, arguments | {"mask_image": mask}
    if "ControlNet" in task:
        parts["controlnet"] = diffusers.ControlNetModel.from_pretrained(files / "controlnet", variant="fp16")
        edges = mask.convert("RGB")
        arguments = arguments | {"control_image" if fields else "image": edges}
        fields = fields | {"control_image": edges}
    other = getattr(diffusers, f"StableDiffusion{task}Pipeline")(**parts, requires_safety_checker=False)
    runner.load()
    before = surestep.report(runner.pipe).parts
    assert_matches(pixels(runner, **fields), drawn_by(other, **arguments), drawn_by(plain))
    after = surestep.report(runner.pipe).parts
    ran = {name for name in ("unet", "controlnet") if after[name].fast_calls > before[name].fast_calls}
    assert ran == {"unet", *parts.keys() & {"controlnet"}}


def test_loras_by_name_and_by_file_match_diffusers(runner, plain, files):
    pytest.importorskip("peft")
    other = tiny_pipelines.sd()
    for name in ("ink", "clay"):
        other.load_lora_weights(files / f"{name}.safetensors", adapter_name=name)
    other.set_adapters(["ink", "clay"], [0.5, 1.5])
    loras = ("ink", 0.5), (str(files / "clay.safetensors"), 1.5)
    assert_matches(pixels(runner, loras=loras), drawn_by(other), drawn_by(plain))


def test_loras_are_merged_in_the_requests_order_whatever_was_loaded(runner, files):
    loras = ("ink", 0.5), (str(files / "clay.safetensors"), 1.5)
    for order in (loras[::-1], loras):
        pixels(runner, loras=order, steps=1)
        assert tuple(surestep.lora.active(runner.pipe).items()) == order


def test_no_run_depends_on_an_earlier_one(runner, files, photo):
    first = pixels(runner)
    pixels(runner, loras=(("ink", 1.0),), scheduler="euler-a", image=photo, guidance=2.0)
    assert np.array_equal(pixels(runner), first)
    (files / "damaged.safetensors").write_bytes(b"not a LoRA")
    with pytest.raises(surestep.SurestepError, match="damaged"):
        pixels(runner, loras=(("ink", 1.0), (str(files / "damaged.safetensors"), 1.0)))
    assert np.array_equal(pixels(runner), first)


@pytest.mark.filterwarnings("ignore:surestep. step_cache")
@pytest.mark.parametrize("name", ["ddpm", "flux"])
def test_every_step_is_reported_and_may_cancel(name, saved):
    runner = Runner(Setup(saved(name), device="cpu", step_cache=2), print)
    request = replace(CAT, steps=3) if name == "flux" else Request("", steps=3, count=1)
    seen, stop = [], ValueError("the client left")

    def cancel(done, total):
        raise stop

    first = runner.run(request, lambda *step: seen.append(step))
    assert seen == [(1, 3), (2, 3), (3, 3)]
    with pytest.raises(ValueError) as raised:
        runner.run(request, cancel)
    assert raised.value is stop and runner.run(request) == first


@pytest.mark.filterwarnings("ignore:surestep")
def test_an_oom_and_nan_have_their_own_types(runner, monkeypatch):
    def run_out_of_memory(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError

    first = pixels(runner)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setattr(diffusers.DDIMScheduler, "step", run_out_of_memory)
        pixels(runner)
    with monkeypatch.context() as patch, pytest.raises(surestep.NonFiniteError):
        patch.setattr(runner.pipe.unet.conv_out.bias, "data", torch.full((4,), torch.nan))
        pixels(runner)
    with pytest.raises(RequestError, match="refused the request: TypeError"):
        pixels(runner, arguments={"clip_skip": "two"})
    assert np.array_equal(pixels(runner), first)


def test_an_oom_in_sdxls_upcast_vae_does_not_reach_the_next_run(saved):
    def run_out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError

    runner = Runner(Setup(saved("sdxl"), dtype="fp16"), print)
    first = pixels(runner, steps=1)
    with (
        runner.pipe.vae.decoder.register_forward_pre_hook(run_out_of_memory),
        pytest.raises(OutOfMemoryError),
    ):
        pixels(runner, steps=1)
    assert runner.pipe.vae.dtype == torch.float32
    assert np.array_equal(pixels(runner, steps=1), first) and runner.pipe.vae.dtype == torch.float16


def test_it_runs_on_another_thread_and_records_its_settings(runner, photo):
    results, request = [], replace(CAT, image=photo, size=None, seed=3, loras=(("ink", 0.5),))
    thread = threading.Thread(target=lambda: results.append(runner.run(request)))
    thread.start()
    thread.join()
    assert results[0].settings == {
        "format": 1,
        "model": "sd",
        "controlnet": "controlnet",
        "dtype": "fp32",
        "prompt": "a cat",
        "seed": 3,
        "steps": 2,
        "guidance": 7.5,
        "strength": 0.8,
        "size": "16x16",
        "image": "upload",
        "lora": ["ink:0.5"],
    }


def test_accelerate_gets_only_what_the_user_gave(command, saved, monkeypatch):
    given = []
    monkeypatch.setattr(surestep, "accelerate", lambda pipe, **options: given.append((pipe.dtype, options)))
    for options in ("", "--attention 8bit --quantize int8 --vram 2GiB --dtype bf16"):
        argv = [saved("sd"), "--prompt", "a", "--steps", 1, "--size", "8x8", *options.split()]
        assert command("generate", *argv)[0] == 0
    lossy = {"attention": "8bit", "quantize": "int8", "vram": "2GiB"}
    assert [options for _, options in given] == [{}, lossy]
    assert [dtype for dtype, _ in given] == [torch.float32, torch.bfloat16]


def test_wan_5b_animates_an_image_with_another_scheduler(photo, tmp_path):
    parts = tiny_pipelines.wan().components | {"transformer_2": None}
    parts["transformer"].proj_out.weight.data *= 10  # So that the scheduler shows.
    diffusers.WanPipeline(**parts, expand_timesteps=True).save_pretrained(tmp_path)
    runner = Runner(Setup(str(tmp_path), device="cpu"), print)
    request = replace(CAT, image=photo, frames=5, scheduler="unipc", flow_shift=5.0)
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    settings = {"num_inference_steps": 2, "height": 16, "width": 16, "num_frames": 5, "output_type": "pil"}
    expected = diffusers.WanImageToVideoPipeline(**parts, expand_timesteps=True)(
        photo, "a cat", generator=torch.Generator().manual_seed(0), **settings
    ).frames
    made, unshifted = (
        np.array(runner.run(each).clips).astype(int) for each in (request, replace(request, flow_shift=None))
    )
    assert_matches(made, np.array(expected), unshifted)
